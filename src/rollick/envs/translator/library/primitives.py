"""What the translator itself provides to the library, apart from arrays. These functions exist only in compiled code.

None of them checks an index.
"""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

EVALUATED: set[Callable[..., Any]] = set()


def evaluated(function: F) -> F:
    """Have a function run in Python while its caller is translated. Its arguments and its result are constants."""
    EVALUATED.add(function)
    return function


class Text:
    """The class of a record that is a string not yet formatted. Its items are a template and the values for it."""


class Constant:
    """The base of the library's objects that compiled code takes as constants. Only `evaluated` functions read them."""


def _only_compiled() -> Any:
    raise NotImplementedError("This function exists only in compiled code.")


# Any value.


def record(cls: Any, *items: Any) -> Any:
    """A record of a class, such as a `range`."""
    return _only_compiled()


def fields(thing: Any) -> Any:
    """The items of a record, as a tuple."""
    return _only_compiled()


def is_static(thing: Any) -> Any:
    """Whether a value is a tuple whose length is a constant."""
    return isinstance(thing, tuple)


def is_constant(thing: Any) -> Any:
    """Whether a value is a constant, or one of some constants that are no numbers."""
    return _only_compiled()


def constant_for(table: Any, key: int) -> Any:
    """The value of a whole number in the dict `options` of a `Constant`."""
    return table.options[key]


def iterable(thing: Any) -> Any:
    """Something with `len` and `[i]` that has the items which a loop over the value would get."""
    return _only_compiled()


def any_order(thing: Any) -> Any:
    """As `iterable`, for a caller that doesn't depend on the order. So it takes any set."""
    return _only_compiled()


def relies_on_order(members: Any) -> None:
    """Refuse a set that compiled code makes or changes. One that was only loaded has Python's order."""
    _only_compiled()


def attribute(thing: Any, name: str) -> Any:
    """`getattr`, for a name that is one of some constants."""
    return _only_compiled()


def copy_instance(thing: Any, copy_value: Callable[[Any], Any]) -> Any:
    """A new instance of the same class, with `copy_value` of each attribute."""
    return _only_compiled()


def left_out(construct: str, edit: str) -> Any:
    """A value that isn't computed. Whatever needs it is refused, as by `unsupported`."""
    return _only_compiled()


def defer(function: Callable[..., Any], *args: Any) -> None:
    """Have Python make a call later, when it next has the word."""
    _only_compiled()


# Numbers.


def cast(number: Any, cls: type) -> Any:
    """A number as one of another class, as `astype` converts it."""
    return _only_compiled()


def c_function(name: str, *numbers: Any) -> Any:
    """The float that a function of C's maths library gives."""
    return _only_compiled()


# Lists, deques, dicts, sets, and tuples of unknown length.


def new(cls: type, extra: Any = None) -> Any:
    """An empty container. `extra` is a deque's `maxlen`, or a defaultdict's factory."""
    return _only_compiled()


def extra(container: Any) -> Any:
    """What `new` was given."""
    return _only_compiled()


def length(container: Any) -> Any:
    """The number of items or entries."""
    return _only_compiled()


def set_length(container: Any, n: int) -> None:
    """Drop all but the first `n` items or entries."""
    _only_compiled()


def item(items: Any, i: int) -> Any:
    """An item of a sequence, or a key of a dict or a set."""
    return _only_compiled()


def set_item(items: Any, i: int, value: Any) -> None:
    """Assign an item of a list or a deque."""
    _only_compiled()


def push(items: Any, value: Any) -> None:
    """Append to a list or a deque."""
    _only_compiled()


def remove_at(container: Any, i: int) -> None:
    """Take out an item or an entry, and close the gap."""
    _only_compiled()


def frozen(items: list[Any]) -> Any:
    """A tuple of a list's items."""
    return _only_compiled()


def locate(entries: Any, key: Any) -> Any:
    """The position of a key in a dict or a set, or -1."""
    return _only_compiled()


def value_at(entries: Any, i: int, key: Any) -> Any:
    """The value of an entry. Its key tells its type."""
    return _only_compiled()


def set_value(entries: Any, i: int, key: Any, value: Any) -> None:
    """Assign the value of an entry, which has that key."""
    _only_compiled()


def add_entry(entries: Any, key: Any, value: Any) -> None:
    """Append an entry, whose key the dict or set doesn't have yet."""
    _only_compiled()


# Raw memory, for `runtime.py`.


def context() -> Any:
    """The address of the environment's context."""
    return _only_compiled()


def peek(address: int) -> Any:
    """The word at an address."""
    return _only_compiled()


def poke(address: int, word: int) -> None:
    """Write a word."""
    _only_compiled()


def word_as_real(word: int) -> Any:
    """The float with these bits."""
    return _only_compiled()


def native(name: str, *words: int) -> Any:
    """Call one of the functions in `preamble.py` with the context and some words."""
    return _only_compiled()
