"""RNN, GRU and LSTM, unrolled over time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from circlet.formats.onnx.emitter import TRANSLATIONS, Emitter, translates
from circlet.formats.onnx.operators.dense import dense
from circlet.formats.onnx.operators.elementwise import clamp
from circlet.ir import Tensor
from circlet.ops.registry import require
from circlet.support import limits
from circlet.support.errors import UnsupportedError

Activation = Callable[[Tensor], Tensor]
Step = Callable[[Tensor, list[Tensor]], list[Tensor]]
"""From one time step's projected input and the states, the next states. The first is the output."""

ACTIVATION_OPTIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}
BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class Cell:
    """What one direction of a layer computes with."""

    e: Emitter
    recurrence: Tensor
    bias: Tensor | None
    """The one that belongs to the recurrence."""
    peepholes: Tensor | None
    activations: Sequence[Activation]
    clip: float | None

    def activate(self, index: int, x: Tensor) -> Tensor:
        if self.clip is not None:
            x = clamp(self.e, x, -self.clip, self.clip)
        return self.activations[index](x)


def _rnn_step(cell: Cell) -> Step:
    def step(projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        recurred = dense(cell.e, states[0], cell.recurrence, cell.bias)
        return [cell.activate(0, cell.e.add(projected, recurred))]

    return step


def _gru_step(cell: Cell, linear_before_reset: bool) -> Step:
    e, units = cell.e, cell.recurrence.shape[1]
    sizes = [2 * units, units]
    gate_weights, new_weights = e.split(cell.recurrence, sizes, 0)
    gate_bias, new_bias = e.split(cell.bias, sizes, 0) if cell.bias else (None, None)

    def step(projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        (hidden,) = states
        to_gates, to_new = e.split(projected, sizes, 1)
        gates = cell.activate(0, e.add(to_gates, dense(e, hidden, gate_weights, gate_bias)))
        update, reset = e.split_evenly(gates, 2, 1)
        if linear_before_reset:
            recurred = e.mul(reset, dense(e, hidden, new_weights, new_bias))
        else:
            recurred = dense(e, e.mul(reset, hidden), new_weights, new_bias)
        new = cell.activate(1, e.add(to_new, recurred))
        return [e.add(new, e.mul(update, e.sub(hidden, new)))]

    return step


def _lstm_step(cell: Cell, input_forget: bool) -> Step:
    e = cell.e
    peepholes = e.split_evenly(cell.peepholes, 3, 0) if cell.peepholes else []

    def gate(index: int, sums: Sequence[Tensor], memory: Tensor) -> Tensor:
        total = e.add(sums[index], e.mul(peepholes[index], memory)) if peepholes else sums[index]
        return cell.activate(0, total)

    def step(projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        hidden, memory = states
        total = e.add(projected, dense(e, hidden, cell.recurrence, cell.bias))
        sums = e.split_evenly(total, 4, 1)  # input, output, forget, candidate
        admit = gate(0, sums, memory)
        retain = e.sub(1, admit) if input_forget else gate(2, sums, memory)
        memory = e.add(e.mul(retain, memory), e.mul(admit, cell.activate(1, sums[3])))
        return [e.mul(gate(1, sums, memory), cell.activations[2](memory)), memory]

    return step


def _activations(
    e: Emitter, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each function that has an option takes the next value from that option's list."""
    spellings = {name.lower(): name for name in ACTIVATION_OPTIONS}
    remaining = {"alpha": list(alphas), "beta": list(betas)}
    functions: list[Activation] = []
    for given in names:
        if not (name := spellings.get(given.lower())):
            raise UnsupportedError(f"its activation {given} is not supported")
        options = {key: remaining[key].pop(0) for key in ACTIVATION_OPTIONS[name] if remaining[key]}
        translation = functools.partial(TRANSLATIONS[name].function, e, **options)
        functions.append(translation)  # type: ignore[arg-type]
    return functions


def _still_running(e: Emitter, lengths: Tensor | None, steps: int) -> list[Tensor | None]:
    """For each time step, which sequences have not ended. None means all."""
    limits.check_count(steps, 10_000, "time steps")
    known = e.value(lengths) if lengths else None
    if lengths is None or (known is not None and (known == steps).all()):
        return [None] * steps
    column = e.unsqueeze(lengths, 1)
    return [e.binary("GREATER", column, time) for time in range(steps)]


def _unroll(
    e: Emitter,
    step: Step,
    inputs: Sequence[tuple[Tensor, Tensor | None]],
    states: list[Tensor],
) -> tuple[list[Tensor], list[Tensor]]:
    """The output of each step, and the last states."""
    outputs = []
    for projected, running in inputs:
        new = step(projected, states)
        outputs.append(e.select(running, new[0], 0) if running else new[0])
        if running:
            new = [e.select(running, *pair) for pair in zip(new, states, strict=True)]
        states = new
    return outputs, states


def _layer(
    make_step: Callable[..., Step],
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
    running = _still_running(e, lengths, x.shape[0])
    zeros = e.broadcast(e.constant(0, x.dtype), (count, x.shape[1], units))
    initial = [time_major(t) if t else zeros for t in (initial_hidden, initial_memory)]
    names = activations or [*default_activations] * count
    functions = _activations(e, names, activation_alpha, activation_beta)
    # GRU and LSTM each have one switch of their own, and RNN has none.
    switches = [bool(input_forget or linear_before_reset)] if len(default_activations) > 1 else []

    sequences, finals = [], []
    for index, is_backward in enumerate(BACKWARD[direction]):
        halves = e.split_evenly(of_direction(biases, index), 2, 0) if biases else (None, None)
        cell = Cell(
            e,
            of_direction(recurrence, index),
            halves[1],
            of_direction(peepholes, index) if peepholes else None,
            functions[index * len(default_activations) :],
            clip,
        )
        projected = e.unstack(dense(e, x, of_direction(weights, index), halves[0]))
        order = slice(None, None, -1 if is_backward else 1)
        inputs = list(zip(projected, running, strict=True))[order]
        states = [of_direction(tensor, index) for tensor in initial[:state_count]]
        outputs, states = _unroll(e, make_step(cell, *switches), inputs, states)
        sequences.append(e.stack(outputs[order], 0))
        finals.append(states)
    sequence = e.stack(sequences, 1)
    last_states = [time_major(e.stack(states, 0)) for states in zip(*finals, strict=True)]
    return [e.move_axis(sequence, 2, 0) if layout else sequence, *last_states]


translates("RNN")(functools.partial(_layer, _rnn_step, ["Tanh"], 1))
translates("GRU")(functools.partial(_layer, _gru_step, ["Sigmoid", "Tanh"], 1))
translates("LSTM")(functools.partial(_layer, _lstm_step, ["Sigmoid", "Tanh", "Tanh"], 2))
