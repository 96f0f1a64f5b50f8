"""The column that a sampler records for a central critic."""

import numpy as np
import pytest
from gymnasium import spaces
from hidden_states import LENGTH, Stateless, Weather
from pettingzoo.utils import parallel_to_aec

from rollick import ConfigError, EnvError, Sampler, Steps, View

AFTER = {"after": View("central_state", 1)}


def collected(env, steps, **options):
    with Sampler(env, backend="inline", seed=0, central_state=True, **options) as sampler:
        return sampler.collect("random", Steps(steps))


@pytest.mark.parametrize("is_turn_based", [False, True])
def test_a_row_has_the_state_that_it_was_acted_in_and_the_true_next_one(is_turn_based):
    env = parallel_to_aec(Weather()) if is_turn_based else Weather()
    for trajectory in collected(env, 2 * LENGTH * (1 + is_turn_based), views=AFTER):
        steps, weather = trajectory["central_state"].T
        assert steps.tolist() == [0, 1, 2, 3] * 2
        np.testing.assert_allclose(weather, trajectory["reward"], rtol=1e-6)
        assert trajectory["after"][:, 0].tolist() == [1, 2, 3, 4] * 2


@pytest.mark.parametrize("is_turn_based", [False, True])
def test_without_a_state_it_is_the_observations_of_those_present(is_turn_based):
    env = parallel_to_aec(Stateless(dies_at=2)) if is_turn_based else Stateless(dies_at=2)
    first, second = collected(env, 6 if is_turn_based else 4, views=AFTER)
    of_a, of_b = first["central_state"]["observations"]
    assert of_a.tolist() == [[0, 0], [1, 0], [2, 0], [3, 0]]
    assert of_b.tolist() == [[0, 1], [1, 1], [0, 0], [0, 0]]
    assert first["central_state"]["present"].tolist() == [[1, 1], [1, 1], [1, 0], [1, 0]]
    assert first["after"]["observations"][0][-1].tolist() == [4, 0]  # a truncated agent is still there
    assert second["central_state"]["observations"][0].tolist() == [[0, 0], [1, 0]]


def test_the_game_is_asked_once_a_step_and_only_on_request():
    class Counted(Weather):
        calls = 0

        def state(self):
            self.calls += 1
            return super().state()

    with Sampler(env := Counted()) as sampler:
        assert "central_state" not in sampler.collect("random", Steps(3))[0]
    assert env.calls == 0
    collected(env, 3)
    assert env.calls == 1 + 3


@pytest.mark.parametrize(
    ("state", "message"),
    [(np.float32([0, np.nan]), "central_state holds nan"), (np.zeros(3), r"state\(\) has shape \(3,\)")],
)
def test_a_bad_state_is_an_error(state, message):
    env = Weather()
    env.state = lambda: state
    with pytest.raises(EnvError, match=message):
        collected(env, 1)


def test_what_cannot_give_a_state_is_told():
    with pytest.raises(ConfigError, match="critic_only_keys"):
        collected("CartPole-v1", 1)
    with pytest.warns(UserWarning, match="no state_space"):
        collected(Weather(has_state=False), 1)
    env = Weather()
    env.state_space = spaces.Text(3)
    with pytest.raises(ConfigError, match="state_space is Text"):
        collected(env, 1)
