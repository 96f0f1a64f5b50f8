"""Fill a replay buffer with real Atari frames, stacked by a view, and scale its resident memory to a million.

python benchmarks/replay_memory.py [FRAMES]
"""

import sys

import psutil

from rollick import ReplayBuffer, Sampler, Steps, View

GAME, N_ENVS, ROLLOUT = "ALE/Breakout-v5", 4, 50
LIMIT_GB = 7.5


def main(frames=100_000):
    views, process = {"stack": View("obs", "-3:0")}, psutil.Process()
    with Sampler(GAME, N_ENVS, backend="inline", seed=0, views=views) as sampler:

        def at_random(batch):
            return (batch.uniform(1)[:, 0] * sampler.action_space.n).astype(int)

        def filled(rows):
            buffer, ends = ReplayBuffer(rows, views=views, seed=0), 0
            while len(buffer) < rows // N_ENVS * N_ENVS:
                rollout = sampler.collect(at_random, Steps(ROLLOUT))
                buffer.add(rollout)
                ends += sum(int((own["terminated"] | own["truncated"]).sum()) for own in rollout)
            return buffer, ends, buffer.sample(32)["next_stack"].shape[1:]

        filled(N_ENVS * ROLLOUT)  # the game and the kernels take their memory once, whatever the buffer's size
        before = process.memory_info().rss
        buffer, ends, shape = filled(frames)
        taken = process.memory_info().rss - before
    per_million = taken / len(buffer) * 1e6 / 1e9
    print(f"{len(buffer):,} frames of {GAME}, drawn as {shape}, with {ends:,} final ones, take {taken / 1e6:.1f} MB.")
    print(f"A million take {per_million:.2f} GB (limit {LIMIT_GB}).")
    return int(per_million > LIMIT_GB)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
