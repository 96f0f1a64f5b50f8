"""Ray and asynchronous training, on a cluster of two nodes on loopback.

python benchmarks/distributed.py [scaling] [uneven] [cheetah] [lag] [messages]
"""

import functools
import os
import statistics
import sys
import time

import cloudpickle
import gymnasium

import rollick
from rollick import PPO, Sampler, Steps
from rollick.sampling.backends.ray import private_nodes

# Ray reads these when it is imported. Without cluster support, it listens on loopback only.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", RAY_worker_niceness="0")

CHEETAH = {"n_envs": 16, "n_workers": 2, "n_steps": 256, "batch_size": 512, "n_epochs": 4}


class Sleepy(gymnasium.Wrapper):
    def __init__(self, seconds):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


def rate(work):
    started = time.perf_counter()
    return work() / (time.perf_counter() - started)


def compare(title, first, second, repeats=5):
    """Time two functions that return their steps in turn, after a call of each to warm up."""
    first(), second()
    pairs = [(rate(first), rate(second)) for _ in range(repeats)]
    ratios = sorted(a / b for a, b in pairs)
    a, b = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"{title}: {a:,.0f} against {b:,.0f} steps/s, {spread}", flush=True)


def scaling():
    env = functools.partial(Sleepy, 0.005)
    with (
        PPO("MlpPolicy", env) as model,
        Sampler(env, 8, backend="ray", n_workers=8) as many,
        Sampler(env, backend="ray") as one,
    ):
        collect = [lambda sampler=sampler: sampler.collect(model.policy, Steps(128)).steps for sampler in (many, one)]
        compare("8 workers against 1, at 5 ms a step", *collect)


class Trained(rollick.Callback):
    """Counts the rows that are learnt from, and ends the run on the last of them, so that no dropped one counts."""

    def __init__(self, wanted):
        self.wanted, self.rows = wanted, 0

    def on_rollout_end(self, rollout):
        self.rows += sum(map(len, rollout))
        return self.rows < self.wanted


def uneven():
    envs = [functools.partial(Sleepy, 0.001 * 10 ** (worker / 3)) for worker in range(4)]  # 1 ms to 10 ms
    make = functools.partial(PPO, "MlpPolicy", envs, backend="ray", n_workers=4, n_steps=32, n_epochs=4)

    def train(model):
        model.learn(10**9, counter := Trained(1536))
        return counter.rows

    with make(max_staleness=4) as lagging, make() as waiting:
        compare(
            "asynchronous against synchronous, 1 to 10 ms a step", lambda: train(lagging), lambda: train(waiting), 3
        )
        print(
            {
                name: round(value, 3)
                for name, value in lagging.logger.name_to_value.items()
                if "lag" in name or "dropped" in name or "trace" in name
            }
        )


def cheetah():
    make = functools.partial(PPO, "MlpPolicy", "HalfCheetah-v5", **CHEETAH)
    with make(backend="ray") as spread, make(backend="process") as local:
        compare(
            "PPO on HalfCheetah, Ray against processes",
            *(lambda m=m: m.learn(32_768).num_timesteps for m in (spread, local)),
        )


class Solved(rollick.Callback):
    """Stops when the mean return of the last 100 training episodes reaches the environment's threshold."""

    def __init__(self, threshold):
        self.threshold, self.lags = threshold, []

    def on_update(self, update):
        self.lags.append(update.metrics.get("train/policy_lag", 0))
        returns = [episode["r"] for episode in self.model.ep_info_buffer]
        return len(returns) < 100 or statistics.mean(returns) < self.threshold


def lag(seeds=(0, 1, 2)):
    runs = {
        "CartPole-v1": (475, {"n_envs": 8, "n_steps": 256}),
        "LunarLander-v3": (200, {"n_envs": 16, "n_steps": 256, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}),
    }
    for env, (threshold, settings) in runs.items():
        for mode in ({"backend": "inline"}, {"backend": "ray", "n_workers": 2, "max_staleness": 2}):
            needed, lags = [], []
            for seed in seeds:
                with PPO("MlpPolicy", env, seed=seed, **settings, **mode) as model:
                    model.learn(3_000_000, [solved := Solved(threshold), Dawdler()])
                needed.append(model.num_timesteps)
                lags += solved.lags
            print(f"{env}, mean lag {statistics.mean(lags):.2f}: solved after {needed} steps", flush=True)


class Dawdler(rollick.Callback):
    """Lets the workers get as far ahead as they may, so that the lag is the full `max_staleness`."""

    def on_update(self, update):
        feed, model = self.model.parts.run.collector, self.model
        wanted = model.max_staleness * model.n_envs
        while feed and feed._error is None and sum(piece.envs for piece in feed._fresh) < wanted:
            time.sleep(0.002)


def messages():
    """What one bound of one worker sends, and the learner's own time for it."""
    for policy, env, settings in (
        ("MlpPolicy", "HalfCheetah-v5", {"n_envs": 8, "n_steps": 256, "batch_size": 512, "n_epochs": 4}),
        ("CnnPolicy", "ALE/Pong-v5", {"n_envs": 8, "n_steps": 128, "batch_size": 256, "n_epochs": 4}),
    ):
        with PPO(policy, env, backend="ray", n_workers=1, **settings) as model:
            sampler = model.learn(1).parts.environments.sampler
            backend, sizes, take = sampler.storage.backend, [], sampler.storage.backend._take
            backend._take = lambda answer, slabs, sizes=sizes, take=take: (
                sizes.append(len(answer)) or take(answer, slabs)
            )
            order, weights = (
                len(cloudpickle.dumps([t.tail() for t in sampler.storage.tables])),
                len(backend._packed[0]),
            )
            started, busy = time.perf_counter(), time.process_time()
            rollouts = [
                sampler.collect_with(sampler.actor_set.actors, model.parts.source.bound(), keep=False) for _ in range(3)
            ]
            wall, busy = (time.perf_counter() - started) / 3, (time.process_time() - busy) / 3
            learning = 1 / rate(lambda model=model, rollouts=rollouts: bool(model.update(rollouts[-1])))
        print(f"{env}: weights {weights:,} bytes, order {order:,}, piece {sizes[-1]:,} for {rollouts[-1].steps:,} rows")
        print(f"  seconds: worker {wall:.4f}, learner's exchange {busy:.4f}, learner's update {learning:.4f}")


if __name__ == "__main__":
    import ray
    from ray.cluster_utils import Cluster

    parts = {part.__name__: part for part in (scaling, uneven, cheetah, lag, messages)}
    chosen = [parts[name] for name in sys.argv[1:] or parts]
    with private_nodes():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 5, "include_dashboard": False})
    try:
        cluster.add_node(num_cpus=5)
        ray.init(cluster.address, log_to_driver=False)
        for part in chosen:
            part()
    finally:
        ray.shutdown()
        cluster.shutdown()
