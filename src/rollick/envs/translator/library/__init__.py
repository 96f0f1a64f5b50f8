"""Builtins, NumPy, pandas and random numbers, written in the Python that the translator takes.

A user's call of `np.sum` is translated as a call of the function that `replaces` it here. Each such function is
translated once for every combination of argument types, so these rules hold inside it:

- An argument has one type. `isinstance`, `type(x)`, `x is None`, `a.ndim`, `a.dtype` and the length of a tuple are
  constants, and a branch that they rule out is never looked at. A constant argument stays a constant.
- A loop over a tuple of known length is unrolled, also through `zip`, `enumerate` and `reversed`. `tuple(...)` of a
  generator over one, or of a constant `range`, has a known length too. Other loops over a `range` are real loops.
- Calls of NumPy, `math` and builtins that have no replacement are evaluated at once if all arguments are constants.
- `raise` is an error while the environment runs, as in Python. `unsupported(...)` refuses the environment instead.
- A Python `int` has 64 bits, and an overflow is an error. NumPy's integers wrap around.
"""
