"""Circle's recurrent layers, each a loop over a cell's steps.

The gates' weights are joined into one matrix for the input and one for the state. The compiler
takes the input's product out of the loop.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from circlet.ir import Shape, Tensor
from circlet.ops.activation import activate
from circlet.ops.builder import Builder
from circlet.ops.cells import Cell, Function, Gate, GruCell, LstmCell, RnnCell
from circlet.ops.dense import finish_layer, matmul
from circlet.ops.loops import Results, scan
from circlet.ops.normalization import standardize
from circlet.ops.quantized import layer_weights
from circlet.ops.registry import composite, require
from circlet.ops.traits import Role
from circlet.support import limits
from circlet.support.errors import ModelError, UnsupportedError

LAYER_NORM_EPSILON = 1e-8  # fixed in LiteRT's kernel

Operands = Sequence[Tensor | None]


class Projection(NamedTuple):
    """What a step's inputs add to the gates."""

    matrices: Sequence[Tensor]
    bias: Tensor | None

    def apply(self, g: Builder, inputs: Sequence[Tensor]) -> Tensor:
        pairs = zip(inputs, self.matrices, strict=True)
        total = functools.reduce(g.add, (matmul(g, x, w, transpose_b=True) for x, w in pairs))
        return finish_layer(g, total, self.bias, "NONE")


class Timeline(NamedTuple):
    """A batch of sequences, and the direction in which a layer reads them."""

    x: Tensor
    axis: int
    backward: bool = False
    auxiliary: Tensor | None = None
    """More features for each step, which have weights of their own."""

    @classmethod
    def of(cls, x: Tensor, time_major: bool) -> "Timeline":
        require(x.rank == 3 and x.size, f"input {x.shape} is not a batch of sequences")
        return cls(x, 0 if time_major else 1)

    def initial(self, g: Builder, state: Tensor | None, width: int) -> Tensor:
        """A state tensor, with a row for each sequence."""
        if state is None:
            raise ModelError("its state is missing")
        batch = self.x.shape[1 - self.axis]
        fits = state.size == batch * width
        require(fits, f"state {state.shape} does not fit {batch} sequence(s) and {width} units")
        return g.reshape(state, (batch, width))

    def projection(
        self, g: Builder, weights: Operands, auxiliary: Operands, units: int, bias: Tensor | None
    ) -> Projection:
        matrices = [_joined(g, weights, (units, self.x.shape[-1]), "input weights")]
        if self.auxiliary is None:
            require(not any(auxiliary), "it has auxiliary weights that nothing feeds")
        else:
            shape = (units, self.auxiliary.shape[-1])
            matrices.append(_joined(g, auxiliary, shape, "auxiliary weights"))
        return Projection(matrices, bias)

    def run(
        self, g: Builder, projection: Projection, cell: Cell, states: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The output of every step, in the order of time, and the last states."""

        def step(before: list[Tensor], inputs: list[Tensor]) -> Results:
            after = cell.step(g, projection.apply(g, inputs), before)
            return after, after[:1]

        sequences = [x for x in (self.x, self.auxiliary) if x]
        steps = self.x.shape[self.axis]
        lasts, (outputs,) = scan(g, step, states, sequences, steps, self.backward, self.axis)
        g.last_states.update(zip(states, lasts, strict=True))
        return outputs, lasts


def _dense(g: Builder, matrix: Tensor, bias: Tensor | None = None) -> Function:
    return lambda x: finish_layer(g, matmul(g, x, matrix, transpose_b=True), bias, "NONE")


def _activation(g: Builder, name: str) -> Function:
    return lambda x: activate(g, x, name)


def _weights(g: Builder, tensor: Tensor | None, shape: Shape, meaning: str) -> Tensor:
    if tensor is None:
        raise ModelError(f"some of its {meaning} are missing")
    require(tensor.shape == shape, f"its {meaning} have shape {tensor.shape}, not {shape}")
    return layer_weights(g, tensor)


def _joined(g: Builder, tensors: Operands, shape: Shape, meaning: str) -> Tensor:
    return g.concatenate([_weights(g, tensor, shape, meaning) for tensor in tensors], 0)


def _rows(matrix: Tensor | None, meaning: str) -> int:
    if matrix is None or matrix.rank != 2 or not matrix.size:
        raise ModelError(f"its {meaning} are missing or not a matrix")
    return matrix.shape[0]


def _filled(operands: Operands, count: int) -> list[Tensor | None]:
    """The inputs after the first, with None for those that the file leaves off the end."""
    require(len(operands) <= count, f"it takes at most {count + 1} inputs")
    return [*operands, *[None] * (count - len(operands))]


def _roles(weights: Iterable[int], biases: Iterable[int]) -> dict[int, Role]:
    roles: dict[int, Role] = dict.fromkeys(weights, "weight")
    roles.update(dict.fromkeys(biases, "bias"))
    return roles


def _single_step(g: Builder, x: Tensor, run: Callable[[Timeline], Tensor]) -> Tensor:
    require(x.rank == 2, f"input {x.shape} is not a batch of vectors")
    y = run(Timeline.of(g.reshape(x, (1, *x.shape)), time_major=True))
    return g.reshape(y, y.shape[1:])


def _both_directions(
    x: Tensor, second: Tensor | None, second_has_weights: bool, time_major: bool
) -> tuple[Timeline, Timeline]:
    forward = Timeline.of(x, time_major)
    if second is None:
        return forward, forward._replace(backward=True)
    fits = second.shape[:-1] == x.shape[:-1] and second.size
    require(fits, f"auxiliary input {second.shape} does not fit input {x.shape}")
    if second_has_weights:
        forward = forward._replace(auxiliary=second)
        return forward, forward._replace(backward=True)
    # Stacked layers without cross links: each direction continues from its own output.
    return forward, forward._replace(x=second, backward=True)


def _rnn(
    g: Builder, timeline: Timeline, operands: Operands, auxiliary: Tensor | None, activation: str
) -> Tensor:
    weights, recurrent, bias, state = operands
    units = _rows(weights, "input weights")
    matrix = _weights(g, recurrent, (units, units), "recurrent weights")
    bias = _weights(g, bias, (units,), "biases")
    projection = timeline.projection(g, [weights], [auxiliary], units, bias)
    cell = RnnCell(_dense(g, matrix), _activation(g, activation))
    return timeline.run(g, projection, cell, [timeline.initial(g, state, units)])[0]


@composite("RNN", roles=_roles([1, 2], [3]))
def rnn(
    g: Builder, x: Tensor, *operands: Tensor | None, fused_activation_function: str = "NONE"
) -> Tensor:
    """The state starts at zero for each sample; LiteRT carries it over to the next call."""

    def run(timeline: Timeline) -> Tensor:
        return _rnn(g, timeline, _filled(operands, 4), None, fused_activation_function)

    return _single_step(g, x, run)


@composite("UNIDIRECTIONAL_SEQUENCE_RNN", roles=_roles([1, 2], [3]))
def sequence_rnn(
    g: Builder,
    x: Tensor,
    *operands: Tensor | None,
    time_major: bool = False,
    fused_activation_function: str = "NONE",
) -> Tensor:
    """The state starts at zero for each sample."""
    timeline = Timeline.of(x, time_major)
    return _rnn(g, timeline, _filled(operands, 4), None, fused_activation_function)


def _refuse_misread_auxiliary(
    x: Tensor, second: Tensor, second_has_weights: bool, time_major: bool
) -> None:
    """In these forms LiteRT departs from the definition, so training would not carry over to it."""
    if time_major and second.shape != x.shape:
        raise UnsupportedError("LiteRT misreads a time-major auxiliary input of another width")
    if not time_major and not second_has_weights:
        raise UnsupportedError("LiteRT ignores a batch-major auxiliary input without weights")


@composite("BIDIRECTIONAL_SEQUENCE_RNN", roles=_roles([1, 2, 5, 6, 10, 11], [3, 7]))
def bidirectional_rnn(
    g: Builder,
    x: Tensor,
    *operands: Tensor | None,
    time_major: bool = False,
    merge_outputs: bool = False,
    fused_activation_function: str = "NONE",
) -> list[Tensor]:
    """The state starts at zero for each sample."""
    *layers, second, forward_auxiliary, backward_auxiliary = _filled(operands, 11)
    forward, backward = _both_directions(x, second, forward_auxiliary is not None, time_major)
    if second:
        _refuse_misread_auxiliary(x, second, forward_auxiliary is not None, time_major)
    outputs = [
        _rnn(g, forward, layers[:4], forward_auxiliary, fused_activation_function),
        _rnn(g, backward, layers[4:], backward_auxiliary, fused_activation_function),
    ]
    return [g.concatenate(outputs, -1)] if merge_outputs else outputs


class LstmOptions(NamedTuple):
    activation: str
    cell_clip: float
    projection_clip: float


class LstmOperands(NamedTuple):
    """One direction's tensors. The groups are by gate: input, forget, cell and output."""

    weights: Operands
    recurrent: Operands
    peepholes: Operands
    biases: Operands
    projection: Tensor | None
    projection_bias: Tensor | None
    states: Operands
    norm_scales: Operands = (None,) * 4
    auxiliary: Operands = (None,) * 4

    @classmethod
    def of(cls, layer: Operands, states: Operands) -> "LstmOperands":
        """From the 17 parameters in the order that all LSTM operators share."""
        peepholes = [layer[8], layer[9], None, layer[10]]
        return cls(layer[:4], layer[4:8], peepholes, layer[11:15], layer[15], layer[16], states)


INPUT_GATE, FORGET_GATE, CELL_GATE, OUTPUT_GATE = range(4)
GATES: tuple[Gate, ...] = ("input", "forget", "cell", "output")


class Lstm:
    """One direction of an LSTM layer."""

    def __init__(self, g: Builder, operands: LstmOperands, options: LstmOptions) -> None:
        clips_fit = options.cell_clip >= 0 and options.projection_clip >= 0
        require(clips_fit, "its clips must not be negative")
        if options.activation == "NONE":
            # Its kernel then takes the output from a scratch buffer, not from the cell.
            raise UnsupportedError("LiteRT miscomputes an LSTM without an activation")
        self.g, self.operands, self.options = g, operands, options
        self.units = _rows(operands.weights[OUTPUT_GATE], "input weights")
        # Without weights of its own, the input gate is the complement of the forget gate.
        self.gates = range(INPUT_GATE if operands.weights[INPUT_GATE] else FORGET_GATE, 4)
        is_whole = INPUT_GATE in self.gates or not operands.recurrent[INPUT_GATE]
        require(is_whole, "its input gate has recurrent weights but no input weights")

        self.width, self.projection = self.units, None
        if operands.projection:
            self.width = _rows(operands.projection, "projection weights")
            shape = (self.width, self.units)
            self.projection = _weights(g, operands.projection, shape, "projection weights")
        matrices = [self._recurrent_matrix(operands.recurrent[gate]) for gate in self.gates]
        self.recurrent = g.concatenate(matrices, 0)

        self.biases = self._vectors(operands.biases, self.gates, "biases")
        self.peepholes: dict[int, Tensor] = {}
        if any(operands.peepholes):
            peeping = [gate for gate in self.gates if gate != CELL_GATE]
            self.peepholes = self._vectors(operands.peepholes, peeping, "peephole weights")
        self.norm_scales: dict[int, Tensor] = {}
        if any(operands.norm_scales):
            self.norm_scales = self._vectors(operands.norm_scales, self.gates, "layer norm scales")

    def _vectors(self, group: Operands, gates: Iterable[int], meaning: str) -> dict[int, Tensor]:
        return {gate: _weights(self.g, group[gate], (self.units,), meaning) for gate in gates}

    def _recurrent_matrix(self, weights: Tensor | None) -> Tensor:
        g = self.g
        if weights and weights.shape == (self.units,) and self.width == self.units:
            limits.check_table(self.units, self.units)
            identity = g.constant(np.eye(self.units, dtype=np.float32))
            return g.mul(identity, layer_weights(g, weights))
        return _weights(g, weights, (self.units, self.width), "recurrent weights")

    def run(self, timeline: Timeline) -> Tensor:
        g, operands, first = self.g, self.operands, self.gates.start
        weights, auxiliary = operands.weights[first:], operands.auxiliary[first:]
        bias = None if self.norm_scales else g.concatenate(list(self.biases.values()), 0)
        projection = timeline.projection(g, weights, auxiliary, self.units, bias)
        output = timeline.initial(g, operands.states[0], self.width)
        memory = timeline.initial(g, operands.states[1], self.units)
        return timeline.run(g, projection, self._cell(), [output, memory])[0]

    def _cell(self) -> LstmCell:
        return LstmCell(
            order=GATES[self.gates.start :],
            recur=_dense(self.g, self.recurrent),
            activations={GATES[gate]: functools.partial(self._gate, gate) for gate in self.gates},
            activate_memory=_activation(self.g, self.options.activation),
            peepholes={GATES[gate]: weights for gate, weights in self.peepholes.items()},
            finish_memory=lambda memory: self._clip(memory, self.options.cell_clip),
            finish_output=self._project,
        )

    def _gate(self, gate: int, x: Tensor) -> Tensor:
        g = self.g
        if self.norm_scales:
            x = standardize(g, x, [-1], LAYER_NORM_EPSILON)
            x = g.add(g.mul(x, self.norm_scales[gate]), self.biases[gate])
        if gate == CELL_GATE:
            return activate(g, x, self.options.activation)
        return g.emit("logistic", x)

    def _project(self, output: Tensor) -> Tensor:
        if self.projection is None:
            return output
        output = _dense(self.g, self.projection, self.operands.projection_bias)(output)
        return self._clip(output, self.options.projection_clip)

    def _clip(self, x: Tensor, limit: float) -> Tensor:
        return self.g.clamp(x, -limit, limit) if limit else x


def _lstm_roles(first: int) -> dict[int, Role]:
    """For the 17 parameters of a direction, which start at input `first`."""
    weights = [*range(first, first + 11), first + 15]
    return _roles(weights, [*range(first + 11, first + 15), first + 16])


def _one_way_lstm(g: Builder, operands: Operands, options: LstmOptions) -> Lstm:
    operands = _filled(operands, 23)
    layer = LstmOperands.of(operands[:17], operands[17:19])
    return Lstm(g, layer._replace(norm_scales=operands[19:]), options)


ONE_WAY_LSTM_ROLES = _lstm_roles(1) | _roles(range(20, 24), [])
TWO_WAY_LSTM_ROLES = _lstm_roles(1) | _lstm_roles(18) | _roles(range(40, 48), [])


INT16_STATE = "its int8 form needs int16 state"


@composite("LSTM", roles=ONE_WAY_LSTM_ROLES, stays_float=INT16_STATE, integer_form="lstm")
def lstm(
    g: Builder,
    x: Tensor,
    *operands: Tensor | None,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    kernel_type: int = 0,
) -> Tensor:
    """The FULL kernel only. The state starts at zero for each sample; LiteRT carries it over."""
    if kernel_type:
        raise UnsupportedError("only its FULL kernel type is supported; convert the model anew")
    options = LstmOptions(fused_activation_function, cell_clip, proj_clip)
    return _single_step(g, x, _one_way_lstm(g, operands, options).run)


@composite(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    roles=ONE_WAY_LSTM_ROLES,
    stays_float=INT16_STATE,
    integer_form="lstm",
)
def sequence_lstm(
    g: Builder,
    x: Tensor,
    *operands: Tensor | None,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    time_major: bool = False,
) -> Tensor:
    """The state starts at zero for each sample. Needs an activation."""
    options = LstmOptions(fused_activation_function, cell_clip, proj_clip)
    return _one_way_lstm(g, operands, options).run(Timeline.of(x, time_major))


@composite("BIDIRECTIONAL_SEQUENCE_LSTM", roles=TWO_WAY_LSTM_ROLES)
def bidirectional_lstm(
    g: Builder,
    x: Tensor,
    *operands: Tensor | None,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    merge_outputs: bool = False,
    time_major: bool = True,
) -> list[Tensor]:
    """The state starts at zero for each sample. Needs an activation."""
    options = LstmOptions(fused_activation_function, cell_clip, proj_clip)
    inputs = [x, *_filled(operands, 47)]
    layers = [
        LstmOperands.of(inputs[1:18], inputs[35:37])._replace(auxiliary=inputs[40:44]),
        LstmOperands.of(inputs[18:35], inputs[37:39])._replace(auxiliary=inputs[44:48]),
    ]
    timelines = _both_directions(x, inputs[39], any(layers[0].auxiliary), time_major)
    if merge_outputs and not time_major and x.shape[0] > 1:
        raise UnsupportedError(
            "LiteRT miscomputes merged batch-major outputs after the first sequence; "
            "export the model for a batch of 1"
        )
    outputs = [
        Lstm(g, layer, options).run(timeline)
        for layer, timeline in zip(layers, timelines, strict=True)
    ]
    return [g.concatenate(outputs, -1)] if merge_outputs else outputs


# ONE names input 1 "hidden_hidden" and input 3 "hidden_input", but its converter and its kernels
# agree that the first multiplies the input and the second the state.
@composite("GRU", roles=_roles([1, 3], [2, 4]))
def gru(
    g: Builder,
    x: Tensor,
    *operands: Tensor | None,
    fused_activation_function: str = "NONE",
    return_sequences: bool = False,
) -> Tensor:
    """Time is the first axis whatever `time_major` says, as in ONE."""
    if fused_activation_function not in ("NONE", "TANH"):
        raise UnsupportedError(f"ONE gives no meaning to {fused_activation_function} in a GRU")
    weights, bias, recurrent, recurrent_bias, state = _filled(operands, 5)
    timeline = Timeline.of(x, time_major=True)
    units, rest = divmod(_rows(weights, "input weights"), 3)
    require(not rest, "its input weights do not hold three gates")
    projection = timeline.projection(g, [weights], [], 3 * units, bias)
    sizes = [2 * units, units]
    matrices = g.split(_weights(g, recurrent, (3 * units, units), "recurrent weights"), sizes, 0)
    biases: Operands = [None, None]
    if recurrent_bias and recurrent_bias.size:
        require(recurrent_bias.size == 3 * units, f"bias {recurrent_bias.shape} does not fit")
        biases = g.split(g.reshape(layer_weights(g, recurrent_bias), (3 * units,)), sizes, 0)
    cell = GruCell(
        recur_to_gates=_dense(g, matrices[0], biases[0]),
        recur_to_candidate=_dense(g, matrices[1], biases[1]),
        activate_gates=lambda x: g.emit("logistic", x),
        activate_candidate=lambda x: g.emit("tanh", x),
        resets_after=True,
    )
    outputs, (last,) = timeline.run(g, projection, cell, [timeline.initial(g, state, units)])
    return outputs if return_sequences else g.reshape(last, (1, *last.shape))
