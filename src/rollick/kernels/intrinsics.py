"""Helpers for intrinsics: functions that kernels call, and whose LLVM code is written here and not compiled by Numba.

The definition of an intrinsic runs at compile time. It takes Numba's typing context and then the Numba *type* of each
argument. It returns the call's signature and a `generate` function, which writes the code from the arguments' LLVM
values. A kernel calls the intrinsic without the typing context.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending
from numba.core import base, cgutils, typing

TypingContext: TypeAlias = typing.Context
TargetContext: TypeAlias = base.BaseContext
Signature: TypeAlias = typing.Signature
Builder: TypeAlias = ir.IRBuilder
Values: TypeAlias = Sequence[ir.Value]

Definition: TypeAlias = tuple[Signature, Callable[[TargetContext, Builder, Signature, Values], ir.Value | None]]
"""What the definition of an intrinsic returns: the signature, and the function that writes the code."""

Intrinsic: TypeAlias = Callable[..., Any]
"""An intrinsic as kernels see it. Its result's type may depend on its arguments'. Python can't call it."""

FLOAT = ir.FloatType()
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)


def intrinsic(definition: Callable[..., Definition]) -> Intrinsic:
    """Make an intrinsic of its definition. The type of a constant argument has that constant as `literal_value`."""
    defined: Intrinsic = extending.intrinsic(prefer_literal=True)(definition)
    return defined


def call_by_name(builder: Builder, name: str, returns: ir.Type, args: Values) -> ir.Value:
    """Write a call of a C function, or of one of LLVM's own, whose result has the type `returns`."""
    function_type = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)
