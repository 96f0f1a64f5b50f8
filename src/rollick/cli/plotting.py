"""The command `plot`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rollick.cli.output import say
from rollick.cli.parameters import Count, UserPath
from rollick.errors import ConfigError


def plot(
    *runs: UserPath,
    metric: str = "rollout/ep_rew_mean",
    labels: Annotated[list[str] | None, Parameter(name="--label")] = None,
    smooth: Count = 1,
    out: UserPath = Path("curves.png"),
    title: str | None = None,
) -> None:
    """Draw learning curves. Runs that differ only in their seed make one: their mean, in a band over their range.

    Args:
        runs: Folders of runs, or folders that hold several. By default runs/.
        metric: A column of their logs.
        labels: A label for the runs in a folder. Repeat it, once for each folder and in their order.
        smooth: Draw each run's moving mean over this many of its logged values.
        out: A .png, .svg or .pdf file to write.
        title: By default the environment, where all runs have the same.
    """
    from rollick.experiments import plotting

    folders = runs or (Path("runs"),)
    if labels and len(labels) != len(folders):
        raise ConfigError(f"Give one --label for each of the {len(folders)} folders, or none. There are {len(labels)}.")
    given = [{label: folder} for label, folder in zip(labels, folders, strict=True)] if labels else folders
    curves = plotting.gather(given, metric, smooth)
    plotting.draw(curves, metric, out, title, smooth)
    for curve in curves:
        say(curve)
    say(f"Saved the plot as {out}")
