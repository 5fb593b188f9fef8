"""Which outputs have a loss: those that the settings name, and that the data has targets for."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from circlet.analysis.state import state_outputs
from circlet.analysis.tail import CANDIDATES_NAME, NEXT_TOKENS_NAME, Names, checked_network, is_real
from circlet.ir import Model
from circlet.runtime.interface import Interface
from circlet.support.errors import SettingsError, setting
from circlet.training.step.boxes import DETECTION
from circlet.training.step.tokens import NEXT_TOKEN

if TYPE_CHECKING:
    from circlet.training.settings import Settings

OWN_OUTPUTS = {DETECTION: CANDIDATES_NAME, NEXT_TOKEN: NEXT_TOKENS_NAME}

log = logging.getLogger("circlet")


def normal_outputs(given: Any) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else given
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not is_list or not names or len(set(names)) < len(names):
        raise SettingsError(
            f"{setting('outputs')} must be a list of different tensors' names, not {given!r}"
        )
    return tuple(names)


def outputs_for(loss: Any, outputs: Names) -> Names:
    """Some losses see a network of their own, such as a detector's candidates."""
    name = loss[0] if isinstance(loss, list | tuple) and len(loss) == 1 else loss
    if outputs is None and isinstance(name, str) and name in OWN_OUTPUTS:
        return (OWN_OUTPUTS[name],)
    return outputs


def training_interface(
    model: Model,
    outputs: Names = None,
    bounds: Mapping[str, Sequence[int]] | None = None,
    left_out: frozenset[str] = frozenset(),
) -> Interface:
    """That of the model's network, which ends in the tensors that targets are compared with."""
    names = None if outputs is None else normal_outputs(outputs)
    network = checked_network(model, names)
    if isinstance(bounds, Mapping):
        implied = {each.name for each in model.inputs} - {each.name for each in network.inputs}
        bounds = {name: shape for name, shape in bounds.items() if name not in implied}
    return Interface(network, bounds, left_out)


def unscored_state(model: Model, settings: "Settings") -> frozenset[str]:
    """Until data has targets for it, or a setting has an entry, state has no loss."""
    network = checked_network(model, settings.outputs)
    reals = [tensor for tensor in network.outputs if is_real(tensor)]
    state = frozenset(tensor.name for tensor in state_outputs(network.graph) if tensor in reals)
    lists = [each for each in (settings.loss, settings.loss_weights) if isinstance(each, tuple)]
    is_asked_for = settings.outputs is not None or len(reals) in (len(state), *map(len, lists))
    return frozenset() if is_asked_for else state


def say_where_it_ends(model: Model, outputs: Names) -> None:
    ends = checked_network(model, outputs).outputs
    if outputs is None and not set(ends) <= set(model.outputs):
        names = ", ".join(f"{tensor.name!r} {list(tensor.shape)}" for tensor in ends)
        log.info("The targets are for %s. What follows that is kept as it is", names)


def for_kept_outputs(interface: Interface, given: Any) -> Any:
    """A setting with an entry for each output, without those of the outputs that are left out."""
    offered = interface.offered_outputs
    if not isinstance(given, list | tuple) or len(given) != len(offered):
        return given
    pairs = zip(offered, given, strict=True)
    return tuple(entry for output, entry in pairs if output.name not in interface.left_out)
