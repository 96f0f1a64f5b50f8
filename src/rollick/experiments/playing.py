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
from rollick.evaluation.patching import patched
from rollick.experiments.config.envs import EnvPlan
from rollick.spaces.tree import Array

_CODECS = {".gif": None, ".mp4": "libx264", ".webm": "libvpx-vp9"}
_EVEN_SIZE = "pad=ceil(iw/2)*2:ceil(ih/2)*2"  # an ffmpeg filter, since the video codecs need even sizes
_MAX_GIF_FPS = 50  # viewers slow down a GIF whose frames last less than 20 ms
_DEFAULT_FPS = 30

_AddFrame = Callable[[Array], None]


@contextlib.contextmanager
def shown(plan: EnvPlan, out: Path | None, fps: float | None) -> Iterator[Any]:
    """Give an instance of the environment that shows its episodes in a window, or records them to `out`.

    The file appears once the `with` block has ended without an error. `fps` is its frames a second, by default the
    environment's own rate.
    """
    fps = checks.optional(checks.positive)("fps", fps)
    if out is not None:
        require_recordable(out)
    with contextlib.closing(plan.build()) as probe:
        metadata = getattr(probe, "metadata", {})
    modes = list(metadata.get("render_modes") or ())
    mode = "human" if out is None else "rgb_array"
    has_frames = "rgb_array" in modes  # Gymnasium can make a window of frames too
    if mode not in modes and not has_frames:
        raise ConfigError(f"{plan.id} has no render mode {mode!r}. Its metadata lists {modes or 'none'}.")

    if out is None:
        if fps is not None:
            raise ConfigError("--fps has an effect only with --out, since an environment paces its own window.")
        if has_frames and not _has_display():
            raise ConfigError(
                "There is no display for a window. Record a file instead, with --out play.gif or play.mp4."
            )
        yield plan.build(render_mode=mode)
    else:
        with needing_no_display():
            env = plan.build(render_mode=mode)
            with filmed(env, out, fps):
                yield env


def require_recordable(out: Path) -> None:
    """Refuse a file that is no video by its suffix, or that the installed packages can't write."""
    if out.suffix.lower() not in _CODECS:
        raise ConfigError(f"{out} must end in {', '.join(_CODECS)}.")
    if not all(importlib.util.find_spec(module) for module in ("imageio", "imageio_ffmpeg")):
        raise missing_extra("Recording", "video")


def _has_display() -> bool:
    return sys.platform != "linux" or any(os.getenv(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"))


@contextlib.contextmanager
def needing_no_display() -> Iterator[None]:
    """A context in which pygame doesn't look for a display where there is none. It would complain."""
    if _has_display():
        yield
        return
    os.environ["SDL_VIDEODRIVER"] = "dummy"
    try:
        yield
    finally:
        os.environ.pop("SDL_VIDEODRIVER", None)


@contextlib.contextmanager
def filmed(env: Any, out: Path, fps: float | None) -> Iterator[None]:
    """A context in which `env`, of any kind, gives `out` a frame at each episode's start and after each step."""
    step = env.step
    reset = env.reset
    starting = False

    def filmed_reset(*args: Any, **kwargs: Any) -> Any:
        nonlocal starting
        starting = True  # its frame waits for a step, since the last episode is followed by a reset too
        return reset(*args, **kwargs)

    def filmed_step(action: Any) -> Any:
        nonlocal starting
        if starting:
            add_frame(env.render())
        result = step(action)
        starting = False
        if action is not None:  # with None, a finished agent leaves a turn-based game
            add_frame(env.render())
        return result

    fps = fps or getattr(env, "metadata", {}).get("render_fps") or _DEFAULT_FPS
    with _recording(out, fps) as add_frame, patched(env, "step", filmed_step), patched(env, "reset", filmed_reset):
        yield


@contextlib.contextmanager
def _recording(out: Path, fps: float) -> Iterator[_AddFrame]:
    """Give a function that adds a frame to a hidden file, which becomes `out` if the `with` block ends well."""
    import imageio.v2 as imageio

    codec = _CODECS[out.suffix.lower()]
    options: dict[str, Any]
    if codec is None:
        keep_every = int(np.ceil(fps / _MAX_GIF_FPS))
        options = {"duration": 1000 * keep_every / fps, "loop": 0}  # a frame's milliseconds, and no end
    else:
        keep_every = 1
        options = {
            "fps": fps,
            "codec": codec,
            "macro_block_size": 1,
            "output_params": ["-vf", _EVEN_SIZE, "-crf", "23"],
        }
    partial = out.with_name(f".{secrets.token_hex(4)}{out.suffix.lower()}")
    out.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    n_frames = 0

    def add_frame(frame: Array) -> None:
        nonlocal n_frames
        if np.ndim(frame) != 3:
            raise EnvError(
                f"render() must return an image, of shape (height, width, 3), but it returned {frame!r:.60}. Most "
                "environments do so with render_mode='rgb_array'."
            )
        if n_frames % keep_every == 0:
            writer.append_data(np.array(frame, np.uint8))
        n_frames += 1

    try:
        with imageio.get_writer(partial, **options) as writer:
            yield add_frame
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)
