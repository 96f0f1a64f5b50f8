"""`**kwargs`, as a record whose class knows the names."""

import functools
from typing import Any, ClassVar

from rollick.envs.translator.library.primitives import fields
from rollick.envs.translator.library.registry import unsupported


class Keywords:
    """The keyword arguments that no parameter takes. It can be read like a dict, and passed on."""

    names: ClassVar[tuple[str, ...]]

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Any:
        return self.names

    def __contains__(self, name: Any) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> Any:
        for known, value in self.items():
            if known == name:
                return value
        raise KeyError(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.names else default

    def keys(self) -> Any:
        return self.names

    def values(self) -> Any:
        return fields(self)

    def items(self) -> Any:
        return zip(self.names, fields(self), strict=True)

    def pop(self, *args: Any) -> Any:
        unsupported("a change of **kwargs", "Give the function a parameter of that name.")


@functools.cache
def keywords_class(names: tuple[str, ...]) -> type[Keywords]:
    """The class of the records with these names."""
    return type("Keywords", (Keywords,), {"names": names, "__module__": __name__})
