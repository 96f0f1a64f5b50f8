"""One measurement in a process of its own: `python trials.py REQUEST`, with JSON in and out.

A peer's environment runs this file too, so every library is imported where it is used.
"""

import json
import os
import subprocess
import sys
import time
import tracemalloc
from dataclasses import asdict

from workloads import Workload

_RESULT = "result: "
_LONG_RUN = 1_000_000
_PPO_DEFAULTS = {"n_steps": 2048, "batch_size": 64, "n_epochs": 10}


def run(trial, workload, python=sys.executable, variables=None, **options):
    """Call the function named `trial` in a fresh interpreter, with `variables` added to its environment.

    The result gains that process's whole duration.
    """
    request = json.dumps([trial, asdict(workload), options])
    environment = os.environ | (variables or {})
    started = time.perf_counter()
    done = subprocess.run([python, __file__, request], capture_output=True, text=True, env=environment)
    seconds = time.perf_counter() - started
    if done.returncode:
        raise SystemExit(f"{trial} failed on {workload.title!r} with {options}:\n{done.stdout}{done.stderr}")
    answer = next(line for line in done.stdout.splitlines() if line.startswith(_RESULT))
    return json.loads(answer.removeprefix(_RESULT)) | {"process_seconds": seconds}


def _timed(w, work, counters):
    """`counters` gives the environment steps and the gradient steps so far, once any work under way is done."""
    before, started = counters(), time.perf_counter()
    work()
    steps, updates = (now - then for now, then in zip(counters(), before, strict=True))
    seconds = time.perf_counter() - started
    assert steps == w.steps, f"{steps} steps were taken, and not {w.steps}"
    return {"rate": steps / seconds, "updates": updates}


def _resolved(value):
    """Settings, with the classes and schedules that they name."""
    match value:
        case {"$class": name}:
            import custom

            return custom.CLASSES[name]
        case {"$linear": start}:
            return lambda remaining: start * remaining
        case dict():
            return {key: _resolved(inner) for key, inner in value.items()}
    return value


def _rollick_model(w, **settings):
    import rollick

    kind = _resolved({"$class": w.subclass}) if w.subclass else getattr(rollick, w.algorithm)
    return kind(w.policy, w.env, n_envs=w.n_envs, seed=0, **_resolved(w.settings) | settings)


def _begin_long_run(model, steps, total_steps=_LONG_RUN):
    """Take the first steps of a long run, so that backend="auto" chooses as it would for one."""
    import rollick

    class Stop(rollick.Callback):
        def on_update(self, update):
            return self.model.num_timesteps < steps

    model.learn(total_steps, Stop())


def rollick(w, **settings):
    with _rollick_model(w, **settings) as model:
        _begin_long_run(model, w.warm_up)
        return _timed(
            w, lambda: model.learn(w.steps, reset_num_timesteps=False), lambda: (model.num_timesteps, model.num_updates)
        ) | {"setup": f"{model.engine} engine, {model.backend}"}


def torch_engine(w, threads):
    import torch

    torch.set_num_threads(threads)
    return rollick(w, engine="torch")


def _vector_env(w, subprocesses):
    import gymnasium
    from stable_baselines3.common import env_util, vec_env

    options = {"n_envs": w.n_envs, "seed": 0}
    if subprocesses:  # forked, since dozens of fresh interpreters would each import torch
        options |= {"vec_env_cls": vec_env.SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    if not w.env.startswith("ALE/"):
        return env_util.make_vec_env(lambda: gymnasium.make(w.env), **options)
    games = env_util.make_atari_env(lambda: gymnasium.make(f"ale_py:{w.env}", frameskip=1), **options)
    return vec_env.VecFrameStack(games, 4)


def _sb3_model(w, threads=1, subprocesses=False):
    import counterparts
    import torch

    env = _vector_env(w, subprocesses)
    torch.set_num_threads(threads)
    return counterparts.sb3_model(w.algorithm, w.policy, env, 0, _resolved(w.settings))


def _learn_like_sb3(w, model, updates):
    model.learn(w.warm_up)
    result = _timed(
        w, lambda: model.learn(w.steps, reset_num_timesteps=False), lambda: (model.num_timesteps, updates())
    )
    model.env.close()
    return result


def _optimiser_steps(model):
    optimiser = (getattr(model.policy, "critic", None) or model.policy).optimizer
    return int(next(iter(optimiser.state.values()))["step"])


def sb3_gradient_steps(w, model):
    """The gradient steps of an SB3 model so far, counted as Rollick's `num_updates` is."""
    if w.algorithm == "ARS":  # it has no optimiser
        return model._n_updates
    if w.algorithm == "TRPO":  # its optimiser steps only the critic, and `_n_updates` counts the actor's steps
        return _optimiser_steps(model) + model._n_updates
    return _optimiser_steps(model)


def sb3(w, threads, subprocesses):
    model = _sb3_model(w, threads, subprocesses)
    return _learn_like_sb3(w, model, lambda: sb3_gradient_steps(w, model))


def sbx(w, subprocesses):
    env = _vector_env(w, subprocesses)  # before JAX starts its threads
    import sbx

    model = getattr(sbx, w.algorithm)(w.policy, env, seed=0, **w.settings)
    state = "vf_state" if w.algorithm == "PPO" else "qf_state"
    return _learn_like_sb3(w, model, lambda: int(getattr(model.policy, state).step))


def rltools(w, threads):
    """RLtools has no counters to read. Its gradient steps follow from the settings that it is compiled with."""
    os.environ |= {"MKL_NUM_THREADS": str(threads), "RL_TOOLS_FORCE_MKL": "1"}
    import gymnasium
    import rltools

    def make():
        env = gymnasium.make(w.env)
        env.reset(seed=0)
        # It insists on these bounds. A wrapper that rescaled the actions would cost it time.
        env.action_space = gymnasium.spaces.Box(-1, 1, env.action_space.shape)
        return env

    name = f"{w.env.partition('-')[0]}_{w.n_envs}"
    common = {"interface_name": name, "enable_evaluation": False, "N_ENVIRONMENTS": w.n_envs, "OPTIMIZER_ALPHA": 3e-4}
    if w.algorithm == "PPO":
        s = _PPO_DEFAULTS | w.settings
        steps_per_call = w.n_envs * s["n_steps"]
        updates_per_call = s["n_epochs"] * steps_per_call // s["batch_size"]
        module = rltools.PPO(
            make, **common, ON_POLICY_RUNNER_STEPS_PER_ENV=s["n_steps"], BATCH_SIZE=s["batch_size"],
            N_EPOCHS=s["n_epochs"], ACTOR_ACTIVATION_FUNCTION="TANH", CRITIC_ACTIVATION_FUNCTION="TANH",
            INITIAL_ACTION_STD=1.0, ACTION_ENTROPY_COEFFICIENT=0.0, TOTAL_STEP_LIMIT=100 * _LONG_RUN,
        )  # fmt: skip
    else:
        steps_per_call = updates_per_call = 1
        module = rltools.SAC(
            make, **common, ACTOR_BATCH_SIZE=256, CRITIC_BATCH_SIZE=256, ACTOR_HIDDEN_DIM=256, CRITIC_HIDDEN_DIM=256,
            N_WARMUP_STEPS=256, ALPHA=1.0, STEP_LIMIT=_LONG_RUN,
        )  # fmt: skip
    state, calls = module.State(0), 0

    def learn(steps):
        nonlocal calls
        for _ in range(steps // steps_per_call):
            assert not state.step(), "RLtools stopped early"
            calls += 1

    learn(w.warm_up)
    return _timed(w, lambda: learn(w.steps), lambda: (calls * steps_per_call, calls * updates_per_call))


def rejax(w, older_runtime, one_thread):
    """Rejax's PPO on gymnax's copy of the environment. The timed steps are one compiled call, with no evaluation."""
    flags = ["--xla_cpu_use_thunk_runtime=false"] * older_runtime + ["--xla_cpu_multi_thread_eigen=false"] * one_thread
    os.environ["XLA_FLAGS"] = " ".join(flags)
    import jax
    import rejax

    s = _PPO_DEFAULTS | w.settings
    steps_per_round = w.n_envs * s["n_steps"]
    ppo = rejax.PPO.create(
        env=w.env, num_envs=w.n_envs, num_steps=s["n_steps"], num_minibatches=steps_per_round // s["batch_size"],
        num_epochs=s["n_epochs"], ent_coef=0.0, max_grad_norm=0.5, agent_kwargs={"activation": "tanh"},
    )  # fmt: skip

    def rounds(state):
        return jax.lax.fori_loop(0, w.steps // steps_per_round, lambda _, state: ppo.train_iteration(state), state)

    state = jax.jit(ppo.init_state)(jax.random.PRNGKey(0))
    state = jax.jit(ppo.train_iteration)(state)
    compiled = jax.jit(rounds).lower(state).compile()

    def learn():
        nonlocal state
        state = jax.block_until_ready(compiled(state))

    return _timed(w, learn, lambda: (int(state.global_step), int(state.critic_ts.step)))


def collection(w):
    """PPO's untrained policy on a sampler, with no update."""
    import rollick

    bound, steps = rollick.Steps(w.settings["n_steps"]), 0
    with _rollick_model(w) as model, rollick.Sampler(w.env, w.n_envs, seed=0) as sampler:

        def collect(total):
            nonlocal steps
            while steps < total:
                steps += sampler.collect(model.policy, bound).steps

        collect(w.warm_up)
        return _timed(w, lambda: collect(w.warm_up + w.steps), lambda: (steps, 0)) | {"setup": sampler.backend}


def rollick_script(w):
    return {"updates": _rollick_model(w).learn(w.steps).num_updates}


def sb3_script(w, threads, subprocesses):
    return {"updates": _optimiser_steps(_sb3_model(w, threads, subprocesses).learn(w.steps))}


def rollick_rollout(w):
    """All that a collection allocates, NumPy's arrays included."""
    import rollick

    with _rollick_model(w) as model, rollick.Sampler(w.env, w.n_envs, backend="inline", seed=0) as sampler:
        sampler.collect(model.policy, rollick.Steps(1))
        tracemalloc.start()
        sampler.collect(model.policy, rollick.Steps(w.settings["n_steps"]))
        return {"bytes": tracemalloc.get_traced_memory()[1]}


def sb3_rollout(w):
    """The arrays of its buffer alone."""
    return {"bytes": sum(getattr(value, "nbytes", 0) for value in vars(_sb3_model(w).rollout_buffer).values())}


def growth(w):
    """The speed, and the most memory that a second model takes, up to the end of its first update."""
    result = rollick(w)
    tracemalloc.start()
    with _rollick_model(w, **({"learning_starts": 0} if "buffer_size" in w.settings else {})) as model:
        model.learn(1)
    return result | {"bytes": tracemalloc.get_traced_memory()[1]}


if __name__ == "__main__":
    trial, workload, options = json.loads(sys.argv[1])
    print(f"\n{_RESULT}{json.dumps(globals()[trial](Workload(**workload), **options))}", flush=True)
