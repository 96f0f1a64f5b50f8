"""The calls to a Gymnasium environment, as `envs.single` makes them. This code is translated with the environment."""

from typing import Any

from rollick.envs.compiled import transfer
from rollick.envs.compiled.plans import AgentPlan
from rollick.envs.compiled.stages import Stage
from rollick.envs.translator.library.array_primitives import set_element
from rollick.errors import BadValueError
from rollick.kernels.rolling import FROM_NOWHERE, FROM_ROWS, FROM_STAGE, STAGED_LENGTH, STAGED_RETURN, STAGED_SOURCE


class Port:
    """A Gymnasium environment and its stage.

    Attributes:
        mask_holder: The layer of the environment that has `action_masks`, or None.
        is_monitored: Whether a wrapper reports the episodes' statistics.
    """

    def __init__(self, env: Any, plan: AgentPlan, stage: Stage, mask_holder: Any, is_monitored: bool) -> None:
        self.env = env
        self.plan = plan
        self.stage = stage
        self.mask_holder = mask_holder
        self.is_monitored = is_monitored


def step(port: Port) -> int:
    """Step with the staged action, and stage the result. Returns 1 if the episode goes on, and else 0."""
    stage = port.stage
    result = port.env.step(transfer.read_action(stage, port.plan.action))
    if not isinstance(result, (tuple, list)) or len(result) != 5 or not isinstance(result[4], dict):
        raise BadValueError("step() must return (observation, reward, terminated, truncated, info)")
    info = result[4]
    terminated = transfer.flag(result[2], "terminated")
    truncated = transfer.flag(result[3], "truncated")
    is_over = terminated or truncated
    transfer.store_result(stage, transfer.one_number(result[1], "the reward"), terminated, truncated)
    _observe(port, result[0], info, live=not is_over, may_ask=not terminated)
    transfer.store_info(stage, port.plan, info, is_for_row=True)
    if not is_over:
        return 1
    transfer.store_success(stage, info)
    _store_statistics(port, info, terminated)
    return 0


def reset(port: Port) -> int:
    """Reset without a seed, and stage the first observation. Returns 1."""
    result = port.env.reset()
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], dict):
        raise BadValueError("reset() must return (observation, info)")
    _observe(port, result[0], result[1], live=True, may_ask=True)
    return 1


def _observe(port: Port, obs: Any, info: Any, live: bool, may_ask: bool) -> None:
    if not transfer.store_observation(port.stage, port.plan, obs, info, live):
        return
    holder = port.mask_holder
    if holder is not None and may_ask:
        transfer.store_mask(port.stage, port.plan, holder.action_masks(), "action_masks()", live)
    else:
        transfer.store_missing_mask(port.stage, live)


def _store_statistics(port: Port, info: Any, terminated: bool) -> None:
    """Stage where the episode's return and length come from, as in `Recorder.outcome`."""
    numbers = port.stage.numbers
    if port.is_monitored and "episode" in info:
        set_element(numbers, STAGED_SOURCE, FROM_STAGE)
        set_element(numbers, STAGED_RETURN, float(info["episode"]["r"]))
        set_element(numbers, STAGED_LENGTH, int(info["episode"]["l"]))
    elif port.is_monitored and "lives" in info and terminated:
        set_element(numbers, STAGED_SOURCE, FROM_NOWHERE)
    else:
        set_element(numbers, STAGED_SOURCE, FROM_ROWS)
