"""The int64 counters that the threads of a kernel share, by their addresses."""

import sys

from llvmlite import ir
from numba import types

from rollick.kernels.intrinsics import (
    INT32,
    INT64,
    Builder,
    Definition,
    Signature,
    TargetContext,
    TypingContext,
    Values,
    call_by_name,
    intrinsic,
)


def _int64_pointer(builder: Builder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, INT64.as_pointer())


@intrinsic
def compare_and_swap(typing: TypingContext, address: types.Type, expected: types.Type, value: types.Type) -> Definition:
    """Atomically write `value` to a counter if it holds `expected`, and return whether it did."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        address, expected, value = args
        old_and_success = builder.cmpxchg(_int64_pointer(builder, address), expected, value, "seq_cst")
        return builder.extract_value(old_and_success, 1)

    return types.boolean(types.int64, types.int64, types.int64), generate


@intrinsic
def atomic_add(typing: TypingContext, address: types.Type, amount: types.Type) -> Definition:
    """Add to a counter, and return what it held before. Like `atomic_store`, it publishes this thread's writes."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        address, amount = args
        return builder.atomic_rmw("add", _int64_pointer(builder, address), amount, "seq_cst")

    return types.int64(types.int64, types.int64), generate


@intrinsic
def atomic_store(typing: TypingContext, address: types.Type, value: types.Type) -> Definition:
    """Write a counter. A thread that reads the new value also sees all that this one wrote before."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        address, value = args
        builder.store_atomic(value, _int64_pointer(builder, address), "release", align=8)

    return types.void(types.int64, types.int64), generate


@intrinsic
def atomic_load(typing: TypingContext, address: types.Type) -> Definition:
    """Read a counter that other threads write."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> ir.Value:
        [address] = args
        return builder.load_atomic(_int64_pointer(builder, address), "acquire", align=8)

    return types.int64(types.int64), generate


@intrinsic
def yield_core(typing: TypingContext) -> Definition:
    """Let the operating system run another thread on this core."""

    def generate(context: TargetContext, builder: Builder, signature: Signature, args: Values) -> None:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        call_by_name(builder, name, INT32, [])

    return types.void(), generate
