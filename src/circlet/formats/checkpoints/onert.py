"""onert's checkpoint. It holds every constant in use, frozen or not, in an order of its own."""

from typing import BinaryIO

import numpy as np

from circlet.errors import CheckpointError
from circlet.formats.checkpoints import one_layout as layout
from circlet.formats.checkpoints.onert_order import checkpoint_order
from circlet.formats.checkpoints.snapshot import Snapshot, Subject
from circlet.ir import Array, Tensor
from circlet.ir.storage import stored_values


def _ordered_constants(subject: Subject) -> list[Tensor]:
    graph = subject.model.graph
    numbers, count = layout.tensor_numbers(subject)
    if len(graph.outputs) != 1 or graph.outputs[0] not in graph.producers:
        raise CheckpointError("onert trains only models with one computed output")
    constants = {numbers[t]: t for t in graph.tensors if t.is_constant}
    for tensor in constants.values():
        if len(graph.consumers[tensor]) > 1:
            raise CheckpointError(
                f"several operators share the constant {tensor.name!r}; onert unties such a "
                "constant, and the order of its tensors cannot then be established"
            )
    used = {numbers[tensor] for tensor in graph.tensors}
    inputs = [numbers[tensor] for tensor in graph.inputs]
    order = checkpoint_order(count, used, constants, inputs, numbers[graph.outputs[0]])
    return [constants[index] for index in order]


def write(file: BinaryIO, snapshot: Snapshot, subject: Subject) -> None:
    tensors = _ordered_constants(subject)
    groups = [snapshot.weights, *(snapshot.moments[name] for name in subject.moments)]
    sections: list[dict[int, Array]] = [{} for _ in groups]
    for slot, tensor in enumerate(tensors):
        for group, section in zip(groups, sections, strict=True):
            if tensor.name in group:
                section[slot] = group[tensor.name]
            else:
                section[slot] = stored_values(tensor) if group is snapshot.weights else np.empty(0)
    layout.write(file, sections, len(tensors), (snapshot.step, 0), points_past=True)


def decode(file: layout.File, subject: Subject) -> Snapshot:
    tensors = _ordered_constants(subject)
    if len(file.sections[0].offsets) != len(tensors):
        raise CheckpointError(
            f"it is another model's: it has {len(file.sections[0].offsets)} tensors, and the "
            f"model {len(tensors)}"
        )
    stored, *stored_moments = (
        dict(zip(tensors, file.entries(section, range(len(tensors))).values(), strict=True))
        for section in file.sections
    )
    # Sizes and frozen bytes are the only evidence that the order is right.
    for tensor, data in stored.items():
        layout.check_size(tensor, data)
    trained = set(subject.trained)
    for tensor in (tensor for tensor in tensors if tensor not in trained):
        layout.check_frozen(tensor, stored[tensor])
    names = layout.ADAM_MOMENTS if stored_moments else ()
    subject.check_optimizer("adam" if names else "sgd", names, must_match=False)

    moments = {}
    for name, entries in zip(names, stored_moments, strict=True):
        subject.check_trained([tensor.name for tensor, data in entries.items() if data])
        moments[name] = {t.name: layout.as_array(t, entries[t]) for t in subject.trained}
    weights = {tensor.name: layout.as_array(tensor, stored[tensor]) for tensor in subject.trained}
    return Snapshot(weights, moments, file.step)
