"""A small layer's gradient as a sum of parts, one for each block of a minibatch's rows.

A weight's gradient is a product that sums over all rows. Taken whole, it has to wait for every block, and then fetch
their activations from other cores or from memory. A part is taken while its block is still in the cache.

The parts depend on the shapes alone, so the number of threads still changes no bit.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from rollick.engines.fused.ops import Buffer, MultiplyNumbers, Op, Operand
from rollick.engines.fused.schedule import block_edges, blocks_in, sums_over_rows
from rollick.kernels.product import FROM_ZERO

_ADDITION = 0.2  # rough nanoseconds for each float of a part


def with_partial_sums(ops: Sequence[Op], rows: int) -> list[Op]:
    """The operations of a step on that many rows, with each product that repays it replaced by parts and their sum."""
    n_blocks = blocks_in(rows)
    if n_blocks == 1:
        return list(ops)
    ones = Buffer(n_blocks, np.ones(n_blocks, np.float32), is_constant=True)
    result = []
    for op in ops:
        if sums_over_rows(op, rows) and _repays_parts(MultiplyNumbers(*op.numbers), n_blocks):
            result += _parts_and_sum(op, rows, ones)
        else:
            result.append(op)
    return result


def _repays_parts(product: MultiplyNumbers, n_blocks: int) -> bool:
    """Whether the parts are much smaller than the inputs that they are made from."""
    if product.n_products != 1 or product.b_column != 1 or product.start_row != FROM_ZERO:
        return False
    return 2 * n_blocks * product.m * product.n <= product.k * (product.m + product.n)


def _parts_and_sum(op: Op, rows: int, ones: Buffer) -> list[Op]:
    """A product for each block of rows, and one with `ones` that adds those up in their order."""
    whole = MultiplyNumbers(*op.numbers)
    out, a, b, no_start = op.operands
    n_blocks = ones.size
    size = whole.m * whole.n
    per_row = whole.k // rows
    parts = Buffer(n_blocks * size)
    result = []
    for block, (low, high) in enumerate(itertools.pairwise(block_edges(rows, n_blocks))):
        first = low * per_row
        depth = (high - low) * per_row
        operands = [
            Operand(parts, block * size, size),
            _narrowed(a, whole.a_column, first, left_out=whole.k - depth),
            _narrowed(b, whole.b_row, first, left_out=whole.k - depth),
            no_start,
        ]
        numbers = list(whole._replace(k=depth))
        result.append(Op("multiply", operands, numbers, cost=op.cost * depth / whole.k, last_row=high - 1))
    adding = whole._replace(m=1, n=size, k=n_blocks, out_row=size, a_row=0, a_column=1, b_row=size)
    operands = [out._replace(step=0), Operand(ones, 0, n_blocks), Operand(parts, 0, parts.size), no_start]
    result.append(Op("multiply", operands, list(adding), cost=_ADDITION * parts.size))
    return result


def _narrowed(operand: Operand, stride: int, first: int, left_out: int) -> Operand:
    """An operand from index `first` on along an axis of that stride, which is `left_out` indices shorter."""
    return Operand(operand.buffer, operand.offset + first * stride, operand.span - left_out * stride)
