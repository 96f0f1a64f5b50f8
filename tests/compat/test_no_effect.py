"""Whatever a script does to one of SB3's names either has its effect, or draws a warning or an error."""

import warnings

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium.wrappers import TransformReward
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toys import Counter, assert_same_weights

import rollick
from rollick import A2C, DQN, PPO, ConfigError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SMALL = {"policy_kwargs": {"net_arch": [8]}, "engine": "torch", "seed": 0}
WORKING = {
    *("learn", "predict", "save", "load", "get_env", "set_env", "get_vec_normalize_env", "set_logger"),
    *("save_replay_buffer", "load_replay_buffer", "logger", "policy", "env", "num_timesteps", "lr_schedule"),
    *("replay_buffer", "exploration_rate"),
}
"""The names that mean here what they mean in SB3, apart from settings."""
UNREAD_BY_SB3 = {
    "PPO": {"action_noise"},
    "A2C": {"action_noise"},
    "TRPO": {"action_noise", "ent_coef", "vf_coef", "max_grad_norm"},
    "DQN": {"action_noise", "use_sde", "sde_sample_freq", "use_sde_at_warmup"},
    "SAC": set(),
    "TD3": {"use_sde", "sde_sample_freq", "use_sde_at_warmup"},
    "DDPG": {"use_sde", "sde_sample_freq", "use_sde_at_warmup"},
}
"""What an algorithm of SB3's inherits, and has no use for itself."""


def is_told(action, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            action(*arguments)
        except ConfigError:
            return True
    return bool(caught)


@pytest.mark.parametrize("name", UNREAD_BY_SB3)
def test_every_name_of_sb3s_model_works_or_warns(name):
    env = "CartPole-v1" if name == "DQN" else "Pendulum-v1"
    sizes = {} if name in ("PPO", "A2C", "TRPO") else {"buffer_size": 9}
    theirs = (getattr(sb3, name, None) or getattr(sb3_contrib, name))("MlpPolicy", env, **sizes)
    theirs._setup_learn(1)
    kind = getattr(rollick, name)
    model = kind("MlpPolicy", env, **sizes)
    live = {setting for setting, field in kind.settings_class.fields().items() if field.metadata["live"]}
    names = {member for member in dir(theirs) if not member.startswith(("__", "_abc"))}
    names -= WORKING | UNREAD_BY_SB3[name] | live
    assert [member for member in sorted(names) if not is_told(setattr, model, member, None)] == []
    methods = sorted(member for member in names if callable(getattr(type(theirs), member, None)))
    assert [member for member in methods if not is_told(type, "Mine", (kind,), {member: print})] == []


def test_an_override_warns_once_at_the_users_line_however_it_is_made():
    class Mixin:
        def collect_rollouts(self): ...

    with pytest.warns(UserWarning, match="never uses") as caught:

        class Mine(Mixin, PPO):
            def train(self): ...

    assert [str(warning.message).split()[0] for warning in caught] == ["Mine.collect_rollouts", "Mine.train"]
    assert {warning.filename for warning in caught} == {__file__}

    class Further(Mine):
        critic = "a name that only other algorithms of SB3's have"

    Further.train = print
    with pytest.warns(UserWarning, match="Further.train") as caught:
        model = Further()
    assert caught[0].filename == __file__
    model.notes = "mine"
    with pytest.warns(UserWarning, match="call set_env") as caught:
        model._last_obs = 3
    assert (caught[0].filename, model._last_obs) == (__file__, 3)
    with pytest.warns(UserWarning, match="doesn't choose the actions"):
        type("Mine", (DQN,), {"predict": print})


def test_assigning_an_optimiser_to_the_policy_warns():
    policy = A2C("MlpPolicy", Counter, **SMALL).policy
    with pytest.warns(UserWarning, match="optimizer_class"):
        policy.optimizer = torch.optim.SGD(policy.parameters())


def test_assigning_the_schedule_or_the_environment_works():
    model = A2C("MlpPolicy", Counter, learning_rate=0.5, **SMALL)
    constant = model.lr_schedule
    model.lr_schedule = lambda remaining: constant(remaining) * remaining
    expected = A2C("MlpPolicy", Counter, learning_rate=lambda remaining: remaining / 2, **SMALL)
    assert_same_weights(model.learn(15), expected.learn(15))
    model.env = Counter(length=5)
    assert model.learn(5).ep_info_buffer == [{"r": 5, "l": 5}]


class Editing(BaseCallback):
    def __init__(self, edit):
        super().__init__()
        self.edit = edit

    def _on_step(self):
        self.edit(self.locals)
        return True


def add_one(values):
    values["rewards"] += 1


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(A2C, {"backend": "inline"}), (DQN, {"buffer_size": 50, "learning_starts": 4})],
)
def test_rewards_that_callbacks_edit_in_place_are_trained_on(kind, settings):
    settings = SMALL | settings | {"n_envs": 2, "engine": "fused"}
    tripled = kind("MlpPolicy", lambda: TransformReward(Counter(), lambda reward: 3 * reward), **settings)
    with kind("MlpPolicy", Counter, **settings) as model, tripled:
        model.learn(20, [CallbackList([Editing(add_one)]), Editing(add_one)])
        assert_same_weights(model, tripled.learn(20))
    assert model.ep_info_buffer[0] == {"r": 3, "l": 3}  # the logged returns are the environment's, as in SB3


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("new_obs", lambda values: values["new_obs"].fill(9)),
        ("actions", lambda values: values["actions"].fill(9)),
        ("dones", lambda values: values["dones"].fill(True)),
        ("values", lambda values: values["values"].add_(1)),
        ("infos", lambda values: values["infos"][0].update(terminal_observation=np.ones(1))),
        ("rewards", lambda values: values.update(rewards=values["rewards"] + 1)),
        ("total_timesteps", lambda values: values.update(total_timesteps=99)),
    ],
)
def test_any_other_edit_of_locals_warns_once_and_changes_nothing(name, edit):
    with pytest.warns(UserWarning, match="no effect") as caught:
        model = A2C("MlpPolicy", Counter, **SMALL).learn(10, Editing(edit))
    assert sum(f"[{name!r}]" in str(warning.message) for warning in caught) == 1
    assert_same_weights(model, A2C("MlpPolicy", Counter, **SMALL).learn(10))


def test_notes_of_a_callbacks_own_draw_no_warning_and_rewards_must_stay_finite():
    def note(values):
        values["mine"] = torch.zeros(1)
        values["infos"][0]["mine"] = 1

    model = A2C("MlpPolicy", Counter, **SMALL).learn(5, Editing(note))
    with pytest.raises(ConfigError, match="finite"):
        model.learn(5, Editing(lambda values: values["rewards"].fill(np.nan)))


def test_a_function_is_a_callback_as_in_sb3():
    def run(library):
        seen = []

        def watch(own, _):
            seen.append((own["self"].num_timesteps, own["new_obs"].item(), own["dones"].item()))
            return len(seen) < 7

        library.A2C("MlpPolicy", Counter()).learn(20, watch)
        return seen

    assert run(rollick) == run(sb3)
    model = A2C("MlpPolicy", Counter, **SMALL)
    assert model.learn(10, lambda *_: None, checkpoint_dir="run").num_updates == 2
    with pytest.raises(ConfigError, match="two arguments"):
        model.learn(5, lambda model: True)
    with pytest.raises(ConfigError, match="an instance"):
        model.learn(5, Editing)


def test_an_edit_of_rewards_warns_where_replay_stores_those_of_a_vec_normalize():
    model = DQN("MlpPolicy", VecNormalize(DummyVecEnv([Counter])), buffer_size=9, **SMALL)
    with pytest.warns(UserWarning, match="'rewards'.*no effect"):
        model.learn(4, Editing(add_one))
