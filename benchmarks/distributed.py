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
from rollick.sampling.backends.packing import Packer
from rollick.sampling.backends.ray import private_nodes

# Ray reads these when it is imported. Without cluster support, it listens on loopback only.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", RAY_worker_niceness="0")

CHEETAH = {"n_envs": 16, "n_workers": 2, "n_steps": 256, "batch_size": 512, "n_epochs": 4}


class Sleepy(gymnasium.Wrapper):
    """CartPole whose step first waits for so many seconds."""

    def __init__(self, seconds):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


def rate(work):
    """The steps per second of a function that returns its steps."""
    started = time.perf_counter()
    return work() / (time.perf_counter() - started)


def compare(title, first, second, repeats=5):
    """Time two functions that return their steps in turn, after a call of each to warm up."""
    first()
    second()
    pairs = [(rate(first), rate(second)) for _ in range(repeats)]
    ratios = sorted(of_first / of_second for of_first, of_second in pairs)
    first_rate, second_rate = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"{title}: {first_rate:,.0f} against {second_rate:,.0f} steps/s, {spread}", flush=True)


def scaling():
    """Collection by eight Ray workers against that by one, on environments that wait."""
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
        self.wanted = wanted
        self.rows = 0

    def on_rollout_end(self, rollout):
        self.rows += sum(map(len, rollout))
        return self.rows < self.wanted


def uneven():
    """Asynchronous against synchronous training, with workers of very different speeds."""
    envs = [functools.partial(Sleepy, 0.001 * 10 ** (worker / 3)) for worker in range(4)]  # 1 ms to 10 ms
    make = functools.partial(PPO, "MlpPolicy", envs, backend="ray", n_workers=4, n_steps=32, n_epochs=4)

    def train(model):
        counter = Trained(1536)
        model.learn(10**9, counter)
        return counter.rows

    with make(max_staleness=4) as lagging, make() as waiting:
        title = "asynchronous against synchronous, 1 to 10 ms a step"
        compare(title, lambda: train(lagging), lambda: train(waiting), repeats=3)
        logged = lagging.logger.name_to_value
        names = [name for name in logged if "lag" in name or "dropped" in name or "trace" in name]
        print({name: round(logged[name], 3) for name in names})


def cheetah():
    """Training on Ray against training on processes."""
    make = functools.partial(PPO, "MlpPolicy", "HalfCheetah-v5", **CHEETAH)
    with make(backend="ray") as spread, make(backend="process") as local:
        compare(
            "PPO on HalfCheetah, Ray against processes",
            lambda: spread.learn(32_768).num_timesteps,
            lambda: local.learn(32_768).num_timesteps,
        )


class Solved(rollick.Callback):
    """Stops when the mean return of the last 100 training episodes reaches the environment's threshold."""

    def __init__(self, threshold):
        self.threshold = threshold
        self.lags = []

    def on_update(self, update):
        self.lags.append(update.metrics.get("train/policy_lag", 0))
        returns = [episode["r"] for episode in self.model.ep_info_buffer]
        return len(returns) < 100 or statistics.mean(returns) < self.threshold


def lag(seeds=(0, 1, 2)):
    """The steps that PPO needs to solve an environment, without a lag and with one of two versions."""
    runs = {
        "CartPole-v1": (475, {"n_envs": 8, "n_steps": 256}),
        "LunarLander-v3": (200, {"n_envs": 16, "n_steps": 256, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}),
    }
    for env, (threshold, settings) in runs.items():
        for mode in ({"backend": "inline"}, {"backend": "ray", "n_workers": 2, "max_staleness": 2}):
            needed = []
            lags = []
            for seed in seeds:
                solved = Solved(threshold)
                with PPO("MlpPolicy", env, seed=seed, **settings, **mode) as model:
                    model.learn(3_000_000, [solved, Dawdler()])
                needed.append(model.num_timesteps)
                lags += solved.lags
            print(f"{env}, mean lag {statistics.mean(lags):.2f}: solved after {needed} steps", flush=True)


class Dawdler(rollick.Callback):
    """Lets the workers get as far ahead as they may, so that the lag is the full `max_staleness`."""

    def on_update(self, update):
        collector = self.model.parts.run.collector
        wanted = self.model.max_staleness * self.model.n_envs
        while collector and not collector.has_failed and collector.waiting_envs < wanted:
            time.sleep(0.002)


def messages():
    """What one bound of one worker sends, and the learner's own time for it."""
    measure_messages("MlpPolicy", "HalfCheetah-v5", n_envs=8, n_steps=256, batch_size=512, n_epochs=4)
    measure_messages("CnnPolicy", "ALE/Pong-v5", n_envs=8, n_steps=128, batch_size=256, n_epochs=4)


def measure_messages(policy, env, repeats=3, **settings):
    """Print the sizes of one worker's messages, and the seconds of each side."""
    with PPO(policy, env, backend="ray", n_workers=1, **settings) as model:
        sampler = model.learn(1).parts.environments.sampler
        backend = sampler.storage.backend
        take_answer = backend.take_answer
        answer_sizes = []

        def measuring(answer, tables):
            answer_sizes.append(len(answer))
            return take_answer(answer, tables)

        backend.take_answer = measuring
        order_size = len(cloudpickle.dumps([table.tail() for table in sampler.storage.tables]))
        weights_size = len(Packer().pack(sampler.worker_actor_set))
        wall_started = time.perf_counter()
        busy_started = time.process_time()
        for _ in range(repeats):
            rollout = sampler.collect_with(sampler.actor_set.actors, model.parts.source.bound(), keep=False)
        wall = (time.perf_counter() - wall_started) / repeats
        busy = (time.process_time() - busy_started) / repeats
        learning_started = time.perf_counter()
        model.update(rollout)
        learning = time.perf_counter() - learning_started
    sizes = f"weights {weights_size:,} bytes, order {order_size:,}, piece {answer_sizes[-1]:,}"
    print(f"{env}: {sizes} for {rollout.steps:,} rows")
    print(f"  seconds: worker {wall:.4f}, learner's exchange {busy:.4f}, learner's update {learning:.4f}")


if __name__ == "__main__":
    import ray
    from ray.cluster_utils import Cluster

    parts = {part.__name__: part for part in (scaling, uneven, cheetah, lag, messages)}
    chosen = [parts[name] for name in sys.argv[1:] or parts]
    with private_nodes():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 5, "include_dashboard": False})
    try:
        with private_nodes():
            cluster.add_node(num_cpus=5)
            ray.init(cluster.address, log_to_driver=False)
        for part in chosen:
            part()
    finally:
        ray.shutdown()
        cluster.shutdown()
