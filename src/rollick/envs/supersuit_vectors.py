"""SuperSuit's batched environments, which follow neither Gymnasium's interface nor SB3's in full."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rollick.envs.source import batch_size
from rollick.envs.vectors import (
    Info,
    Infos,
    Sb3Vector,
    Vector,
    batch_seed,
    last_of_shared,
    supersuit_adapter_in,
    supersuit_reset_info,
    unpack_batch_step,
)
from rollick.errors import BadValueError
from rollick.spaces.actions import ActionSpec
from rollick.spaces.tree import Array


class SuperSuitVector(Vector):
    """One of SuperSuit's environments, with `base_class="gymnasium"`. Its members are the agents of parallel games.

    Despite that base, it has the spaces of one member, and resets as an SB3 `VecEnv` does.
    """

    mode = AutoresetMode.SAME_STEP
    has_mask_method = False
    monitored = False

    def __init__(self, env: Any) -> None:
        self.env = env
        self.size = batch_size(env)
        self.observation_space = env.observation_space
        self.action_space = env.action_space

    def reset(self, seed: int | None, only: Array | None = None) -> tuple[Any, Infos]:
        obs, infos = self.env.reset(seed=None if seed is None else batch_seed(seed))
        return obs, lambda i: supersuit_reset_info(self.env.unwrapped, infos, i)

    def step(self, spec: ActionSpec, actions: Sequence[Array]) -> tuple[Any, Any, Any, Any, Infos]:
        return unpack_batch_step(self.env.step(spec.tree.nest(spec.clip(actions))), self.size)

    def ending(self, i: int, info: Info) -> tuple[Any, Info, Info]:
        return _supersuit_ending(info)

    def masks(self) -> Sequence[Any]:
        raise NotImplementedError


def _supersuit_ending(info: Info) -> tuple[Any, Info, Info]:
    """`Vector.ending` for SuperSuit, which resets a game only once it is over for all agents."""
    if "terminal_observation" not in info:
        raise BadValueError(
            "an agent's episode ended while its game went on. Give Rollick the PettingZoo environment itself, or wrap "
            "that in supersuit.black_death_v3"
        )
    return info["terminal_observation"], last_of_shared(info), info


class _SuperSuitTap:
    """Stands between SuperSuit's adapter for SB3 and its environment. The adapter passes on neither seeds nor flags.

    Attributes:
        seed: That of the next reset.
        timed_out: For each member, whether the latest step truncated its episode and didn't terminate it.
    """

    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter
        self._env = adapter.venv
        self.seed: int | None = None
        self.timed_out = np.zeros(batch_size(adapter), bool)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Take the environment's place for the length of one call. The adapter stays the user's."""
        self._adapter.venv = self
        try:
            yield
        finally:
            self._adapter.venv = self._env

    def reset(self) -> Any:
        """Reset the environment, from `seed` if there is one."""
        seed = self.seed
        self.seed = None
        return self._env.reset(seed=seed)

    def step_wait(self) -> Any:
        """Finish the environment's step, and note its flags."""
        result = self._env.step_wait()
        _, _, terminated, truncated, _ = result
        self.timed_out = np.logical_and(truncated, np.logical_not(terminated))
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


class SuperSuitSb3Vector(Sb3Vector):
    """One of SuperSuit's environments with `base_class="stable_baselines3"`, under any of SB3's wrappers."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._tap = _SuperSuitTap(supersuit_adapter_in(env))

    def reset(self, seed: int | None, only: Array | None = None) -> tuple[Any, Infos]:
        with self._tap.in_place():
            return super().reset(seed, only)

    def _seed_next_reset(self, seed: int) -> None:
        self._tap.seed = seed

    def _call_step(self, spec: ActionSpec, actions: Sequence[Array]) -> object:
        with self._tap.in_place():
            return self.env.step(spec.tree.nest(spec.clip(actions)))

    def _timed_out(self, infos: Sequence[Info]) -> Array:
        return self._tap.timed_out

    def ending(self, i: int, info: Info) -> tuple[Any, Info, Info]:
        return _supersuit_ending(info)
