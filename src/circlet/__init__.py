"""Circlet trains the model you already deployed, on the device it runs on."""

import logging

from circlet.data import load_data
from circlet.data.augmentation import Augment
from circlet.data.splits import split
from circlet.export import export_c, plan
from circlet.formats import load, save
from circlet.formats.class_names import with_class_names
from circlet.formats.input_shapes import with_input_shapes
from circlet.formats.weights import bind, strip
from circlet.ir import Model
from circlet.ops.custom import register_op
from circlet.report import JsonLog, Report
from circlet.runtime.session import Session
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
from circlet.support.text import escape_record
from circlet.tools.configure import configuration, configure
from circlet.tools.finetune import finetune
from circlet.tools.heads import add_head, replace_head
from circlet.tools.optimize import optimize
from circlet.tools.quantize.quantizer import quantize
from circlet.tools.restore import restore
from circlet.training.fit.callbacks import Callback
from circlet.training.gradients import vjp
from circlet.training.metrics import evaluate
from circlet.training.optimizers import SGD, Adam, AdamW, OnertMicroAdam, RelativeAdam
from circlet.training.step.losses import register_loss
from circlet.training.trainer import Trainer

__version__ = "0.1.0"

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
