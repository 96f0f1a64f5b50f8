"""The checks that need a GPU, and how the fused update and compiled environments scale with the cores.

Without a GPU, those checks are skipped with the reason. The exit status is 1 if a check that ran has failed.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass, field, replace

import gymnasium
import numpy as np
import torch

import rollick
from rollick.machine import usable_cores

MOST_CORES = 16


class Pixels(gymnasium.Env):
    """Random images, large enough for the convolutions that Atari's get."""

    observation_space = gymnasium.spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.image(), {}

    def step(self, action):
        return self.image(), float(action == 1), bool(self.np_random.random() < 0.1), False, {}

    def image(self):
        return self.np_random.integers(256, size=(36, 36, 1), dtype=np.uint8)


@dataclass(frozen=True)
class Case:
    """A model that is trained for `rounds` rollouts of `round_steps` steps."""

    algorithm: str
    policy: str
    env: object
    round_steps: int
    rounds: int
    settings: dict = field(default_factory=dict)

    @property
    def steps(self):
        return self.round_steps * self.rounds

    def model(self, device, **settings):
        kind = getattr(rollick, self.algorithm)
        return kind(self.policy, self.env, seed=0, device=device, backend="inline", **self.settings | settings)

    def trained(self, device, **settings):
        with self.model(device, **settings) as model:
            return model.learn(self.steps)


_REPLAY = {"learning_starts": 0, "batch_size": 32, "buffer_size": 50, "train_freq": 4}
_IMAGES = {"frame_stack": 4, "policy_kwargs": {"features_extractor_kwargs": {"features_dim": 16}}}
CASES = {
    "CNN PPO": Case("PPO", "CnnPolicy", Pixels, 16, 8, _IMAGES | {"n_steps": 16, "batch_size": 8, "n_epochs": 2}),
    "CNN C51": Case("DQN", "CnnPolicy", Pixels, 4, 32, _IMAGES | _REPLAY | {"n_atoms": 11, "noisy": True}),
    "SAC": Case("SAC", "MlpPolicy", "Pendulum-v1", 4, 32, _REPLAY | {"normalize": True}),
}
UPDATE_WAITS = {"PPO": 2, "DQN": 1, "SAC": 1}
"""PPO's first wait is for the values of the states that the rollout ended in."""


class CheckError(Exception):
    """What a check has found to be wrong."""


def require_same_weights(first, second):
    theirs = second.policy.copy_of_weights()
    for name, ours in first.policy.copy_of_weights().items():
        if not np.array_equal(ours, theirs[name]):
            raise CheckError(f"{name} differs by {np.abs(ours - theirs[name]).max():.2g}")


def equal_bits(case, device):
    require_same_weights(case.trained(device), case.trained(device))


def resume(case, device):
    class Stop(rollick.Callback):
        def __init__(self, after):
            self.after = after

        def on_update(self, update):
            return self.model.num_timesteps < self.after

    with tempfile.TemporaryDirectory() as folder:
        with case.model(device) as model:
            model.learn(case.steps, Stop(case.steps // 2), checkpoint_dir=folder)
        with case.model(device) as model:
            model.learn(case.steps, Stop(np.inf), checkpoint_dir=folder)
    require_same_weights(model, case.trained(device))


def waits(case, device):
    """Counts with torch's own detector of synchronisation, in the last of some updates."""
    library = torch.get_device_module(device.type)
    if not hasattr(library, "set_sync_debug_mode"):
        return f"skipped: torch can't count waits on {device.type}"
    with case.model(device) as model, rollick.Sampler(case.env, seed=0, backend="inline") as sampler:
        for _ in range(3):
            rollout = sampler.collect(model.policy, rollick.Steps(case.round_steps))
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                library.set_sync_debug_mode("warn")
                try:
                    model.update(rollout)
                finally:
                    library.set_sync_debug_mode("default")
    places = [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]
    if len(places) != UPDATE_WAITS[case.algorithm]:
        raise CheckError(f"an update waits {len(places)} times, at {sorted(set(places))}")
    return f"passed: {len(places)} in an update"


def graphs(case, device):
    if not hasattr(torch.get_device_module(device.type), "CUDAGraph"):
        return f"skipped: {device.type} has no CUDA graphs"
    model = case.trained(device, cuda_graphs=True)
    of_steps = model.parts.learner.engine.on_device().graphs
    of_acting = model.policy.runner.graphs
    if not all(each.is_in_use and each.n_replays for each in (of_steps, of_acting)):
        raise CheckError("acting or the gradient step wasn't captured")
    require_same_weights(model, case.trained(device))
    return f"passed: {of_steps.n_replays} steps and {of_acting.n_replays} actions were replays"


def trainer_on(device, **options):
    import lightning

    return lightning.Trainer(accelerator=device.type, devices=[device.index or 0], **options)


def lightning(case, device):
    """A model that has learnt on the CPU goes to the device, and learns on after it has come back."""
    if importlib.util.find_spec("lightning") is None:
        return "skipped: Lightning isn't installed"
    from rollick.integrations.lightning import AgentModule

    def fit(model):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer_on(device, max_epochs=-1, **quiet).fit(AgentModule(model, total_timesteps=case.steps))

    with case.model("cpu", engine="torch") as model:
        model.learn(2 * case.round_steps)
        fit(model)
        model.learn(case.round_steps)
    with case.model("cpu") as model:
        fit(model)
    require_same_weights(model, case.trained(device))


CHECKS = {"bits": equal_bits, "resume": resume, "waits": waits, "graphs": graphs, "lightning": lightning}


@dataclass(frozen=True)
class Race:
    """A workload on which Rollick aims to be `target` times as fast as SB3. Other settings are SB3's defaults."""

    algorithm: str
    policy: str
    env: str
    needs: str
    n_envs: int
    warm_up: int
    steps: int
    target: float
    settings: dict = field(default_factory=dict)


RACES = {
    "SAC HalfCheetah": Race("SAC", "MlpPolicy", "HalfCheetah-v5", "mujoco", 1, 300, 3000, 3.0),
    "CNN PPO Pong": Race(
        "PPO", "CnnPolicy", "ALE/Pong-v5", "ale_py", 8, 2048, 10_240, 2.0,
        {"n_steps": 128, "batch_size": 256, "n_epochs": 4},
    ),
}  # fmt: skip


def steps_a_second(model, race, device):
    library = torch.get_device_module(device.type)
    model.learn(race.warm_up)
    library.synchronize()
    before, started = model.num_timesteps, time.perf_counter()
    model.learn(race.steps, reset_num_timesteps=False)
    library.synchronize()
    return (model.num_timesteps - before) / (time.perf_counter() - started)


def rollick_speed(race, device, backend, cuda_graphs):
    kind = getattr(rollick, race.algorithm)
    placement = {"device": device, "backend": backend, "cuda_graphs": cuda_graphs}
    with kind(race.policy, race.env, n_envs=race.n_envs, seed=0, **placement, **race.settings) as model:
        return steps_a_second(model, race, device)


def sb3_speed(race, device, subprocesses):
    import stable_baselines3
    from stable_baselines3.common import env_util, vec_env

    options = {"n_envs": race.n_envs, "seed": 0, "vec_env_cls": vec_env.SubprocVecEnv if subprocesses else None}
    if race.env.startswith("ALE/"):
        games = env_util.make_atari_env(lambda: gymnasium.make(f"ale_py:{race.env}", frameskip=1), **options)
        env = vec_env.VecFrameStack(games, 4)
    else:
        if device.type == "mps":  # SB3 would send it float64, which it lacks
            options["wrapper_class"] = lambda env: gymnasium.wrappers.DtypeObservation(env, np.float32)
        env = env_util.make_vec_env(lambda: gymnasium.make(race.env), **options)
    try:
        model = getattr(stable_baselines3, race.algorithm)(race.policy, env, seed=0, device=device, **race.settings)
        return steps_a_second(model, race, device)
    finally:
        env.close()


def speed(race, device, repeats):
    """Each library counts with the better of running the environments in its own process, or in others."""
    for package in ("stable_baselines3", race.needs):
        if importlib.util.find_spec(package) is None:
            return f"skipped: {package} isn't installed"
    placements = [False, True] if race.n_envs > 1 else [False]
    has_graphs = hasattr(torch.get_device_module(device.type), "CUDAGraph")
    ratios = {False: [], True: []} if has_graphs else {False: []}
    theirs = []
    for _ in range(repeats):
        theirs.append(max(sb3_speed(race, device, elsewhere) for elsewhere in placements))
        for cuda_graphs, own in ratios.items():
            backends = ["process" if elsewhere else "inline" for elsewhere in placements]
            own.append(max(rollick_speed(race, device, backend, cuda_graphs) for backend in backends) / theirs[-1])
    medians = {cuda_graphs: statistics.median(own) for cuda_graphs, own in ratios.items()}
    figures = [f"{ratio:.2g}x {'with' if cuda_graphs else 'without'} graphs" for cuda_graphs, ratio in medians.items()]
    found = f"{', '.join(figures)}, where SB3 takes {two_digits(statistics.median(theirs))} steps a second"
    if max(medians.values()) < race.target:
        raise CheckError(f"short of {race.target:g}x: {found}")
    return f"passed: {found}"


def two_digits(number):
    return f"{float(f'{number:.2g}'):,.10g}"


def report(title, check, *arguments):
    """Run a check and print its outcome. Returns whether it passed, or was skipped."""
    try:
        outcome = check(*arguments) or "passed"
    except Exception as error:
        if not isinstance(error, CheckError):
            traceback.print_exc()
        print(f"{title}: FAILED: {error}", flush=True)
        return False
    print(f"{title}: {outcome}", flush=True)
    return True


def find_gpu():
    """The GPU to check, or else the reason that there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0), None
    if torch.backends.mps.is_available():
        return torch.device("mps"), None
    if not (torch.backends.cuda.is_built() or torch.backends.mps.is_built()):
        return None, f"torch {torch.__version__} is built without support for a GPU"
    return None, "torch finds no GPU"


# Scaling. Each function runs in a process that has only so many cores, and returns its work for each second.


def repeated(work, seconds):
    """`work` returns how much it did, and the seconds of that which count. Its first call is a warm-up."""
    work()
    done = spent = 0
    while spent < seconds:
        more, elapsed = work()
        done += more
        spent += elapsed
    return done / spent


def update_rate(model, n_envs, n_steps, env, seconds):
    with model, rollick.Sampler(env, n_envs, seed=0, backend="inline") as sampler:

        def work():
            rollout = sampler.collect(model.policy, rollick.Steps(n_steps))
            started = time.perf_counter()
            return model.update(rollout).gradient_steps, time.perf_counter() - started

        return repeated(work, seconds)


def ppo_update(seconds):
    settings = {"batch_size": 2048, "n_epochs": 10, "policy_kwargs": {"net_arch": [256, 256]}}
    model = rollick.PPO("MlpPolicy", "CartPole-v1", engine="fused", seed=0, **settings)
    return update_rate(model, 16, 256, "CartPole-v1", seconds)


def sac_update(seconds):
    model = rollick.SAC("MlpPolicy", "Pendulum-v1", engine="fused", seed=0, learning_starts=0, gradient_steps=32)
    return update_rate(model, 1, 32, "Pendulum-v1", seconds)


def compiled_collection(seconds):
    model = rollick.PPO("MlpPolicy", "CartPole-v1", engine="fused", seed=0)
    with model, rollick.Sampler("CartPole-v1", 1024, seed=0, compile_env=True) as sampler:

        def work():
            started = time.perf_counter()
            return sampler.collect(model.policy, rollick.Steps(32)).steps, time.perf_counter() - started

        return repeated(work, seconds)


SCALED = {
    "PPO's gradient steps (256-256, 2,048 rows)": ppo_update,
    "SAC's gradient steps (defaults)": sac_update,
    "Steps of 1,024 compiled CartPoles": compiled_collection,
}


def scaling(seconds, repeats):
    most = min(usable_cores(), MOST_CORES)
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    runs = {count: [] for count in counts}
    for _ in range(repeats):
        for count, own in runs.items():
            command = [sys.executable, __file__, "--measure", "--seconds", str(seconds)]
            variables = os.environ | {"OMP_NUM_THREADS": str(count)}
            output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
            own.append(json.loads(output.splitlines()[-1]))
    rates = {count: np.median(own, axis=0) for count, own in runs.items()}
    print(f"\nWork a second, and its ratio to that on one thread. This process may use {usable_cores()} cores.\n")
    print(f"| Threads | {' | '.join(SCALED)} |\n|{' --- |' * (1 + len(SCALED))}")
    for count, own in rates.items():
        cells = [f"{two_digits(rate)} ({rate / first:#.2g}x)" for rate, first in zip(own, rates[1], strict=True)]
        print(f"| {count} | {' | '.join(cells)} |")


def main(arguments=None):
    parts = [*CHECKS, "speed", "scaling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    parser.add_argument("--device", type=torch.device, help="the GPU; by default the first that torch finds")
    parser.add_argument("--repeats", type=int, default=3, help="how many runs a timing is the median of")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long each measurement of scaling takes")
    parser.add_argument("--tiny", action="store_true", help="only show that the parts run; timings then mean nothing")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.measure:
        print(json.dumps([measure(options.seconds) for measure in SCALED.values()]))
        return 0

    warnings.filterwarnings("ignore", "Dense networks usually train faster")
    device, reason = (options.device, None) if options.device else find_gpu()
    if device is not None:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
        print(f"On {name}, with torch {torch.__version__}")
    outcomes = []
    for part in options.only:
        if part == "scaling":
            scaling(options.seconds, options.repeats)
        elif device is None:
            print(f"{part}: skipped: {reason}")
        elif part == "speed":
            for title, race in RACES.items():
                if options.tiny:
                    short = {"n_steps": 4, "batch_size": 4} if race.settings else {"learning_starts": 0}
                    race = replace(race, n_envs=1, warm_up=4, steps=4, target=0, settings=race.settings | short)
                outcomes.append(report(f"speed, {title}", speed, race, device, options.repeats))
        else:
            for title, case in CASES.items():
                sized = replace(case, rounds=4) if options.tiny else case
                outcomes.append(report(f"{part}, {title}", CHECKS[part], sized, device))
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
