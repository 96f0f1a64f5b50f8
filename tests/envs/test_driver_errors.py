"""What users are told of an environment or a game that breaks its contract."""

import warnings

import pytest
from faults import Drift
from pettingzoo.utils import BaseParallelWrapper
from tables import Together, Turns

from rollick import EnvError, Sampler, Steps

SCRIPT = [("A", {"A": 1}, {}), ("B", {"B": 1}, {"A": "terminated", "B": "terminated"})]
LIVES = {"A": (0, 2, "terminated")}


def play(env):
    with Sampler(env) as sampler:
        sampler.collect("random", Steps(9))


@pytest.mark.parametrize("kind", [Drift, lambda: Turns(SCRIPT), lambda: Together(LIVES)])
@pytest.mark.parametrize("method", ["reset", "step"])
def test_an_environments_exception_is_the_cause(kind, method):
    error = KeyError("mine")

    def fail(*args, **kwargs):
        raise error

    env = kind()
    setattr(env, method, fail)
    with pytest.raises(EnvError) as caught:
        play(env)
    assert caught.value.__cause__ is error


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda result: result[:4], "it returned 4 results"),
        (lambda result: None, "it returned None"),
        (lambda result: (result[0], 1.0, *result[2:]), "its rewards are 1.0. For a team's reward"),
        (lambda result: (*result[:2], False, *result[3:]), "its terminations are False"),
        (lambda result: (*result[:4], [{}]), "its infos are"),
    ],
)
def test_a_parallel_game_is_told_what_step_returns(spoil, words):
    class Spoiling(BaseParallelWrapper):
        def step(self, actions):
            return spoil(super().step(actions))

    with pytest.raises(EnvError, match=rf"must return \(observations, rewards, .* by agent, but {words}"):
        play(Spoiling(Together(LIVES)))


class Forgetful(Turns):
    def _accumulate_rewards(self):
        pass


@pytest.mark.parametrize("script", [SCRIPT, [("A", {"A": 1}, {})] * 20], ids=["short", "long"])
def test_a_game_that_never_accumulates_its_rewards_is_warned_of(script):
    with pytest.warns(UserWarning, match="_accumulate_rewards") as caught:
        play(Forgetful(script))
    assert len(caught) == 1


def test_a_game_that_pays_in_its_own_way_is_not():
    class OwnLast(Forgetful):
        def last(self):
            obs, _, *rest = super().last()
            return obs, 1.0, *rest

    with warnings.catch_warnings(action="error"):
        play(OwnLast(SCRIPT))
        play(Turns(SCRIPT))
