"""What no library can beat: the bare environments on all cores, and the update's arithmetic at full speed."""

import functools
import multiprocessing
import time
import timeit

import gymnasium
import numpy as np

from rollick.kernels.pointers import aligned
from rollick.kernels.product import FROM_ZERO, product
from rollick.machine import usable_cores

_SECONDS = 2.0


def _step_for_a_while(env_id, n_envs, start, rates):
    # Atari is the emulator alone: four frames a step, and no resizing.
    options = {"id": f"ale_py:{env_id}", "obs_type": "grayscale"} if env_id.startswith("ALE/") else {"id": env_id}
    envs = [gymnasium.make(**options) for _ in range(n_envs)]
    space = envs[0].action_space
    space.seed(0)
    plan = [[(env, space.sample()) for env in envs] for _ in range(64)]
    for seed, (env, action) in enumerate(plan[0]):
        env.reset(seed=seed)
        env.step(action)
    start.wait()
    steps, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < _SECONDS:
        for moves in plan:
            for env, action in moves:
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
        steps += len(plan) * n_envs
    rates.put(steps / seconds)


def bare_rate(workload):
    """Steps a second of `env.step` with actions drawn beforehand, with a process on every core."""
    context, cores = multiprocessing.get_context("spawn"), usable_cores()
    start, rates = context.Barrier(cores), context.Queue()
    args = (workload.env, max(1, workload.n_envs // cores), start, rates)
    processes = [context.Process(target=_step_for_a_while, args=args, daemon=True) for _ in range(cores)]
    for process in processes:
        process.start()
    total = sum(rates.get(timeout=120) for _ in processes)
    for process in processes:
        process.join()
    return total


def _least_seconds(work):
    return min(timeit.repeat(work, number=1, repeat=20))


@functools.cache
def matrix_rate():
    """Multiply-adds a second in float32 on all cores, by NumPy's BLAS or by Rollick's product, whichever is faster."""
    square, cores = np.ones((1536, 1536), np.float32), usable_cores()
    blas = len(square) ** 3 / _least_seconds(lambda: square @ square)
    rows, weights, out = aligned(128, 256), aligned(256, 256), aligned(128, 256)
    arguments = rows.ctypes.data, 256, 1, weights.ctypes.data, 256, 1, 0, FROM_ZERO, out.ctypes.data, 256, 128, 256, 256
    own = rows.size * len(weights) / _least_seconds(lambda: product(*arguments))
    return max(blas, own * cores)


def limit(workload):
    """In steps a second."""
    return 1 / (1 / bare_rate(workload) + workload.multiply_adds / matrix_rate())
