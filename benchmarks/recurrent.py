"""LSTMs and GRUs on long sequences, against PyTorch: the time of a step, and the gradients.

python -m benchmarks.recurrent --torch-python PYTHON [--threads N]
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import circlet.formats.onnx
from circlet import Trainer  # imported here, so that the first step leaves that out

BATCH, FEATURES, UNITS, CLASSES = 16, 9, 64, 4
TIMED_STEPS = 20
PEER = Path(__file__).with_name("peers") / "torch_recurrent.py"
TORCH_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2]}
"""ONNX's gates, in PyTorch's order."""


def write_model(path: Path, op: str, steps: int) -> None:
    rng, rows = np.random.default_rng(0), len(TORCH_GATES[op]) * UNITS
    shapes = {"W": (1, rows, FEATURES), "R": (1, rows, UNITS), "B": (1, 2 * rows)}
    shapes |= {"D": (CLASSES, UNITS), "b": (CLASSES,)}
    arrays = {name: np.float32(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()}
    options = {"linear_before_reset": 1} if op == "GRU" else {}
    nodes = [
        helper.make_node("Transpose", ["x"], ["steps"], perm=[1, 0, 2]),
        helper.make_node(op, ["steps", "W", "R", "B"], ["", "h"], hidden_size=UNITS, **options),
        helper.make_node("Squeeze", ["h", "first"], ["last"]),
        helper.make_node("Gemm", ["last", "D", "b"], ["y"], transB=1),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", steps, FEATURES])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["N", CLASSES])
    arrays["first"] = np.array([0])
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, op, [x], [y], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


def as_torch_has_them(op: str, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    def reordered(array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, UNITS, *array.shape[1:])[TORCH_GATES[op]].reshape(array.shape)

    input_bias, state_bias = np.split(weights["B"][0], 2)
    layer = {"weight_ih_l0": weights["W"][0], "weight_hh_l0": weights["R"][0]}
    layer |= {"bias_ih_l0": input_bias, "bias_hh_l0": state_bias}
    head = {"weight": weights["D"], "bias": weights["b"]}
    return {name: reordered(array) for name, array in layer.items()} | head


def measure(op: str, steps: int, folder: Path, torch_python: str, threads: int) -> str:
    rng = np.random.default_rng(1)
    x = np.float32(rng.normal(size=(BATCH, steps, FEATURES)))
    labels = rng.integers(CLASSES, size=BATCH)
    write_model(folder / "model.onnx", op, steps)
    started = time.perf_counter()
    model = circlet.load(folder / "model.onnx")
    trainer = Trainer(model, batch_size=BATCH, threads=threads)
    trainer.step(x, labels)
    first, seconds = time.perf_counter() - started, []
    for _ in range(TIMED_STEPS):
        started = time.perf_counter()
        trainer.step(x, labels)
        seconds.append(time.perf_counter() - started)

    plain = Trainer(model, optimizer=circlet.SGD(1.0), batch_size=BATCH, threads=threads)
    before = as_torch_has_them(op, plain.get_weights())
    plain.step(x, labels)
    after = as_torch_has_them(op, plain.get_weights())
    problem, result = folder / "problem.npz", folder / "result.npz"
    np.savez(problem, x=x, labels=labels, **before)
    subprocess.run([torch_python, PEER, problem, result, str(threads)], check=True)
    theirs = np.load(result)
    gap = max(
        np.abs(before[n] - after[n] - theirs[n]).max() / np.abs(theirs[n]).max() for n in after
    )
    ours, peer = 1e3 * np.median(seconds), 1e3 * theirs["seconds"]
    return f"| {op} | {steps:,} | {first:.2f} | {ours:.1f} | {peer:.1f} | {gap:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", required=True)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    print("| Layer | Steps | Load and first step, s | Circlet, ms | PyTorch, ms | Gradients' gap |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for op in TORCH_GATES:
            for steps in (200, 1000):
                print(measure(op, steps, Path(folder), arguments.torch_python, arguments.threads))


if __name__ == "__main__":
    main()
