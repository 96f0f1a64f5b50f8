"""A video of an agent at play."""

import base64
import contextlib
import inspect
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium

from rollick import checks
from rollick.envs import source
from rollick.errors import ConfigError
from rollick.evaluation.episodes import Evaluation, evaluate
from rollick.experiments import playing, trials
from rollick.sampling.asking import ChangedFactory

_MODE = "rgb_array"
_MOST_EMBEDDED_BYTES = 20 * 2**20  # a notebook's file holds what its cells show


@dataclass(frozen=True)
class Recording:
    """A video that `record` wrote. A notebook plays it, and it can be used as a path.

    Attributes:
        path: The file.
        evaluation: The returns and the lengths of the episodes that it shows.
    """

    path: Path
    evaluation: Evaluation

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Recording({str(self.path)!r}, {self.evaluation!r})"

    def _repr_html_(self) -> str | None:
        """The video itself, so that it plays wherever the notebook goes. With None, a notebook shows the `repr`."""
        if not self.path.is_file() or self.path.stat().st_size > _MOST_EMBEDDED_BYTES:
            return None
        content = base64.b64encode(self.path.read_bytes()).decode()
        kind = self.path.suffix.lower().removeprefix(".")
        if kind == "gif":
            return f'<img alt="The recorded episodes" src="data:image/gif;base64,{content}">'
        return f'<video controls loop muted style="max-width: 100%" src="data:video/{kind};base64,{content}"></video>'


def record(
    model: Any,
    env: Any,
    path: str | os.PathLike[str],
    n_episodes: int = 1,
    seed: int | None = None,
    *,
    deterministic: bool = True,
    fps: float | None = None,
    max_steps: int | None = None,
    reset_options: Mapping[str, Any] | None = None,
) -> Recording:
    """Write a video of the episodes that `evaluate` plays with the same arguments.

    Args:
        model: Any player that `evaluate` takes: a model, a function, "random", or for a game a dict by agent.
        env: An id; a class or a function, which is given `render_mode="rgb_array"` if it has that parameter; or an
            instance whose `render()` returns an image.
        path: The .mp4, .webm or .gif file to write. It appears only once it is whole.
        n_episodes: How many episodes to play, one after another.
        seed: Decides the episodes. None draws one.
        deterministic: Take the most likely action, and explore in no way.
        fps: Frames a second. By default the environment's `render_fps`, or else 30.
        max_steps: Cut episodes here. By default 10,000, for a Gymnasium environment that has no time limit.
        reset_options: The `options` of every `reset`.
    """
    out = Path(checks.path("path", path)).absolute()
    fps = checks.optional(checks.positive)("fps", fps)
    max_steps = checks.optional(checks.whole())("max_steps", max_steps)
    playing.require_recordable(out)
    with playing.needing_no_display(), _rendering(env) as instance:
        if max_steps is not None and not trials.can_be_cut(instance):
            raise ConfigError("max_steps can't cut a game of PettingZoo or of Atari. Make it with a limit of its own.")
        limit = trials.time_limit(instance, max_steps)
        with playing.filmed(instance, out, fps):
            played = instance if limit is None else limit
            result = evaluate(model, played, n_episodes, seed, deterministic=deterministic, reset_options=reset_options)
    if limit is not None and limit.n_cut and max_steps is None:
        message = f"{limit.n_cut} of the episodes were cut at {trials.MAX_STEPS:,} steps. max_steps sets that limit."
        warnings.warn(message, stacklevel=2)
    return Recording(out, result)


@contextlib.contextmanager
def _rendering(env: Any) -> Iterator[Any]:
    """Give one instance of `env` that renders images. It is closed afterwards, unless it is the user's own."""
    factory = source.factories(env, None)[0]
    with contextlib.ExitStack() as stack:
        instance = _made_to_render(factory)
        if not source.is_env(instance):
            raise ConfigError(f"env must make an environment, but it returned {instance!r:.80}.")
        if not isinstance(factory, source.InstanceFactory):
            stack.callback(instance.close)
        if source.is_batched(instance):
            raise ConfigError("A batched environment can't be recorded. Give an id, a factory or a single instance.")
        mode = getattr(instance, "render_mode", None)
        modes = getattr(instance, "metadata", {}).get("render_modes") or ()
        if mode != _MODE and (mode is not None or _MODE in modes):
            raise ConfigError(f"The environment has render_mode={mode!r}. To record it, make it with {_MODE!r}.")
        yield instance


def _made_to_render(factory: source.Factory) -> Any:
    """What a factory makes, with `render_mode` if that can be passed."""
    if isinstance(factory, ChangedFactory):
        return ChangedFactory(lambda: _made_to_render(factory.factory), factory.changes)()
    return factory(**{"render_mode": _MODE}) if _takes_render_mode(factory) else factory()


def _takes_render_mode(factory: source.Factory) -> bool:
    maker: Any = factory
    if isinstance(factory, source.IdFactory) and factory.game is None and not factory.is_atari:
        maker = gymnasium.spec(factory.id).entry_point
        if isinstance(maker, str):
            maker = gymnasium.envs.registration.load_env_creator(maker)
    parameters = inspect.signature(maker).parameters.values()
    return any(each.name == "render_mode" or each.kind is each.VAR_KEYWORD for each in parameters)
