"""Compiling a torch function on its own, and holding its program to plain eager torch and autograd."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rollick.engines.fused import checking
from rollick.engines.fused.assembly import row_program, update_program
from rollick.engines.fused.eager import memory_of, tensors_in
from rollick.engines.fused.graph import Graph
from rollick.engines.fused.tracer import Tracer
from rollick.kernels import lanes
from rollick.kernels.instructions import DONE
from rollick.kernels.program import LinkedProgram

Maker = Callable[[], Tensor]
"""Makes an input from torch's global generator, with the same shape and strides at every call."""


class OutsideRandomSource:
    """Random numbers in memory from outside, so that a test can draw them anew between runs."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._arrays: list[tuple[np.ndarray, bool]] = []

    def random(self, shape: Sequence[int], gaussian: bool) -> Tensor:
        array = np.empty(tuple(shape), np.float32)
        self._arrays.append((array, gaussian))
        self._fill(array, gaussian)
        with torch._C._DisableTorchDispatch():
            return torch.from_numpy(array)

    def redraw(self) -> None:
        for array, gaussian in self._arrays:
            self._fill(array, gaussian)

    def _fill(self, array: np.ndarray, gaussian: bool) -> None:
        if gaussian:
            array[...] = self._generator.normal(size=array.shape)
        else:
            array[...] = (self._generator.integers(2**23, size=array.shape) + 0.5) / 2**23


class Compiled:
    """A function without arguments that returns tensors. It reads the tensors that it closes over where they lie."""

    def __init__(self, function: Callable[[], object]) -> None:
        self.graph = Graph()
        self.source = OutsideRandomSource()
        self.tracer = tracer = Tracer(self.graph, self.source)
        self.values = tracer.call(lambda: [checking.keep(tracer.value(own)) for own in tensors_in(function())])

    def link(self, rows: int = 1) -> LinkedProgram:
        return LinkedProgram(update_program(self.graph.fork(), rows, 1))

    def status(self, linked: LinkedProgram | None = None) -> int:
        linked = linked or self.link()
        return lanes.Threads().run(linked.code, linked.program.segments, 1)[0]

    def run(self, linked: LinkedProgram | None = None) -> list[np.ndarray]:
        linked = linked or self.link()
        assert self.status(linked) == DONE
        return [checking.read(linked, value) for value in self.values]


class CompiledByRow:
    """A function of one batch, traced for a single row as a policy is for acting."""

    def __init__(self, function: Callable[[Tensor], Tensor], row: Tensor) -> None:
        graph = Graph(by_row=True)
        tracer = Tracer(graph, OutsideRandomSource())
        batch = row[None].clone()
        tracer.set_value(batch, graph.port("input", batch.numel(), per_row=True).reshape(*batch.shape))
        with torch.no_grad():
            result = tracer.call(lambda: function(batch))
        graph.write(graph.port("output", result.numel(), per_row=True), tracer.value(result).reshape(-1))
        self._shape = result.shape[1:]
        self._program = row_program(graph)

    def run(self, batch: Tensor, spare_rows: int = 0) -> np.ndarray:
        count = len(batch)
        linked = LinkedProgram(self._program, count + spare_rows)
        linked.port("input")[:count] = batch.reshape(count, -1).numpy()
        assert lanes.interpret(linked.code, 0, len(linked.code), count, 0) == DONE
        return linked.port("output")[:count].reshape(count, *self._shape).copy()


def assert_close(found: np.ndarray, expected: Tensor, tolerance: float = 2e-5, what: str = "") -> None:
    """Whole numbers must be equal. A float may be off by `tolerance` times its own size and the array's typical one."""
    wanted = expected.detach().double().numpy()
    assert found.shape == wanted.shape, what
    if not expected.is_floating_point():
        tolerance = 0
    sizes = np.abs(wanted[np.isfinite(wanted)])
    typical = max(np.quantile(sizes, 0.9), 0.1) if sizes.size else 0
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance * typical, err_msg=what)


def _slopes(results: Sequence[Tensor], leaves: Sequence[Tensor], factor: Tensor, keeps_graph: bool) -> list[Tensor]:
    """The gradients of a sum in which every element of the results has a weight of its own."""
    results = [result for result in results if result.requires_grad]
    if not results or not leaves:
        return [torch.zeros_like(leaf) for leaf in leaves]
    weights = [
        torch.arange(index, index + result.numel()).mul(2.4).cos().reshape(result.shape) * factor
        for index, result in enumerate(results)
    ]
    slopes = torch.autograd.grad(
        results, leaves, weights, create_graph=keeps_graph, retain_graph=True, allow_unused=True
    )
    return [torch.zeros_like(leaf) if slope is None else slope for leaf, slope in zip(leaves, slopes, strict=True)]


def with_derivatives(function: Callable[[], object], leaves: Sequence[Tensor], order: int) -> Callable[[], list]:
    """A function that returns the results of `function`, and then their derivatives by the leaves up to that order."""
    factor = torch.ones((), requires_grad=order > 1)  # the weights depend on it, so that no gradient is a constant

    def extended() -> list[Tensor]:
        results = list(tensors_in(function()))
        first = _slopes(results, leaves, factor, False) if order else []
        if order < 2:
            return results + first
        # Some gradients take other operations when they are to be differentiated again.
        again = _slopes(results, leaves, factor, True)
        return results + first + again + _slopes(again, [*leaves, factor], factor, False)

    return extended


def assert_agrees(
    function: Callable[..., object],
    *makers: Maker,
    order: int = 2,
    parameters: Sequence[Tensor] = (),
    tolerance: float = 2e-5,
) -> None:
    """Trace a function on some inputs, run its program on others, and compare with torch up to that derivative."""
    torch.manual_seed(0)
    inputs = [make() for make in makers]
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point() and order]
    extended = with_derivatives(lambda: function(*inputs), [*leaves, *parameters], order)
    compiled = Compiled(extended)
    for x, make in zip(inputs, makers, strict=True):
        memory_of(x)[:] = memory_of(make())
    for index, (found, expected) in enumerate(zip(compiled.run(), extended(), strict=True)):
        assert_close(found, expected, tolerance, f"result {index}")
