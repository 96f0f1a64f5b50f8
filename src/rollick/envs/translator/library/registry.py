"""Which library code takes the place of which function, method or class."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol, Self, TypeVar

from rollick.envs.translator.refusals import LimitError

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)


class StandIn(Protocol):
    """A plain object that holds the state of one that can't be translated, such as a `Generator` or a `DataFrame`.

    Compiled code sees its attributes and methods in place of the original's. One that is a named tuple is a value, as
    a number is. A stand-in's class may also have:

    - `is_read_only = True`, if its attributes are assigned only while it is being made;
    - `original_has(name)`, which tells an attribute that isn't translated from one that doesn't exist;
    - `state_of(original)`, which is like `of` but gives only what a checkpoint needs.
    """

    @classmethod
    def of(cls, original: Any) -> Self:
        """A stand-in with the original's present state. `unsupported` may refuse it."""

    def restore(self, original: Any | None) -> Any:
        """Put the state into the original, and return that. For a stand-in that compiled code made, make one."""


REPLACEMENTS: dict[Any, Callable[..., Any]] = {}
"""The replacement of each function, by the function. Calling a class counts, and so does a method of a Python class.

A function of a package that need not be installed goes by its name, as in "pandas.isna".
"""

WITH_EFFECTS: set[Callable[..., Any]] = set()
"""The library's functions and methods that change an argument or draw a number. A call of one is never left out."""

METHODS: dict[type, list[type]] = {}
"""For a built-in class, the classes whose functions and properties take the place of its own."""

STAND_INS: dict[str, type[StandIn]] = {}
"""The stand-in of each class, by its package and name, as in "pandas.DataFrame"."""


class UnsupportedError(LimitError):
    """Raised by `unsupported`. The arguments are the construct, and an edit that would do."""

    def __str__(self) -> str:
        construct, edit = self.args
        return f"A compiled environment can't go on, because of {construct}. {edit}"


def unsupported(construct: str, edit: str) -> NoReturn:
    """Refuse the user's line that leads here. Both texts must be constants.

    Args:
        construct: What can't be compiled, as a noun phrase: "np.sort with an order".
        edit: What to write instead, as a sentence.
    """
    raise UnsupportedError(construct, edit)


def replaces(*originals: Any) -> Callable[[F], F]:
    """Have calls of the `originals` translated as calls of the decorated function."""

    def register(function: F) -> F:
        for original in originals:
            REPLACEMENTS[original] = function
        return function

    return register


def has_effects(function: F) -> F:
    """Mark a function or method that changes an argument or draws a number."""
    WITH_EFFECTS.add(function)
    return function


def methods_of(*classes: type) -> Callable[[C], C]:
    """Give built-in `classes`, and those derived from them, the functions and properties of the decorated class."""

    def register(methods: C) -> C:
        for cls in classes:
            METHODS.setdefault(cls, []).append(methods)
        return methods

    return register


def stands_in_for(*names: str) -> Callable[[C], C]:
    """Make the decorated class the `StandIn` of the classes with these names, which need not be installed."""

    def register(stand_in: Any) -> Any:
        for name in names:
            STAND_INS[name] = stand_in
        return stand_in

    return register
