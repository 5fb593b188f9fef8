"""Circlet trains the model you already deployed, on the device it runs on."""

from circlet.data import load_data
from circlet.errors import (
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
from circlet.export import export_c
from circlet.formats import load, save
from circlet.formats.class_names import with_class_names
from circlet.formats.input_shapes import with_input_shapes
from circlet.formats.offline import bind, strip
from circlet.int8.quantizing import quantize
from circlet.ir import Model
from circlet.ops.custom import register_op
from circlet.passes.head import replace_head
from circlet.passes.pooled_head import add_head
from circlet.report import JsonLog, Report
from circlet.runtime.optimizing import optimize
from circlet.runtime.session import Session
from circlet.training.augmenting import Augment
from circlet.training.callbacks import Callback
from circlet.training.configure import configuration, configure
from circlet.training.gradients import vjp
from circlet.training.losses import register_loss
from circlet.training.metrics import evaluate
from circlet.training.optimizers import SGD, Adam, AdamW, OnertMicroAdam
from circlet.training.planning import plan
from circlet.training.restoring import restore
from circlet.training.splitting import split
from circlet.training.trainer import Trainer

__version__ = "0.1.0"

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
