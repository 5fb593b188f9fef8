"""onert-micro's checkpoint: the trained layers' weights, found by tensor index.

Its Adam works on the sum of a batch's gradients, so its moments are rescaled on the way in and out.
"""

from collections.abc import Callable, Mapping
from typing import BinaryIO

import numpy as np

from circlet.formats.checkpoints.snapshot import Snapshot, Subject
from circlet.formats.one import checkpoint_frame as layout
from circlet.ir import FLOAT32, Array, Tensor
from circlet.ir.blocks import Store, holds_everywhere
from circlet.ir.storage import stored_values
from circlet.support.errors import CheckpointError, DamagedCheckpointError

TRAINED_OPERATORS = ("FULLY_CONNECTED", "CONV_2D", "GRU")


def _moment_scales(subject: Subject) -> dict[str, np.float32]:
    return {"m": np.float32(subject.averaged_over), "v": np.float32(subject.averaged_over**2)}


def _saved_tensors(subject: Subject) -> list[Tensor]:
    """Last operator first. onert-micro expects every layer from the first trained one on."""
    nodes, trained = subject.model.graph.nodes, set(subject.trained)
    first = next(index for index, node in enumerate(nodes) if trained & set(node.inputs))
    saved = [
        tensor
        for node in reversed(nodes[first:])
        for tensor in node.operands
        if tensor in trained or (tensor.is_constant and node.op in TRAINED_OPERATORS)
    ]
    return list(dict.fromkeys(saved))


def _scaled(
    moments: Mapping[str, Array], scaling: Callable[[Array, np.float32], Array], scale: np.float32
) -> dict[str, Array]:
    store = Store(moment.nbytes for moment in moments.values())
    with np.errstate(over="ignore", invalid="ignore"):  # the callers check
        return {
            name: store.computed(scaling, FLOAT32, moment, np.asarray(scale))
            for name, moment in moments.items()
        }


def _zeros_like(tensor: Tensor) -> Array:
    return np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)


def write(file: BinaryIO, snapshot: Snapshot, subject: Subject) -> None:
    numbers, count = layout.tensor_numbers(subject)
    tensors, weights = _saved_tensors(subject), snapshot.weights
    sections = [{numbers[t]: weights.get(t.name, stored_values(t)) for t in tensors}]
    # Before its first step onert-micro's Adam has no moments.
    if subject.moments and snapshot.step:
        for kind, scale in _moment_scales(subject).items():
            scaled = _scaled(snapshot.moments[kind], np.multiply, scale)
            for name, moment in scaled.items():
                if not holds_everywhere(np.isfinite, moment):
                    raise CheckpointError(
                        f"the moments of {name!r} are too large for onert-micro's format"
                    )
            sections.append({numbers[t]: scaled.get(t.name, _zeros_like(t)) for t in tensors})
    layout.write(file, sections, count, (snapshot.step, snapshot.epoch), points_past=False)


def _entries(file: layout.File, section: layout.Section) -> dict[int, memoryview]:
    present = [index for index, offset in enumerate(section.offsets) if offset]
    return file.entries(section, sorted(present, key=section.offsets.__getitem__))


def decode(file: layout.File, subject: Subject) -> Snapshot:
    numbers, count = layout.tensor_numbers(subject)
    constants = {index: tensor for tensor, index in numbers.items() if tensor.is_constant}
    stored, *stored_moments = (_entries(file, section) for section in file.sections)
    if len(file.sections[0].offsets) != count or not stored.keys() <= constants.keys():
        raise CheckpointError("it is another model's: its tensors are not this model's constants")
    trained = {numbers[tensor]: tensor for tensor in subject.trained}
    for index, data in stored.items():
        check = layout.check_size if index in trained else layout.check_frozen
        check(constants[index], data)
    subject.check_trained([tensor.name for index, tensor in trained.items() if index in stored])
    weights = {tensor.name: layout.as_array(tensor, stored[i]) for i, tensor in trained.items()}

    if not stored_moments and subject.moments and file.step == 0:
        zeros = {tensor.name: _zeros_like(tensor) for tensor in subject.trained}
        return Snapshot(weights, dict.fromkeys(subject.moments, zeros), 0, file.epoch)
    names = layout.ADAM_MOMENTS if stored_moments else ()
    subject.check_optimizer("adam" if names else "sgd", names, must_match=False)
    moments = {}
    for name, entries in zip(names, stored_moments, strict=True):
        if entries.keys() != stored.keys():
            raise DamagedCheckpointError(f"its moment {name} is not for the tensors it stores")
        scale = _moment_scales(subject)[name]
        arrays = {t.name: layout.as_array(t, entries[i]) for i, t in trained.items()}
        moments[name] = _scaled(arrays, np.divide, scale)
    return Snapshot(weights, moments, file.step, file.epoch)
