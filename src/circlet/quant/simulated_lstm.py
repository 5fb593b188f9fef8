"""An int8 LSTM in float32. Each step rounds the state and saturates the sums, as LiteRT does."""

from collections.abc import Sequence
from functools import partial

from circlet.analysis import quantized_lstm as form
from circlet.ir import Node, Tensor
from circlet.ir.state import GIVES_STATE
from circlet.ops.builder import Builder
from circlet.ops.cells import Gate, LstmCell
from circlet.ops.dense import matmul
from circlet.ops.loops import Results, scan
from circlet.ops.normalization import standardize
from circlet.quant.fixed_point import HIGHEST, WIDE_HIGHEST, WIDE_LOWEST, Grid
from circlet.quant.integer.lstm import cell_limits
from circlet.quant.simulation import on_own_grid

GATES: tuple[Gate, ...] = ("input", "forget", "cell", "output")
PEEPING: tuple[Gate, ...] = ("input", "forget", "output")


class SimulatedLstm:
    """The float operator has checked the shapes."""

    def __init__(self, g: Builder, node: Node, reals: Sequence[Tensor | None]) -> None:
        self._g, self._node = g, node
        self._inputs = {index: x for index, x in enumerate(reals) if x}
        self._weights, self._biases = self._by_gate(form.WEIGHTS), self._by_gate(form.BIASES)
        self._norms = self._by_gate(form.NORM_SCALES)
        self._scales = dict(zip(GATES, form.gate_scales(node), strict=True))

    def _by_gate(self, group: range, gates: Sequence[Gate] = GATES) -> dict[Gate, Tensor]:
        pairs = zip(gates, group, strict=True)
        return {gate: self._inputs[index] for gate, index in pairs if index in self._inputs}

    def _joined(self, tensors: dict[Gate, Tensor]) -> Tensor:
        return self._g.concatenate([tensors[gate] for gate in self._weights], 0)

    def _saturated(self, x: Tensor, scale: float) -> Tensor:
        return self._g.clamp(x, WIDE_LOWEST * scale, WIDE_HIGHEST * scale)

    def _from_input(self, x: Tensor) -> Tensor:
        """It saturates on its own, before the state adds its part."""
        g = self._g
        if not self._norms:
            sums = matmul(g, x, self._joined(self._weights), transpose_b=True)
            return self._saturated(g.add(sums, self._joined(self._biases)), form.GATE_SCALE)
        parts = [
            self._saturated(matmul(g, x, weights, transpose_b=True), self._scales[gate])
            for gate, weights in self._weights.items()
        ]
        return g.concatenate(parts, -1)

    def run(self) -> tuple[Tensor, ...]:
        """The output, and the last states that the node gives."""
        g, x, recurrent = self._g, self._inputs[0], self._joined(self._by_gate(form.RECURRENT))
        cell = LstmCell(
            order=tuple(self._weights),
            recur=lambda output: matmul(g, output, recurrent, transpose_b=True),
            activations={gate: partial(self._activated, gate) for gate in self._weights},
            activate_memory=partial(g.emit, "tanh"),
            peepholes=self._by_gate(form.PEEPHOLES, PEEPING),
            finish_memory=self._stored_cells,
            finish_output=self._stored_output,
        )

        def step(states: list[Tensor], parts: list[Tensor]) -> Results:
            states = cell.step(g, parts[0], states)
            return states, states[:1]

        axis = 0 if self._node.attrs.get("time_major") else 1
        batch = x.shape[0 if x.rank == 2 else 1 - axis]
        places = (form.OUTPUT_STATE, form.CELL_STATE)
        states = [self._inputs[index] for index in places]
        states = [g.reshape(state, (batch, state.size // batch)) for state in states]
        if x.rank == 2:
            lasts, (output,) = step(states, [self._from_input(x)])
        else:
            lasts, (output,) = scan(
                g, step, states, [self._from_input(x)], x.shape[axis], axes=axis
            )
        given = self._node.attrs.get(GIVES_STATE, ())
        return output, *(g.reshape(lasts[places.index(i)], self._inputs[i].shape) for i in given)

    def _activated(self, gate: Gate, sums: Tensor) -> Tensor:
        g, scale = self._g, self._scales[gate]
        x = self._saturated(sums, scale)
        if self._norms:
            # The kernel takes a variance to be at least a squared step.
            x = g.mul(standardize(g, x, [-1], scale**2), self._norms[gate])
            x = self._saturated(g.add(x, self._biases[gate]), form.GATE_SCALE)
        return g.emit("tanh" if gate == "cell" else "logistic", x)

    def _stored_cells(self, cells: Tensor) -> Tensor:
        scale, (lowest, highest) = 2 ** -form.cell_point(self._node), cell_limits(self._node)
        if lowest > WIDE_LOWEST:
            cells = self._g.clamp(cells, lowest * scale, highest * scale)
        return on_own_grid(self._g, cells, form.on_grid(scale))

    def _stored_output(self, x: Tensor) -> Tensor:
        g, grid = self._g, Grid.of(self._node.output)
        x = on_own_grid(g, x, form.cell_output(self._node))
        if form.PROJECTION not in self._inputs:
            return x
        x = matmul(g, x, self._inputs[form.PROJECTION], transpose_b=True)
        if bias := self._inputs.get(form.PROJECTION_BIAS):
            x = g.add(x, bias)
        # The kernel clips the stored values, so the zero point shifts the limits.
        if clip := int(min(self._node.attrs.get("proj_clip", 0) / grid.scale, HIGHEST)):
            x = g.clamp(x, *((end - grid.zero_point) * grid.scale for end in (-clip, clip)))
        return on_own_grid(g, x, self._node.output)
