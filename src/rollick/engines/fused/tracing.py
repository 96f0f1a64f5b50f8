"""A trace together with its watch: the function must have no effect in Python, and its floats become inputs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from rollick.engines.fused.graph import UntraceableError
from rollick.engines.fused.moving import FloatInput, MovingFloat
from rollick.engines.fused.survey import Attribute
from rollick.engines.fused.watch import Watch

T = TypeVar("T")


@contextlib.contextmanager
def _replaced(attributes: list[Attribute], make: Callable[[Attribute, Any], Any]) -> Iterator[None]:
    """For a while, each attribute holds what `make` makes of it and its value. It is an error if that is changed."""
    values = [holder[key] for _, holder, key in attributes]
    stand_ins = list(map(make, attributes, values))
    for (_, holder, key), stand_in in zip(attributes, stand_ins, strict=True):
        holder[key] = stand_in
    try:
        yield
        for (label, holder, key), stand_in in zip(attributes, stand_ins, strict=True):
            if holder.get(key) is not stand_in:
                raise UntraceableError(f"running it changes {label}")
    finally:
        for (_, holder, key), value in zip(attributes, values, strict=True):
            holder[key] = value


def _must_return(attribute: Attribute, hook: Callable[..., Any]) -> Callable[..., Any]:
    """A forward hook that refuses the trace if `hook` returns nothing, since a program would never call it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = hook(*args, **kwargs)
        if result is None:
            raise UntraceableError(f"a hook on {attribute.label} returns nothing, so it is there for its effects")
        return result

    return call


def _float_reader(attribute: Attribute) -> Callable[[], float]:
    """A function that gives an attribute's float. While a trace has a stand-in there, it gives the last one seen."""
    _, holder, key = attribute
    latest: float = holder[key]

    def read() -> float:
        nonlocal latest
        value = holder[key]
        if isinstance(value, float):
            latest = value
        return latest

    return read


def _try_with_moving(
    trace: Callable[[], T], watch: Watch, attributes: list[Attribute]
) -> tuple[T, list[FloatInput]] | None:
    """The trace in which these float attributes are inputs, and those inputs. None if it fails, or there are none."""
    if not attributes:
        return None
    inputs: list[FloatInput] = []
    try:
        with _replaced(attributes, lambda attribute, _: MovingFloat(_float_reader(attribute), inputs)):
            return trace(), inputs
    except Exception:  # the trace with plain floats has the last word
        watch.undo()
        return None


def _with_moving_floats(trace: Callable[[], T], watch: Watch) -> T:
    """Trace with the user's float attributes as inputs, but for those that only a Python number can stand in for.

    That doesn't wait for one to move, or a resumed run could round otherwise than the one that it goes on from.
    """
    moving = watch.floats
    traced = _try_with_moving(trace, watch, moving)
    if traced is None and len(moving) > 1:
        moving = [attribute for attribute in moving if _try_with_moving(trace, watch, [attribute]) is not None]
        traced = _try_with_moving(trace, watch, moving)
    if traced is None:
        return trace()
    result, inputs = traced
    watch.follow(moving, inputs)
    return result


def trace_watched(trace: Callable[[], T], roots: Mapping[str, object], names: Iterable[str] = ()) -> tuple[T, Watch]:
    """Call `trace`, and return its result with the watch that tells when that no longer holds.

    `trace` may be called several times. `roots` and `names` are as in `Watch`.

    Raises:
        UntraceableError: The function failed, or has effects in Python that a program would lack. Those are undone.
    """
    watch = Watch(roots, names)

    def with_hooks_observed() -> T:
        with _replaced(watch.hooks, _must_return):
            return trace()

    try:
        result = _with_moving_floats(with_hooks_observed, watch)
        if watch.drew_numbers():
            raise UntraceableError("it draws random numbers outside torch")
        if change := watch.change():  # even a first call's doing, such as a cache, could hold made-up rows
            raise UntraceableError(f"running it changes {change}")
    except Exception as error:
        watch.undo()
        if isinstance(error, UntraceableError):
            raise
        raise UntraceableError(f"it raised {type(error).__name__}: {error}") from error
    return result, watch
