"""Nothing that a trace froze goes stale unnoticed, and what can't be compiled says why."""

import os
import random
import re
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import rollick
from rollick import A2C, PPO, Callback, ConfigError, RollickError
from rollick.engines.fused import engine as fused_engine
from rollick.engines.fused import steps
from rollick.engines.fused.rules import RULES

GAIN = 1.0
OPTIONS = SimpleNamespace(gain=1)


@dataclass(slots=True)
class Slotted:
    shift: int = 0


class Defaults:
    shift = 0


class Adjustable(nn.Module):
    features_dim = 6
    power = 1

    def __init__(self, space):
        super().__init__()
        self.linear = nn.Linear(4, 6)
        self.temperature = 1.0
        self.leak = 0.1
        self.flips = False
        self.shifts = [0.0]
        self.scales = np.ones(6, np.float32)
        self.offset = torch.zeros(6)
        self.slotted, self.defaults = Slotted(), Defaults()
        self.table = np.zeros((4096, 4), np.float32)
        self.decay = 0.99999

    def forward(self, x):
        x = nn.functional.leaky_relu(self.linear(x) / self.temperature, self.leak) ** self.power
        x = x * torch.tensor(self.scales) * GAIN * OPTIONS.gain + self.offset + self.shifts[0]
        x = x + self.slotted.shift + self.defaults.shift + torch.as_tensor(self.table)[7, 1]
        x = x * (1e-5 / (1 - self.decay))
        return -x if self.flips else x


def extractor(model):
    return model.policy.encoder.extractor


def double_output(module, inputs, output):
    return 2 * output


EDITS = {
    "activation": lambda model, patch: model.policy.actor.__setitem__(1, nn.ELU()),
    "forward hook": lambda model, patch: model.policy.actor[0].register_forward_hook(double_output),
    "pre-hook": lambda model, patch: model.policy.critic[0].register_forward_pre_hook(lambda _, given: 3 * given[0]),
    "gradient hook": lambda model, patch: model.policy.actor[0].weight.register_hook(lambda slope: -slope),
    "forward": lambda model, patch: setattr(model.policy.actor[1], "forward", torch.sin),
    "frozen": lambda model, patch: model.policy.actor[0].requires_grad_(False),
    "new data": lambda model, patch: setattr(model.policy.actor[0].bias, "data", torch.ones(8)),
    "float": lambda model, patch: setattr(extractor(model), "temperature", 0.3),
    "float that torch needs as a number": lambda model, patch: setattr(extractor(model), "leak", 0.9),
    "flag": lambda model, patch: setattr(extractor(model), "flips", True),
    "list": lambda model, patch: extractor(model).shifts.__setitem__(0, 0.5),
    "array": lambda model, patch: extractor(model).scales.fill(3),
    "tensor in place": lambda model, patch: extractor(model).offset.fill_(0.5),
    "another tensor": lambda model, patch: setattr(extractor(model), "offset", torch.ones(6)),
    "class attribute": lambda model, patch: patch.setattr(Adjustable, "power", 2),
    "global": lambda model, patch: patch.setitem(globals(), "GAIN", 3.0),
    "attribute of a global": lambda model, patch: patch.setattr(OPTIONS, "gain", 3),
    "slot": lambda model, patch: setattr(extractor(model).slotted, "shift", 1),
    "attribute over a class's": lambda model, patch: setattr(extractor(model).defaults, "shift", 1),
    "one entry of a large array": lambda model, patch: extractor(model).table.__setitem__((7, 1), 1),
    "float in Python's arithmetic": lambda model, patch: setattr(extractor(model), "decay", 0.999995),
    "setting": lambda model, patch: setattr(model, "normalize_advantage", True),
}


def make(engine="auto", kind=Adjustable, algorithm=A2C, **settings):
    options = {"net_arch": [8], "features_extractor_class": kind, "optimizer_class": torch.optim.SGD}
    return algorithm(
        "MlpPolicy", "CartPole-v1", engine=engine, policy_kwargs=options, seed=0, **{"n_steps": 8} | settings
    )


class Once(Callback):
    def __init__(self, edit):
        self.edit = edit

    def on_update(self, update):
        if self.model.num_updates == 1:
            self.edit(self.model)


def weights_after(engine, edit):
    with pytest.MonkeyPatch.context() as patch:
        model = make(engine, learning_rate=0.1).learn(24, Once(lambda model: edit(model, patch)))
    return torch.cat([parameter.detach().flatten() for parameter in model.policy.parameters()])


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_a_callback_has_the_effect_that_it_has_on_torch(edit):
    found, expected = (weights_after(engine, EDITS[edit]) for engine in ("fused", "torch"))
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-5)
    assert (expected - weights_after("torch", lambda *_: None)).abs().max() > 2e-5


def test_predict_and_workers_see_a_swapped_activation():
    weights = []
    for backend in ("inline", "process"):
        with make("fused", n_envs=2, backend=backend) as model:
            model.learn(
                48,
                Once(
                    lambda model: model.policy.actor[-1].register_forward_hook(
                        lambda *call: call[2] + torch.tensor([9, 0])
                    )
                ),
            )
        weights.append(model.policy.copy_of_weights())
        assert not model.predict(np.zeros((50, 4)))[0].any()
    np.testing.assert_equal(*weights)


def test_a_float_that_a_callback_anneals_needs_no_further_trace(monkeypatch):
    class Anneal(Callback):
        def on_step(self, rollout):
            extractor(self.model).temperature *= 0.99

    model = make("fused").learn(8)
    monkeypatch.setattr(steps.Tracer, "call", lambda *_: pytest.fail("it was traced again"))
    plain = make("torch").learn(8).learn(24, Anneal())
    torch.testing.assert_close(model.learn(24, Anneal()).policy.state_dict(), plain.policy.state_dict())


def test_a_loss_that_reads_the_steps_taken_is_traced_again_and_warns():
    class Timed(A2C):
        def loss(self, batch):
            self.record("steps", torch.tensor(float(self.num_timesteps)))
            return super().loss(batch)

    with pytest.warns(UserWarning, match=r"traced 20 times, the last because self\.num_timesteps had changed"):
        model = make("fused", algorithm=Timed).learn(8 * 21)
    assert model.logger.name_to_value["train/steps"] == 8 * 21


def extractor_with(function):
    class Odd(nn.Module):
        features_dim = 4

        def __init__(self, space):
            super().__init__()
            self.linear = nn.Linear(4, 4)
            self.calls = []

        def forward(self, x):
            return function(self, self.linear(x))

    return Odd


@pytest.mark.parametrize(
    ("function", "reason", "names_line"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, "a branch on data", True),
        (lambda self, x: x * x.detach().numpy().max(), "out of torch with numpy", True),
        (lambda self, x: torch.fft.fft(x).real, "lacks the operation aten._fft_r2c", True),
        (lambda self, x: x.double().exp().float(), "float64", True),
        (lambda self, x: x + x[x > 0].sum(), "indexes with a mask", True),
        (lambda self, x: self.calls.append(1) or x, r"running it changes policy\.encoder\.extractor\.calls", False),
        (lambda self, x: x - vars(self).setdefault("first", x.detach()[0]), r"changes .*\.first", False),
        (lambda self, x: setattr(self.linear.bias, "data", 0.5 + self.linear.bias.data) or x, r"changes .*bias", False),
        (lambda self, x: x + 0 * random.random(), "random numbers outside torch", False),
        (lambda self, x: x - x.mean(0), "depend on the other rows", False),
    ],
)
def test_what_cannot_be_compiled_runs_on_torch_with_its_reason(function, reason, names_line):
    kind = extractor_with(function)
    model = make(kind=kind)
    assert model.engine == "torch"
    assert re.search(reason, model.engine_reason)
    assert (f"{__file__}:{function.__code__.co_firstlineno}" in model.engine_reason) == names_line
    assert extractor(model).calls == []
    assert "first" not in vars(extractor(model))
    np.testing.assert_equal(
        model.learn(16).policy.copy_of_weights(), make("torch", kind).learn(16).policy.copy_of_weights()
    )
    with pytest.raises(ConfigError, match=reason):
        make("fused", kind).learn(8)


def test_a_missing_gradient_names_the_line_that_it_is_of(monkeypatch):
    def function(self, x):
        return nn.functional.mish(x)

    monkeypatch.delitem(RULES, "mish_backward")
    line = function.__code__.co_firstlineno + 1
    assert f"mish_backward, in the gradient of {__file__}:{line}" in make(kind=extractor_with(function)).engine_reason


def test_a_run_goes_on_with_torch_after_an_edit_that_cannot_be_compiled():
    def edit(model, patch):
        model.policy.actor[0].register_forward_hook(lambda _, given, output: output * output.max().item())

    with pytest.warns(UserWarning, match="goes on with the torch engine"):
        found = weights_after("auto", edit)
    torch.testing.assert_close(found, weights_after("torch", edit), atol=1e-6, rtol=1e-5)


def test_a_wrong_rule_is_an_error_before_the_first_step(monkeypatch):
    monkeypatch.setitem(RULES, "tanh_backward", lambda call, slope, y: slope * (1 - y * y) * 1.01)
    model = make()
    before = model.policy.copy_of_weights()
    with pytest.raises(RollickError, match="doesn't agree with torch: the gradient of"):
        model.learn(8)
    np.testing.assert_equal(model.policy.copy_of_weights(), before)


def test_python_that_changes_unseen_is_found_by_a_later_check(monkeypatch):
    monkeypatch.setattr(fused_engine, "CHECK_EVERY", 3)
    monkeypatch.setenv("GAIN", "1")
    model = make(kind=extractor_with(lambda self, x: x * float(os.getenv("GAIN")))).learn(16)
    monkeypatch.setenv("GAIN", "2")
    with pytest.raises(RollickError, match="doesn't agree with torch"):
        model.learn(32)


@pytest.mark.parametrize("name", ["PPO", "TRPO", "Rainbow", "SAC"])
def test_checks_change_no_bit(monkeypatch, name):
    class Noisy(nn.Sequential):
        features_dim = 8

        def __init__(self, space):
            super().__init__(nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.2))

    states, on_policy = [], name in ("PPO", "TRPO")
    settings = {"n_steps": 32} if on_policy else {"learning_starts": 48, "batch_size": 8, "prioritized_replay": True}
    options = {"net_arch": [8], "features_extractor_class": Noisy}
    for period in (10**9, 1):
        monkeypatch.setattr(fused_engine, "CHECK_EVERY", period)
        env = "Pendulum-v1" if name == "SAC" else "CartPole-v1"
        model = getattr(rollick, name)("MlpPolicy", env, engine="fused", seed=0, policy_kwargs=options, **settings)
        states.append(model.learn(64).parts.state_dict())
    np.testing.assert_equal(*states)


@pytest.mark.parametrize(
    ("algorithm", "policy"), [(A2C, "MlpPolicy"), (PPO, "MlpLstmPolicy"), (rollick.TRPO, "MlpPolicy")]
)
def test_one_program_serves_a_range_of_sizes(algorithm, policy):
    options = {"optimizer_class": torch.optim.SGD} | ({"lstm_hidden_size": 4} if "Lstm" in policy else {})
    fused, plain = (
        algorithm(policy, "Pendulum-v1", engine=engine, normalize_advantage=True, policy_kwargs=options, seed=0)
        for engine in ("fused", "torch")
    )
    with rollick.Sampler("Pendulum-v1", seed=0) as sampler:
        for rows in (37, 32, 63, 51):
            rollout = sampler.collect(fused.policy, rollick.Steps(rows))
            assert fused.update(rollout).metrics == pytest.approx(plain.update(rollout).metrics, rel=5e-3, abs=1e-5)
            torch.testing.assert_close(fused.policy.state_dict(), plain.policy.state_dict(), atol=2e-4, rtol=0)
            plain.policy.load_state_dict(fused.policy.state_dict())
    assert {key[1] for key in fused.parts.learner.engine.present()._variants} & {37, 32, 63, 51, (32, 48, 63)} == {
        (32, 48, 63)
    }


def test_a_loss_that_branches_on_its_size_gets_a_program_for_each():
    class BySize(A2C):
        def loss(self, batch):
            self.record("half", batch.returns.new_ones(len(batch.returns) // 2).sum())
            return super().loss(batch)

    model = BySize("MlpPolicy", "CartPole-v1", engine="fused", n_steps=1000)
    with rollick.Sampler("CartPole-v1", seed=0) as sampler:
        found = [model.update(sampler.collect(model.policy, rollick.Steps(n))).metrics["train/half"] for n in (37, 50)]
    assert found == [18, 25]


def test_after_the_first_wait_nothing_more_is_compiled_and_torchs_compiler_is_never_imported():
    script = """
import sys
import warnings
from numba.core import event
import numpy as np, rollick
from rollick.kernels.preparing import prepare_kernels
prepare_kernels()
with event.install_recorder("numba:compile") as compiled:
    for name, policy, env, settings in [
        ("PPO", "MlpLstmPolicy", "Pendulum-v1", {"n_steps": 32, "normalize": True, "use_sde": True}),
        ("TRPO", "MlpPolicy", "Taxi-v4", {"n_steps": 32, "frame_stack": 2}),
        ("Rainbow", "MlpPolicy", "CartPole-v1", {}),
        ("SAC", "MlpPolicy", "Pendulum-v1", {"batch_size": 8}),
    ]:
        rollick.evaluate(getattr(rollick, name)(policy, env, **settings).learn(110), env, n_episodes=1)
print([entry.data["dispatcher"].__name__ for _, entry in compiled.buffer], "torch._dynamo" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[] False"


def test_no_code_in_the_engines_names_an_algorithm():
    root = Path(rollick.__file__).parent
    for path in (*root.glob("engines/**/*.py"), *root.glob("kernels/*.py")):
        assert not re.search(r"\b(PPO|A2C|TRPO|DQN|Rainbow|SAC|TD3|DDPG)\b|rollick\.algorithms", path.read_text()), path


class Distilling(A2C):
    """Its loss reads more than the policy."""

    teacher = None
    weights = rollick.setting(None)

    def loss(self, batch):
        value = self.outputs(batch)[1]
        loss = super().loss(batch) + (self.weights["value"] + 0.1 * self.policy.version) * value.mean()
        return loss if self.teacher is None else loss + (self.teacher(batch["obs"])[:, 0] * value).mean()


@pytest.mark.parametrize("engine", ["fused", "auto"])
def test_what_a_loss_reads_beside_the_policy_is_watched(engine):
    found = []
    for own in (engine, "torch"):
        model = make(own, algorithm=Distilling, weights={"value": 0}, learning_rate=0.1).learn(8)
        model.teacher = nn.BatchNorm1d(4, momentum=0.0)
        model.learn(8).teacher.eval()
        model.learn(8).weights["value"] = 3
        found.append(model.learn(16).policy.state_dict())
    torch.testing.assert_close(*found, atol=1e-6, rtol=1e-5)


def test_a_step_that_assigns_a_setting_runs_on_torch():
    class Adapting(A2C):
        def loss(self, batch):
            self.vf_coef = self.vf_coef / 2
            return super().loss(batch)

    model = make(algorithm=Adapting).learn(16)
    assert (model.engine, model.vf_coef) == ("torch", 0.125)


def test_a_hook_that_only_looks_sees_every_real_row():
    model, seen = make(), SimpleQueue()
    model.policy.actor[0].register_forward_hook(lambda module, given, output: seen.put(len(output)))
    assert "returns nothing" in model.learn(8).engine_reason
    assert seen.qsize() >= 9


def test_a_model_that_changes_at_every_step_goes_to_torch():
    class Count(Callback):
        def on_step(self, rollout):
            extractor(self.model).shifts[0] += 0.01

    with pytest.warns(UserWarning, match="changes so often"):
        model = make().learn(32, Count())
    torch.testing.assert_close(model.policy.state_dict(), make("torch").learn(32, Count()).policy.state_dict())


def test_weights_that_are_given_other_memory_are_followed_without_a_trace(monkeypatch):
    fused, plain = (
        rollick.TD3("MlpPolicy", "Pendulum-v1", engine=e, policy_kwargs={"net_arch": [8]}) for e in ("fused", "torch")
    )
    observations, size = np.ones((3, 3)), len(parameters_to_vector(fused.policy.parameters()))
    fused.predict(observations, deterministic=True)
    monkeypatch.setattr(steps.Tracer, "call", lambda *_: pytest.fail("it was traced again"))
    vectors = [torch.randn(size, generator=torch.Generator().manual_seed(seed)) / 3 for seed in range(3)]
    copies = [vector.clone() for vector in vectors]
    for vector in vectors:
        for model in (fused, plain):
            vector_to_parameters(vector, model.policy.parameters())
        np.testing.assert_allclose(
            *(model.predict(observations, deterministic=True)[0] for model in (fused, plain)), atol=1e-5
        )
    torch.testing.assert_close(vectors, copies)


def test_data_under_the_name_of_a_method_does_no_harm():
    model = make("fused")
    model.loss, model.record = 0.5, []
    assert (model.learn(8).num_updates, model.loss, model.record) == (1, 0.5, [])


def test_the_step_count_moves_freely_through_now_and_is_watched_as_an_attribute():
    class ByNow(A2C):
        def loss(self, batch):
            self.record("steps", self.now("num_timesteps"))
            return super().loss(batch)

    class ByAttribute(A2C):
        def loss(self, batch):
            self.record("steps", torch.tensor(float(self.num_timesteps)))
            return super().loss(batch)

    with warnings.catch_warnings():
        warnings.simplefilter("error")  # twenty traces would draw a warning
        by_now = ByNow("MlpPolicy", "CartPole-v1", engine="fused").learn(150)
    by_attribute = ByAttribute("MlpPolicy", "CartPole-v1", engine="fused").learn(15)
    assert by_now.logger.name_to_value["train/steps"] == 150
    assert by_attribute.logger.name_to_value["train/steps"] == 15


def test_the_policy_of_another_model_is_watched():
    teacher = A2C("MlpPolicy", "CartPole-v1", seed=1)

    class Taught(A2C):
        def loss(self, batch):
            self.record("taught", teacher.policy.critic(batch["obs"]).abs().max())
            return super().loss(batch)

    model = Taught("MlpPolicy", "CartPole-v1", engine="fused", seed=0).learn(5)
    assert model.logger.name_to_value["train/taught"] > 0
    teacher.policy.critic[-1] = nn.Linear(64, 1, bias=False).requires_grad_(False)
    teacher.policy.critic[-1].weight.zero_()
    assert model.learn(5).logger.name_to_value["train/taught"] == 0
