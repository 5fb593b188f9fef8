"""Quantizing a model into a file, and measuring what that cost."""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from circlet import formats
from circlet.analysis.detector import find_detector
from circlet.analysis.language import scores_tokens, text_inputs
from circlet.analysis.tail import NEXT_TOKENS_NAME, Names
from circlet.data import Split
from circlet.data.anomalies import is_for_anomalies
from circlet.data.samples import Arrays, Batches, as_arrays
from circlet.ir import FLOAT32, Model
from circlet.runtime.interface import Interface
from circlet.support.errors import (
    DataError,
    OutputError,
    SettingsError,
    UnsupportedError,
    named_errors,
)
from circlet.support.files import PathLike
from circlet.tools.inputs import Head, Reading, labelled_data, outputs_for_data
from circlet.tools.log_scale import check_log_scale
from circlet.tools.optimize import FORMATS, as_written, source_bytes
from circlet.tools.overwriting import check_output
from circlet.tools.quantize.calibration import Selection
from circlet.tools.quantize.damage import Difference, check_not_ruined, differences
from circlet.tools.quantize.quantizer import FloatOperator, Options, check_quantizable, quantize_on
from circlet.training.anomalies import detection_on
from circlet.training.metrics import evaluate, evaluate_within, scoring_objective
from circlet.training.step.outputs import training_interface
from circlet.training.streaming import sample_bytes

log = logging.getLogger("circlet")

COMPARED_SAMPLES = 1000
CONVERTED_BYTES = 16 << 20

Metrics = dict[str, float]


@dataclass(frozen=True)
class Quantized:
    before: Metrics
    """The file's `bytes`, and the scores if the data has labels."""
    after: Metrics
    differences: list[Difference]
    float_operators: list[FloatOperator]
    calibration_samples: int
    compared_samples: int

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"float_operators": [op._asdict() for op in self.float_operators]}


def _scores(model: Model, x: Any, y: Any, options: Options, outputs: Names) -> Metrics:
    threads, ignored = options.threads, options.ignore_label
    return evaluate(model, x, y, threads=threads, ignore_label=ignored, outputs=outputs)


def _float_scores(model: Model, split: Split, options: Options, outputs: Names) -> Metrics:
    """Calibration needs no labels, so those made for another head need not stop it."""
    try:
        return _scores(model, *split, options, outputs)
    except (DataError, SettingsError, UnsupportedError) as error:
        log.warning("The labels are not used: %s", error)
        return {}


@dataclass(frozen=True)
class _AsReals:
    """Batches in which integers, such as pixels, are real values and not an int8 input's codes."""

    interface: Interface
    source: Arrays

    def __iter__(self) -> Iterator[Arrays]:
        group = self.interface.file_batch_size
        stride = math.ceil(CONVERTED_BYTES / sample_bytes(self.source) / group) * group
        for start in range(0, self.source.count, stride):
            part = self.source.read(slice(start, start + stride))
            pairs = zip(part.inputs, self.interface.model.inputs, strict=True)
            yield replace(
                part, inputs=[x.astype(FLOAT32) if t.quantization else x for x, t in pairs]
            )


def _int8_scores(model: Model, split: Split, options: Options, outputs: Names) -> Metrics:
    interface = training_interface(model, outputs)
    source = as_arrays(interface, *split)
    pairs = zip(source.inputs, model.inputs, strict=False)
    if all(x.dtype.kind == "f" for x, tensor in pairs if tensor.quantization):
        return _scores(model, source, None, options, outputs)
    objective = scoring_objective(interface, None, None, options.ignore_label)
    batches = Batches(interface, _AsReals(interface, source))
    return evaluate_within(None, objective, batches, options.threads, None)


def _ids_alone(model: Model, split: Split) -> Split:
    """As a language model's loss takes them."""
    inputs = text_inputs(model.graph)
    assert inputs is not None
    return Split(as_arrays(Interface(model), split.x).inputs[inputs.ids], split.y)


def _format_for(model: Model, path: PathLike) -> str:
    is_onnx = Path(path).suffix.lower() == ".onnx"
    if is_onnx or (format_name := formats.format_for(model, path)) not in FORMATS:
        raise OutputError(
            f"cannot write {path}: a quantized model consists of Circle's operators, so save it "
            "as .tflite or .circle"
        )
    formats.check_place(model, path)
    return format_name


def save_quantized(
    model: Model, data_path: Path, path: Path, reading: Reading, options: Options
) -> Quantized:
    """Calibrates on the training part and scores on the test part; either stands in for both."""
    check_output(path, model, data_path, is_model=True)
    is_detector = find_detector(model.graph) is not None
    outputs = outputs_for_data(model, None, data_path, reading) if is_detector else None
    data = labelled_data(data_path, model, reading, False, options.ignore_label, outputs)
    check_log_scale(data, model, reading)
    model = Head().named(model, data)
    check_quantizable(model)
    format_name, interface = _format_for(model, path), Interface(model)
    scored = data.for_evaluation()
    with named_errors(data.path):
        source = as_arrays(interface, (data.train or scored).x)
        calibrating = Selection(interface, source, options.samples, options.seed)
        compared = Selection(
            interface, as_arrays(interface, scored.x), COMPARED_SAMPLES, options.seed
        )
        if scored.y is not None:
            compared.check_every_row()
    result, left = quantize_on(model, calibrating, options, format_name)
    written, content = as_written(result, format_name)
    if data.text and scores_tokens(model.graph):
        scored, outputs = _ids_alone(model, scored), (NEXT_TOKENS_NAME,)
    before = {} if scored.y is None else _float_scores(model, scored, options, outputs)
    after = _int8_scores(written, scored, options, outputs) if before else {}
    if is_for_anomalies(data, model) and model.card.threshold is not None:
        before, after = (
            detection_on(
                each, scored.x, data.marks_of(scored), options.threads, is_real=True
            ).metrics()
            for each in (model, written)
        )
    found = differences(model, written, compared, options.threads)
    if options.compare:
        count = len(compared.inputs[0])
        check_not_ruined(model, before, after, count, data.marks_of(scored), found)
    report = Quantized(
        {"bytes": source_bytes(model), **before},
        {"bytes": len(content), **after},
        found,
        left,
        calibrating.count,
        compared.count,
    )
    formats.save(result, path)
    return report
