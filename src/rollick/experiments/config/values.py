"""What the text of a setting means, and the text for a setting's value."""

import ast
import dataclasses
import functools
import inspect
import math
import re
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollick.envs.bytecode import constants_of
from rollick.errors import ConfigError, suggest
from rollick.experiments.config.sections import MAX_DEPTH, Bare
from rollick.files.codec import describe
from rollick.learning.schedules import LinearSchedule
from rollick.persistence.values import RECORDS, TORCH_CLASSES

NONE_WORDS = ("", "~", "null", "none")
"""The words for None, in small letters."""

_WORDS: dict[str, bool | float | None] = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(NONE_WORDS, None),
    **dict.fromkeys(("inf", "+inf", ".inf", "+.inf"), math.inf),
    **dict.fromkeys(("-inf", "-.inf"), -math.inf),
    **dict.fromkeys(("nan", "+nan", ".nan", "+.nan"), math.nan),
    **dict.fromkeys(("-nan", "-.nan"), -math.nan),
}
_WHOLE = re.compile(r"[+-]?[0-9](?:_?[0-9]){0,99}")
_HEX = re.compile(r"[+-]?0x[0-9a-fA-F]{1,99}")
_REAL = re.compile(r"[+-]?(?:[0-9](?:_?[0-9])*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_LINEAR = re.compile(rf"(?ai:lin)_(?P<start>{_REAL.pattern})")
_TORCH_NAME = re.compile(r"((torch|th)\.)?(nn|optim)\.\w+")
_EXPRESSION_START = re.compile(r"[\[({]|[A-Za-z_][\w.]*\s*\(")
_MAX_EXPRESSION_LENGTH = 10_000
_ALLOWED_CALLS: dict[str, Callable[..., object]] = {"dict": dict, **{kind.__name__: kind for kind in RECORDS}}


def meaning(value: object, *, quoted_too: bool) -> Any:
    """The Python value for what a file or the command line gave: numbers for "3e-4", and so on, at any depth.

    Args:
        value: Text, a finished value, or a mapping, list or tuple of those.
        quoted_too: True for Rollick's own settings, where text in quotes is read like `Bare` text. False for the
            arguments of an environment or a wrapper, whose types are unknown, so that text in quotes stays text.
    """
    if isinstance(value, Mapping):
        found = {_key_meaning(key, quoted_too): meaning(inner, quoted_too=quoted_too) for key, inner in value.items()}
        if len(found) < len(value):
            raise ConfigError(f"Two of the keys {list(value)!r:.120} are the same number. Keep one.")
        return found
    if isinstance(value, list | tuple):
        return type(value)(meaning(inner, quoted_too=quoted_too) for inner in value)
    if isinstance(value, Bare) or (quoted_too and isinstance(value, str)):
        return _text_meaning(value.strip(), is_own_setting=quoted_too)
    return value


def _text_meaning(text: str, is_own_setting: bool) -> object:
    """The value that one piece of text stands for, which may be the text itself."""
    if text == "none" and not is_own_setting:  # it may name one of an environment's modes
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _WHOLE.fullmatch(text):
        return int(text)
    if _HEX.fullmatch(text):
        return int(text, 16)
    if _REAL.fullmatch(text):
        return float(text)
    if is_own_setting:
        if linear := _LINEAR.fullmatch(text):
            return LinearSchedule(float(linear["start"]))
        if _TORCH_NAME.fullmatch(text):
            return torch_class(text)
    if _EXPRESSION_START.match(text):
        return _Expression(text).value()
    return text


def _key_meaning(key: object, is_own_setting: bool) -> object:
    """A mapping's key. In the arguments of an environment or a wrapper, a bare one may be a number or a boolean."""
    if not isinstance(key, Bare):
        return key
    is_value = _REAL.fullmatch(key) or _HEX.fullmatch(key) or key.lower() in ("true", "false")
    if is_value and not is_own_setting:
        return meaning(key, quoted_too=False)
    return str(key)


def torch_class(name: str) -> type:
    """The class of an activation or an optimiser, from "nn.ReLU", "th.optim.Adam", "relu" and the like."""
    wanted = re.sub(r"^(torch|th)\.", "", name).lower()
    for full_name, kind in TORCH_CLASSES.items():
        class_name = full_name.partition(".")[2]
        if wanted in (full_name.lower(), class_name.lower()):
            return kind
    raise ConfigError(
        f"{name!r} is not an activation or an optimiser of torch, and other classes can be given only in Python. "
        + suggest(name, TORCH_CLASSES)
    )


class _Expression:
    """Text in Python's syntax, which is parsed and never evaluated.

    It may hold literals, `dict(...)`, torch's classes by name, and Rollick's own records such as `View(...)`.
    """

    def __init__(self, text: str) -> None:
        self._text = text

    def value(self) -> object:
        """What the text stands for, or a `ConfigError`."""
        if len(self._text) > _MAX_EXPRESSION_LENGTH:
            raise self._refusal(f"it is over {_MAX_EXPRESSION_LENGTH:,} characters long")
        try:
            return self._build(ast.parse(self._text, mode="eval").body, depth=1)
        except SyntaxError as error:
            raise self._refusal(error.msg) from None
        except (RecursionError, MemoryError):
            raise self._refusal("it is nested too deep") from None

    def _build(self, node: ast.expr | None, depth: int) -> object:
        """The value of a node. None is how `ast` gives the key of `**other` in a dict."""
        if depth > MAX_DEPTH:
            raise self._refusal(f"it is nested over {MAX_DEPTH} deep")
        match node:
            case ast.Constant(int() | float() | str() | None as value):
                return value
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                number = self._build(operand, depth + 1)
                if isinstance(number, int | float) and not isinstance(number, bool):
                    return -number if isinstance(sign, ast.USub) else number
            case ast.List(items):
                return [self._build(item, depth + 1) for item in items]
            case ast.Tuple(items):
                return tuple(self._build(item, depth + 1) for item in items)
            case ast.Dict(key_nodes, items):
                keys = [self._build(key, depth + 1) for key in key_nodes]
                return self._build_dict(keys, items, depth + 1)
            case ast.Name(word):  # as in `{net_arch: [64], ortho_init: false}` and `[1, episode]`
                return _WORDS.get(word.lower(), word)
            case ast.Attribute():
                name = ast.unparse(node)
                if re.fullmatch(r"[\w.]+", name):
                    return torch_class(name)
            case ast.Call(function):
                name = ast.unparse(function).removeprefix("rollick.")
                if name in _ALLOWED_CALLS:
                    return self._call(_ALLOWED_CALLS[name], node, depth + 1)
        code = "**" if node is None else ast.unparse(node)
        raise self._refusal(f"{code!r:.60} is code, and settings are never evaluated. Write the value itself")

    def _build_dict(self, keys: list[Any], items: list[ast.expr], depth: int) -> dict[Any, object]:
        for key in keys:
            if not isinstance(key, str | int | float):
                raise self._refusal("keys must be names or numbers")
            if keys.count(key) > 1:
                raise self._refusal(f"{key!r} is repeated")
        return {key: self._build(item, depth) for key, item in zip(keys, items, strict=True)}

    def _call(self, function: Callable[..., object], node: ast.Call, depth: int) -> object:
        """The result of one of the allowed calls, with the arguments of `node`."""
        arguments = [self._build(argument, depth) for argument in node.args]
        names = [keyword.arg for keyword in node.keywords]
        keywords = self._build_dict(names, [keyword.value for keyword in node.keywords], depth)
        try:
            return function(*arguments, **keywords)
        except (TypeError, ValueError) as error:
            raise self._refusal(str(error).rstrip(".")) from None

    def _refusal(self, reason: str) -> ConfigError:
        on_one_line = " ".join(self._text.split())
        return ConfigError(f"{on_one_line!r:.120} can't be read: {reason}.")


def spelt(value: object) -> object:
    """A setting's value in a form that JSON can hold, and that `meaning` with `quoted_too` takes back to `value`.

    Code of the user's, which only Python can give, is merely named.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):  # JSON would make text of such keys
            return repr(dict(value))
        return {key: spelt(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [spelt(inner) for inner in value]
    if isinstance(value, tuple):  # JSON would make a list of it
        return repr(value)
    if isinstance(value, LinearSchedule) and value == LinearSchedule(value.start):
        return f"lin_{value.start!r}"
    if isinstance(value, RECORDS):
        arguments = [
            f"{field.name}={getattr(value, field.name)!r}"
            for field in dataclasses.fields(value)
            if field.init and getattr(value, field.name) != field.default
        ]
        return f"{type(value).__name__}({', '.join(arguments)})"
    if isinstance(value, type):
        return next((name for name, kind in TORCH_CLASSES.items() if kind is value), describe(value))
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if isinstance(value, types.FunctionType):
        return _function_in_words(value)
    if isinstance(value, functools.partial):
        return f"{spelt(value.func)} with {spelt([*value.args, value.keywords])}"
    if callable(value):
        return describe(value)
    return value


def _function_in_words(function: types.FunctionType) -> str:
    """A function's name, and the numbers that it is written with or closes over, by which two schedules differ."""
    enclosed = inspect.getclosurevars(function)
    constants = [*constants_of(function.__code__), *(function.__defaults__ or ()), *enclosed.nonlocals.values()]
    numbers = [repr(each) for each in (*constants, *enclosed.globals.values()) if isinstance(each, int | float)]
    return f"{describe(function)} of {', '.join(numbers)}" if numbers else describe(function)


def spelt_exactly(arguments: dict[str, Any]) -> dict[str, Any] | str:
    """The arguments of an environment or a wrapper, in a form that JSON can hold.

    Text in quotes stays text there. So if any value would have to be written as text, all become one expression.
    """
    if _fits_json(arguments):
        return {name: spelt(value) for name, value in arguments.items()}
    return re.sub(r" at 0x[0-9a-fA-F]+>", ">", repr(arguments))  # an address differs from process to process


def _fits_json(value: object) -> bool:
    """Whether JSON gives the value back. A number of NumPy's counts as Python's."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return all(isinstance(key, str) and _fits_json(inner) for key, inner in value.items())
    if isinstance(value, list):
        return all(map(_fits_json, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, int | str)
