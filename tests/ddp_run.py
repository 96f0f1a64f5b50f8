"""Every rank of `test_lightning_ddp.py` runs this. It trains each case, and writes down what the rank ended with."""

import functools
import os
import sys
from pathlib import Path

import gymnasium
import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from toys import Counter

from rollick import A2C, ARS, DQN, PPO, PQN, SAC, TRPO, CrossQ, Episodes, LinearSchedule
from rollick.integrations.lightning import AgentModule, EnvDataModule

SMALL = {"policy_kwargs": {"net_arch": [8]}, "backend": "inline", "seed": 0, "normalize": True}
SMALL |= {"learning_rate": LinearSchedule(1e-2, 1e-3)}
OFF = {"learning_starts": 16, "batch_size": 8, "buffer_size": 200, "train_freq": 4}


class Noted(gymnasium.Wrapper):
    """Keeps each observation that was acted on."""

    def __init__(self, name, seen):
        super().__init__(gymnasium.make(name))
        self.seen = seen

    def reset(self, **arguments):
        self.last, info = self.env.reset(**arguments)
        return self.last, info

    def step(self, action):
        self.seen.append(self.last)
        self.last, *rest = self.env.step(action)
        return self.last, *rest


class OnLoopback(DDPStrategy):
    """The ranks meet through a file, since torch's TCP store would listen on every interface."""

    def setup_distributed(self):
        self.set_world_ranks()
        if not torch.distributed.is_initialized():
            store = Path("store").resolve().as_uri()
            torch.distributed.init_process_group("gloo", store, rank=self.global_rank, world_size=2)
        super().setup_distributed()


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    ranks = {"accelerator": "cpu", "devices": 2, "strategy": OnLoopback(), "enable_model_summary": False}
    return pl.Trainer(**quiet | ranks | options)


def outcome(model, run, **more):
    counters = {
        "steps": model.num_timesteps,
        "updates": model.num_updates,
        "reward_factor": model.parts.learner.rewards.factor,
    }
    metrics = {name: float(value) for name, value in run.callback_metrics.items()}
    return {"weights": model.policy.copy_of_weights(), "metrics": metrics} | counters | more


def cases(rank):
    seen = []
    model = PPO("MlpPolicy", lambda: Noted("CartPole-v1", seen), n_steps=32, batch_size=16, n_epochs=2, **SMALL)
    run = trainer(max_epochs=3)
    run.fit(AgentModule(model), EnvDataModule(val=lambda: Noted("CartPole-v1", []), n_episodes=1))
    yield "ppo", outcome(model, run, seen=np.array(seen))

    # Episodes of 5 and of 12 steps, so that the ranks have 2 and 3 minibatches of their own.
    env = functools.partial(Counter, 12 if rank else 5)
    model = PPO("MlpPolicy", env, bound=Episodes(1), batch_size=4, n_epochs=1, **SMALL)
    run = trainer(max_epochs=-1)
    run.fit(AgentModule(model, total_timesteps=40), EnvDataModule(val=env, n_episodes=3))
    yield "uneven", outcome(model, run)

    model = PPO("MlpPolicy", "Pendulum-v1", n_steps=32, batch_size=8, target_kl=0.003, **SMALL | {"seed": None})
    run = trainer(max_epochs=4)
    run.fit(AgentModule(model))
    yield "kl", outcome(model, run, seed=model.seed)

    model = TRPO("MlpPolicy", "CartPole-v1", n_steps=32, n_critic_updates=1, **SMALL)
    run = trainer(max_epochs=2)
    run.fit(AgentModule(model))
    yield "trpo", outcome(model, run)

    model = PQN("MlpPolicy", "CartPole-v1", n_steps=16, **SMALL)
    run = trainer(max_epochs=2)
    run.fit(AgentModule(model))
    yield "pqn", outcome(model, run)

    model = ARS(
        "MlpPolicy", "CartPole-v1", n_envs=2 + rank, n_delta=2, zero_policy=False, **SMALL | {"learning_rate": 0.02}
    )
    run = trainer(max_epochs=3)
    run.fit(AgentModule(model))
    yield "ars", outcome(model, run, directions=model.parts.source._directions)

    # What each rank's own loss gives, and what the optimiser is handed.
    model = A2C("MlpPolicy", "CartPole-v1", max_grad_norm=np.inf, **SMALL)
    gradients = []
    hooks = ("on_after_backward", "on_before_optimizer_step")
    note = dict.fromkeys(hooks, lambda *_: gradients.append(model.policy.actor[0].weight.grad.numpy().copy()))
    run = trainer(max_epochs=1, callbacks=[LambdaCallback(**note)])
    run.fit(AgentModule(model))
    yield "a2c", outcome(model, run, gradients=gradients)

    model = SAC("MlpPolicy", "Pendulum-v1", **SMALL | OFF)

    def stop_second_rank(*_):
        if rank == 1 and model.num_timesteps >= 48:
            model.stop()

    stop = LambdaCallback(on_train_batch_end=stop_second_rank)
    run = trainer(max_epochs=9, precision="bf16-mixed", callbacks=[stop])
    run.fit(AgentModule(model, steps_per_epoch=32))
    yield "sac", outcome(model, run)

    model = CrossQ("MlpPolicy", "Pendulum-v1", **SMALL | OFF)
    run = trainer(max_epochs=1)
    run.fit(AgentModule(model, steps_per_epoch=48))
    yield "crossq", outcome(model, run)

    for name, path in (("dqn", None), ("resumed", "dqn/epoch=0.ckpt")):
        model = DQN("MlpPolicy", "CartPole-v1", target_update_interval=10, **SMALL | OFF)
        saver = ModelCheckpoint(name, "{epoch}", save_top_k=-1)
        run = trainer(max_epochs=2, enable_checkpointing=True, callbacks=[saver])
        run.fit(AgentModule(model, steps_per_epoch=48), ckpt_path=path)
        replay = model.replay_buffer
        yield name, outcome(model, run, rows=len(replay), first=replay.table["obs"][0].copy())


if __name__ == "__main__":
    if sys.argv[1:]:
        agent = PPO("MlpPolicy", lambda: Counter(), n_steps=16, n_epochs=2, **SMALL)
        parent = trainer(max_epochs=2, strategy=OnLoopback(start_method=sys.argv[1]))
        parent.fit(AgentModule(agent))
        agent.save("spawned.zip")
        parent.save_checkpoint("spawned.ckpt")
    else:
        own_rank = int(os.environ.get("LOCAL_RANK", 0))
        torch.save(dict(cases(own_rank)), Path(f"rank{own_rank}.pt"))
        torch.distributed.barrier()
