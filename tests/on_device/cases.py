"""Tests on the stand-in for a GPU. `engines/test_device.py` runs them, in a process of their own.

The reference is the torch engine on the CPU, which looks at every value at once and gathers with the kernels.
"""

import gc
import runpy
import time
from pathlib import Path

import numpy as np
import pytest
import stand_in
import torch
from goal_toys import Route
from gymnasium import spaces
from stand_in import DEVICE, counts
from torch import nn
from worlds import Strict

import rollick
from rollick import PPO, SAC, View
from rollick.engines.device import graphs, mirror
from rollick.learning.batches import Minibatch
from rollick.networks.batches import Rows, StepNoise

pytestmark = [
    pytest.mark.filterwarnings("error:.*(without CUDA graphs|would take|couldn't be put back)"),
    pytest.mark.filterwarnings("ignore:Dense networks"),
]

ROLLOUT = {"n_steps": 8, "n_envs": 2, "batch_size": 8, "n_epochs": 2}
REPLAY = {"learning_starts": 0, "batch_size": 8, "buffer_size": 40, "train_freq": 4}
VECTOR = spaces.Box(-1, 1, (3,), np.float64)


def discrete():
    return Strict(VECTOR, spaces.Discrete(3, start=1), masks="info")


def continuous():
    return Strict(VECTOR, spaces.Box(-2, 1, (2,)))


@pytest.fixture(autouse=True)
def _fresh_device(monkeypatch):
    """The device lacks float64, and the CPU draws a loss's noise as a device does."""
    monkeypatch.setattr(stand_in.state, "has_float64", False)
    gc.freeze()  # so that the collection before each capture is quick
    keyed = Rows.normal

    def normal(rows, n, noise):
        is_cpus = isinstance(noise, StepNoise) and rows.device.type == "cpu"
        return torch.randn(len(rows), n) if is_cpus else keyed(rows, n, noise)

    monkeypatch.setattr(Rows, "normal", normal)


def make(kind, env, policy="MlpPolicy", networks=(), device=DEVICE, **settings):
    networks = {"net_arch": [4], **dict(networks)}
    return kind(
        policy, env, seed=0, engine="torch", backend="inline", device=device, policy_kwargs=networks, **settings
    )


def learnt(model):
    """The weights, the optimisers' state, and the count of steps, as flat arrays."""
    state = model.parts.state_dict()
    arrays = {**state["weights"], "updates": np.array(model.num_updates)}
    for group, parameters in state["optimisers"].items():
        for name, entries in parameters.items():
            arrays |= {(group, name, key): value for key, value in entries.items()}
    return arrays


def assert_alike(found, expected, tolerance=2e-5):
    found, expected = learnt(found), learnt(expected)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=tolerance, atol=tolerance / 20, err_msg=str(name))


def metrics(model):
    return {name: value for name, value in model.logger.name_to_value.items() if name.startswith("train/")}


class Traffic(rollick.Callback):
    """What each update has cost."""

    def __init__(self):
        self.updates = []

    def on_rollout_end(self, rollout):
        counts.clear()

    def on_update(self, update):
        self.updates.append(counts.copy())


class OwnLoss(PPO):
    def loss(self, batch):
        _, value = self.outputs(batch)
        penalty = (value + batch.normal(1)[:, 0]).square().mean()
        self.record("penalty", penalty)
        batch.advantages.mul_(2)  # an edit in place must reach no other minibatch
        return super().loss(batch) + self.now("vf_coef") * penalty


MEMORY = {"policy": "MlpLstmPolicy", "networks": {"lstm_hidden_size": 3}}
# The algorithm, its environment and settings, the steps to take, and the waits of the last update.
ALGORITHMS = {
    "ppo": (PPO, Strict, ROLLOUT | {"normalize": True, "frame_stack": 2}, 32, 2),
    "uneven minibatches": (PPO, continuous, ROLLOUT | {"batch_size": 11, "use_sde": True}, 32, 2),
    "own loss": (OwnLoss, discrete, ROLLOUT, 16, 2),
    "lstm": (PPO, discrete, ROLLOUT | MEMORY, 16, 2),
    "a2c": (rollick.A2C, discrete, {"reference_kl_coef": 0.1}, 10, 3),
    "trpo": (rollick.TRPO, discrete, {"n_steps": 16, "n_critic_updates": 2, "cg_max_steps": 3}, 16, 7),
    "pqn": (rollick.PQN, discrete, ROLLOUT, 16, 2),
    "ars": (rollick.ARS, continuous, {"n_delta": 2, "n_envs": 2}, 1, 1),
    "dqn": (rollick.DQN, discrete, REPLAY | {"gradient_steps": 2, "frame_stack": 2, "n_steps": 2}, 48, 1),
    "rainbow": (rollick.Rainbow, discrete, REPLAY | {"gradient_steps": 2, "n_atoms": 5, "noisy": False}, 8, 2),
    "recurrent qrdqn": (rollick.QRDQN, discrete, REPLAY | MEMORY | {"max_seq_len": 4, "burn_in": 2}, 8, 1),
    "sac": (SAC, continuous, REPLAY | {"gradient_steps": 2, "normalize": True}, 8, 1),
    "td3": (rollick.TD3, continuous, REPLAY | {"gradient_steps": 2}, 8, 1),
    "crossq": (rollick.CrossQ, continuous, REPLAY | {"gradient_steps": 3}, 4, 1),
    "hindsight": (rollick.TQC, lambda: Route(True), REPLAY | {"replay_buffer_class": rollick.HerReplayBuffer}, 8, 1),
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_update_seldom_waits_and_learns_what_the_cpu_does(name):
    kind, env, settings, steps, waits = ALGORITHMS[name]
    traffic = Traffic()
    model = make(kind, env, **settings).learn(steps, traffic)
    expected = make(kind, env, device="cpu", **settings).learn(steps)
    assert model.num_updates > 0
    assert_alike(model, expected)
    assert metrics(model) == pytest.approx(metrics(expected), rel=1e-3, abs=1e-6, nan_ok=True)
    assert traffic.updates[-1]["waits"] == waits


def test_acting_waits_once_a_step():
    model = make(PPO, continuous, normalize=True)
    with rollick.Sampler(continuous, 3, seed=0) as sampler:
        counts.clear()
        sampler.collect(model.policy, rollick.Steps(5))
    assert counts["waits"] == 5


def frames():
    return Strict(spaces.Box(0, 255, (2000,), np.uint8), spaces.Discrete(2), end_chance=0)


def test_a_rollout_is_uploaded_once_as_bytes_and_then_only_numbers_of_rows():
    traffic = Traffic()
    make(PPO, frames, frame_stack=4, n_steps=32, batch_size=16, n_epochs=3).learn(64, traffic)
    # There are 33 rows and 3 of history, and the stack of the last state. Each of 6 steps has 16 x 5 numbers of rows.
    assert traffic.updates[-1]["uploads"] == 2 + 6
    assert 40 * 2000 < traffic.updates[-1]["bytes"] < 40 * 2000 + 36 * 120 + 6 * (16 * 5 * 8 + 50)


def test_replay_uploads_only_its_new_rows():
    traffic = Traffic()
    make(rollick.DQN, frames, frame_stack=4, **REPLAY | {"buffer_size": 100, "learning_starts": 96}).learn(112, traffic)
    for update in traffic.updates[-3:]:  # the ring goes round
        assert update["uploads"] == 2
        assert 5 * 2000 < update["bytes"] < 5 * 2000 + 2000


def test_replay_that_does_not_fit_is_gathered_on_the_host_with_the_same_result(monkeypatch):
    expected = make(rollick.DQN, discrete, frame_stack=2, **REPLAY).learn(16)
    monkeypatch.setattr(stand_in.state, "free_memory", 10_000)
    traffic = Traffic()
    with pytest.warns(UserWarning, match="The replay buffer would take .* more than 50% of") as caught:
        model = make(rollick.DQN, discrete, frame_stack=2, **REPLAY).learn(16, traffic)
    assert sum("would take" in str(each.message) for each in caught) == 1
    assert_alike(model, expected, tolerance=0)
    assert (traffic.updates[-1]["waits"], traffic.updates[-1]["uploads"]) == (1, 1)


ODD_TYPES = spaces.Dict(
    wide=spaces.Box(60_000, 65_535, (2,), np.uint16),
    half=spaces.Box(-1, 1, (3,), np.float16),
    double=spaces.Box(-1, 1, (2, 2), np.float64),
    flags=spaces.Box(0, 1, (3,), bool),
)
VIEWS = {
    "stack": View("obs", "-2:0"),
    "padded": View("obs/double", [-1, -3], pad=0.5),
    "past": View("action", -1),
    "future": View("reward", "0:2", use="training"),
    "following": View("next_obs", use="training"),
}


@pytest.mark.parametrize(
    ("kind", "settings", "has_float64"),
    [(PPO, ROLLOUT, True), (rollick.DQN, REPLAY | {"n_envs": 2, "n_steps": 2}, False)],
)
def test_every_batch_holds_what_the_kernels_gather(kind, settings, has_float64, monkeypatch):
    """The ring goes round, its finals outgrow their room, it is emptied, and tables go up in several pieces."""
    monkeypatch.setattr(stand_in.state, "has_float64", has_float64)
    monkeypatch.setattr(mirror, "_LEAST_FINALS", 1)
    monkeypatch.setattr(mirror, "_MOST_PINNED_BYTES", 2000)
    compared = []

    def compare(batch):
        rows = batch.rows
        on_host = Rows(rows.table, rows.columns, torch.device("cpu"), rows.numbers, rows.ahead)
        expected = Minibatch(on_host, model.policy)
        for name in VIEWS:
            pairs = zip(*map(torch.utils._pytree.tree_leaves, (batch[name], expected[name])), strict=True)
            for found, wanted in [*pairs, (batch.valid(name), expected.valid(name))]:
                is_narrowed = wanted.dtype == torch.float64 and not has_float64
                torch.testing.assert_close(found.cpu(), wanted.float() if is_narrowed else wanted, rtol=0, atol=0)
        compared.append(batch)

    class Comparing(kind):
        def train_step(self, batch):
            compare(batch)
            if kind is not PPO:
                compare(batch.next)

    settings = settings | {"batch_size": 16} | ({"n_epochs": 1} if kind is PPO else {"buffer_size": 60})
    model = make(Comparing, lambda: Strict(ODD_TYPES, spaces.Discrete(3), end_chance=0.4), views=VIEWS, **settings)
    if kind is PPO:
        model.learn(32)
    else:
        model.learn(72).replay_buffer.reset()
        model.learn(8)
    assert len(compared) == (2 if kind is PPO else 20)


def test_rows_that_were_added_between_updates_reach_the_device_even_if_the_ring_went_round():
    def trained(device):
        model = make(rollick.DQN, discrete, device=device, **REPLAY | {"buffer_size": 10}).learn(4)
        with rollick.Sampler(discrete, seed=1) as sampler:
            model.replay_buffer.add(sampler.collect(model.policy, rollick.Steps(9)))
        return model.learn(4, reset_num_timesteps=False)

    assert_alike(trained(DEVICE), trained("cpu"))


def test_target_kl_stops_where_the_cpu_does_with_a_wait_an_epoch_in_a_graph_too():
    settings = ROLLOUT | {"batch_size": 4, "n_epochs": 6, "learning_rate": 0.02, "target_kl": 0.004}
    steps = []

    class Counting(Traffic):
        def on_update(self, update):
            super().on_update(update)
            steps.append(update.gradient_steps)

    traffic = Counting()
    model = make(PPO, discrete, cuda_graphs=True, **settings).learn(32, traffic)
    expected = make(PPO, discrete, device="cpu", **settings).learn(32)
    assert any(4 < count < 24 and count % 4 for count in steps)
    assert_alike(model, expected)
    assert metrics(model) == pytest.approx(metrics(expected), rel=1e-3, abs=1e-6)
    assert traffic.updates[-1]["waits"] == 1 + min(steps[-1] // 4 + 1, 6)


class Poisoned(SAC):
    """In its fifth step, the actor's gradient is NaN. Before that, the critics have taken their step."""

    def build(self):
        self.policy.register_buffer("steps", torch.zeros(()))

    def actor_loss(self, batch):
        self.policy.steps += 1
        action, _ = self.fresh_action(batch)
        return super().actor_loss(batch) + (0 * action.sum() + (self.policy.steps - 5).abs()).sqrt()


@pytest.mark.parametrize(("cuda_graphs", "optimiser"), [(True, torch.optim.Adam), (False, torch.optim.RMSprop)])
def test_a_step_that_is_not_finite_leaves_what_it_leaves_on_the_cpu(cuda_graphs, optimiser):
    settings = REPLAY | {"gradient_steps": 6, "networks": {"optimizer_class": optimiser}}
    models = (
        make(Poisoned, continuous, cuda_graphs=cuda_graphs, **settings),
        make(Poisoned, continuous, device="cpu", **settings),
    )
    for model in models:
        with pytest.raises(rollick.RollickError, match="NaN or infinite at update 5, so training stopped"):
            model.learn(4)
    assert all(np.isfinite(values).all() for values in learnt(models[0]).values())
    assert_alike(*models)


@pytest.mark.parametrize("optimiser", [torch.optim.Adam, torch.optim.SGD])
def test_steps_after_one_that_is_not_finite_meet_no_nan_and_their_errors_do_not_count(optimiser):
    class Fragile(PPO):
        def loss(self, batch):
            assert self.policy.actor[0].weight.isfinite().all()
            if self.every(3):
                raise ZeroDivisionError
            return super().loss(batch) * np.nan

    model = make(Fragile, discrete, networks={"optimizer_class": optimiser}, **ROLLOUT)
    with pytest.raises(rollick.RollickError, match="at update 1,") as caught:
        model.learn(16)
    assert not isinstance(caught.value.__context__, AssertionError)
    assert_alike(model, make(Fragile, discrete, **ROLLOUT), tolerance=0)


def test_what_a_step_does_in_python_is_undone_with_it():
    class Busy(PPO):
        def train_step(self, batch):
            self.calls += 1
            self.seen.append(np.random.random())
            self.total.add_(self.calls)
            self.vf_coef *= 0.9
            self.stop_if(self.total > 5)
            super().train_step(batch)

    results = []
    for device in (DEVICE, "cpu"):
        model = make(Busy, discrete, device=device, **ROLLOUT | {"batch_size": 4})
        vars(model).update(calls=0, seen=[], total=torch.zeros((), device=device))
        np.random.seed(0)
        model.learn(16)
        results.append((model.calls, model.seen, model.total.item(), model.vf_coef, model.num_updates))
    assert results[0] == results[1]
    assert results[0][::2] == (3, 6, 2)


def test_a_step_that_cannot_be_undone_says_so_and_is_not_run_ahead_again():
    calls = np.zeros(1)

    class Tallying(PPO):
        def train_step(self, batch):
            calls[0] += 1
            self.stop_if(batch.returns.sum() < np.inf)

    model = make(Tallying, discrete, **ROLLOUT)
    with pytest.warns(UserWarning, match="changes the variable calls, which couldn't be put back"):
        model.learn(16)
    calls[0] = 0
    model.learn(16)
    assert calls[0] == 1


def test_an_optimiser_with_state_of_its_own_is_taken_back_too():
    class Slowing(torch.optim.SGD):
        def step(self):
            self.state["steps"] = self.state.get("steps", 0) + 1
            self.param_groups[0]["lr"] /= self.state["steps"]
            super().step()

    class Stopping(PPO):
        def train_step(self, batch):
            super().train_step(batch)
            self.stop_if(torch.tensor(True))

    def trained(device):
        return make(Stopping, discrete, device=device, networks={"optimizer_class": Slowing}, **ROLLOUT).learn(32)

    model = trained(DEVICE)
    assert model.parts.learner.engine.optimisers["policy"].inner.state["steps"] == 2
    assert_alike(model, trained("cpu"))


def test_pretraining_and_its_anchor():
    def trained(device):
        model = make(PPO, continuous, device=device, normalize=True, target_kl=1e-3, learning_rate=0.02, **ROLLOUT)
        options = {"n_steps": 32, "n_rounds": 1, "n_epochs": 1, "batch_size": 16, "progress_bar": False}
        return model.pretrain(lambda obs: obs[:2], anchor_steps=100, **options).learn(16)

    model, expected = trained(DEVICE), trained("cpu")
    assert_alike(model, expected, tolerance=1e-3)
    anchors = [each.parts.learner.pretrained.anchor.state_dict() for each in (model, expected)]
    assert anchors[0]["logit"] == pytest.approx(anchors[1]["logit"], abs=1e-4)


def test_networks_run_deterministically_and_torchs_settings_stay_as_found():
    def settings():
        cudnn = torch.backends.cudnn
        return cudnn.deterministic, cudnn.benchmark, torch.are_deterministic_algorithms_enabled()

    seen = set()
    model = make(PPO, discrete, **ROLLOUT)
    for layer in (model.policy.actor[0], model.policy.critic[0]):
        layer.register_forward_hook(lambda *_: seen.add(settings()))
    random_state = torch.standin.get_rng_state()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=False):
        model.learn(16).inspect(np.zeros(3), action_masks=np.ones(3))
        assert settings() == (False, True, False)
    assert seen == {(True, False, True)}
    assert torch.utils.deterministic.fill_uninitialized_memory
    assert torch.equal(torch.standin.get_rng_state(), random_state)


# CUDA graphs.


def graphs_of(model):
    return model.parts.learner.engine.on_device().graphs


def with_and_without_graphs(train):
    model, expected = train(True), train(False)
    assert_alike(model, expected, tolerance=0)
    assert metrics(model) == pytest.approx(metrics(expected), rel=0, abs=0, nan_ok=True)
    return model


@pytest.fixture
def _unchecked(monkeypatch):
    """A stale graph must show in the weights, and not in the check against eager torch."""
    monkeypatch.setattr(graphs._Graph, "run", lambda graph, work, run=graphs._Graph.run: run(_later(graph), work))


def _later(graph):
    graph.n_replays = max(graph.n_replays, 2)
    return graph


@pytest.mark.usefixtures("_unchecked")
def test_graphs_follow_schedules_statistics_and_noise_without_another_capture():
    falling = {"learning_rate": rollick.LinearSchedule(0.01), "clip_range": rollick.LinearSchedule(0.05)}
    traffic = Traffic()

    def train(cuda_graphs):
        model = make(OwnLoss, continuous, normalize=True, use_sde=True, cuda_graphs=cuda_graphs, **ROLLOUT, **falling)
        return model.learn(48, traffic if cuda_graphs else None)

    model = with_and_without_graphs(train)
    assert (graphs_of(model).n_captures, graphs_of(model).n_replays) == (1, 10)
    assert (model.policy.runner.graphs.n_captures, model.policy.runner.graphs.n_replays) == (1, 22)
    assert (traffic.updates[-1]["waits"], traffic.updates[-1]["replays"]) == (2, 4)


@pytest.mark.usefixtures("_unchecked")
def test_each_answer_of_every_has_its_own_graph():
    settings = REPLAY | {"gradient_steps": 5, "networks": {"dropout_rate": 0.2}}
    model = with_and_without_graphs(lambda on: make(rollick.TD3, continuous, cuda_graphs=on, **settings).learn(8))
    assert graphs_of(model).n_captures == 2


class Tempered(nn.Module):
    features_dim = 3

    def __init__(self, space):
        super().__init__()
        self.temperature = 2.0

    def forward(self, observations):
        return observations / self.temperature


def reload(model):
    state = model.parts.state_dict()
    for entries in state["optimisers"]["policy"].values():
        entries["exp_avg"] *= 2
    model.parts.load_state_dict(state)


EDITS = {
    "a module": lambda model: model.policy.actor.__setitem__(1, nn.ELU()),
    "a float": lambda model: setattr(model.policy.encoder.extractor, "temperature", 0.5),
    "a frozen layer": lambda model: model.policy.critic[0].requires_grad_(False),
    "a flag": lambda model: setattr(model, "normalize_advantage", False),
    "a setting that was None": lambda model: setattr(model, "clip_range_vf", 1e-4),
    "the rollout's size": lambda model: setattr(model, "n_steps", 16),
    "the optimiser's state": reload,
}


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("name", EDITS)
def test_graphs_are_captured_again_after_a_change_of(name):
    def train(cuda_graphs):
        settings = {"n_steps": 4, "batch_size": 4, "n_epochs": 3, "networks": {"features_extractor_class": Tempered}}
        model = make(PPO, discrete, cuda_graphs=cuda_graphs, **settings).learn(4)
        EDITS[name](model)
        if model.n_steps > 4:
            model.n_epochs = 1
        return model.learn(4, reset_num_timesteps=False)

    assert graphs_of(with_and_without_graphs(train)).n_captures == 2


_ON_HOST = torch.tensor(2.0)
UNFIT = {
    "waits for the device's values": lambda self, loss: loss * float(loss > 0),
    "uses a tensor that is on the host": lambda self, loss: loss * _ON_HOST,
    "copies a tensor between the host and the device": lambda self, loss: loss * torch.ones(1).to(loss.device),
    "uploads Python's numbers": lambda self, loss: loss.expand(2)[[1, 0]].mean(),
    "changes .*calls": lambda self, loss: vars(self).update(calls=self.calls + 1) or loss * self.calls,
    "reads num_updates": lambda self, loss: loss * self.num_updates,
    "changes the setting vf_coef": lambda self, loss: setattr(self, "vf_coef", self.vf_coef / 2) or loss,
}


@pytest.mark.parametrize("reason", UNFIT)
def test_a_step_runs_eagerly_with_a_warning_if_it(reason):
    change = UNFIT[reason]

    class Unfit(PPO):
        def loss(self, batch):
            return change(self, super().loss(batch))

    def train(cuda_graphs):
        model = make(Unfit, discrete, cuda_graphs=cuda_graphs, n_steps=2, batch_size=2, n_epochs=4)
        model.calls = 0
        return model.learn(2)

    with pytest.warns(UserWarning, match=f"The gradient step runs without CUDA graphs, since .*{reason}"):
        with_and_without_graphs(train)


def test_a_policy_with_memory_is_told_why_it_trains_without_graphs():
    with pytest.warns(UserWarning, match="without CUDA graphs, since the sequences that an LSTM or GRU trains on vary"):
        make(PPO, discrete, cuda_graphs=True, n_steps=2, batch_size=2, n_epochs=1, **MEMORY).learn(2)


def test_a_capture_that_fails_names_the_setting_and_the_cause():
    class Unseen(PPO):
        def loss(self, batch):
            if stand_in.state.recording is not None:
                batch.returns.sum().item()  # as some of CUDA's kernels do within themselves
            return super().loss(batch)

    with pytest.raises(rollick.RollickError, match=r"Use cuda_graphs=False.*can't wait"):
        make(Unseen, discrete, cuda_graphs=True, n_steps=2, batch_size=2, n_epochs=3).learn(2)


def test_python_that_changed_unseen_is_an_error():
    class Timely(PPO):
        def loss(self, batch):
            return super().loss(batch) * (1 + time.perf_counter_ns() % 100_000)

    with pytest.raises(rollick.RollickError, match="A CUDA graph doesn't agree with eager torch"):
        make(Timely, discrete, cuda_graphs=True, **ROLLOUT).learn(16)


@pytest.mark.parametrize("optimiser", [torch.optim.RMSprop, torch.optim.RAdam])
def test_an_optimiser_that_is_not_fused_is_captured_too(optimiser):
    networks = {"optimizer_class": optimiser, "optimizer_kwargs": {"foreach": True}}  # which is the default on CUDA
    settings = {"networks": networks, "n_steps": 2, "learning_rate": rollick.LinearSchedule(0.01)}
    model = make(rollick.A2C, discrete, cuda_graphs=True, **settings).learn(10)
    assert graphs_of(model).n_replays == 3
    assert_alike(model, make(rollick.A2C, discrete, device="cpu", **settings).learn(10), tolerance=1e-4)


# Lightning, and the command that checks a real GPU.


def trainer_on(device, **options):
    from lightning.pytorch import Trainer
    from lightning.pytorch.accelerators import CPUAccelerator
    from lightning.pytorch.strategies import SingleDeviceStrategy

    class StandIn(CPUAccelerator):
        def setup_device(self, device):
            pass

    return Trainer(strategy=SingleDeviceStrategy(device, accelerator=StandIn()), **options)


def test_lightning_moves_adams_step_with_a_trained_model():
    from lightning.pytorch import Callback

    from rollick.integrations.lightning import AgentModule

    def places(optimiser):
        return {value.device for entries in optimiser.state.values() for value in entries.values()}

    seen = set()

    class Looking(Callback):
        def on_before_optimizer_step(self, trainer, module, optimiser):
            seen.update(places(optimiser))

    def trained(device):
        model = make(PPO, discrete, device="cpu", normalize=True, **ROLLOUT).learn(16)
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer_on(device, max_epochs=1, callbacks=[Looking()], **options).fit(AgentModule(model))
        assert places(model.parts.learner.engine.optimisers["policy"].inner) == {torch.device("cpu")}
        return model.learn(16)

    model = trained(DEVICE)
    assert seen == {DEVICE}
    assert_alike(model, trained(torch.device("cpu")))


@pytest.fixture(scope="module")
def gpu_check():
    main = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu_check.py"))["main"]
    return main, main.__globals__


def test_the_checks_for_a_real_gpu_pass_on_the_stand_in(gpu_check, monkeypatch, capsys):
    main, names = gpu_check
    monkeypatch.setitem(names, "trainer_on", trainer_on)
    case = names["Case"]("DQN", "MlpPolicy", "CartPole-v1", 4, 4, REPLAY | {"policy_kwargs": {"net_arch": [4]}})
    monkeypatch.setitem(names, "CASES", {"DQN": case})
    assert main(["--device", str(DEVICE), "--tiny", "--only", *names["CHECKS"]]) == 0
    assert capsys.readouterr().out.count(": passed") == 5


def test_without_a_gpu_its_checks_are_skipped_with_the_reason(gpu_check, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert gpu_check[0](["--only", "bits", "speed"]) == 0
    assert capsys.readouterr().out.count("skipped: torch") == 2
