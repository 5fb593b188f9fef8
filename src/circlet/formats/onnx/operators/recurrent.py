"""RNN, GRU and LSTM, each a loop over a cell's steps."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from circlet.formats.onnx.emitter import TRANSLATIONS, Emitter, translates
from circlet.formats.onnx.integer.forms import MICROSOFT, ROUNDING_LSTM
from circlet.formats.onnx.operators.dense import dense
from circlet.formats.onnx.operators.elementwise import clamp
from circlet.formats.onnx.version_1 import MOST_UNROLLED, is_version_1
from circlet.ir import Tensor
from circlet.ops.cells import Cell, Function, Gate, GruCell, LstmCell, RnnCell
from circlet.ops.dynamic_range import DYNAMIC_QUANTIZE
from circlet.ops.loops import Results
from circlet.ops.registry import require
from circlet.support.errors import UnsupportedError

ACTIVATION_OPTIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}
BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
LSTM_GATES: tuple[Gate, ...] = ("input", "output", "forget", "cell")


@dataclass(frozen=True)
class Direction:
    """What one direction of a layer computes with."""

    e: Emitter
    recurrence: Tensor
    bias: Tensor | None
    """The one that belongs to the recurrence."""
    peepholes: Tensor | None
    activations: Sequence[Function]
    clip: float | None

    def recur(self, hidden: Tensor) -> Tensor:
        return dense(self.e, hidden, self.recurrence, self.bias)

    def clipped(self, index: int) -> Function:
        """That activation, after the clip."""
        activate, clip = self.activations[index], self.clip
        return activate if clip is None else lambda x: activate(clamp(self.e, x, -clip, clip))


def _rnn_cell(layer: Direction) -> Cell:
    return RnnCell(layer.recur, layer.clipped(0))


def _gru_cell(layer: Direction, linear_before_reset: bool) -> Cell:
    e, units = layer.e, layer.recurrence.shape[1]
    sizes = [2 * units, units]
    gate_weights, new_weights = e.split(layer.recurrence, sizes, 0)
    gate_bias, new_bias = e.split(layer.bias, sizes, 0) if layer.bias else (None, None)
    return GruCell(
        recur_to_gates=lambda hidden: dense(e, hidden, gate_weights, gate_bias),
        recur_to_candidate=lambda hidden: dense(e, hidden, new_weights, new_bias),
        activate_gates=layer.clipped(0),
        activate_candidate=layer.clipped(1),
        resets_after=linear_before_reset,
    )


def _lstm_cell(layer: Direction, input_forget: bool) -> LstmCell:
    peepholes = layer.e.split_evenly(layer.peepholes, 3, 0) if layer.peepholes else []
    activations = {gate: layer.clipped(int(gate == "cell")) for gate in LSTM_GATES}
    if input_forget:
        del activations["forget"]
    by_gate = dict(zip(LSTM_GATES, peepholes, strict=False))
    return LstmCell(LSTM_GATES, layer.recur, activations, layer.activations[2], by_gate)


def _rounding_lstm_cell(layer: Direction, input_forget: bool) -> Cell:
    """DynamicQuantizeLSTM rounds each state on its own range."""

    def recur(hidden: Tensor) -> Tensor:
        return layer.recur(layer.e.op(DYNAMIC_QUANTIZE, hidden))

    return replace(_lstm_cell(layer, input_forget), recur=recur)


def _activations(
    e: Emitter, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Function]:
    """Each function that has an option takes the next value from that option's list."""
    spellings = {name.lower(): name for name in ACTIVATION_OPTIONS}
    remaining = {"alpha": list(alphas), "beta": list(betas)}
    functions: list[Function] = []
    for given in names:
        if not (name := spellings.get(given.lower())):
            raise UnsupportedError(f"its activation {given} is not supported")
        options = {key: remaining[key].pop(0) for key in ACTIVATION_OPTIONS[name] if remaining[key]}
        translation = functools.partial(TRANSLATIONS[name].function, e, **options)
        functions.append(translation)  # type: ignore[arg-type]
    return functions


def _step(
    e: Emitter, cell: Cell, projected: Tensor, running: Tensor | None, states: Sequence[Tensor]
) -> Results:
    """A sequence that has ended gives zeros, and keeps its states."""
    new = cell.step(e, projected, states)
    if running is None:
        return new, new[:1]
    output = e.select(running, new[0], 0)
    return [e.select(running, *pair) for pair in zip(new, states, strict=True)], [output]


class _Looped:
    """Runs a layer's directions over `x`, which has time first. `lengths` is a column."""

    def __init__(self, e: Emitter, x: Tensor, lengths: Tensor | None) -> None:
        self._e, self._sequences = e, [x]
        if lengths:
            times = e.constant(np.arange(x.shape[0]).reshape(-1, 1, 1), lengths.dtype)
            self._sequences.append(e.binary("GREATER", lengths, times))

    def read_through(self, project: Function) -> None:
        self._project = project

    def run(self, cell: Cell, states: list[Tensor], backward: bool) -> tuple[Tensor, list[Tensor]]:
        """The output of each step, and the last states."""

        def step(before: list[Tensor], parts: list[Tensor]) -> Results:
            running = parts[1] if len(parts) > 1 else None
            return _step(self._e, cell, self._project(parts[0]), running, before)

        steps = self._sequences[0].shape[0]
        lasts, (outputs,) = self._e.scan(step, states, self._sequences, steps, backward)
        return outputs, lasts


class _Unrolled:
    """The same without a loop."""

    def __init__(self, e: Emitter, x: Tensor, lengths: Tensor | None) -> None:
        self._e, self._x = e, x
        self._running = [lengths and e.binary("GREATER", lengths, t) for t in range(x.shape[0])]

    def read_through(self, project: Function) -> None:
        self._projected = self._e.unstack(project(self._x))

    def run(self, cell: Cell, states: list[Tensor], backward: bool) -> tuple[Tensor, list[Tensor]]:
        order, outputs = -1 if backward else 1, []
        for projected, running in list(zip(self._projected, self._running, strict=True))[::order]:
            after, (output,) = _step(self._e, cell, projected, running, states)
            states = list(after)
            outputs.append(output)
        return self._e.stack(outputs[::order], 0), states


def _timeline(e: Emitter, x: Tensor, lengths: Tensor | None) -> _Looped | _Unrolled:
    steps, known = x.shape[0], e.value(lengths) if lengths else None
    require(steps, "its sequences are empty")
    are_whole = lengths is None or (known is not None and (known == steps).all())
    column = e.unsqueeze(lengths, 1) if lengths and not are_whole else None
    most_unrolled = MOST_UNROLLED if is_version_1() else 1
    return (_Looped if steps > most_unrolled else _Unrolled)(e, x, column)


def _layer(
    make_cell: Callable[..., Cell],
    default_activations: Sequence[str],
    state_count: int,
    e: Emitter,
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_hidden: Tensor | None = None,
    initial_memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> Sequence[Tensor]:
    require(direction in BACKWARD, f"{direction!r} is not a direction")
    count, units = len(BACKWARD[direction]), recurrence.shape[-1]
    fits = x.rank == weights.rank == recurrence.rank == 3 and hidden_size in (None, units)
    require(fits and weights.shape[0] == count, f"weights {weights.shape} do not fit the layer")
    for tensor in (weights, recurrence, peepholes):
        e.mark(tensor, "weight")
    e.mark(biases, "bias")

    def time_major(tensor: Tensor) -> Tensor:
        return e.transpose(tensor, (1, 0, 2)) if layout else tensor

    def of_direction(tensor: Tensor, index: int) -> Tensor:
        return e.reshape(e.take(tensor, {0: range(index, index + 1)}), tensor.shape[1:])

    x = time_major(x)
    timeline = _timeline(e, x, lengths)
    zeros = e.broadcast(e.constant(0, x.dtype), (count, x.shape[1], units))
    initial = [time_major(t) if t else zeros for t in (initial_hidden, initial_memory)]
    names = activations or [*default_activations] * count
    functions = _activations(e, names, activation_alpha, activation_beta)
    # GRU and LSTM each have one switch of their own, and RNN has none.
    switches = [bool(input_forget or linear_before_reset)] if len(default_activations) > 1 else []

    sequences, finals = [], []
    for index, is_backward in enumerate(BACKWARD[direction]):
        halves = e.split_evenly(of_direction(biases, index), 2, 0) if biases else (None, None)
        layer = Direction(
            e,
            of_direction(recurrence, index),
            halves[1],
            of_direction(peepholes, index) if peepholes else None,
            functions[index * len(default_activations) :],
            clip,
        )
        matrix = of_direction(weights, index)
        timeline.read_through(functools.partial(dense, e, weights=matrix, bias=halves[0]))
        states = [of_direction(tensor, index) for tensor in initial[:state_count]]
        outputs, lasts = timeline.run(make_cell(layer, *switches), states, is_backward)
        sequences.append(outputs)
        finals.append(lasts)
    sequence = e.stack(sequences, 1)
    last_states = [time_major(e.stack(states, 0)) for states in zip(*finals, strict=True)]
    return [e.move_axis(sequence, 2, 0) if layout else sequence, *last_states]


translates("RNN")(functools.partial(_layer, _rnn_cell, ["Tanh"], 1))
translates("GRU")(functools.partial(_layer, _gru_cell, ["Sigmoid", "Tanh"], 1))
translates("LSTM")(functools.partial(_layer, _lstm_cell, ["Sigmoid", "Tanh", "Tanh"], 2))
translates(f"{MICROSOFT}.{ROUNDING_LSTM}")(
    functools.partial(_layer, _rounding_lstm_cell, ["Sigmoid", "Tanh", "Tanh"], 2)
)
