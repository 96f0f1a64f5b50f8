"""Off-policy training under SB3's `VecNormalize`, whose statistics change while rows wait in the replay buffer.

As in SB3, the buffer stores raw observations and rewards, and each draw is normalised by the latest statistics.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollick.errors import ConfigError
from rollick.experience.table import Table, columns_of
from rollick.kernels import replay
from rollick.learning.batches import ReplayBatch
from rollick.learning.settings import ModelSettings
from rollick.networks.batches import PolicyBatch
from rollick.networks.devices import to_tensor
from rollick.networks.policy import Policy
from rollick.spaces.tree import Array


class _RawStep(NamedTuple):
    """One step of all environments, as the wrapper was given it. `last_obs` has those whose episode ended."""

    obs: Any
    reward: Array
    last_obs: dict[int, Any]


class _Scale(NamedTuple):
    """The statistics of one leaf of the observation. Programs read these very tensors, so they change in place."""

    mean: Tensor
    std: Tensor
    limit: Tensor


class VecNormalizeReplay:
    """The `OutsideNormaliser` for a `VecNormalize` that is the outermost wrapper of `env`."""

    def __init__(self, env: object, wrapper: Any, settings: ModelSettings, policy: Policy) -> None:
        remedy = "Or leave that wrapper out, and make the model with normalize=True."
        if wrapper is not env:
            raise ConfigError(
                f"Off-policy, a VecNormalize in training must be the outermost wrapper. Move it. {remedy}"
            )
        for name in ("normalize", "views"):
            if getattr(settings, name):
                raise ConfigError(f"Off-policy, {name} can't be used under a VecNormalize. Leave it out. {remedy}")
        self.wrapper: Any = wrapper
        self._tree = policy.space_spec.obs
        self._steps: list[_RawStep] = []
        zeros = functools.partial(torch.zeros, device=policy.device)
        self._scales = {
            index: _Scale(mean=zeros(leaf.shape), std=zeros(leaf.shape) + 1, limit=zeros(()) + math.inf)
            for index, leaf in enumerate(self._tree.leaves)
            if leaf.dtype.kind == "f"
        }

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """A context in which every step is noted as the wrapper receives it."""
        inner = self.wrapper.venv  # the wrapper itself must stay fit for pickling, which its `save` does
        step_wait = inner.step_wait
        earlier = vars(inner).get("step_wait")

        def noted_step_wait() -> Any:
            obs_before = self.wrapper.get_original_obs()
            obs, reward, done, infos = step_wait()
            last_obs = {int(env): copy.deepcopy(infos[env].get("terminal_observation")) for env in np.flatnonzero(done)}
            self._steps.append(_RawStep(obs_before, np.array(reward), last_obs))
            return obs, reward, done, infos

        inner.step_wait = noted_step_wait
        try:
            yield
        finally:
            self._steps = []
            if earlier is None:
                del inner.step_wait
            else:
                inner.step_wait = earlier

    def raw_copy(self, table: Table) -> Table:
        """A copy of the latest rollout's table, with the observations and rewards from before normalisation."""
        raw = table.copy()
        n_steps = int(raw.cursors.max()) - raw.history
        steps = self._steps[len(self._steps) - n_steps :]  # a callback may have made earlier ones, between two rollouts
        self._steps = []
        if len(steps) != n_steps or raw.cursors.min() != raw.cursors.max():
            raise _out_of_step()
        waiting_rows = raw.waiting_rows()
        final_leaves = columns_of(raw.finals, raw.layout, "obs")
        for rows, step in zip(waiting_rows + np.arange(-n_steps, 0)[:, None], steps, strict=True):
            if np.flatnonzero(raw["terminated"][rows] | raw["truncated"][rows]).tolist() != list(step.last_obs):
                raise _out_of_step()
            self._write(raw.leaves("obs"), rows, step.obs)
            raw["reward"][rows] = step.reward
            for env, last_obs in step.last_obs.items():
                self._write(final_leaves, raw["_final"][rows[env]], last_obs)
        self._write(raw.leaves("obs"), waiting_rows, self.wrapper.get_original_obs())
        return raw

    def _write(self, leaves: list[Array], rows: Array, obs: object) -> None:
        for leaf, values in zip(leaves, self._tree.pick(obs, "obs"), strict=True):
            leaf[rows] = values

    def take_statistics(self, terms: Array) -> None:
        """Have `make_batch`, and the reward terms of a draw, follow the wrapper's present statistics."""
        wrapper = self.wrapper
        for index, scale in self._scales.items():
            statistics = self._statistics_of(index)
            if statistics is None:
                scale.mean.fill_(0)
                scale.std.fill_(1)
                scale.limit.fill_(math.inf)
            else:
                scale.mean.copy_(to_tensor(np.array(statistics.mean, np.float32), scale.mean.device))
                std = np.sqrt(statistics.var + wrapper.epsilon)
                scale.std.copy_(to_tensor(np.array(std, np.float32), scale.std.device))
                scale.limit.fill_(wrapper.clip_obs)
        if wrapper.norm_reward:
            terms[replay.REWARD_FACTOR] = 1 / math.sqrt(wrapper.ret_rms.var + wrapper.epsilon)
            terms[replay.REWARD_LIMIT] = wrapper.clip_reward
        else:
            terms[replay.REWARD_FACTOR] = 1
            terms[replay.REWARD_LIMIT] = math.inf

    def _statistics_of(self, index: int) -> Any:
        """The wrapper's running mean and variance of one leaf, or None if it leaves that as it is."""
        if not self.wrapper.norm_obs:
            return None
        statistics = self.wrapper.obs_rms
        if isinstance(statistics, dict):
            return statistics.get(self._tree.leaves[index].path[0])
        return statistics

    def normalise(self, batch: ReplayBatch) -> None:
        """Normalise all observations of a batch of raw rows."""
        self._normalise(batch)
        self._normalise(batch.next)
        if batch.unroll is not None:
            self._normalise(batch.unroll.steps)

    def _normalise(self, batch: PolicyBatch) -> None:
        """Normalise the observation, and any stack of frames."""
        names = ["obs", "frames"] if "frames" in batch else ["obs"]
        for name in names:
            leaves = self._tree.pick(batch[name], name)
            for index, scale in self._scales.items():
                leaves[index] = ((leaves[index].float() - scale.mean) / scale.std).clamp(-scale.limit, scale.limit)
            batch[name] = self._tree.nest(leaves)


def _out_of_step() -> ConfigError:
    return ConfigError(
        "The VecNormalize was stepped by other code in the middle of a rollout, so its raw values can't be matched to "
        "the rows. Give callbacks an environment of their own."
    )
