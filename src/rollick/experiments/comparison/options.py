"""Several runs from the command line: `rollick compare`, and `rollick train --seeds`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rollick.errors import ConfigError
from rollick.experiments.comparison import entrants
from rollick.experiments.comparison.entrants import Options, PlannedEntrant
from rollick.experiments.config.given import plain_name
from rollick.experiments.config.values import meaning
from rollick.sampling.backends.ray import check_options


class PoolOptions(NamedTuple):
    """The options that say where whole runs go, and the `rest`, which are each run's own."""

    backend: str
    ray_options: dict[str, Any]
    rest: Options

    @classmethod
    def among(cls, options: Options) -> "PoolOptions":
        """Take `--backend process`, `--backend ray` and `--ray-options` out of the options."""
        taken: dict[str, Any] = {}
        rest = []
        for name, given in options:
            key = plain_name(name)
            if key in taken:
                raise ConfigError(f"{key!r} is repeated. Keep one.")
            if key == "ray_options" or (key == "backend" and given in ("process", "ray")):
                taken[key] = meaning(given, quoted_too=True)
            else:
                rest.append((name, given))
        return cls(taken.get("backend", "process"), check_options("ray_options", taken.get("ray_options")), rest)


def entrants_of(
    given: Sequence[str], options: Options, imports: Sequence[str], entry: str | None
) -> dict[str, PlannedEntrant]:
    """The entrants for these algorithms' names and settings files, by name. The `options` are for all of them."""
    if not given:
        raise ConfigError("Name the entrants, as in `rollick compare CartPole-v1 --algo ppo dqn --config mine.yaml`.")
    if entry and not any(map(entrants.as_file, given)):
        raise ConfigError(f"--entry {entry} needs a --config file with an entry for each environment.")
    return {name: entrants.from_text(each, options, imports, entry) for name, each in entrants.named(given).items()}
