"""An environment that shows what happens in it: in a window, or in a video or GIF."""

import contextlib
import importlib.util
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollick import checks
from rollick.errors import ConfigError, EnvError, missing_extra
from rollick.experiments.config.envs import EnvPlan

_CODECS = {".gif": None, ".mp4": "libx264", ".webm": "libvpx-vp9"}
_EVEN_SIZE = "pad=ceil(iw/2)*2:ceil(ih/2)*2"  # which those codecs need
_FASTEST_GIF = 50  # viewers slow down a GIF whose frames last less than 20 ms


@contextlib.contextmanager
def shown(plan: EnvPlan, out: Path | None, fps: float | None) -> Iterator[Any]:
    """An instance to play on. The file `out` appears once that has ended without an error."""
    fps = checks.optional(checks.positive)("fps", fps)
    if out is not None and out.suffix.lower() not in _CODECS:
        raise ConfigError(f"{out} must end in {', '.join(_CODECS)}.")
    if out is not None and not all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg"))):
        raise missing_extra("Recording", "video")
    with contextlib.closing(plan.build()) as probe:
        metadata = getattr(probe, "metadata", {})
    modes, mode = list(metadata.get("render_modes") or ()), "human" if out is None else "rgb_array"
    if mode not in modes and not (out is None and "rgb_array" in modes):  # of which Gymnasium makes a window
        raise ConfigError(f"{plan.id} has no render mode {mode!r}. Its metadata lists {modes or 'none'}.")
    has_screen = sys.platform != "linux" or any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")))
    if out is not None:
        if not has_screen:
            os.environ["SDL_VIDEODRIVER"] = "dummy"  # or pygame looks for one, and complains
        with _recording(out, fps or metadata.get("render_fps") or 30) as add:
            yield _filmed(plan.build(render_mode=mode), add)
        return
    if fps is not None:
        raise ConfigError("--fps has an effect only with --out, since an environment paces its own window.")
    if "rgb_array" in modes and not has_screen:
        raise ConfigError("There is no display for a window. Record a file instead, with --out play.gif or play.mp4.")
    yield plan.build(render_mode=mode)


def _filmed(env: Any, add: Callable[[Any], None]) -> Any:
    """`env`, of any kind, with a frame taken at each episode's start and after each step."""
    step, reset, starting = env.step, env.reset, False

    def filmed_reset(*args: Any, **kwargs: Any) -> Any:
        nonlocal starting
        starting = True  # its frame waits for a step, since the last episode is followed by a reset too
        return reset(*args, **kwargs)

    def filmed_step(action: Any) -> Any:
        nonlocal starting
        if starting:
            add(env.render())
        starting, result = False, step(action)
        if action is not None:  # with which a finished agent leaves a turn-based game
            add(env.render())
        return result

    env.step, env.reset = filmed_step, filmed_reset
    return env


@contextlib.contextmanager
def _recording(out: Path, fps: float) -> Iterator[Callable[[Any], None]]:
    import imageio.v2 as imageio

    codec, count = _CODECS[out.suffix.lower()], 0
    every = 1 if codec else int(np.ceil(fps / _FASTEST_GIF))
    options: Any = {
        "fps": fps,
        "codec": codec,
        "macro_block_size": 1,
        "output_params": ["-vf", _EVEN_SIZE, "-crf", "23"],
    }
    options = options if codec else {"duration": 1000 * every / fps, "loop": 0}
    partial = out.with_name(f".{secrets.token_hex(4)}{out.suffix.lower()}")
    out.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()

    def add(frame: Any) -> None:
        nonlocal count
        if np.ndim(frame) != 3:
            raise EnvError(
                f"render() must return an image, of shape (height, width, 3), but it returned {frame!r:.60}."
            )
        if count % every == 0:
            writer.append_data(np.array(frame, np.uint8))
        count += 1

    try:
        with imageio.get_writer(partial, **options) as writer:
            yield add
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)
