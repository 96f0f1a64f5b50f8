import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from tables import Turns
from toys import Counter

import rollick
from rollick.sampling import check


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr(check, "_MOST_STEPS_TO_AN_END", 500)


def counter(**attributes):
    return type("Mine", (Counter,), attributes)


def paying(scale):
    return lambda: wrappers.TransformReward(Counter(), lambda reward: scale * reward)


def with_info(self, **arguments):
    return Counter.reset(self, **arguments)[0], {"legal_moves": [0]}


@pytest.mark.parametrize(
    ("env", "problem", "advice"),
    [
        (counter(action_space=spaces.Box(0, 5000, (1,))), "ranges from 0 to 5000", '"squash_output": True'),
        (counter(action_space=spaces.Box(2, 3, (1,))), "ranges from 2 to 3", '"squash_output": True'),
        (counter(action_space=spaces.Box(-1e-3, 1e-3, (1,))), "to 0.001", '"squash_output": True'),
        (counter(action_space=spaces.Box(50, np.inf, (1,))), "from 50 to inf", 'PPO("MlpPolicy", Mine)'),
        (paying(-1e5), "size 1e+05, which is too large", "normalize=True"),
        (paying(1e-7), "too small", "normalize=True"),
        (lambda: wrappers.TransformObservation(Counter(), lambda obs: obs * 1e4, None), "size 3e+04", "normalize"),
        (lambda: Counter(-1), "No episode ended in 500 steps", "TimeLimit(made, 1000)"),
        (counter(action_mask=lambda self: [1, 0]), "Mine.action_mask seems", "made.unwrapped.action_mask\n"),
        (counter(legal_actions=lambda self: [0, 1]), "Mine.legal_actions seems", 'PPO("MlpPolicy", Mine)'),
        (counter(reset=with_info), "info['legal_moves'] seems", 'PPO("MlpPolicy", Mine)'),
    ],
)
def test_what_would_train_badly_is_named_with_its_remedy(env, problem, advice):
    findings = rollick.check(env, 40, compile_env=False)
    [found] = findings.problems
    assert problem in found
    assert advice in str(findings.advice)


@pytest.mark.parametrize(
    "env",
    [
        lambda: Counter(450),  # far longer than the steps that were asked for
        counter(action_space=spaces.Box(0, 1, (1,))),
        counter(action_masks=lambda self: [1, 0], valid_action_mask=lambda self: [1, 0]),
        counter(mask=np.ones(3)),
        "Pendulum-v1",
    ],
)
def test_what_only_looks_like_that_passes(env):
    assert rollick.check(env, 40, compile_env=False).problems == []


def test_rewards_that_are_all_zero_get_a_note():
    findings = rollick.check(paying(0), 40, compile_env=False)
    assert not findings.problems
    assert "Note: Every reward was 0" in str(findings)


class Awkward(Counter):
    """It never ends, pays far too much, and takes only the action that its misnamed mask allows."""

    def step(self, action):
        self.illegal = getattr(self, "illegal", 0) + action
        return np.zeros(1, np.float32), 1e5, False, False, {}

    def get_action_mask(self):
        return np.array([True, False])


@pytest.mark.parametrize("as_instance", [False, True])
def test_the_advice_runs_and_mends_what_was_found(as_instance):
    env = Awkward() if as_instance else Awkward
    findings = rollick.check(env, 40, compile_env=False)
    assert len(findings.problems) == 3
    _, code = str(findings).split("To train on it:")
    names = {"Awkward": Awkward, "env": env}
    exec(code.replace("100_000, progress_bar=True", "1"), names)
    [trained_on] = names["model"].get_env().envs
    trained_on.unwrapped.illegal = 0
    assert rollick.evaluate(names["model"], trained_on, 1, deterministic=False).lengths.tolist() == [1000]
    assert trained_on.unwrapped.illegal == 0
    assert names["model"].normalize


@pytest.mark.parametrize("batched", [False, True])
def test_the_speed_counts_only_the_environments_own_time(monkeypatch, batched):
    class Timed(Counter):
        def step(self, action):
            now[0] += 0.002
            return super().step(action)

    def clock():
        now[0] += 1e-9
        return now[0]

    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", clock)
    env = gymnasium.vector.SyncVectorEnv([Timed] * 3, autoreset_mode="SameStep") if batched else Timed()
    assert rollick.check(env, 40, compile_env=False).steps_per_second == pytest.approx(500, rel=1e-3)
    assert "step" not in vars(env)


SCRIPT = [("A", {"A": 1}, {}), ("B", {"A": 2}, {}), ("A", {}, {}), ("B", {}, {"A": "terminated", "B": "terminated"})]


class NeverAdding(Turns):
    def last(self):
        obs, _, *rest = super().last()
        return obs, 0, *rest


class NeverClearing(Turns):
    def step(self, action):
        agent = self.agent_selection
        before = self._cumulative_rewards[agent]
        super().step(action)
        if action is not None:
            self._cumulative_rewards[agent] += before


@pytest.mark.filterwarnings("ignore:The game fills")
@pytest.mark.parametrize(
    ("game", "expected"),
    [
        (Turns, []),
        (NeverAdding, ["up to 3 since its last turn, but last() gives it 0"]),
        (NeverClearing, ["up to 0 since its last turn, but last() gives it 3"]),
    ],
)
def test_a_games_turns_must_pay_what_its_rewards_add_up_to(game, expected):
    problems = rollick.check(lambda: game(SCRIPT), 40, compile_env=False).problems
    assert len(problems) == len(expected)
    assert all(words in problem for words, problem in zip(expected, problems, strict=True))
