"""Kernels: the functions that Numba compiles to machine code.

Kernels neither allocate nor check bounds: their callers own and validate every array. A wrong index reads or writes
somebody else's memory, so every column and slot of an array has a name, declared beside its layout.

Where to look:

- Writing a kernel: `jit` (decorators and the cache), `pointers` (memory by address), `attaching` (arguments that are
  given once), `preparing` (the list of kernels that Python calls), `intrinsics` and `simd` (LLVM code), `noise`,
  `atomics`.
- Experience: `records` (the layout of a row), `intake` with `values` and `cpython` (from `env.step` to a record),
  `views`, `replay`, `returns`.
- Acting: `acting` (run a policy for some rows), `heads` (outputs to stored actions), `actions` (those to `env.step`).
- Compiled environments: `rolling` (whole rollouts, on threads) with `rolling_single` and `rolling_games`.
- Programs, which the fused engine makes of torch code: `instructions` (the format, and how to add an operation),
  `program` (linking to memory), `lanes` (the interpreter and its threads).
- The operations of programs: `elementwise` with `formulas` (start there to add an element-wise function), `product`
  with `tiles`, `reducing`, `arranging`, `recurrent`, `batches`, `optimisers`, `bookkeeping`.

Conventions:

- Addresses and offsets count bytes, so `address + 4 * i` is float32 number i, and `address + 8 * i` is int64 number i.
  Strides count floats, and a float is a float32 unless it says otherwise.
- `at` is the address of a record, and a name that ends in `_at` is the address of the thing that it names.
- The shape of a loop decides whether LLVM vectorises it, and the order of arithmetic decides a run's bits. Measure
  before changing either.
"""
