"""The standard preprocessing of Atari games (Mnih et al., 2015). Frames are stacked by a view, not here."""

import importlib.util
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import wrappers

from rollick.errors import missing_extra

_WRAPPER_STATE = ("_lives", "_game_goes_on", "episode_returns", "episode_lengths", "obs_buffer", "last_action")
"""The attributes that the wrappers carry from one step to the next."""


def make(env_id: str, **kwargs: Any) -> gymnasium.Env[Any, Any]:
    """The Atari game of an id, with the standard preprocessing. `kwargs` go to `gymnasium.make`."""
    if importlib.util.find_spec("cv2") is None:
        raise missing_extra(f"The environment {env_id!r}", "atari")
    # The emulator's saved state lacks the action that sticks, so a wrapper takes that job over.
    stickiness = (gymnasium.spec(env_id).kwargs | kwargs).get("repeat_action_probability", 0.25)
    options = {"frameskip": 1, "obs_type": "grayscale", **kwargs, "repeat_action_probability": 0.0}
    game: Any = wrappers.StickyAction(gymnasium.make(env_id, **options), stickiness)
    frames = wrappers.AtariPreprocessing(game, grayscale_newaxis=True)
    # Scores are recorded inside the clipping and the lives, so that logs show whole games.
    return Lives(wrappers.RecordEpisodeStatistics(frames))


class Lives(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Each life is an episode that starts by pressing FIRE, and a reward is reduced to its sign."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        game: Any = env.unwrapped
        self._ale = game.ale
        meanings = game.get_action_meanings()
        self._first_action = meanings.index("FIRE") if "FIRE" in meanings else 0
        self._lives = 0
        self._game_goes_on = False  # whether the last step ended a life, but not the game

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start the next life. The game itself is reset only if it is over, or if a `seed` is given."""
        if seed is not None or not self._game_goes_on:
            self.env.reset(seed=seed, options=options)
        self._game_goes_on = False
        obs, _, terminated, truncated, info = self.env.step(self._first_action)
        if terminated or truncated:
            return self.reset(options=options)
        self._lives = self._ale.lives()
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        lives = self._ale.lives()
        # Some games show no lives for a few frames before they end, and that is not a life of its own.
        self._game_goes_on = 0 < lives < self._lives and not (terminated or truncated)
        self._lives = lives
        sign = float(np.sign(float(reward)))
        return obs, sign, terminated or self._game_goes_on, truncated, info

    def get_state(self) -> dict[str, Any]:
        """The state of the emulator and of the wrappers, for a checkpoint."""
        emulator = np.frombuffer(self._ale.cloneState(include_rng=True).serialize(), np.uint8)
        return {name: self.get_wrapper_attr(name) for name in _WRAPPER_STATE} | {"emulator": emulator}

    def set_state(self, state: dict[str, Any]) -> None:
        """Go back to a state that `get_state` gave."""
        from ale_py import ALEState

        self._ale.restoreState(ALEState(state["emulator"].tobytes()))
        for name in _WRAPPER_STATE:
            self.set_wrapper_attr(name, state[name])
