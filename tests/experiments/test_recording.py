import base64
import os
import re
from pathlib import Path

import gymnasium
import imageio.v3 as iio
import numpy as np
import pytest
from toys import Counter

import rollick
from rollick import ConfigError, EnvError
from rollick.experiments import trials


class Fading(Counter):
    """Its picture's brightness is 40 times the count."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None, length=3):
        super().__init__(length)
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.length = (options or {}).get("length", self.length)
        return super().reset(seed=seed)

    def render(self):
        return np.full((9, 15, 3), 40 * self.count, np.uint8)


gymnasium.register("Fading-v0", Fading)


def counts(recording):
    return [round(frame[4, 4].mean() / 40) for frame in iio.imiter(recording.path)]


@pytest.mark.parametrize(
    ("env", "path"), [("Fading-v0", "a.gif"), (Fading, "in/a.mp4"), (lambda: Fading("rgb_array"), "a.webm")]
)
def test_a_video_has_every_state_once_and_plays_in_a_notebook(env, path):
    recording = rollick.record("random", env, path, n_episodes=2)
    assert counts(recording) == [0, 1, 2, 3] * 2
    assert recording.evaluation.returns.tolist() == [3, 3]
    embedded = re.search(r'base64,([^"]+)', recording._repr_html_())[1]
    assert base64.b64decode(embedded) == Path(recording).read_bytes() == Path(path).read_bytes()


def test_an_instance_is_left_as_it_was():
    env = Fading("rgb_array")
    assert counts(rollick.record("random", env, "a.gif", reset_options={"length": 5}, max_steps=4)) == [0, 1, 2, 3, 4]
    assert not {"step", "reset"} & set(vars(env))


def test_an_endless_episode_is_cut_with_a_warning(monkeypatch):
    monkeypatch.setattr(trials, "MAX_STEPS", 2)
    with pytest.warns(UserWarning, match="1 of the episodes were cut at 2 steps"):
        assert counts(rollick.record("random", Fading, "a.gif")) == [0, 1, 2]


@pytest.mark.parametrize("env", ["CartPole-v1", "classic/tictactoe-v3"])
def test_it_shows_the_episodes_of_evaluate_without_a_display(env, monkeypatch):
    monkeypatch.delenv("SDL_VIDEODRIVER")
    recording = rollick.record("random", env, "a.gif", seed=3)
    expected = rollick.evaluate("random", env, 1, seed=3)
    assert recording.evaluation.lengths.tolist() == expected.lengths.tolist()
    assert len(list(iio.imiter("a.gif"))) > 4
    assert "SDL_VIDEODRIVER" not in os.environ


def test_what_cannot_be_recorded_leaves_no_file():
    class Blind(Counter):
        def render(self):
            return None

    for env, path, error, message in [
        (Fading, "a.png", ConfigError, "must end in"),
        (Fading(), "a.gif", ConfigError, "render_mode=None. To record it"),
        (gymnasium.vector.SyncVectorEnv([Fading]), "a.gif", ConfigError, "batched"),
        (Blind, "a.gif", EnvError, "must return an image"),
        (Blind, "a.mp4", EnvError, "must return an image"),
    ]:
        with pytest.raises(error, match=message):
            rollick.record("random", env, path)
    assert os.listdir() == []
