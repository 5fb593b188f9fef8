"""The RAM that plans take on this machine. `benchmarks.tables` prints it."""

from collections.abc import Iterator
from typing import Any

import circlet
from benchmarks.outcome_common import corpus_file
from benchmarks.page import Row

BUDGETS: tuple[tuple[str, str, str, dict[str, Any]], ...] = (
    (
        "MLPerf Tiny keywords",
        "models/kws_dscnn_hybrid.tflite",
        "SGD, `--fused-update`",
        {"optimizer": "sgd", "fused_update": True},
    ),
    ("MLPerf Tiny ResNet-8", "models/resnet8_f32.tflite", "Adam, batch 32", {}),
    ("onert-micro's Boston model", "onert-micro/boston.circle", "Adam, batch 32", {"loss": "mse"}),
    (
        "onert-micro's numbers model",
        "onert-micro/numbers.circle",
        "SGD, batch 1",
        {"optimizer": "sgd", "batch_size": 1},
    ),
)
NARROW = (
    ("MCUNet visual wake words, int8", "models/mcunet_vww_int8.tflite", "last:22@bias"),
    ("MCUNet visual wake words, int8", "models/mcunet_vww_int8.tflite", "lora:4"),
    ("BlazeFace, float16", "models/blazeface_f16.tflite", "layer:1@bias"),
    ("BlazeFace, float16", "models/blazeface_f16.tflite", "lora:4"),
)


def budgets() -> Iterator[Row]:
    """Bytes of RAM to train all weights, on two threads."""
    yield "Model", "Settings", "Without a budget", "Smallest budget", "Of that, weights"
    for label, file, described, settings in BUDGETS:
        plan = circlet.plan(circlet.load(corpus_file(file)), threads=2, **settings)
        yield label, described, plan.ram_bytes, plan.smallest_bytes, plan.weight_bytes


def narrow_weights() -> Iterator[Row]:
    """Bytes of RAM on one thread, and of flash on a Cortex-M4, where narrow weights stay frozen."""
    yield "Model", "Trains", "Without a budget", "Smallest budget", "Weights in flash"
    settings: dict[str, Any] = {"optimizer": "sgd", "loss": "mse", "batch_size": 8}
    for label, file, trainable in NARROW:
        model = circlet.load(corpus_file(file))
        host = circlet.plan(model, trainable=trainable, threads=1, **settings)
        board = circlet.plan(model, trainable=trainable, target="cortex-m4", **settings)
        yield label, f"`{trainable}`", host.ram_bytes, host.smallest_bytes, board.flash_weight_bytes
