"""What no library can beat: the bare environments on all cores, and the update's arithmetic at full speed."""

import contextlib
import functools
import itertools
import time
import timeit

import forks
import gymnasium
import numpy as np

from rollick.kernels.pointers import aligned
from rollick.kernels.product import FROM_ZERO, product
from rollick.machine import usable_cores

_WARM_UP_SECONDS = 0.3
_SECONDS = 3.0
_ACTIONS = 1009  # a prime, so that each environment meets them all
_STEPS_BETWEEN_CLOCKS = 64
_PATIENCE = 120  # seconds


def _untrained_actions(space):
    """Actions as an untrained PPO draws them. A simulator's work depends on how it is driven."""
    random = np.random.default_rng(0)
    if isinstance(space, gymnasium.spaces.Discrete):
        return list(random.integers(space.n, size=_ACTIONS))
    return list(random.standard_normal((_ACTIONS, *space.shape)).clip(space.low, space.high).astype(space.dtype))


class _BareLoop:
    """Steps its environments in turn, with the wrappers that `gymnasium.make` gives them, and stores nothing."""

    def __init__(self, env_id, n_envs):
        options = {"id": env_id}
        if env_id.startswith("ALE/"):  # the emulator alone: four frames a step, and no resizing
            options = {"id": f"ale_py:{env_id}", "obs_type": "grayscale"}
        envs = [gymnasium.make(**options) for _ in range(n_envs)]
        for seed, env in enumerate(envs):
            env.reset(seed=seed)
        actions = _untrained_actions(envs[0].action_space)
        self._moves = zip(itertools.cycle(envs), itertools.cycle(actions))

    def rate(self, seconds):
        steps = 0
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            for env, action in itertools.islice(self._moves, _STEPS_BETWEEN_CLOCKS):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
            steps += _STEPS_BETWEEN_CLOCKS
        return steps / elapsed


def bare_rate(workload):
    """Steps a second of `env.step` with actions drawn beforehand, with a process on every core."""
    cores = usable_cores()
    make = functools.partial(_BareLoop, workload.env, max(1, workload.n_envs // cores))
    with contextlib.ExitStack() as stack:
        loops = [stack.enter_context(forks.Forked(make, _PATIENCE)) for _ in range(cores)]

        def total_rate(seconds):
            for loop in loops:
                loop.begin("rate", seconds)
            return sum(loop.answer() for loop in loops)

        total_rate(_WARM_UP_SECONDS)
        return total_rate(_SECONDS)


def _least_seconds(work):
    return min(timeit.repeat(work, number=1, repeat=20))


def matrix_rate():
    """Multiply-adds a second in float32 on all cores, by NumPy's BLAS or by Rollick's product, whichever is faster."""
    square, cores = np.ones((1536, 1536), np.float32), usable_cores()
    blas = len(square) ** 3 / _least_seconds(lambda: square @ square)
    rows, weights, out = aligned(128, 256), aligned(256, 256), aligned(128, 256)
    arguments = rows.ctypes.data, 256, 1, weights.ctypes.data, 256, 1, 0, FROM_ZERO, out.ctypes.data, 256, 128, 256, 256
    own = rows.size * len(weights) / _least_seconds(lambda: product(*arguments))
    return max(blas, own * cores)


def limit(workload, steps_a_second, multiply_adds_a_second):
    """The steps a second of training, from the results of `bare_rate` and `matrix_rate`."""
    return 1 / (1 / steps_a_second + workload.multiply_adds / multiply_adds_a_second)
