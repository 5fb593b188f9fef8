"""Circlet trains the model you already deployed, on the device it runs on."""

import importlib
import logging
from typing import TYPE_CHECKING

from circlet.support.errors import (
    BudgetError,
    CheckpointError,
    CircletError,
    ComparisonError,
    DataError,
    ModelError,
    NumericalError,
    OutputError,
    SettingsError,
    UnsupportedError,
)
from circlet.support.lazy import importing
from circlet.support.text import escape_record

if TYPE_CHECKING:
    from circlet.data.augmentation import Augment
    from circlet.data.loader import load_data
    from circlet.data.splits import split
    from circlet.export import export_c, plan
    from circlet.formats import load, save
    from circlet.formats.class_names import with_class_names
    from circlet.formats.input_shapes import with_input_shapes
    from circlet.formats.weights.skeleton import bind, strip
    from circlet.ir import Model
    from circlet.ops.custom import register_op
    from circlet.report import JsonLog, Report
    from circlet.runtime.session import Session
    from circlet.tools.added_head import add_head
    from circlet.tools.configure import configuration, configure
    from circlet.tools.finetune import finetune
    from circlet.tools.heads import replace_head
    from circlet.tools.optimize import optimize
    from circlet.tools.quantize.quantizer import quantize
    from circlet.tools.restore import restore
    from circlet.training.anomalies import anomaly_scores
    from circlet.training.fit.callbacks import Callback
    from circlet.training.gradients import vjp
    from circlet.training.metrics import evaluate
    from circlet.training.optimizers import SGD, Adam, AdamW, OnertMicroAdam, RelativeAdam
    from circlet.training.step.losses import register_loss
    from circlet.training.trainer import Trainer

__version__ = "0.2.0"

# Records quote users' files. The second logger is the fleet's.
logging.getLogger("circlet").addFilter(escape_record)
logging.getLogger("flwr.circlet").addFilter(escape_record)

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Augment",
    "BudgetError",
    "Callback",
    "CheckpointError",
    "CircletError",
    "ComparisonError",
    "DataError",
    "JsonLog",
    "Model",
    "ModelError",
    "NumericalError",
    "OnertMicroAdam",
    "OutputError",
    "RelativeAdam",
    "Report",
    "Session",
    "SettingsError",
    "Trainer",
    "UnsupportedError",
    "add_head",
    "anomaly_scores",
    "bind",
    "configuration",
    "configure",
    "evaluate",
    "export_c",
    "finetune",
    "load",
    "load_data",
    "optimize",
    "plan",
    "quantize",
    "register_loss",
    "register_op",
    "replace_head",
    "restore",
    "save",
    "split",
    "strip",
    "vjp",
    "with_class_names",
    "with_input_shapes",
]

# A module is imported when one of its names is first used, so a program waits only for its own.
_NAMES_BY_MODULE = {
    "data.loader": ["load_data"],
    "data.augmentation": ["Augment"],
    "data.splits": ["split"],
    "export": ["export_c", "plan"],
    "formats": ["load", "save"],
    "formats.class_names": ["with_class_names"],
    "formats.input_shapes": ["with_input_shapes"],
    "formats.weights.skeleton": ["bind", "strip"],
    "ir": ["Model"],
    "ops.custom": ["register_op"],
    "report": ["JsonLog", "Report"],
    "runtime.session": ["Session"],
    "tools.added_head": ["add_head"],
    "tools.configure": ["configuration", "configure"],
    "tools.finetune": ["finetune"],
    "tools.heads": ["replace_head"],
    "tools.optimize": ["optimize"],
    "tools.quantize.quantizer": ["quantize"],
    "tools.restore": ["restore"],
    "training.anomalies": ["anomaly_scores"],
    "training.fit.callbacks": ["Callback"],
    "training.gradients": ["vjp"],
    "training.metrics": ["evaluate"],
    "training.optimizers": ["SGD", "Adam", "AdamW", "OnertMicroAdam", "RelativeAdam"],
    "training.step.losses": ["register_loss"],
    "training.trainer": ["Trainer"],
}

if not TYPE_CHECKING:  # which would otherwise take any name for one of ours

    def __getattr__(name: str) -> object:
        home = next((module for module, names in _NAMES_BY_MODULE.items() if name in names), None)
        if home is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with importing():
            found = globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
