"""How kernels are compiled and cached."""

import functools
import hashlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching
from numba.core.runtime import rtsys
from numba.core.types.misc import unliteral

F = TypeVar("F", bound=Callable[..., Any])

VECTOR_WIDTH = os.environ.get("_ROLLICK_TEST_VECTOR_WIDTH")
"""For tests: 4, 8 or 16 floats a vector, in place of this processor's. LLVM splits those that are too wide for it."""


@functools.cache
def cache_folder() -> Path | None:
    """A writable folder outside the install, named after the source of all kernels.

    Numba notices a change in a kernel's own file only, and would keep stale copies of what it calls.
    """
    digest = hashlib.sha256(f"{numba.__version__} {sys.version} {numba.config.BOUNDSCHECK} {VECTOR_WIDTH}".encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    user = os.getuid() if hasattr(os, "getuid") else None
    home = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    roots = [Path(home, "rollick"), Path(tempfile.gettempdir(), f"rollick-{user}")]
    if numba.config.CACHE_DIR:
        roots.insert(0, Path(numba.config.CACHE_DIR, "rollick"))
    for root in roots:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            continue
        # The cache holds code, so a folder that another user made is not trusted.
        if user in (None, root.stat().st_uid) and os.access(root, os.W_OK):
            return root / digest.hexdigest()[:16]
    warnings.warn(
        f"Rollick can write to none of {[str(root) for root in roots]}, so every run compiles its kernels "
        "again. Set NUMBA_CACHE_DIR to a writable folder.",
        stacklevel=2,
    )
    return None


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import all that it can compile, and SciPy: half a second that machine code needn't."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def _compile(function: F, **options: Any) -> F:
    # Without reference counting, two threads can share arrays and never write to the same cache line.
    options = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True} | options
    dispatcher = numba.njit(function, **options)
    if folder := cache_folder():
        before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            dispatcher._cache = _Cache(function)
        finally:
            numba.config.CACHE_DIR = before
    # Numba would compile one copy for every constant that another kernel passes.
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: template([unliteral(a) for a in args], kws)
    return cast(F, dispatcher)


def kernel(function: F) -> F:
    """Compile with strict floating-point rules: NaN checks hold, and sums keep their written order."""
    return _compile(function)


def inlined(function: F) -> F:
    """Compile as a part of each caller. Without reference counting, only such a function can return a view."""
    return _compile(function, inline="always")


def per_row(function: F) -> F:
    """A kernel that is called for every row. It is merged into its caller's loop, since passing arrays is dear."""
    return _compile(function, forceinline=True)


def with_gil(function: F) -> F:
    """A kernel that reads Python objects."""
    return _compile(function, nogil=False)


def called_by_address(function: F) -> F:
    """A kernel with a C entry point. Callers that go through that needn't compile its code again as part of theirs."""
    return _compile(function, no_cfunc_wrapper=False)


def entry_point(function: Any, *example: Any) -> int:
    """The address of a kernel that is `called_by_address`, for arguments of exactly the example's types."""
    signature = tuple(numba.typeof(value) for value in example)
    function.compile(signature)
    result = function.overloads[signature]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name))


def reduction(function: F) -> F:
    """Compile a sum that may be split over vector lanes. The split is fixed for a machine and a length."""
    return _compile(function, fastmath={"reassoc"})


def specialised(function: F, *example: Any) -> F:
    """`function` for arguments of exactly the example's types, without the cost of dispatching on them."""
    return cast(F, cast(Any, function).compile(tuple(numba.typeof(value) for value in example)))
