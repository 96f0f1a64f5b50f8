"""A product that sums over a minibatch's rows, taken in parts, against NumPy in float64."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollick.engines.fused import checking
from rollick.engines.fused.arrays import matmul, total
from rollick.engines.fused.assembly import update_program
from rollick.engines.fused.graph import Graph
from rollick.engines.fused.partial_sums import with_partial_sums
from rollick.kernels.lanes import Threads
from rollick.kernels.program import LinkedProgram


def gradients(inputs, upstream):
    """A graph with a layer's two gradients, and those. `upstream` is doubled first, which is work on blocks."""
    graph = Graph()
    x, g = (graph.outside(array.reshape(-1)).reshape(*array.shape) for array in (inputs, upstream))
    g = g * 2
    return graph, [checking.keep(matmul(g.transposed, x)), checking.keep(total(g, 0))]


@given(st.integers(250, 2500), st.integers(1, 3), st.integers(1, 70), st.integers(1, 70))
def test_a_layers_gradients_are_numpys(rows, per_row, n_inputs, n_outputs):
    rng = np.random.default_rng(0)
    inputs, upstream = (rng.normal(size=(rows * per_row, n)).astype(np.float32) for n in (n_inputs, n_outputs))
    graph, (weight, bias) = gradients(inputs, upstream)
    linked = LinkedProgram(update_program(graph, rows, n_steps=1))
    Threads().run(linked.code, linked.program.segments, 1)
    doubled = 2 * upstream.astype(float)
    np.testing.assert_allclose(checking.read(linked, weight), doubled.T @ inputs, atol=3e-3)
    np.testing.assert_allclose(checking.read(linked, bias), doubled.sum(0), atol=3e-3)


def test_only_a_small_layer_on_many_rows_is_taken_in_parts():
    def parts_of_weight(rows, width):
        graph, _ = gradients(*np.zeros((2, rows, width), np.float32))
        return sum(op.last_row is not None and op.numbers[1] == width for op in with_partial_sums(graph.ops, rows))

    assert parts_of_weight(rows=512, width=64) == 4
    assert parts_of_weight(rows=255, width=64) == 0
    assert parts_of_weight(rows=512, width=256) == 0
