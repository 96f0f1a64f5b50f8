"""A trace together with its watch: the function must have no effect in Python, and its floats become inputs."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from rollick.engines.fused.graph import UntraceableError
from rollick.engines.fused.moving import Feed, MovingFloat
from rollick.engines.fused.watch import Attribute, Watch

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
    def call(*args: Any, **kwargs: Any) -> Any:
        result = hook(*args, **kwargs)
        if result is None:
            raise UntraceableError(f"a hook on {attribute.label} returns nothing, so it is there for its effects")
        return result

    return call


def _with_moving_floats(trace: Callable[[], T], watch: Watch) -> T:
    """Trace with the user's float attributes as inputs, but for those that only a Python number can stand in for.

    That doesn't wait for one to move, or a resumed run could round otherwise than the one that it goes on from.
    """

    def attempt(attributes: list[Attribute]) -> tuple[T, list[Feed]] | None:
        feeds: list[Feed] = []
        latest = {id(attribute): attribute.holder[attribute.key] for attribute in attributes}

        def value_of(attribute: Attribute) -> float:
            value = attribute.holder[attribute.key]
            if isinstance(value, float):  # or else a trace is under way
                latest[id(attribute)] = value
            return latest[id(attribute)]  # type: ignore[no-any-return]

        try:
            with _replaced(attributes, lambda own, _: MovingFloat(functools.partial(value_of, own), feeds)):
                return trace(), feeds
        except Exception:  # the trace with plain floats has the last word
            watch.undo()
            return None

    moving = watch.floats
    traced = attempt(moving) if moving else None
    if traced is None and len(moving) > 1:
        moving = [attribute for attribute in moving if attempt([attribute]) is not None]
        traced = attempt(moving) if moving else None
    if traced is None:
        return trace()
    watch.follow(moving, traced[1])
    return traced[0]


def trace_watched(trace: Callable[[], T], roots: dict[str, Any], names: Iterable[str] = ()) -> tuple[T, Watch]:
    """A trace, and the watch that tells when it no longer holds. The arguments are those of `Watch`.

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
