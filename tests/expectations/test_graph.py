"""Each operation on expressions has the right gradient, or refuses to be differentiated."""

import numpy as np
import pytest

from psistats.expectations.graph import Graph, N, Node, differentiate, with_rows
from psistats.program.tape import Tape
from tests.oracles import assert_close, finite_differences

# Of a matrix (N, 3), a line (3,) and a column (N, 1).
OPERATIONS = {
    "add": lambda matrix, line, column: column + line + matrix,
    "multiply": lambda matrix, line, column: column * line * matrix * 0.3,
    "divide": lambda matrix, line, column: matrix / line + line / column + column / matrix,
    "sum over rows": lambda matrix, line, column: (matrix * matrix).sum_to(line),
    "sum over columns": lambda matrix, line, column: matrix.sum_to(column) * column,
    "broadcast": lambda matrix, line, column: line.broadcast(N, 2, 3),
    "transpose": lambda matrix, line, column: matrix.reshape(N, 3, 1).T.packed(),
    "take": lambda matrix, line, column: matrix.take([2, 0]).scatter([3, 1], 5),
    "append": lambda matrix, line, column: column.append(line),
    "einsum": lambda matrix, line, column: matrix.graph.einsum("nq,q,nk->k", matrix, line, column),
}


@pytest.fixture
def given():
    graph = Graph(3, {})
    return [graph.rows, Node(graph, (3,)), Node(graph, (N, 1))]


@pytest.mark.parametrize("name", OPERATIONS)
def test_gradients_match_differences(given, name):
    result, rng = OPERATIONS[name](*given), np.random.default_rng(0)
    upstream = Node(result.graph, result.shape)
    *arrays, weights = (rng.uniform(1, 2, with_rows(each.shape, 4)) for each in (*given, upstream))
    gradients, forward = differentiate({result: upstream}), Tape(given, [result]).on_host
    backward = Tape([*given, upstream], [gradients.get(node) for node in given]).on_host
    for array, found in zip(arrays, backward(*arrays, weights), strict=True):
        expected = finite_differences(lambda: np.sum(weights * forward(*arrays)[0]), array)
        if found is None:
            assert np.abs(expected).max() < 1e-9
        else:
            assert_close(found, expected, 1e-9)


def test_a_gradient_that_would_be_dropped_raises_unless_it_is_stopped_on_purpose(given):
    matrix, line, _ = given
    upstream = Node(matrix.graph, matrix.shape)
    for node in matrix.apply(matrix.shape, np.exp), matrix.elementwise("width", line):
        with pytest.raises(NotImplementedError, match="has no vjp"):
            differentiate({node * line: upstream})
        assert matrix not in differentiate({node.with_vjp([line], lambda g: [None]): upstream})
    with pytest.raises(NotImplementedError, match="repeat"):
        differentiate({matrix.take([0, 0, 1]): upstream})
