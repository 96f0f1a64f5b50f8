"""What a search may try: the ready spaces, and what files and options make of them."""

import json
from pathlib import Path

import pytest

import rollick
from rollick import catalogue
from rollick.cli import main
from rollick.errors import ConfigError
from rollick.experiments.config.plan import resolve
from rollick.experiments.tuning import problem, results, search
from rollick.experiments.tuning.ranges import Range
from rollick.experiments.tuning.ready import ready_space
from rollick.experiments.tuning.request import Request

CONTINUOUS = ("SAC", "TQC", "CrossQ", "TD3", "DDPG")


def space_of(env="CartPole-v1", space=None, text=None, score=None, threshold=None, **options):
    if text is not None:
        space = Path("space.yaml")
        space.write_text(text)
    request = Request(
        options=list(({"preset": False} | options).items()),
        minutes=1,
        steps=None,
        space=space,
        score=score,
        minimize=False,
        threshold=threshold,
        seeds=5,
        seed=None,
        config=None,
        out=None,
        eval_episodes=2,
        say=None,
        python_env=env,
    )
    return problem.understand(request)[0]


def drawn_plans(space, count):
    points = [space.centre(), space.nearest_to_start()]
    points += [search.propose(space, {}, [space.centre()], None, seed=[index]) for index in range(count)]
    return [space.plan_at(point) for point in points]


@pytest.mark.parametrize("algo", catalogue.ALGORITHMS)
@pytest.mark.parametrize("preset", [False, True])
def test_every_algorithm_takes_the_points_of_its_whole_ready_space(algo, preset):
    env = "CartPole-v1"
    if algo in CONTINUOUS or (preset and algo in ("PPO", "A2C", "TRPO", "ARS")):
        env = "MountainCarContinuous-v0"  # whose presets have gSDE, noise and gradient_steps
    space = space_of(env, algo=algo, preset=preset)
    assert {"normalize", "net_arch", "learning_rate"} <= space.as_json().keys()
    ready = {name: dimension.as_json() for name, dimension in ready_space(catalogue.lookup(algo)).items()}
    if env == "CartPole-v1":
        ready = {name: entry for name, entry in ready.items() if "sde" not in name}
    assert space.as_json() == ready
    for plan in drawn_plans(space, 8):
        plan.settings = plan.algorithm(plan.policy, None, **plan.settings).parts.settings.as_dict() | {"seed": None}
        Path("best.yaml").write_text(results.settings_file(plan))
        assert resolve([], Path("best.yaml")).as_json() == plan.as_json() | {"preset": None}


def test_the_centre_of_ppos_space():
    space = space_of("Pendulum-v1")
    assert results.changed_settings(space.plan_at(None)) == {}
    settings = space.plan_at(space.centre()).settings
    assert settings["learning_rate"] == rollick.LinearSchedule(0.001)  # the root of 2e-4 times 5e-3
    assert (settings["normalize"], settings["n_envs"], settings["n_steps"]) == (True, 16, 128)
    assert not settings["use_sde"]
    assert "sde_sample_freq" not in settings


def test_a_file_narrows_the_space_and_fixes_settings():
    space = space_of(text="gamma: [0.99, 0.9]\nvf-coef: {low: 0, high: 1}\nn_envs: 4\nnet_arch: [[8, 8]]", n_epochs=3)
    entries = space.as_json()
    assert entries["gamma"] == [0.9, 0.99]
    assert "learning_rate" in entries
    assert not entries.keys() & {"n_envs", "net_arch", "n_epochs"}
    plans = drawn_plans(space, 5)
    for plan in [space.plan_at(None), *plans]:
        assert (plan.settings["n_envs"], plan.settings["n_epochs"]) == (4, 3)
        assert plan.settings["policy_kwargs"] == {"net_arch": [8, 8]}
    assert all(0 < plan.settings["vf_coef"] < 1 for plan in plans)  # though its ends were written as whole numbers


def test_a_file_replaces_the_space():
    space = space_of(text="replace: true\nn_steps: {low: 1e1, high: 1e3, log: true}\nactivation_fn: [relu, tanh]")
    assert space.as_json() == {
        "n_steps": {"low": 10, "high": 1000, "log": True},
        "activation_fn": ["nn.ReLU", "nn.Tanh"],
    }
    assert space.plan_at(space.centre()).settings["n_steps"] == 100


def test_a_dry_run_prints_a_file_that_gives_the_same_space(capsys):
    assert main(["tune", "Pendulum-v1", "--algo", "sac", "--no-preset", "--n-envs", "2", "--dry-run"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert "n_envs" not in printed
    assert space_of("Pendulum-v1", algo="sac", text=json.dumps(printed | {"replace": True})).as_json() == printed
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("options", "left_out"),
    [
        ({"bound": rollick.Steps(8)}, {"n_steps"}),
        ({"use_sde": False}, {"use_sde", "sde_sample_freq"}),
        ({"sde_sample_freq": 8, "use_sde": True}, {"use_sde", "sde_sample_freq"}),
        ({"policy_kwargs": {"net_arch": [4]}}, {"net_arch"}),
        ({"algo": "sac", "gradient_steps": 2}, {"updates_per_step"}),
        ({"algo": "td3", "action_noise": rollick.NormalActionNoise(0.0, 0.1)}, {"noise_type", "noise_std"}),
        ({"algo": "ars", "policy": "LinearPolicy"}, {"net_arch"}),
    ],
)
def test_ready_dimensions_give_way_to_fixed_settings(options, left_out):
    space = space_of("Pendulum-v1", **options)
    assert ready_space(space.start.algorithm).keys() - space.as_json().keys() == left_out
    for plan in drawn_plans(space, 4):
        plan.algorithm(plan.policy, None, **plan.settings)


def test_an_algorithm_of_the_users_has_the_space_of_its_base():
    class Mine(rollick.PPO):
        bonus: float = rollick.setting(0.1, "A weight.")

    space = space_of(algo=Mine, space={"bonus": [0.1, 0.2]})
    assert space.as_json() == space_of().as_json() | {"bonus": [0.1, 0.2]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama: [0.9, 0.99]", r"line 1: PPO has no setting 'gama'. Did you mean 'gamma'"),
        ("n_envs: 2\ngamma: [0.9, 1.5]", r"line 2: gamma=1.5 is not valid"),
        ("gamma: {low: 0.9, high: 2}", r"gamma=2 is not valid"),
        ("gamma: {low: 0.9}", "needs both low and high"),
        ("gamma: {low: 0.9, high: 0.5}", "a low below its high"),
        ("gamma: {low: 0, high: 1, log: true}", "low must be above 0"),
        ("gamma: {low: 0.5, high: 1, decay: true}", "gamma=LinearSchedule"),
        ("gamma: {low: 0.5, hihg: 1}", "Did you mean 'high'"),
        ("gamma: []", "empty list"),
        ("gamma: [0.9, 0.90]", "twice"),
        ("net_arch: [128, 64]", "a list of networks"),
        ("net_arch: [[8], [9]]\npolicy_kwargs.net_arch: [[8], [9]]", "repeated"),
        ("policy_kwargs: {net_arch: [[8], [9]]}", "an entry of its own"),
        ("seed: [1, 2]", "no place in a space"),
        ("env_kwargs.g: [1, 2]", "no place in a space"),
        ("compile_env: [true, false]", "where a run takes place"),
        ("sde_sample_freq: [1, 2]", "only with use_sde"),
        ("n_epochs: [1, 2]", "both fixed and searched"),
        ("replace: true\ngamma: 0.9", "No setting is left"),
    ],
)
def test_a_bad_file_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        space_of(text=text, n_epochs=2)


def test_a_problem_without_a_score_is_refused():
    with pytest.raises(ConfigError, match=r"info\['speed'\]"):
        space_of(score="speed")
    with pytest.raises(ConfigError, match="DQN"):
        space_of("Pendulum-v1", algo="dqn")
    with pytest.raises(ConfigError, match="say little in self-play"):
        space_of("classic/tictactoe-v3", threshold=0.5)
    with pytest.raises(ConfigError, match="another learner"):
        space_of("classic/tictactoe-v3", players={"player_2": "learn"})


def test_rounding_keeps_a_narrow_range_apart_and_within_its_ends():
    assert Range(1e-4, 1e-2, log=True).value_at(0.00123456) == 0.00123
    assert Range(0.99, 0.999).value_at(0.9945678) == 0.99457
    assert Range(1.2345e-4, 1e-2, log=True).value_at(1.2346e-4) == 1.2345e-4


def test_an_environments_text_stays_text_in_the_settings_file():
    plan = resolve([("env", "CartPole-v1")])
    plan.env.kwargs.update(a="1e3", b="none", c="dict(a=1)", d='é\n"x": # \x85\U0001f600', e=1e-5, f=[None, True])
    Path("best.yaml").write_text(results.settings_file(plan), "utf-8")
    assert resolve([], Path("best.yaml")).env.kwargs == plan.env.kwargs
