"""The methods that Gymnasium's `Dict` and `Tuple` spaces inherit. All else is translated from its own source."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import spaces

from rollick.envs.translator.library.registry import replaces, unsupported


def _parts(container: Any) -> Any:
    if not isinstance(container, (spaces.Dict, spaces.Tuple)):
        unsupported("a method that is inherited from collections.abc", "Use a plain dict or list.")
    return container.spaces


replaces(Mapping.items)(lambda self: _parts(self).items())
replaces(Mapping.values)(lambda self: _parts(self).values())
replaces(Mapping.keys)(lambda self: _parts(self).keys())
replaces(Mapping.get)(lambda self, key, default=None: _parts(self).get(key, default))
replaces(Sequence.__iter__)(lambda self: _parts(self))
replaces(spaces.Dict.__iter__)(lambda self: _parts(self).keys())
