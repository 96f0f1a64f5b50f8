"""`Vector`, the type that the formulas of `kernels.formulas` compute with."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from rollick.kernels.simd import VectorWriter


class Condition:
    """One truth value for each element of a `Vector`: the result of comparing it. Use it with `where`."""

    def __init__(self, vector: "Vector", mask: ir.Value) -> None:
        self.vector = vector
        self.mask = mask

    def __bool__(self) -> bool:
        raise TypeError("A formula can't branch on its elements. Write where(condition, yes, no).")


class Vector:
    """A SIMD vector of float32 in LLVM code that is being written. Arithmetic on it computes nothing, but writes code.

    The other side of an operator is a vector, or a Python number that stands for itself in every element. With a NaN,
    every comparison is false but `differs_from`.

    Attributes:
        writer: What writes the code.
        value: The LLVM value.
    """

    def __init__(self, writer: VectorWriter, value: ir.Value) -> None:
        self.writer = writer
        self.value = value

    def value_of(self, other: "Vector | float") -> ir.Value:
        """The LLVM value of another vector, or of a vector of this width with a number in every element."""
        if isinstance(other, Vector):
            return other.value
        return self.writer.float_vector([float(np.float32(other))] * self.writer.width)

    def _apply(self, instruction: Callable[..., ir.Value], *args: "Vector | float") -> "Vector":
        return Vector(self.writer, instruction(*map(self.value_of, args)))

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._apply(self.writer.builder.fadd, self, other)

    def __radd__(self, other: float) -> "Vector":
        return self._apply(self.writer.builder.fadd, other, self)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._apply(self.writer.builder.fsub, self, other)

    def __rsub__(self, other: float) -> "Vector":
        return self._apply(self.writer.builder.fsub, other, self)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._apply(self.writer.builder.fmul, self, other)

    def __rmul__(self, other: float) -> "Vector":
        return self._apply(self.writer.builder.fmul, other, self)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self._apply(self.writer.builder.fdiv, self, other)

    def __rtruediv__(self, other: float) -> "Vector":
        return self._apply(self.writer.builder.fdiv, other, self)

    def __neg__(self) -> "Vector":
        return self._apply(self.writer.builder.fneg, self)

    def __abs__(self) -> "Vector":
        return self.llvm("fabs")

    def _compare(self, relation: str, other: "Vector | float") -> Condition:
        return Condition(self, self.writer.builder.fcmp_ordered(relation, self.value, self.value_of(other)))

    def __lt__(self, other: "Vector | float") -> Condition:
        return self._compare("<", other)

    def __le__(self, other: "Vector | float") -> Condition:
        return self._compare("<=", other)

    def __gt__(self, other: "Vector | float") -> Condition:
        return self._compare(">", other)

    def __ge__(self, other: "Vector | float") -> Condition:
        return self._compare(">=", other)

    def equals(self, other: "Vector | float") -> Condition:
        """Where this vector equals the other."""
        return self._compare("==", other)

    def differs_from(self, other: "Vector | float") -> Condition:
        """Where this vector doesn't equal the other, which includes where either is NaN."""
        return Condition(self, self.writer.builder.fcmp_unordered("!=", self.value, self.value_of(other)))

    def is_nan(self) -> Condition:
        """Where this vector is NaN."""
        return self.differs_from(self)

    def llvm(self, name: str, *others: "Vector | float") -> "Vector":
        """One of LLVM's own functions, such as "sqrt" or "copysign", of this vector and any others."""
        return Vector(self.writer, self.writer.call(name, self.value, *map(self.value_of, others)))

    def multiply_add(self, factor: "Vector | float", addend: "Vector | float") -> "Vector":
        """`self * factor + addend`, in one instruction where the processor has one."""
        return self._apply(self.writer.multiply_add, self, factor, addend)

    def clamped(self, low: float, high: float) -> "Vector":
        """This vector, limited to the range from `low` to `high`. A NaN stays."""
        raised = where(self < low, low, self)
        return where(raised > high, high, raised)

    def polynomial(self, coefficients: Sequence[float]) -> "Vector":
        """The polynomial in this vector with these coefficients, of which the constant term is first."""
        total = Vector(self.writer, self.value_of(coefficients[-1]))
        for coefficient in reversed(coefficients[:-1]):
            total = total.multiply_add(self, coefficient)
        return total


def where(condition: Condition, yes: Vector | float, no: Vector | float) -> Vector:
    """A vector with the elements of `yes` where the condition holds, and else those of `no`. Both are computed."""
    compared = condition.vector
    chosen = compared.writer.builder.select(condition.mask, compared.value_of(yes), compared.value_of(no))
    return Vector(compared.writer, chosen)
