"""One of SB3's loggers as the output of one of ours."""

from collections.abc import Mapping
from typing import Any

from rollick.logging.logger import Logger, Relay


class _ToSB3(Relay):
    def __init__(self, theirs: Any, ours: Logger) -> None:
        self._theirs = theirs
        self._ours = ours

    def write(self, values: Mapping[str, Any], step: int) -> None:
        for key, value in values.items():
            self._theirs.record(key, value, self._ours.formats_excluded_for(key))
        self._theirs.dump(step)

    def log(self, *words: object, level: int) -> None:
        self._theirs.log(*words, level=level)

    def set_level(self, level: int) -> None:
        self._theirs.set_level(level)


def adapted_logger(given: Any) -> Any:
    """A `Logger` that writes to `given`, if that is one of SB3's. Anything else comes back as it is."""
    ancestors = {f"{base.__module__}.{base.__name__}" for base in type(given).__mro__}
    if "stable_baselines3.common.logger.Logger" not in ancestors:
        return given
    logger = Logger(given.get_dir(), [])
    logger.set_level(given.level)
    logger.outputs.append(_ToSB3(given, logger))
    return logger
