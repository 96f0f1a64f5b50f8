"""How kernels are compiled and cached. Use the decorator `kernel`, unless one of the others describes the case."""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
from numba import types
from numba.core.types.misc import unliteral

from rollick.kernels.cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])

_Dispatcher: TypeAlias = Any
"""What a kernel really is: Numba's `Dispatcher`, whose internals have no types. Elsewhere it passes as its function."""

VECTOR_WIDTH = os.environ.get("_ROLLICK_TEST_VECTOR_WIDTH")
"""For tests: 4, 8 or 16 floats a vector, in place of this processor's. LLVM splits those that are too wide for it."""

_DEFAULT_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "_nrt": False,  # without reference counting, two threads can share arrays and never write to the same cache line
    "no_cfunc_wrapper": True,
}


def _source_digest() -> str:
    """A hash of the source of all kernels, and of the versions and options that they are compiled with."""
    digest = hashlib.sha256(f"{numba.__version__} {sys.version} {numba.config.BOUNDSCHECK} {VECTOR_WIDTH}".encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def cache_folder() -> Path | None:
    """A writable folder outside the install, named after the source of all kernels. None if there is no such place.

    Numba notices a change in a kernel's own file only, and would keep stale copies of what it calls.
    """
    user = os.getuid() if hasattr(os, "getuid") else None
    home = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    roots = [Path(os.path.expanduser(home), "rollick")]
    with contextlib.suppress(FileNotFoundError):  # on a full disk, Python finds no temporary folder
        roots.append(Path(tempfile.gettempdir(), f"rollick-{user}"))
    if numba.config.CACHE_DIR:
        roots.insert(0, Path(os.path.expanduser(numba.config.CACHE_DIR), "rollick"))
    for root in roots:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            continue
        # The cache holds code, so a folder that another user made is not trusted.
        if user in (None, root.stat().st_uid) and os.access(root, os.W_OK):
            return root.absolute() / _source_digest()
    warnings.warn(
        f"Rollick can write to none of {[str(root) for root in roots]}, so every run compiles its kernels "
        "again. Set NUMBA_CACHE_DIR to a writable folder.",
        stacklevel=2,
    )
    return None


def _treat_constants_as_variables(dispatcher: _Dispatcher) -> None:
    """Keep Numba from compiling one copy of a kernel for every constant that another kernel passes to it."""
    original = dispatcher.get_call_template

    def get_call_template(args: Sequence[types.Type], keywords: Mapping[str, types.Type]) -> object:
        plain_args = [unliteral(kind) for kind in args]
        plain_keywords = {name: unliteral(kind) for name, kind in dict(keywords).items()}
        return original(plain_args, plain_keywords)

    dispatcher.get_call_template = get_call_template


def _compile(function: F, **options: object) -> F:
    """The Numba dispatcher of `function`, which compiles it or loads it from the cache at its first call."""
    dispatcher = numba.njit(function, **(_DEFAULT_OPTIONS | options))
    folder = cache_folder()
    # The folder's name and the function's stand for its code only if it is at the top level of one of these modules.
    is_known_by_name = function.__module__.startswith(f"{__package__}.") and function.__qualname__.isidentifier()
    if folder is not None and is_known_by_name:
        dispatcher._cache = KernelCache(folder, function)  # noqa: SLF001 - Numba has no public way to set it
    _treat_constants_as_variables(dispatcher)
    return cast(F, dispatcher)


def kernel(function: F) -> F:
    """Compile a function with strict floating-point rules: NaN checks hold, and sums keep their written order."""
    return _compile(function)


def inlined(function: F) -> F:
    """Compile a function as a part of each caller. Without reference counting, only such a one can return a view."""
    return _compile(function, inline="always")


def per_row(function: F) -> F:
    """Compile a kernel that is called for every row. LLVM merges it into its caller, since passing arrays is slow."""
    return _compile(function, forceinline=True)


def with_gil(function: F) -> F:
    """Compile a kernel that reads Python objects, and so keeps the global interpreter lock."""
    return _compile(function, nogil=False)


def reduction(function: F) -> F:
    """Compile a sum that may be split over a vector's elements. The split is fixed for a machine and a length."""
    return _compile(function, fastmath={"reassoc"})


def called_by_address(function: F) -> F:
    """Compile a kernel with a C entry point. Callers that use it needn't compile its code again as part of theirs."""
    return _compile(function, no_cfunc_wrapper=False)


def entry_point(function: _Dispatcher, *example: object) -> int:
    """The address of a kernel that is `called_by_address`, for arguments of exactly the example's types."""
    signature = tuple(numba.typeof(value) for value in example)
    function.compile(signature)
    compiled = function.overloads[signature]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))


def specialised(function: F, *example: object) -> F:
    """The kernel `function` for arguments of exactly the example's types, without the cost of dispatching on them."""
    signature = tuple(numba.typeof(value) for value in example)
    return cast(F, cast(_Dispatcher, function).compile(signature))
