import copy
import csv
import warnings
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toys import Counter, assert_same_weights

import rollick
from rollick import A2C, DDPG, DQN, PPO, SAC, TD3, TRPO, ConfigError, Episodes, LinearSchedule, Rainbow
from rollick.integrations.lightning import AgentModule, EnvDataModule

FALLING = LinearSchedule(1e-3, 1e-4)
ON = {"n_envs": 2, "n_steps": 32, "learning_rate": FALLING, "normalize": True}
OFF = {"n_envs": 2, "learning_starts": 80, "batch_size": 16, "buffer_size": 500, "learning_rate": FALLING}
SMALL = {"policy_kwargs": {"net_arch": [16]}, "backend": "inline", "seed": 3}
CASES = {
    "ppo": (PPO, "MlpPolicy", "CartPole-v1", ON | {"batch_size": 24, "n_epochs": 2, "max_grad_norm": 0.05}),
    "ppo-kl": (PPO, "MlpPolicy", "Pendulum-v1", ON | {"batch_size": 16, "target_kl": 1e-4}),
    "ppo-tuned": (PPO, "MlpPolicy", "CartPole-v1", ON | {"reference_kl_coef": 1.0, "value_warmup_steps": 64}),
    "ppo-lstm": (PPO, "MlpLstmPolicy", "CartPole-v1", ON | {"n_epochs": 2}),
    "a2c": (A2C, "MlpPolicy", "CartPole-v1", ON),
    "trpo": (TRPO, "MlpPolicy", "Pendulum-v1", ON | {"n_critic_updates": 2}),
    "pqn": (rollick.PQN, "MlpPolicy", "CartPole-v1", ON | {"batch_size": 24, "exploration_fraction": 0.8}),
    "dqn": (DQN, "MlpPolicy", "CartPole-v1", OFF | {"target_update_interval": 20, "exploration_fraction": 0.8}),
    "rainbow": (Rainbow, "MlpPolicy", "CartPole-v1", OFF),
    "sac": (SAC, "MlpPolicy", "Pendulum-v1", OFF | {"train_freq": 4, "gradient_steps": 2, "normalize": True}),
    "td3": (TD3, "MlpPolicy", "Pendulum-v1", OFF | {"train_freq": 4}),
    "ddpg": (DDPG, "MlpPolicy", "Pendulum-v1", OFF | {"train_freq": 4}),
    "crossq": (rollick.CrossQ, "MlpPolicy", "Pendulum-v1", OFF | {"train_freq": 4}),
    "qrdqn": (rollick.QRDQN, "MlpPolicy", "CartPole-v1", OFF),
    "tqc-gru": (rollick.TQC, "MlpGruPolicy", "Pendulum-v1", OFF | {"train_freq": 4, "policy_delay": 2}),
}


def make(case="ppo", **changes):
    kind, policy, env, settings = CASES[case]
    return kind(policy, changes.pop("env", env), **SMALL | settings | changes)


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return pl.Trainer(**quiet | {"accelerator": "cpu", "enable_model_summary": False} | options)


@pytest.mark.parametrize("case", CASES)
def test_fit_gives_the_weights_of_learn(case):
    expected = make(case, engine="torch").learn(192)
    model = make(case)
    # A callback that draws from torch's generator between minibatches must not change the run.
    drawing = LambdaCallback(on_train_batch_end=lambda *_: torch.rand(1))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        module = AgentModule(model, steps_per_epoch=64 if "learning_starts" in CASES[case][3] else None)
        trainer(max_epochs=3, callbacks=[drawing]).fit(module)
    assert_same_weights(model, expected)
    assert (model.num_timesteps, model.num_updates, model.engine) == (192, expected.num_updates, "torch")
    assert model.num_updates > 0


def test_ars_makes_one_update_an_epoch_with_the_weights_of_learn():
    settings = SMALL | {"n_envs": 2, "n_delta": 2, "zero_policy": False, "normalize": True}
    model = rollick.ARS("MlpPolicy", "Pendulum-v1", **settings)
    fitting = trainer(max_epochs=2)
    fitting.fit(AgentModule(model))
    assert_same_weights(model, rollick.ARS("MlpPolicy", "Pendulum-v1", engine="torch", **settings).learn(1600))
    assert fitting.global_step == 2


def test_a_model_goes_from_the_fused_engine_to_lightning_and_on():
    model = make().learn(64)
    assert model.engine == "fused"
    model.save("agent.zip")
    fitted = PPO.load("agent.zip", "CartPole-v1")
    expected = PPO.load("agent.zip", "CartPole-v1", engine="torch")
    trainer(max_epochs=2).fit(AgentModule(fitted))
    assert_same_weights(fitted.learn(64), expected.learn(128).learn(64))


def test_an_epoch_is_a_rollout_and_a_step_is_a_minibatch():
    model = make()
    seen = []

    def note(trainer, module, outputs, batch, index):
        seen.append((trainer.current_epoch, model.num_timesteps, model.num_updates, outputs["loss"].ndim))

    run = trainer(max_epochs=2, callbacks=[LambdaCallback(on_train_batch_end=note)])
    run.fit(AgentModule(model))
    # 64 rows in minibatches of 24, twice over.
    assert seen == [(i // 6, 64 * (i // 6 + 1), i + 1, 0) for i in range(12)]
    assert run.global_step == 12


def test_target_kl_ends_only_the_update():
    model = make("ppo-kl")
    run = trainer(max_epochs=4)
    run.fit(AgentModule(model))
    assert (run.current_epoch, model.num_timesteps) == (4, 256)
    assert 4 <= model.num_updates < 4 * 40


@pytest.mark.parametrize("scaled", [False, True])
def test_the_gradient_is_clipped_before_the_step(scaled):
    model = make(max_grad_norm=0.01)
    norms = []
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)

    def note(trainer, module, optimiser):
        norm = torch.cat([p.grad.ravel() for p in module.parameters() if p.grad is not None]).norm()
        norms.append(float(norm) / (scaler.get_scale() if scaled else 1))

    plugins = [MixedPrecision("16-mixed", "cpu", scaler)] if scaled else []
    trainer(max_epochs=2, plugins=plugins, callbacks=[LambdaCallback(on_before_optimizer_step=note)]).fit(
        AgentModule(model)
    )
    finite = [norm for norm in norms if np.isfinite(norm)]
    assert finite == pytest.approx([0.01] * len(finite), rel=1e-3)
    if scaled:  # that scale overflows half precision at first, and those steps are left out
        assert 0 < len(finite) < 12
    else:
        assert len(finite) == 12
    assert all(torch.isfinite(parameter).all() for parameter in model.policy.parameters())


@pytest.mark.parametrize("case", ["ppo", "ppo-lstm", "trpo", "rainbow", "sac", "td3"])
def test_mixed_precision_trains_in_bfloat16_and_acts_in_float32(case):
    model = make(case)
    types = set()
    for layer in model.policy.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, x, out: types.add((torch.is_inference_mode_enabled(), out.dtype)))
    before = copy.deepcopy(model.policy.state_dict())
    trainer(max_epochs=2, precision="bf16-mixed").fit(AgentModule(model, steps_per_epoch=64))
    assert (True, torch.float32) in types
    assert (True, torch.bfloat16) not in types
    assert (False, torch.bfloat16) in types
    assert any(not torch.equal(before[name], value) for name, value in model.policy.state_dict().items())


def test_the_budget_in_steps_stops_training_and_spans_the_schedule():
    model = make()
    run = trainer(max_epochs=-1)
    run.fit(AgentModule(model, total_timesteps=150))
    assert run.current_epoch == 3
    assert_same_weights(model, make(engine="torch").learn(150))
    model = make("dqn")
    run = trainer(max_epochs=-1)
    run.fit(AgentModule(model, total_timesteps=200))
    assert (model.num_timesteps, run.current_epoch) == (200, 1)


@pytest.mark.parametrize(
    ("case", "changes", "limit"),
    [
        ("dqn", {"learning_rate": 1e-3}, {"max_steps": 5}),
        ("a2c", {"n_steps": 5, "bound": Episodes(1)}, {"max_epochs": 2}),
    ],
)
def test_a_schedule_needs_a_known_length(case, changes, limit):
    model = make(case, **changes)
    with pytest.raises(ConfigError, match="total_timesteps"):
        trainer(**limit).fit(AgentModule(model))
    assert model.learn(100).num_timesteps >= 100


def test_max_steps_and_errors_in_the_middle_of_an_update_leave_a_usable_model():
    model = make(learning_rate=1e-3)
    random = torch.get_rng_state()
    trainer(max_steps=8).fit(AgentModule(model))
    assert (model.num_updates, model.policy.version) == (8, 2)
    with pytest.raises(ZeroDivisionError):
        trainer(max_epochs=1, callbacks=[LambdaCallback(on_train_batch_end=lambda *_: 1 / 0)]).fit(AgentModule(model))
    assert torch.equal(random, torch.get_rng_state())
    assert model.learn(64).num_updates == 8 + 1 + 6


@pytest.mark.parametrize("options", [{"val_check_interval": 4}, {"limit_train_batches": 4}])
def test_trainer_options_that_cut_an_update_change_nothing(options):
    model = make("ppo-lstm", batch_size=24)
    data = EnvDataModule(val="CartPole-v1", n_episodes=1)
    trainer(max_epochs=-1, **options).fit(AgentModule(model, 128), data)
    assert_same_weights(model, make("ppo-lstm", batch_size=24, engine="torch").learn(128))


def test_a_trainer_goes_on_where_it_stopped_and_a_dev_run_takes_one_step():
    model = make("dqn")
    run = trainer(max_epochs=1)
    module = AgentModule(model, 256, steps_per_epoch=128)
    run.fit(module)
    run.fit_loop.max_epochs = 5
    run.fit(module)
    assert_same_weights(model, make("dqn", engine="torch").learn(256))
    model = make()
    trainer(fast_dev_run=True).fit(AgentModule(model))
    assert model.num_updates == 1


def test_stop_ends_fit():
    model = make()
    run = trainer(max_epochs=9, callbacks=[LambdaCallback(on_train_batch_end=lambda *_: model.stop())])
    run.fit(AgentModule(model))
    assert run.current_epoch == 1


def test_validate_and_test_play_episodes():
    model = PPO("MlpPolicy", n_steps=16, **SMALL)
    data = EnvDataModule(lambda: Counter(3), val=lambda: Counter(5), test=lambda: Counter(7), n_episodes=3)
    module = AgentModule(model)
    run = trainer(max_epochs=1)
    run.fit(module, data)
    assert (run.callback_metrics["rollout/ep_rew_mean"], run.callback_metrics["val/ep_rew_mean"]) == (3, 5)
    assert run.test(module, data, verbose=False) == [
        {"test/ep_rew_mean": 7, "test/ep_rew_std": 0, "test/ep_len_mean": 7}
    ]

    model = make()
    [metrics] = trainer().validate(AgentModule(model), verbose=False)
    assert metrics["val/ep_rew_mean"] == pytest.approx(rollick.evaluate(model, "CartPole-v1", 10, seed=0).mean)
    assert model.engine == "fused"


def test_loggers_early_stopping_and_the_best_checkpoint():
    best = ModelCheckpoint("best", monitor="val/ep_rew_mean", mode="max")
    stop = EarlyStopping("val/ep_rew_mean", mode="max", patience=2, min_delta=1000)
    run = trainer(
        max_epochs=10, logger=CSVLogger("logs"), enable_checkpointing=True, enable_progress_bar=True,
        callbacks=[best, stop, LearningRateMonitor()],
    )  # fmt: skip
    run.fit(AgentModule(make()), EnvDataModule(val="CartPole-v1", n_episodes=2))
    assert run.current_epoch == 3
    rows = list(csv.DictReader(Path(run.logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert [float(row["time/total_timesteps"]) for row in rows if row["train/loss"]] == [64, 128, 192]
    scores = [float(row["val/ep_rew_mean"]) for row in rows if row["val/ep_rew_mean"]]
    loaded = AgentModule.load_from_checkpoint(best.best_model_path).model
    assert len(scores) == 3
    assert rollick.evaluate(loaded, "CartPole-v1", 2, seed=0).mean == max(scores)


@pytest.mark.parametrize("case", ["ppo-tuned", "dqn", "sac"])
@pytest.mark.parametrize("validates", [False, True])
def test_a_resume_from_an_epochs_end_is_exact(case, validates):
    def fit(path=None):
        model = make(case)
        seen = []

        def note_progress(*_):
            rate = model.parts.learner.now("learning_rate")
            exploration = getattr(model, "exploration_rate", 0)
            replay_rows = len(getattr(model, "replay_buffer", ()))
            seen.append((model.num_timesteps, model.num_updates, rate, exploration, replay_rows))

        note = LambdaCallback(on_train_epoch_end=note_progress)
        saver = ModelCheckpoint("first" if path is None else "second", "{epoch}", save_top_k=-1)
        data = EnvDataModule(val=CASES[case][2] if validates else None, n_episodes=1)
        run = trainer(max_epochs=4, enable_checkpointing=True, num_sanity_val_steps=0, callbacks=[saver, note])
        run.fit(AgentModule(model, steps_per_epoch=64), data, ckpt_path=path, weights_only=True)
        return model, seen

    expected, whole = fit()
    resumed, rest = fit("first/epoch=1.ckpt")
    assert rest == whole[2:]
    assert whole[-1][0] == 256
    assert_same_weights(resumed, expected)


def test_a_checkpoint_holds_the_agent_and_unless_it_is_for_the_weights_each_rank():
    run = trainer(max_epochs=1)
    run.fit(AgentModule(make()))
    run.save_checkpoint("whole.ckpt")
    run.save_checkpoint("weights.ckpt", weights_only=True)
    entry = torch.load("whole.ckpt", weights_only=True)["rollick"]
    assert set(entry["agent"]) == {"content", "arrays"}
    assert [set(rank) for rank in entry["ranks"]] == [{"content", "arrays", "whole"}]
    assert set(torch.load("weights.ckpt", weights_only=True)["rollick"]) == {"agent"}


def test_a_checkpoint_after_fit_is_exact_too_and_brings_its_drawn_seed():
    first = make(seed=None)
    resumed = make(seed=None)
    run = trainer(max_epochs=2)
    run.fit(AgentModule(first, 256))
    run.save_checkpoint("half.ckpt")
    trainer(max_epochs=-1).fit(AgentModule(resumed, 256), ckpt_path="half.ckpt")
    assert_same_weights(resumed, make(seed=first.seed, engine="torch").learn(256))


@pytest.mark.parametrize(
    "options", [{"backend": "process", "n_workers": 1}, {"env": "classic/tictactoe-v3", "pool_size": 2}]
)
def test_workers_and_games_give_the_weights_of_learn(options):
    with make(**options) as model, make(engine="torch", **options) as expected:
        trainer(max_epochs=-1).fit(AgentModule(model, 128))
        assert_same_weights(model, expected.learn(128))


def test_an_asynchronous_run_trains_and_resumes():
    for epochs, path in ((2, None), (4, "saved/epoch=1.ckpt")):
        with make("ppo-tuned", backend="process", n_workers=1, max_staleness=1) as model:
            saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
            trainer(max_epochs=epochs, enable_checkpointing=True, callbacks=[saver]).fit(
                AgentModule(model), ckpt_path=path
            )
        assert model.policy.version == epochs


def test_a_resume_from_the_middle_of_an_update_goes_on_to_the_budget():
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=8, save_top_k=-1)
    with pytest.warns(UserWarning, match="manual optimization"):
        trainer(max_epochs=-1, enable_checkpointing=True, callbacks=[saver]).fit(AgentModule(make(), 256))
    model = make()
    trainer(max_epochs=-1).fit(AgentModule(model, 256), ckpt_path="saved/step=8.ckpt")
    assert (model.num_timesteps, model.num_updates) == (256, 8 + 12)


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(ConfigError, match="engine='fused'"):
        AgentModule(make(engine="fused"))
    with pytest.raises(ConfigError, match="precision"):
        trainer(max_epochs=1, precision="64-true").fit(AgentModule(make()))
    with pytest.raises(ConfigError, match="EnvDataModule"):
        trainer(max_epochs=1).fit(AgentModule(make()), torch.utils.data.DataLoader(torch.zeros(4, 2)))
    with pytest.raises(ConfigError, match="environment"):
        trainer(max_epochs=1).fit(AgentModule(PPO("MlpPolicy")))
    run = trainer(max_epochs=1)
    run.fit(AgentModule(make()))
    run.save_checkpoint("ppo.ckpt")
    with pytest.raises(rollick.CheckpointError, match="holds a PPO"):
        trainer(max_epochs=2).fit(AgentModule(make("a2c")), ckpt_path="ppo.ckpt")
    with pytest.raises(rollick.CheckpointError, match="doesn't fit"):
        trainer(max_epochs=2).fit(AgentModule(make(policy_kwargs={"net_arch": [4]})), ckpt_path="ppo.ckpt")


def test_a_pickled_module_holds_the_same_model():
    model = make("dqn").learn(100)
    twin = copy.deepcopy(AgentModule(model))
    assert_same_weights(twin.model, model)
    assert twin.policy is twin.model.policy
    assert (twin.model.num_updates, len(twin.model.replay_buffer)) == (model.num_updates, len(model.replay_buffer))


def test_schedules_last_when_an_epoch_is_shorter_than_a_rollout():
    model = make()
    trainer(max_epochs=3).fit(AgentModule(model, steps_per_epoch=10))
    assert_same_weights(model, make(engine="torch").learn(192))
    with pytest.warns(UserWarning, match="learning_rate has reached its end"):  # the length of these isn't known
        trainer(max_epochs=2).fit(AgentModule(make("dqn", train_freq=(1, "episode")), steps_per_epoch=2))


@pytest.mark.parametrize("limit", ["min_epochs", "min_steps", "limit_train_batches"])
def test_limits_that_would_upset_the_budget_are_refused(limit):
    with pytest.raises(ConfigError, match=limit):
        trainer(max_epochs=2, **{limit: 1}).fit(AgentModule(make(), 64 if limit.startswith("min") else None))


def test_a_model_under_vec_normalize_plays_only_there():
    env = VecNormalize(DummyVecEnv([Counter] * 2))
    module = AgentModule(make(env=env, normalize=False))
    for play, data in ((trainer().validate, EnvDataModule(val=Counter)), (trainer().test, EnvDataModule(test=Counter))):
        with pytest.raises(ConfigError, match="normalize=True"):
            play(module, data)
    assert trainer().test(module, verbose=False)[0]["test/ep_rew_mean"] == 3
    env.norm_obs = False
    assert trainer().test(module, EnvDataModule(test=Counter), verbose=False)[0]["test/ep_rew_mean"] == 3


@pytest.mark.parametrize(("at_end", "steps"), [(None, 64), (True, 128)])
def test_a_checkpoint_after_a_rarer_validation_sees_the_metrics_of_the_epoch_before(at_end, steps):
    best = ModelCheckpoint("saved", monitor="time/total_timesteps", mode="max", save_on_train_epoch_end=at_end)
    run = trainer(max_epochs=2, check_val_every_n_epoch=2, enable_checkpointing=True, callbacks=[best])
    run.fit(AgentModule(make()), EnvDataModule(val="CartPole-v1", n_episodes=1))
    assert best.best_model_score == steps
