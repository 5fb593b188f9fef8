"""The session objects, records and errors of onert's binding."""

from types import SimpleNamespace

from circlet.compat.onert.native.libnnfw_api_pybind import exception
from circlet.compat.onert.native.libnnfw_api_pybind.records import (
    loss,
    loss_reduction,
    lossinfo,
    optimizer,
    prepare_config,
    tensorinfo,
    trainable_ops,
    traininfo,
)
from circlet.compat.onert.native.libnnfw_api_pybind.sessions import (
    InferenceSession,
    TrainingSession,
)

nnfw_session = InferenceSession
infer = SimpleNamespace(nnfw_session=InferenceSession)
experimental = SimpleNamespace(nnfw_session=TrainingSession)

__all__ = [
    "exception",
    "experimental",
    "infer",
    "loss",
    "loss_reduction",
    "lossinfo",
    "nnfw_session",
    "optimizer",
    "prepare_config",
    "tensorinfo",
    "trainable_ops",
    "traininfo",
]
