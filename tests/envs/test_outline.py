import gymnasium
from pettingzoo.classic.tictactoe import tictactoe
from toys import Counter

from rollick.envs.outline import outline, outline_of_id


def test_an_environment_is_known_by_what_it_is_and_not_by_how_it_was_made():
    def make():
        return gymnasium.make("CartPole-v1", render_mode="rgb_array")

    assert outline(make()) == outline(gymnasium.vector.SyncVectorEnv([make])) == outline_of_id("CartPole-v1")
    wrapped = gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1", g=3.0))
    assert outline(wrapped) == {"env": "Pendulum-v1", "env_kwargs": {"g": 3.0}, "env_wrapper": ["ClipAction"]}
    assert outline(tictactoe.env())["env"] == "tictactoe_v3"


def test_text_among_the_arguments_is_told_apart_but_not_given_away():
    first, second = (outline(Counter(length=text))["env_kwargs"] for text in ("secret", "other"))
    assert first != second
    assert "secret" not in str(first)
