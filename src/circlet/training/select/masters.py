"""Which of the weights in training are held as int8 codes."""

from collections.abc import Mapping

from circlet.analysis.layers import find_layers
from circlet.ir import INT8, Model, Tensor, is_byte
from circlet.ir.storage import has_moved, real_values
from circlet.passes.variables import Adapter, LowRank, SomeChannels, find_use
from circlet.quant.rounding import rounded_model
from circlet.support.errors import SettingsError, setting


def _int8_weights(model: Model) -> list[Tensor]:
    roles = (each for layer in find_layers(model.graph) for each in layer.roles.items())
    weights = (tensor for tensor, role in roles if role == "weight")
    return [tensor for tensor in weights if tensor.dtype == INT8 and tensor.quantization]


def with_current_codes(model: Model) -> Model:
    """A model that has trained holds floats until it is saved, and its scales may yet rise."""
    weights = _int8_weights(model)
    if not weights:
        is_unsigned = any(is_byte(tensor) for tensor in model.parameters.values())
        remedy = (
            "its uint8 weights need float masters" if is_unsigned else "quantize it to int8 first"
        )
        raise SettingsError(
            f"{setting('masters', 'int8')} updates the int8 weights of a file, and {model.label} "
            f"has none; {remedy}"
        )
    return rounded_model(model) if any(map(has_moved, weights)) else model


def _lacks_grid(model: Model, weight: Tensor, adapter: Adapter | None, is_head: bool) -> bool:
    """Zeros say nothing of the scale that they will need. In a head, one such class is enough."""
    if weight.is_offline:
        return False
    values = adapter.own_values() if isinstance(adapter, SomeChannels) else real_values(weight)
    found = find_use(model.graph, weight) if is_head else None
    axis = found[0].axes[found[0].channel_axis] if found else None
    across = tuple(other for other in range(weight.rank) if other != axis)
    return not values.any(across).all()


def held_as_codes(model: Model, selection: Mapping[Tensor, Adapter | None]) -> set[Tensor]:
    head = find_layers(model.graph)[-1].roles
    return {
        weight
        for weight in _int8_weights(model)
        if weight in selection
        and not isinstance(selection[weight], LowRank)
        and not _lacks_grid(model, weight, selection[weight], weight in head)
    }
