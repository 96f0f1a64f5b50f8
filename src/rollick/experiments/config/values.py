"""What the text of a setting means, and the text for a setting's value."""

import ast
import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollick.errors import ConfigError, suggest
from rollick.experiments.config.files import MAX_DEPTH, Bare
from rollick.learning.schedules import LinearSchedule
from rollick.persistence.agents import RECORDS, TORCH_CLASSES

_MAKERS: dict[str, Any] = {"dict": dict} | {kind.__name__: kind for kind in RECORDS}
_WORDS: dict[str, Any] = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS |= dict.fromkeys(("", "~", "null", "none"))
_WORDS |= {
    sign + dot + word: float(sign + word) for sign in ("", "+", "-") for dot in ("", ".") for word in ("inf", "nan")
}
_WHOLE = re.compile(r"[+-]?[0-9](?:_?[0-9]){0,99}")
_HEX = re.compile(r"[+-]?0x[0-9a-fA-F]{1,99}")
_REAL = re.compile(r"[+-]?(?:[0-9](?:_?[0-9])*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_EXPRESSION = re.compile(r"[\[({]|[A-Za-z_][\w.]*\s*\(")
_LONGEST = 10_000


def meaning(value: Any, *, quoted_too: bool) -> Any:
    """Plain Python for what a file or the command line gave.

    Text in quotes is read like any other if `quoted_too`. Otherwise it stays text, for a reader of unknown types.
    """
    if isinstance(value, Mapping):
        found = {_key(key, quoted_too): meaning(inner, quoted_too=quoted_too) for key, inner in value.items()}
        if len(found) < len(value):
            raise ConfigError(f"Two of the keys {list(value)!r:.120} are the same number. Keep one.")
        return found
    if isinstance(value, list | tuple):
        return type(value)(meaning(inner, quoted_too=quoted_too) for inner in value)
    if not isinstance(value, str) or not (quoted_too or isinstance(value, Bare)):
        return value
    text = value.strip()
    if text.lower() in _WORDS and (quoted_too or text != "none"):  # which may be the name of a reader's mode
        return _WORDS[text.lower()]
    if _WHOLE.fullmatch(text):
        return int(text)
    if _HEX.fullmatch(text):
        return int(text, 16)
    if _REAL.fullmatch(text):
        return float(text)
    if quoted_too and text.lower().startswith("lin_") and _REAL.fullmatch(text[4:]):
        return LinearSchedule(float(text[4:]))
    if quoted_too and re.fullmatch(r"((torch|th)\.)?(nn|optim)\.\w+", text):
        return torch_class(text)
    return _expression(text) if _EXPRESSION.match(text) else text


def _key(key: Any, is_name: bool) -> Any:
    """For a reader of unknown types, a number or a boolean without quotes is one, as a key too."""
    if not isinstance(key, Bare):
        return key
    is_value = _REAL.fullmatch(key) or _HEX.fullmatch(key) or key.lower() in ("true", "false")
    return meaning(key, quoted_too=False) if is_value and not is_name else str(key)


def torch_class(name: str) -> Any:
    """An activation or an optimiser, from "nn.ReLU", "th.optim.Adam", "relu" and the like."""
    short = re.sub(r"^(torch|th)\.", "", name).lower()
    for known, kind in TORCH_CLASSES.items():
        if short in (known.lower(), known.lower().partition(".")[2]):
            return kind
    raise ConfigError(
        f"{name!r} is not an activation or an optimiser of torch, and other classes can be given only in Python. "
        + suggest(name, TORCH_CLASSES)
    )


def _expression(text: str) -> Any:
    """Literals, `dict(...)`, torch's classes by name, and Rollick's own records."""

    def refuse(why: str) -> ConfigError:
        return ConfigError(f"{' '.join(text.split())!r:.120} can't be read: {why}.")

    def named(pairs: list[tuple[Any, ast.expr]], depth: int) -> dict[Any, Any]:
        keys = [key for key, _ in pairs]
        for key in keys:
            if not isinstance(key, str | int | float):
                raise refuse("keys must be names or numbers")
            if keys.count(key) > 1:
                raise refuse(f"{key!r} is repeated")
        return {key: build(inner, depth) for key, inner in pairs}

    def build(node: ast.expr | None, depth: int) -> Any:
        if (depth := depth + 1) > MAX_DEPTH:
            raise refuse(f"it is nested over {MAX_DEPTH} deep")
        match node:
            case ast.Constant(int() | float() | str() | None as value):
                return value
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, inner) if type(x := build(inner, depth)) in (int, float):
                return -x if isinstance(sign, ast.USub) else x
            case ast.List(items):
                return [build(inner, depth) for inner in items]
            case ast.Tuple(items):
                return tuple(build(inner, depth) for inner in items)
            case ast.Dict(keys, items):
                return named([(build(key, depth), inner) for key, inner in zip(keys, items, strict=True)], depth)
            case ast.Name(word):  # as in `{net_arch: [64], ortho_init: false}` and `[1, episode]`
                return _WORDS.get(word.lower(), word)
            case ast.Attribute() if re.fullmatch(r"[\w.]+", name := ast.unparse(node)):
                return torch_class(name)
            case ast.Call(maker, items, keywords) if (name := ast.unparse(maker).removeprefix("rollick.")) in _MAKERS:
                arguments = [build(inner, depth) for inner in items]
                options = named([(keyword.arg, keyword.value) for keyword in keywords], depth)
                try:
                    return _MAKERS[name](*arguments, **options)
                except (TypeError, ValueError) as error:
                    raise refuse(str(error).rstrip(".")) from None
        part = "**" if node is None else ast.unparse(node)
        raise refuse(f"{part!r:.60} is code, and settings are never evaluated. Write the value itself")

    if len(text) > _LONGEST:
        raise refuse(f"it is over {_LONGEST:,} characters long")
    try:
        return build(ast.parse(text, mode="eval").body, 0)
    except SyntaxError as error:
        raise refuse(error.msg) from None
    except (RecursionError, MemoryError):
        raise refuse("it is nested too deep") from None


def spelt(value: Any) -> Any:
    """The JSON that `meaning` takes back to `value`."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):  # which JSON would make text of
            return repr(dict(value))
        return {key: spelt(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [spelt(inner) for inner in value]
    if isinstance(value, tuple):  # which JSON would make a list of
        return repr(value)
    if isinstance(value, LinearSchedule) and value == LinearSchedule(value.start):
        return f"lin_{value.start!r}"
    if isinstance(value, RECORDS):
        own = [(field, getattr(value, field.name)) for field in dataclasses.fields(value) if field.init]
        listed = ", ".join(f"{field.name}={inner!r}" for field, inner in own if inner != field.default)
        return f"{type(value).__name__}({listed})"
    if isinstance(value, type):
        return next(name for name, kind in TORCH_CLASSES.items() if kind is value)
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def spelt_exactly(arguments: dict[str, Any]) -> Any:
    """Arguments for a reader of unknown types, where text in quotes stays text. If need be, they are one expression."""
    return arguments if spelt(arguments) == arguments else repr(arguments)
