"""Graphs as text."""

import numpy as np

from circlet.ir import Graph, Node, Quantization, Tensor, constant
from circlet.ir.printer import graph_text


def test_a_graph_has_a_line_for_each_node_and_each_tensor_that_no_node_writes():
    steps = Quantization(np.float32([0.5]), np.int64([-3]))
    x = Tensor("x", (1, 2), np.dtype(np.int8), quantization=steps, unknown_axes=(0,))
    weights, axis = constant(np.ones((6, 2)), np.float32, "w"), constant(1, np.int32, "axis")
    y, left, right = Tensor("y", (1, 6)), Tensor("left", (1, 3)), Tensor("right", (1, 3))
    nodes = (
        Node("FULLY_CONNECTED", (x, weights, None), (y,), {"fused_activation_function": "RELU"}),
        Node("SPLIT", (axis, y), (left, right), {"num_splits": 2}),
    )
    assert graph_text(Graph((x,), (right, left), nodes)).splitlines() == [
        "inputs:",
        "  %0: int8[?,2]{scale=0.5,zero_point=-3} = input 'x'",
        "nodes:",
        "  # 'y'",
        "  %1: float32[6,2] = constant 'w'",
        "  %2: float32[1,6] = FULLY_CONNECTED(%0, %1, _) fused_activation_function='RELU'",
        "  # 'left'",
        "  %3: int32[] = constant 'axis' 1",
        "  %4: float32[1,3], %5: float32[1,3] = SPLIT(%3, %2) num_splits=2",
        "outputs:",
        "  %5, %4",
    ]


def test_text_from_a_file_cannot_steer_the_terminal_or_add_lines():
    def printed(name):
        x, y = Tensor(name, (1,)), Tensor(name, (1,))
        return graph_text(Graph((x,), (y,), (Node(name, (x,), (y,), {name: name}),))).split("\n")

    hostile = printed("é\x1b[2J\n\r\u202e\udc80")
    assert len(hostile) == len(printed("plain"))
    assert all(line.isprintable() for line in hostile)
    assert hostile[1].endswith(r"input 'é\x1b[2J\n\r\u202e\udc80'")
