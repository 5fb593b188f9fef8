"""The real models in the folder that CIRCLET_CORPUS names."""

import os
from pathlib import Path

import numpy as np

import circlet

RECORDED = ("models", "onert", "onert-micro", "tico")
FLOAT_MODELS = [
    "blazeface_f16.tflite",
    "hand_keypoint_f32.tflite",
    "har_conv1d_f32.tflite",
    "hello_world_f32.tflite",
    "kws_dscnn_hybrid.tflite",
    "resnet8_f32.tflite",
    "speech_f32.circle",
    "toycar_autoencoder_f32.tflite",
    "transposes_f32.circle",
    "vww_mobilenet_f32.tflite",
]


def recorded_models(*suffixes):
    """Those with recorded results. Without a corpus, one name remains for the test to skip."""
    root = Path(os.environ.get("CIRCLET_CORPUS") or "no corpus")
    paths = (path for folder in RECORDED for path in (root / folder).rglob("*"))
    return sorted(str(p.relative_to(root)) for p in paths if p.suffix in suffixes) or ["none"]


def load_with_io(corpus, name):
    path = corpus / "models" / name
    with np.load(path.with_suffix(".io.npz")) as stored:
        return circlet.load(path), dict(stored)


INT8_MODELS = [
    f"{name}_int8.tflite"
    for name in (
        "kws_dscnn",
        "mcunet_vww",
        "micro_speech",
        "person_detect",
        "resnet8",
        "vww_mobilenet",
    )
]
