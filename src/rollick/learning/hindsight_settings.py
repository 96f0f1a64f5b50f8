"""How hindsight replay is asked for, in SB3's spelling. Settings hold it as text, which files can store."""

import dataclasses
import enum
from typing import Any

from rollick import checks
from rollick.errors import ConfigError
from rollick.settings import Settings, setting

SB3_HINDSIGHT_MODULE = "stable_baselines3.her.her_replay_buffer"
_SB3_PLAIN_BUFFERS = ("ReplayBuffer", "DictReplayBuffer", "NStepReplayBuffer")


class GoalSelectionStrategy(enum.Enum):
    """Which achieved goal of a step's episode takes the place of the goal that the step had."""

    FUTURE = "future"
    """One that this step or a later one achieved."""
    FINAL = "final"
    """The one that the last step achieved."""
    EPISODE = "episode"
    """One that any step achieved."""


def _strategy(name: str, value: object) -> str:
    if isinstance(value, enum.Enum):  # ours or SB3's
        value = value.name
    if isinstance(value, str):
        value = value.lower()
    strategy: str = checks.one_of(*(strategy.value for strategy in GoalSelectionStrategy))(name, value)
    return strategy


@dataclasses.dataclass(kw_only=True)
class HerReplayBuffer(Settings):
    """Hindsight replay (Andrychowicz et al., 2017): pass this class as an off-policy model's `replay_buffer_class`.

    Most drawn rows then get a goal that their episode achieved, and the reward that the environment's `compute_reward`
    gives for it. The attributes are the keys that `replay_buffer_kwargs` takes.
    """

    n_sampled_goal: int = setting(4, checks.whole(0), "How many rows get a new goal for each that keeps its own.")
    goal_selection_strategy: str = setting("future", _strategy, "'future', 'final' or 'episode'.")
    copy_info_dict: bool = setting(False, checks.flag, "Give compute_reward the model's info_keys of each step.")


def check_buffer_class(name: str, value: object) -> str | None:
    """The check of `replay_buffer_class`. It gives "HerReplayBuffer", or None for the ordinary buffer."""
    module = getattr(value, "__module__", None) if isinstance(value, type) else None
    class_name = getattr(value, "__name__", None)
    if value is None or (module == "stable_baselines3.common.buffers" and class_name in _SB3_PLAIN_BUFFERS):
        return None
    is_its_name = isinstance(value, str) and value == HerReplayBuffer.__name__
    if value is HerReplayBuffer or is_its_name or module == SB3_HINDSIGHT_MODULE:
        return HerReplayBuffer.__name__
    raise ConfigError(
        f"{name}={value!r:.80} is not valid: there is one buffer, which has all options and calls no other class's "
        "methods. Give HerReplayBuffer itself for hindsight replay, or leave it out."
    )


def check_buffer_kwargs(name: str, value: object) -> dict[str, Any] | None:
    """The check of `replay_buffer_kwargs`. It gives the options as plain values, or None if there are none."""
    given = dict(checks.mapping(name, value))
    if given.pop("handle_timeout_termination", True) is not True:
        raise ConfigError(
            f"{name} has handle_timeout_termination off, but a time limit is never taken for a termination. Leave it "
            "out, or have the environment report terminated=True there."
        )
    options = HerReplayBuffer.parse(given, name)
    return {key: getattr(options, key) for key in given} or None
