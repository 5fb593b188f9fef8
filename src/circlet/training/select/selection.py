"""Which weights train and how much of each, and their way from a model and back into it."""

import copy
import difflib
import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from circlet.analysis.branches import Factors
from circlet.analysis.earlier_layers import layers_with_gains_by_values, version_1_layers
from circlet.analysis.layers import Layer, operator_weights
from circlet.analysis.tail import Names, layers_before, without_tail
from circlet.compiler import StateLayout
from circlet.formats.branches import with_branches
from circlet.ir import FLOAT32, INT32, Array, Graph, Model, Quantization, Tensor, constant
from circlet.ir.blocks import Store, block_indices
from circlet.ir.storage import holds_reals, real_pieces, real_values
from circlet.kernels import Operand
from circlet.passes.variables import (
    Adapter,
    LowRank,
    SomeChannels,
    Variables,
    find_use,
    is_branch,
    make_variable,
)
from circlet.quant.codes import as_codes, code_limits
from circlet.quant.ranges import Ranges, with_quantizations
from circlet.support import limits
from circlet.support.errors import SettingsError, setting
from circlet.training.select.branching import Branching
from circlet.training.select.channels import channel_attrs
from circlet.training.settings import Trainable

SHARE_HELP = "after @ comes all, bias, frozen, lora:RANK, or a share such as 0.25 or 0.5-1"
NUMBER = r"(\d*\.?\d+(?:e-\d\d?)?)"
VERSION_1 = "release:0.1"
"""As a first term, it makes the others count layers and parameters as that release did."""
GAINS_BY_VALUES = "gains:by-values"
"""As a first term, it leaves out the gains that earlier checkpoints took for windows or masks."""
SHARE = re.compile(f"(?:{NUMBER}-)?{NUMBER}")

Selection = dict[Tensor, Adapter | None]
"""The weights that change. Those without an adapter train whole."""

log = logging.getLogger("circlet")


def real_constants(model: Model) -> dict[str, Tensor]:
    """All that could train: the parameters, then tables, scalars and other real constants."""
    others = (t for t in model.graph.tensors if t.is_constant and holds_reals(t) and t.size)
    return {**model.parameters, **{tensor.name: tensor for tensor in others}}


def _help(model: Model) -> str:
    example = f", such as {list(model.parameters)[-1]!r}" if model.parameters else ""
    return (
        "use 'all', 'bias', 'last:N', 'layer:N', 'lora:RANK', 'auto', or names of weights"
        f"{example}, which may hold * and ?"
    )


def _is_blank(tensor: Tensor) -> bool:
    return tensor.data is not None and all((piece == 0).all() for piece in real_pieces(tensor))


class _Selector:
    def __init__(self, model: Model, layers: list[Layer], counted: Graph | None = None) -> None:
        """`counted` is the graph that the layers lie in, for terms as release 0.1.0 read them."""
        self.model, self._counted = model, counted or model.graph
        self.candidates = real_constants(model)
        self.layers = layers
        self.chosen: Selection = {}
        self._is_version_1 = counted is not None
        self._roles = {t: role for layer in self.layers for t, role in layer.roles.items()}
        last = self.layers[-1].roles if self.layers else {}
        self._head = next((t for t, role in last.items() if role == "weight"), None)

    @cached_property
    def _by_operator(self) -> list[list[Tensor]]:
        return operator_weights(self._counted, self.layers)

    @cached_property
    def _branching(self) -> Branching:
        return Branching(self.model)

    def add(self, term: str | int) -> None:
        if isinstance(term, int):
            term = f"op:{term}"
        term = term if term in self.candidates else term.strip()
        if term in self.candidates and self.candidates[term].blocks:
            raise SettingsError(
                f"{term!r} is quantized in blocks, so it cannot train itself; "
                f"{setting('trainable', f'{term}@lora:8')} gives its layer a side branch"
            )
        if term.startswith("lora:") and term not in self.candidates:
            spared = None if self._is_version_1 else self._branching.output_weight
            weights = [t for t in self._roles if t is not spared]
            self.chosen = self._low_rank(weights, term) | self.chosen
        elif "@" in term and not self._matches(term):
            which, _, share = term.rpartition("@")
            self._apply(self._whole_layers(self._find(which.strip())), share.strip())
        else:
            self.chosen |= dict.fromkeys(self._find(term))

    def _whole_layers(self, found: list[Tensor]) -> list[Tensor]:
        touched = [layer for layer in self.layers if not layer.roles.keys().isdisjoint(found)]
        return [*found, *(tensor for layer in touched for tensor in layer.roles)]

    def _apply(self, tensors: list[Tensor], share: str) -> None:
        for tensor in tensors:
            self.chosen.pop(tensor, None)
        if share.startswith("lora:"):
            self.chosen |= self._low_rank(tensors, share)
        elif share == "bias":
            self.chosen |= {t: None for t in tensors if self._roles.get(t) == "bias"}
        elif share != "frozen":
            start, stop = _fractions("1" if share == "all" else share)
            self.chosen |= {t: self._some_channels(t, start, stop) for t in tensors}

    def _some_channels(self, weight: Tensor, start: Fraction, stop: Fraction) -> Adapter | None:
        found = find_use(self.model.graph, weight)
        if found is None:
            return None
        count = found[0].channels
        first = math.floor(start * count)
        channels = range(first, max(math.floor(stop * count), first + 1))
        return SomeChannels(weight, found[0], channels) if len(channels) < count else None

    def _low_rank(self, tensors: list[Tensor], term: str) -> Selection:
        rank = _number(term, "lora:")
        if not rank or rank > limits.MAX_LORA_RANK:
            raise SettingsError(
                f"{setting('trainable', term)} needs a rank of at least 1 and at most "
                f"{limits.MAX_LORA_RANK}, as in 'lora:8'"
            )
        chosen: Selection = {}
        for weight in tensors:
            found = find_use(self.model.graph, weight)
            if found is None or not found[0].is_pointwise or weight in self._branching.factors:
                continue
            if branch := self._branching.selection(weight, found[0], rank):
                chosen |= branch
                continue
            adapter = LowRank(weight, found[0], rank)
            saves = sum(part.size for part in adapter.parts) < weight.size
            is_new_head = weight is self._head and _is_blank(weight)
            chosen[weight] = adapter if saves and not is_new_head else None
            if is_new_head:
                chosen |= dict.fromkeys(self.layers[-1].roles)
        if not chosen:
            cause = f"{setting('trainable', term)} finds no dense or 1x1 convolution layer"
            if self._branching.output_weight in tensors:
                cause += " of its own; an output layer that is tied to the embedding takes no LoRA"
            raise SettingsError(cause)
        return chosen

    def _find(self, term: str) -> list[Tensor]:
        if term.startswith("op:") and term not in self.candidates:
            index, count = _number(term, "op:"), len(self._by_operator)
            if index is None or index >= count:
                raise SettingsError(
                    f"{setting('trainable')} names operator {term[3:]}, but there are {count}"
                )
            return self._by_operator[index]
        if found := self._select(term):
            return found
        close = difflib.get_close_matches(term, self.candidates, n=3)
        advice = f"did you mean {' or '.join(map(repr, close))}?" if close else _help(self.model)
        raise SettingsError(
            f"{setting('trainable', term)} selects no weight of {self.model.label}, so it would "
            f"train nothing; {advice}"
        )

    def _select(self, term: str) -> list[Tensor]:
        if term == "all":
            return list(self.model.parameters.values())
        if term == "bias":
            biases = [tensor for tensor, role in self._roles.items() if role == "bias"]
            return biases or self._matches(term)
        kind = term.partition(":")[0]
        if kind not in ("last", "layer") or kind == term or term in self.candidates:
            return self._matches(term)
        count, layers = _number(term, f"{kind}:"), self.layers
        if count is None or count > len(layers):
            raise SettingsError(
                f"{setting('trainable', term)} needs a number from 1 to {len(layers)}, the "
                "model's layers with weights"
            )
        picked = layers[len(layers) - count :] if kind == "last" else layers[count - 1 : count]
        return [tensor for layer in picked for tensor in layer.roles]

    def _matches(self, term: str) -> list[Tensor]:
        if term in self.candidates:
            return [self.candidates[term]]
        # A pattern reaches beyond the parameters only if it matches none of them.
        for names in (self.model.parameters, self.candidates):
            if matches := [tensor for name, tensor in names.items() if fnmatchcase(name, term)]:
                return matches
        return []

    def branch_blocks(self) -> None:
        """Weights in blocks cannot train themselves. Their layers learn through side branches."""
        blocks = [t for t, adapter in self.chosen.items() if t.blocks and not is_branch(adapter)]
        for weight in blocks:
            del self.chosen[weight]
            found = find_use(self.model.graph, weight)
            if found and found[0].is_pointwise:
                self.chosen |= self._branching.selection(weight, found[0])
        if blocks and not self.chosen:
            raise SettingsError(
                f"{blocks[0].name!r} is quantized in blocks, and is not only a dense layer's "
                "matrix, so it cannot train"
            )

    def check_can_learn(self) -> None:
        for tensor, adapter in self.chosen.items():
            is_read = tensor.data is not None and not is_branch(adapter)
            if is_read and not all(np.isfinite(piece).all() for piece in real_pieces(tensor)):
                raise SettingsError(f"{tensor.name!r} holds NaN or infinity, so it cannot train")
        if self._head and self._head not in self.chosen and _is_blank(self._head):
            log.warning(
                "The last layer, %r, is all zeros and frozen: nothing before it can learn",
                self._head.name,
            )


def _number(term: str, prefix: str) -> int | None:
    digits = term.removeprefix(prefix).strip()
    return int(digits) if digits.isdecimal() and len(digits) < 10 else None


def _fractions(share: str) -> tuple[Fraction, Fraction]:
    match = SHARE.fullmatch(share)
    start, stop = map(Fraction, (match[1] or "0", match[2]) if match else ("0", "0"))
    if not start < stop <= 1:
        raise SettingsError(f"{setting('trainable')} holds '@{share}'; {SHARE_HELP}")
    return start, stop


def terms_of(model: Model, trainable: Trainable) -> list[str | int]:
    if isinstance(trainable, str):
        return [trainable] if trainable in real_constants(model) else [*trainable.split(",")]
    if isinstance(trainable, tuple):
        return list(trainable)
    raise SettingsError(f"{setting('trainable')} is {trainable!r}; {_help(model)}")


def lora_rank(model: Model, trainable: Trainable) -> int | None:
    """The highest. None unless nothing but LoRA trains."""
    ranks = []
    for term in terms_of(model, trainable):
        kind, _, rank = str(term).rpartition("@")[2].strip().partition(":")
        if kind != "lora" or not rank.isdecimal():
            return None
        ranks.append(int(rank))
    return max(ranks, default=None)


def least_trainable(model: Model, outputs: Names = None) -> str:
    """What "auto" stands for until there is data to choose from."""
    last = layers_before(model.graph, outputs)[-1:]
    has_bias = any("bias" in layer.roles.values() for layer in last)
    return "last:1@bias" if has_bias else "last:1"


def _version_1_graph(model: Model) -> Graph:
    if model.source is None or model.source.format != "onnx":
        return model.graph
    from circlet.formats.onnx.reader import version_1_graph

    return version_1_graph(model) or model.graph


def _with_own_weights(layer: Layer, own: Mapping[str, Tensor]) -> Layer:
    roles = {own[t.name]: role for t, role in layer.roles.items() if t.name in own}
    return Layer(layer.node, roles, [(n, own[t.name]) for n, t in layer.uses if t.name in own])


def _selector_with_gains_by_values(model: Model, outputs: Names) -> _Selector:
    layers = layers_with_gains_by_values(model.graph)
    parameters = {tensor.name: tensor for layer in layers for tensor in layer.roles}
    if outputs is not None:
        used = set(without_tail(model.graph, outputs).tensors)
        layers = [layer for layer in layers if not used.isdisjoint(layer.roles)]
    return _Selector(replace(model, parameters=parameters), layers)


def _selector_for(model: Model, reading: list[str], outputs: Names) -> _Selector:
    if not reading:
        return _Selector(model, layers_before(model.graph, outputs))
    if reading == [GAINS_BY_VALUES]:
        return _selector_with_gains_by_values(model, outputs)
    graph = _version_1_graph(model)
    layers = version_1_layers(graph)
    if graph is not model.graph:
        own = real_constants(model)
        layers = [_with_own_weights(layer, own) for layer in layers]
    parameters = {tensor.name: tensor for layer in layers for tensor in layer.roles}
    return _Selector(replace(model, parameters=parameters), layers, graph)


def _check_has_layers(model: Model, term: str | int) -> None:
    """Without any, only a constant's name can select something."""
    if model.parameters or isinstance(term, int):
        return
    kind = re.split("[:@]", term.strip())[0]
    if kind in ("all", "bias", "last", "layer", "lora") and term not in real_constants(model):
        raise SettingsError(
            f"{model.label} has no layer with weights, so gradient descent has nothing to train; "
            "if its constants are statistics, as in naive Bayes, fit it again with the library "
            "that made it"
        )


def select(
    model: Model, trainable: Trainable, checks: bool = True, outputs: Names = None
) -> Selection:
    """What the terms select between them, in the model's order. None lies beyond the `outputs`."""
    terms = terms_of(model, trainable)
    reading = [term for term in (VERSION_1, GAINS_BY_VALUES) if terms[:1] == [term]]
    selector, terms = _selector_for(model, reading, outputs), terms[len(reading) :]
    if not terms:
        raise SettingsError(
            f"{setting('trainable')} (given, or stored in the model) is empty, so nothing would "
            f"train; {_help(model)}"
        )
    for term in terms:
        _check_has_layers(model, term)
        selector.add(term)
    selector.branch_blocks()
    if outputs is not None:
        used = set(without_tail(model.graph, outputs).tensors)
        selector.chosen = {t: adapter for t, adapter in selector.chosen.items() if t in used}
    if not selector.chosen:
        are_operators = all(isinstance(term, int) for term in terms)
        cause = "operators {} have no weights" if are_operators else "terms {} leave no weights"
        raise SettingsError(f"the trainable {cause.format(terms)}, so they would train nothing")
    if checks:
        selector.check_can_learn()
    return {t: selector.chosen[t] for t in selector.candidates.values() if t in selector.chosen}


def trained_tensors(selection: Selection) -> list[Tensor]:
    """As callers see them: whole weights of the model, and the parts of adapters."""
    parts = (adapter.parts if adapter else (weight,) for weight, adapter in selection.items())
    return [tensor for each in parts for tensor in each]


def _variable(
    graph: Graph, weight: Tensor, adapter: Adapter | None, holds_codes: bool
) -> Tensor | Adapter:
    if isinstance(adapter, SomeChannels) and holds_codes:
        return replace(adapter, holds_codes=True)
    if holds_codes and weight.quantization:
        return as_codes(make_variable(graph, weight), weight.quantization)
    return adapter or make_variable(graph, weight)


def _code_attrs(limits: Mapping[Tensor, tuple[int, int]]) -> dict[Tensor, dict[str, Any]]:
    """The limits share one table, so that an export's layout does not depend on their values."""
    table = constant(list(limits.values()), INT32, "limits of codes")
    rows = enumerate(limits)
    return {each: {"variable": each, "limits": Operand(table, 2 * row)} for row, each in rows}


class Trained:
    def __init__(self, model: Model, selection: Selection, coded: Collection[Tensor] = ()) -> None:
        """The `coded` weights train as int8."""
        self._model, self._selection = model, selection
        variables: dict[Tensor, Tensor | Adapter] = {}
        self.tensors = tuple(trained_tensors(selection))
        self.channels = tuple(
            adapter.channels for adapter in selection.values() if isinstance(adapter, SomeChannels)
        )
        """Of each weight that trains only some."""
        in_state: list[Tensor] = []
        self.code_limits: dict[Tensor, tuple[int, int]] = {}
        """The lowest and highest code of each int8 variable."""
        for weight, adapter in selection.items():
            variable = variables[weight] = _variable(model.graph, weight, adapter, weight in coded)
            in_state += variable.variables if isinstance(variable, Adapter) else (variable,)
            if weight in coded:
                self.code_limits[in_state[-1]] = code_limits(weight)
        self._ranges = Ranges(model.graph, selection)
        self.variables = Variables(variables, self._ranges.simulation)
        self.ranges = self._ranges.tensor
        widening, stepping = self._ranges.update_attrs, _code_attrs(self.code_limits)
        self.layout = StateLayout(in_state, self.ranges, widening, stepping)

    def simulated(self) -> "Trained":
        """With the same state, whose every range the step then follows."""
        trained = copy.copy(self)
        simulation = replace(self.variables.simulation, reads_all_rows=True)
        trained.variables = replace(self.variables, simulation=simulation)
        return trained

    def for_ranges(self, table: Array | None) -> "Trained":
        """This one, unless the state is to hold ranges that integer kernels would not follow."""
        if table is None or self.variables.simulation.reads_all_rows:
            return self
        return self.simulated() if self._ranges.has_moved_fixed_rows(table) else self

    def channel_attrs(self, blank_size: float) -> dict[Tensor, dict[str, Any]]:
        """For each variable, what an update by channels needs to know."""
        return channel_attrs(self._model, self.variables.weights, blank_size)

    def parts_of(self, weight: Tensor) -> tuple[Tensor, ...]:
        """What trains of one of the model's weights."""
        adapter = self._selection[weight]
        return adapter.parts if adapter else (weight,)

    def first_values(self, seed: int) -> Iterator[tuple[str, Array]]:
        for index, (weight, adapter) in enumerate(self._selection.items()):
            if adapter:
                rng = np.random.default_rng([seed, index])
                names = [part.name for part in adapter.parts]
                yield from zip(names, adapter.first_values(rng), strict=True)
            else:
                yield weight.name, real_values(weight)
        if self.ranges:
            yield self.ranges.name, self._ranges.first_values()

    def quantizations(self, ranges: Mapping[str, Array]) -> dict[str, Quantization]:
        """The activations whose scales have moved, by name."""
        return self._ranges.quantizations(ranges[self.ranges.name]) if self.ranges else {}

    def model_with(self, values: Mapping[str, Array], ranges: Mapping[str, Array]) -> Model:
        """It takes copies, which are on disk if they are large."""
        weights, branches = {}, {}
        merged = (weight for weight, adapter in self._selection.items() if not is_branch(adapter))
        store = Store(weight.size * FLOAT32.itemsize for weight in merged)
        for weight, adapter in self._selection.items():
            if is_branch(adapter):
                branches[weight] = Factors(*(values[part.name] for part in self.parts_of(weight)))
            elif adapter:
                parts = [values[part.name] for part in adapter.parts]
                blocks = (adapter.merged(index, *parts) for index in block_indices(weight.shape))
                weights[weight] = store.add(blocks, weight.shape, FLOAT32)
            else:
                weights[weight] = store.copy(values[weight.name])
        model, moved = self._model.with_weights(weights), self.quantizations(ranges)
        model = with_quantizations(model, moved) if moved else model
        return with_branches(model, branches) if branches else model
