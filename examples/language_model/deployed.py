"""The 4-bit SmolLM2 that people deploy, and running it in stock onnxruntime."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import snapshot_download

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path("build/smollm2-int4")


def checkpoint() -> str:
    return snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def built() -> Path:
    """onnxruntime-genai's builder makes it, once."""
    if not (FOLDER / "genai_config.json").exists():
        flags = ["-i", checkpoint(), "-o", str(FOLDER), "-c", str(FOLDER / "cache")]
        flags += ["-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, *flags], check=True)
    return FOLDER / "model.onnx"


def session_in_float(path: Path) -> onnxruntime.InferenceSession:
    """The file asks for accuracy level 4, at which onnxruntime rounds activations to int8."""
    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    return onnxruntime.InferenceSession(model.SerializeToString())


def logits_of(session: onnxruntime.InferenceSession, ids: np.ndarray) -> np.ndarray:
    """For one text, with an empty cache."""
    inputs = {"input_ids": ids[None], "attention_mask": np.ones_like(ids)[None]}
    for past in session.get_inputs():
        if past.name not in inputs:
            inputs[past.name] = np.zeros((1, past.shape[1], 0, 64), np.float32)
    return np.asarray(session.run(["logits"], inputs)[0][0])
