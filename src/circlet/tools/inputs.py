"""What the tools start from: a model with the head asked for, and data that fits it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from circlet.analysis.detector import candidate_scores, object_classes
from circlet.analysis.language import scores_tokens
from circlet.analysis.logits import score_count
from circlet.analysis.state import state_outputs
from circlet.analysis.tail import CANDIDATES_NAME, NEXT_TOKENS_NAME, Names, is_real, network_of
from circlet.data import Dataset, Split
from circlet.data.anomalies import with_marks
from circlet.data.dataset import IGNORED
from circlet.data.front_ends import with_front_end
from circlet.data.labels import in_models_order, known_names, with_indices
from circlet.data.loader import (
    LabelUse,
    fitted,
    for_targets_of,
    is_read_as_boxes,
    is_read_as_text,
    network_for_file,
    read_data,
)
from circlet.data.loader import Reading as Reading
from circlet.data.names import listed
from circlet.data.samples import as_split, check_not_batches, outputs_left_out
from circlet.data.scaling import card_for
from circlet.formats.class_names import class_count, name_key, with_class_names
from circlet.ir import Model
from circlet.runtime.caches import as_data_asks, as_names_ask
from circlet.runtime.interface import Interface
from circlet.support.arguments import whole_number
from circlet.support.errors import DataError, SettingsError, named_errors, setting
from circlet.tools.added_head import add_head
from circlet.tools.detectors import (
    check_anchor_targets,
    check_learns_from_boxes,
    check_numbered_classes,
    note_crowded_pictures,
)
from circlet.tools.heads import replace_head
from circlet.training.step.outputs import normal_outputs, training_interface


@dataclass(frozen=True)
class Head:
    """The classes that a model is to have. By default it keeps its own."""

    classes: int | None = None
    add_classes: int | None = None
    add_head: int | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in vars(self).values()) > 1:
            *others, last = map(setting, vars(self))
            raise SettingsError(f"give only one of {', '.join(others)} and {last}")
        for name in ("add_classes", "add_head"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1)

    def applied(self, model: Model) -> Model:
        if self.add_classes is not None:
            if not object_classes(model) and score_count(model.graph) == 1:
                raise SettingsError("a model with a single score cannot gain classes")
            return replace_head(model, class_count(model) + self.add_classes, keep=True)
        if self.add_head is not None:
            return add_head(model, self.add_head)
        return model if self.classes is None else replace_head(model, self.classes)

    def named(self, model: Model, data: Dataset) -> Model:
        """The model with all on its card that the data was read by."""
        if self.add_classes and data.is_order_assumed:
            raise DataError(
                f"{model.label} does not say which of {listed(data.class_names or ())} are its old "
                "classes; list them in its order, and then the new ones, with "
                f"{setting('class_names', ...)}"
            )
        card = data.completing(model.card)
        if card.class_names and len(card.class_names) != class_count(model):  # of other outputs
            card = card.with_class_names(model.class_names)
        if data.text and model.source:
            model = replace(model, source=replace(model.source, tokenizer=str(data.text.tokenizer)))
        return replace(model, card=card)


def with_given_names(model: Model, names: Sequence[str] | None) -> Model:
    """They may rename the model's classes, but not move them."""
    return with_class_names(model, known_names(model, names))


def with_given_scaling(model: Model, reading: Reading) -> Model:
    """With the front end too."""
    model, given = with_front_end(model, reading.frontend), reading.scaling()
    if given is None:
        return model
    return replace(model, card=model.card.with_input(0, card_for(model, given)))


def path_of(given: object) -> Path | None:
    """None for anything but a path."""
    return Path(given) if isinstance(given, str | os.PathLike) else None


def with_cache_for(model: Model, outputs: Names, data: Any) -> Model:
    """A decoder leaves its past and present out of training, unless the data has them."""
    if model.source is None or model.source.cache is None:
        return model
    if isinstance(data, tuple | list) and len(data) == 2:
        model = as_data_asks(model, data[0], data[1] if outputs is None else None)
    if outputs is not None:
        return as_names_ask(model, normal_outputs(outputs))
    path = path_of(data)
    if path is None or path.suffix.lower() != ".npz":
        return model
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
    except (OSError, zipfile.BadZipFile):
        return model  # reading it will say why
    return as_names_ask(model, names)


def _is_language(data: Any, model: Model, reading: Reading) -> bool:
    """Whether it is text, and the model a language model."""
    if not scores_tokens(model.graph):
        return False
    if path := path_of(data):
        return is_read_as_text(path, model, reading)
    return isinstance(data, Dataset) and data.source == "text"


def outputs_for_data(model: Model, outputs: Names, data: Any, reading: Reading) -> Names:
    """Boxes are the targets of a detector's candidates, and text of a language model's logits."""
    if outputs is None and _is_language(data, model, reading):
        return (NEXT_TOKENS_NAME,)
    path = path_of(data)
    is_boxes = isinstance(data, Dataset) and data.source == "boxes"
    if outputs is not None or not (is_boxes or (path and is_read_as_boxes(path, model, reading))):
        return outputs
    check_learns_from_boxes(model)
    return (CANDIDATES_NAME,)


def network_for_data(model: Model, outputs: Names) -> Model:
    """The model's class names are not those of outputs with another number of classes."""
    network = network_of(model, None if outputs is None else normal_outputs(outputs))
    if outputs is None or class_count(network) == class_count(model):
        return network
    return replace(network, card=model.card.with_class_names(None))


def _outputs_with_targets(network: Model, data: Any, reading: Reading) -> list[str]:
    if isinstance(data, Dataset):
        network = for_targets_of(data, network)
    elif path_of(data):
        network = network_for_file(data, network, reading)
    return [tensor.name for tensor in network.outputs if is_real(tensor)]


def without_missing_targets(
    model: Model, outputs: Names, data: Any, reading: Reading
) -> tuple[Names, Any]:
    """A pair (x, y) with None for some outputs becomes the names of the others, and their data.

    A streaming model's outputs are always named, since its state may have targets or not."""
    network = network_of(model)
    has_state = outputs is None and bool(state_outputs(network.graph))
    if not (isinstance(data, tuple | list) and len(data) == 2):
        return _outputs_with_targets(network, data, reading) if has_state else outputs, data
    interface = training_interface(model, outputs)
    (x, y), left_out = data, outputs_left_out(interface, *data)
    if not (left_out or has_state) or y is None:
        return outputs, data
    y = interface.stream.with_gaps(y, interface.offered_outputs, interface.stream.handed_on)
    kept = [each.name for each in interface.offered_outputs if each.name not in left_out]
    if isinstance(y, Mapping):
        return kept, (x, {name: target for name, target in y.items() if target is not None})
    targets = [target for target in y if target is not None]
    return kept, (x, targets if len(kept) > 1 else targets[0])


def labelled_data(
    given: Any,
    model: Model,
    reading: Reading,
    needs_labels: bool = True,
    ignore_label: int | None = None,
    outputs: Names = None,
) -> Dataset:
    """A path, a Dataset or a pair (x, y), with the model's class indices for labels."""
    whole, model = model, network_for_data(model, outputs)
    labels: LabelUse = "needed" if needs_labels else "optional"
    if needs_labels and reading.label == "none" and _is_language(given, model, reading):
        raise SettingsError(
            f"{setting('label', 'none')} would have a language model learn its prompts and the "
            "padding too; leave it out, since plain text needs no labels"
        )
    if path_of(given):
        data = read_data(given, model, reading, labels, ignore_label)
        if needs_labels and outputs is None:
            check_anchor_targets(data.parts[0].y, data.path, whole)
        if needs_labels and reading.label != "none":
            _check_has_labels(data, model)
        check_numbered_classes(data, model)
        note_crowded_pictures(data, model)
        return data
    drops_labels = reading.label == "none"
    for name, value in vars(reading).items():
        if (
            value is not None
            and name not in ("class_names", "normal")
            and not (name == "label" and drops_labels)
        ):
            raise SettingsError(f"{setting(name)} says how to read a file, and the data is none")
    if isinstance(given, Dataset):
        _check_columns(given, model)
        data = _before_numbering(given)
        return fitted(
            data.without_labels() if drops_labels else data, model, reading, labels, ignore_label
        )
    check_not_batches(Interface(model), given)
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise DataError(
            "expected the path of some data, a data set from load_data, or a pair (x, y), not "
            f"a {type(given).__name__}"
        )
    x, y = given
    if outputs is None and not drops_labels:
        check_anchor_targets(y, "the data", whole)
    with named_errors("training data"):
        training = as_split(Interface(model), x, None if drops_labels else y)
    known = known_names(model, reading.class_names)
    data = with_marks(Dataset("the data", training, None), model, reading.normal)
    data = with_indices(data, model, known, ignore_label)
    return in_models_order(data, model)


def _check_has_labels(data: Dataset, model: Model) -> None:
    """For files whose labels lie around them. Only a model that copies its input needs none."""
    is_files = data.holds_pictures or data.source in ("sound", "log")
    if not is_files or any(part.y is not None for part in data.parts):
        return
    could_copy = [t.size for t in model.inputs] == [t.size for t in model.outputs]
    is_open = any(any(tensor.unknown_axes) for tensor in (*model.inputs, *model.outputs))
    if could_copy or (is_open and not candidate_scores(model.graph)):
        return
    path, hint = Path(data.path), ""
    if path.is_dir():
        above = Path(os.path.normpath(path / os.pardir))
        hint = f"If its name is their class, or their labels lie beside it, give {above}. "
    raise DataError(
        f"{path} has samples, but no labels. {hint}For the model's answers alone, use `circlet run`"
    )


def _check_columns(data: Dataset, model: Model) -> None:
    """A table that was read without this model is in the order of its file."""
    read, taken = (
        [name_key(name) for each in card.inputs for name in each.columns or ()]
        for card in (data.card, model.card)
    )
    labels, stored = (
        list(map(name_key, card.input(0).label_columns or ())) for card in (data.card, model.card)
    )
    if labels != stored and sorted(labels) == sorted(stored):
        read, taken = labels, stored
    if read and taken and read != taken:
        raise DataError(
            f"{data.path} was read with the columns {listed(read)}, but {model.label} takes "
            f"{listed(taken)}; give load_data the model too"
        )


def _before_numbering(data: Dataset) -> Dataset:
    """Classes that were only sorted get their names back, for the model to put them in order."""
    if data.source == "boxes":  # they are numbered anew by their names in any case
        return data
    if not data.is_order_assumed:
        return replace(data, are_labels_typed=data.are_labels_typed and not data.class_names)
    names = np.array(data.class_names)

    def named(part: Split) -> Split:
        if part.y is None:
            return part
        y = np.asarray(part.y)
        return Split(part.x, np.where(y == IGNORED, str(IGNORED), names[y.clip(min=0)]))

    return replace(data.mapped(named), class_names=None, is_order_assumed=False)
