"""The frameworks that are compared.

A peer is a line in PEERS and a module here with `prepare(workload, threads, setting) -> Step`.
Only the worker process imports that module, so no peer pays for another's imports.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Peer:
    title: str
    module: str
    distribution: str
    """The installed package whose version is reported."""
    python: str | None = None
    """The NAME of `--NAME-python`, if it lives in another virtual environment."""
    exporter: str | None = None
    """A module with `export(workload)`, for offline work that no figure counts."""
    export_python: str | None = None
    """The same, if only its exporter does. The peer is then left out unless that is given."""
    grace_seconds: int = 300
    """How long a measurement may take, beyond its timed steps."""
    image_settings: tuple[str, ...] = ("default",)
    """Each is timed on a workload that takes images, and the fastest counts."""
    keeps_heap_for_images: bool = True
    """Whether it is faster on those workloads when glibc keeps freed memory."""
    environment: Mapping[str, str] = field(default_factory=dict)


REFERENCE = "circlet"
INFERENCE_REFERENCE = "session"
HEAD_TRAINER = "head"

TRAINERS = {
    REFERENCE: Peer("Circlet", "circlet_peer", "circlet"),
    "torch": Peer(
        "PyTorch",
        "torch_peer",
        "torch",
        python="torch",
        image_settings=("channels_last", "channels_first"),
    ),
    "torch_compile": Peer(
        "torch.compile",
        "torch_compile_peer",
        "torch",
        python="torch",
        grace_seconds=1800,
        image_settings=("channels_last",),
    ),
    "jax": Peer("JAX", "jax_peer", "jax", python="jax", environment={"JAX_PLATFORMS": "cpu"}),
    "ort": Peer(
        "ONNX Runtime",
        "ort_peer",
        "onnxruntime-training-cpu",
        python="ort",
        exporter="ort_export",
        keeps_heap_for_images=False,
    ),
    "onert": Peer("onert", "onert_peer", "onert"),
    "litert_training": Peer(
        "LiteRT",
        "litert_training_peer",
        "ai-edge-litert",
        exporter="litert_training_export",
        export_python="tf",
    ),
}
PREDICTORS = {
    INFERENCE_REFERENCE: Peer("Circlet", "session_peer", "circlet"),
    "litert": Peer("LiteRT", "litert_peer", "ai-edge-litert"),
}
PEERS = TRAINERS | PREDICTORS | {HEAD_TRAINER: Peer("Circlet", "head_peer", "circlet")}
PYTHONS = {"torch": "PyTorch", "jax": "JAX", "ort": "ONNX Runtime", "tf": "TensorFlow"}


class UnsupportedError(Exception):
    """The framework lacks something that the workload needs. That is a result, not a failure."""
