"""The syntax trees of Python functions."""

import ast
import dis
import functools
import linecache
import types
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from rollick.envs.bytecode import INLINE_CONSTANTS
from rollick.envs.translator.liveness import Liveness
from rollick.envs.translator.refusals import Line, RefusalError

FunctionNode = ast.FunctionDef | ast.Lambda

_LIBRARY = f"{__package__}.library."
_NAMING = {*dis.hasconst, *INLINE_CONSTANTS, *dis.hasname, *dis.haslocal, *dis.hasfree}


@dataclass(eq=False)
class Source:
    """A function's syntax tree, and where its names are looked up.

    Attributes:
        function: The Python function. For one that compiled code defines, that is the outermost one around it.
        class_name: The class in whose body it stands, which private names begin with.
    """

    node: FunctionNode
    function: types.FunctionType
    class_name: str | None
    local_names: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        self.local_names = frozenset(self.parameters) | assigned_names(self.body)
        module = self.function.__globals__.get("__name__", "")
        self.is_ours = _is_ours(self.function)
        self.is_library = module.startswith(_LIBRARY)
        self.is_unchecked = module == f"{_LIBRARY}runtime"

    @property
    def name(self) -> str:
        """The function's own name."""
        return self.node.name if isinstance(self.node, ast.FunctionDef) else "<lambda>"

    @functools.cached_property
    def parameters(self) -> list[str]:
        """The names of all parameters."""
        given = self.node.args
        starred = [parameter for parameter in (given.vararg, given.kwarg) if parameter is not None]
        return [parameter.arg for parameter in (*given.posonlyargs, *given.args, *given.kwonlyargs, *starred)]

    @functools.cached_property
    def body(self) -> list[ast.stmt]:
        """The statements. A lambda has one, which returns its expression."""
        if isinstance(self.node, ast.Lambda):
            return [ast.copy_location(ast.Return(self.node.body), self.node.body)]
        return self.node.body

    @functools.cached_property
    def liveness(self) -> Liveness:
        """Which variables are still needed where."""
        return Liveness(self.body)

    def line(self, node: ast.AST) -> Line:
        """Where a node of the function is."""
        return Line(self.function.__code__.co_filename, getattr(node, "lineno", self.node.lineno), self.name)

    def mangled(self, name: str) -> str:
        """An attribute's name as Python stores it."""
        if self.class_name and name.startswith("__") and not name.endswith("__"):
            return f"_{self.class_name.lstrip('_')}{name}"
        return name


def _is_ours(function: types.FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("rollick.")


def assigned_names(nodes: Iterable[ast.AST]) -> frozenset[str]:
    """The variables that some code binds, without those of the functions and comprehensions in it."""
    names = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ExceptHandler | ast.MatchAs) and node.name:
            names.add(node.name)
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, FunctionNode):
            pending += ast.iter_child_nodes(node)
    return frozenset(names)


def source_of(function: types.FunctionType) -> Source:
    """A function's source. It is refused if that is missing, or has changed since Python loaded it."""
    code = function.__code__
    where = (Line(code.co_filename, code.co_firstlineno, code.co_name),)
    linecache.checkcache(code.co_filename)  # the module may have been edited and reloaded
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not text:
        edit = "Define it in a file or a notebook's cell."
        raise RefusalError(f"{function.__qualname__}, whose source can't be found", edit, where, has_effects=True)

    candidates = _parsed(code.co_filename, text).get((code.co_firstlineno, code.co_name), [])
    if len(candidates) > 1:  # lambdas that share a line
        spans = [(line, column) for line, _, column, end in code.co_positions() if line and end and end != column]
        candidates = [found for found in candidates if all(_is_inside(found[0].body, *span) for span in spans)][-1:]
    if not candidates or not (_is_ours(function) or _has_same_words(code, text)):
        construct = f"{function.__qualname__}, whose file has changed since Python loaded it"
        raise RefusalError(construct, "Start Python again.", where, has_effects=True)
    node, class_name = candidates[0]
    return Source(node, function, class_name)


def _is_inside(node: Any, line: int, column: int | None) -> bool:
    return bool((node.lineno, node.col_offset) <= (line, column) <= (node.end_lineno, node.end_col_offset))


@functools.lru_cache(maxsize=256)
def _parsed(file: str, text: str) -> dict[tuple[int, str], list[tuple[FunctionNode, str | None]]]:
    """A file's functions by their first lines and names, each with the name of its class."""
    found: dict[tuple[int, str], list[tuple[FunctionNode, str | None]]] = {}

    def visit(node: ast.AST, class_name: str | None) -> None:
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found.setdefault((first, node.name), []).append((node, class_name))
        elif isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append((node, class_name))
        for child in ast.iter_child_nodes(node):
            visit(child, node.name if isinstance(node, ast.ClassDef) else class_name)

    try:
        visit(ast.parse(text, file), None)
    except SyntaxError as error:
        where = (Line(file, error.lineno or 1, "<module>"),)
        edit = "Keep the environment apart from anything that isn't plain Python."
        raise RefusalError(f"source that doesn't parse ({error.msg})", edit, where, has_effects=True) from None
    return found


def _has_same_words(code: types.CodeType, text: str) -> bool:
    """Whether the text compiles to a function with the loaded one's names, constants and operators, in their order.

    The instructions themselves may differ, since a notebook compiles a cell piece by piece.
    """
    loaded = _words(code)
    same_place = _compiled(code.co_filename, text).get((code.co_firstlineno, code.co_name), [])
    if any(name.startswith("@") for name in code.co_names):  # pytest has rewritten its asserts
        return any(set(candidate.co_varnames) <= set(code.co_varnames) for candidate in same_place)
    return any(_words(candidate) == loaded for candidate in same_place)


def _words(code: types.CodeType) -> list[object]:
    words: list[object] = []
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, types.CodeType):
            words += _words(instruction.argval)
        elif isinstance(instruction.argval, frozenset):
            words.append(instruction.argval)
        elif instruction.opcode in _NAMING:
            words.append(repr(instruction.argval))
        elif instruction.opname.endswith("_OP") or instruction.opname.startswith(("UNARY", "POP_JUMP")):
            words.append((instruction.opname, instruction.arg if instruction.opname.endswith("_OP") else None))
    return words


@functools.lru_cache(maxsize=256)
def _compiled(file: str, text: str) -> dict[tuple[int, str], list[types.CodeType]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)  # Python gave those when it loaded the file
        pending = [compile(text, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
    found: dict[tuple[int, str], list[types.CodeType]] = {}
    while pending:
        code = pending.pop()
        found.setdefault((code.co_firstlineno, code.co_name), []).append(code)
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return found
