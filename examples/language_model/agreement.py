"""Check the 4-bit SmolLM2's logits against onnxruntime, and ten LoRA steps against PyTorch."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from deployed import built, checkpoint, logits_of, session_in_float
from onnx import numpy_helper
from transformers import AutoModelForCausalLM, AutoTokenizer

import circlet

TEXT = (
    "A small board sits beside the pump and listens to it all day. When the sound changes, the "
    "board sends a short message, and somebody comes to look at the bearings before they fail."
)
STEPS, RATE, EPSILON = 10, 1e-4, 1e-7
LIMITS = {"level 0": 1e-4, "losses": 1e-3}
"""Level 4 is only shown: there onnxruntime's rounding moves its own logits by a few percent."""
PACKED = ("q_proj", "k_proj", "v_proj")


def dequantized(path: Path) -> dict[str, np.ndarray]:
    """Each block weight as [outputs, inputs], by onnxruntime's rule for MatMulNBits."""
    graph = onnx.load(path).graph
    stored = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    found = {}
    for node in (node for node in graph.node if node.op_type == "MatMulNBits"):
        packed, scales = (stored[name] for name in node.input[1:3])
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:2], -1)
        values = (codes.astype(np.float32) - 8) * scales.reshape(*packed.shape[:2], 1)
        found[node.input[1]] = values.reshape(len(packed), -1)
    return found


def layers_of(model: torch.nn.Module, weight: str) -> list[torch.nn.Module]:
    name = weight.partition(".MatMul")[0].replace(".attn.", ".self_attn.")
    names = [name.replace("qkv_proj", each) for each in PACKED] if "qkv_proj" in name else [name]
    return [model.get_submodule(each) for each in names]


def add_branch(layer: torch.nn.Module, a: torch.Tensor, b: torch.Tensor, rows: slice) -> None:
    layer.register_forward_hook(lambda _, inputs, y: y + inputs[0] @ a.T @ b[rows].T)


def torch_losses(path: Path, factors: dict[str, np.ndarray], ids: np.ndarray) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(checkpoint(), dtype=torch.float32)
    model.requires_grad_(False)
    trained = {name: torch.tensor(values, requires_grad=True) for name, values in factors.items()}
    for name, values in dequantized(path).items():
        start = 0
        for layer in layers_of(model, name):
            rows = slice(start, start + layer.out_features)
            layer.weight.copy_(torch.from_numpy(values[rows]))  # the embedding is tied to it
            if f"{name}/lora_a" in trained:
                add_branch(layer, trained[f"{name}/lora_a"], trained[f"{name}/lora_b"], rows)
            start = rows.stop
    optimizer, losses = torch.optim.Adam(trained.values(), RATE), []
    tokens = torch.from_numpy(ids[None])
    for step in range(1, STEPS + 1):
        # Circlet adds its epsilon before the correction of the bias, as Keras does.
        optimizer.param_groups[0]["eps"] = EPSILON / (1 - 0.999**step) ** 0.5
        loss = model(tokens, labels=tokens, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    path = built()
    ids = np.array(AutoTokenizer.from_pretrained(path.parent).encode(TEXT))
    model, differences = circlet.load(path), {}
    logits = circlet.Session(model).run(ids[None], np.ones_like(ids)[None])[0][0]
    sessions = {"level 0": session_in_float(path), "level 4": onnxruntime.InferenceSession(path)}
    for level, session in sessions.items():
        expected = logits_of(session, ids)
        differences[level] = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        largest = np.abs(logits - expected).max() / np.abs(expected).max()
        print(f"Logits at {level}: {differences[level]:.1e} in norm, {largest:.1e} at most")

    optimizer = circlet.Adam(RATE, eps=EPSILON)
    trainer = circlet.Trainer(model, loss="next_token", trainable="lora:8", optimizer=optimizer)
    theirs = np.array(torch_losses(path, trainer.get_weights(), ids))
    ours = np.array([trainer.step(ids[None]) for _ in range(STEPS)])
    differences["losses"] = np.abs(ours / theirs - 1).max()
    print(f"The loss falls from {ours[0]:.4f} to {ours[-1]:.4f}", end="; ")
    print(f"it differs from PyTorch's by at most {differences['losses']:.1e}")
    if missed := [name for name, limit in LIMITS.items() if not differences[name] <= limit]:
        sys.exit(f"beyond their limits: {', '.join(missed)}")


if __name__ == "__main__":
    main()
