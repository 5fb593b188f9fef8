"""What loading, saving and checkpointing add to the peak resident memory, in MiB.

python -m benchmarks.file_memory [SIZE_IN_MIB ...] [--only KIND ...]
"""

import argparse
import contextlib
import ctypes
import functools
import io
import itertools
import math
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import circlet
from circlet.analysis.layers import model_of
from circlet.cli.main import app
from circlet.formats.circle import schema
from circlet.ir import Graph, Node, Quantization, Tensor
from circlet.training.recipe.tuner import Tuner

MIB = 1 << 20
ITEM_BYTES = {"int8.tflite": 1, "qdq.onnx": 1, "float16.tflite": 2}
MODELS = ("float.tflite", "float.circle", "inline.onnx", "external.onnx", *ITEM_BYTES)


def status(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def reset_peak() -> float:
    ctypes.CDLL(None).malloc_trim(0)  # else freed memory would hide new allocations
    Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def rise(work) -> float:
    start = reset_peak()
    work()
    return status("VmHWM") - start


def matrices(size: int, item_bytes: int) -> list[np.ndarray]:
    """In int8, and as many as fill `size` MiB in the type that they will be stored in."""
    width = 2048 if size < 256 else 4096
    steps = np.random.default_rng(0).integers(-127, 128, (width, width), np.int8)
    return [np.roll(steps, i, 0) for i in range(math.ceil(size * MIB / item_bytes / width**2))]


def write_onnx(path: Path, weights: list[np.ndarray], scale: np.float32) -> None:
    stored = {"s": scale, "a": np.float32(0.05), "z": np.int8(0)}
    nodes, x = [], "x"
    for i, steps in enumerate(weights):
        if path.stem == "qdq":
            stored[f"q{i}"] = steps
            nodes += [
                helper.make_node("DequantizeLinear", [f"q{i}", "s", "z"], [f"w{i}"]),
                helper.make_node("QuantizeLinear", [x, "a", "z"], [f"i{i}"]),
                helper.make_node("DequantizeLinear", [f"i{i}", "a", "z"], [x := f"r{i}"]),
            ]
        else:
            stored[f"w{i}"] = steps * scale
        nodes.append(helper.make_node("MatMul", [x, f"w{i}"], [x := f"t{i}"]))
    ends = [[helper.make_tensor_value_info(name, 1, ["N", len(weights[0])])] for name in ("x", x)]
    tensors = [numpy_helper.from_array(values, name) for name, values in stored.items()]
    graph = helper.make_graph(nodes, "dense", *ends, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, path, save_as_external_data=path.stem == "external", location="data")


def write_flatbuffer(path: Path, weights: list[np.ndarray], scale: np.float32) -> None:
    def tensor(name, shape, step, data=None):
        if path.stem != "int8":
            return Tensor(name, shape, data=data)
        scales = Quantization(np.float32([step]), np.zeros(1, np.int64))
        return Tensor(name, shape, np.dtype(np.int8), data, quantization=scales)

    nodes, first = [], tensor("x", (1, len(weights[0])), 0.05)
    x = first
    for i, steps in enumerate(weights):
        weight = tensor(
            f"w{i}", steps.shape, scale, steps if path.stem == "int8" else steps * scale
        )
        if path.stem == "float16":
            half = Tensor(f"h{i}", steps.shape, np.dtype(np.float16), np.float16(weight.data))
            nodes.append(Node("DEQUANTIZE", (half,), (weight := Tensor(f"w{i}", steps.shape),)))
        nodes.append(
            Node("FULLY_CONNECTED", (x, weight, None), (x := tensor(f"t{i}", x.shape, 0.05),))
        )
    circlet.save(model_of(Graph((first,), (x,), tuple(nodes))), path)


def write_model(path: Path, size: int) -> None:
    weights = matrices(size, ITEM_BYTES.get(path.name, 4))
    write = write_onnx if path.suffix == ".onnx" else write_flatbuffer
    write(path, weights, np.float32(1 / 74 / math.sqrt(len(weights[0]))))
    x = np.random.default_rng(0).normal(size=(4, len(weights[0]))).astype(np.float32)
    np.savez(path.with_name("d.npz"), x=x, y=x[::-1])


def trainer_of(path: Path, **settings) -> tuple[circlet.Trainer, tuple]:
    trainer = circlet.Trainer(circlet.load(path), loss="mse", batch_size=4, threads=1, **settings)
    data = tuple(np.load(path.with_name("d.npz")).values())
    trainer.fit(*data, epochs=1)
    return trainer, data


def loading(path: Path) -> dict[str, float]:
    import circlet.formats.onnx

    onnx.defs.get_all_schemas()  # these are fixed costs of the first import
    schema.generated("Model")
    return {"load": rise(lambda: circlet.load(path))}


def saving(path: Path) -> dict[str, float]:
    trainer, _ = trainer_of(path, optimizer="sgd", trainable="all")
    other = ".circle" if path.suffix == ".tflite" else ".tflite"
    outputs = {"save": path.suffix, "save, other format": other}
    return {
        name: rise(lambda suffix=suffix: circlet.save(trainer.model, path.with_name(f"o{suffix}")))
        for name, suffix in outputs.items()
    }


def saving_lora(path: Path) -> dict[str, float]:
    trainer, _ = trainer_of(path, optimizer="sgd", trainable="lora:4")
    return {"save, LoRA": rise(lambda: circlet.save(trainer.model, path.with_stem("o")))}


def command(path: Path, trainable: str) -> dict[str, float]:
    """How far the peak after the last epoch lies above the peak until then."""
    follow, peaks = Tuner.follow, []

    def measured(*arguments):
        history = follow(*arguments)
        peaks.append(status("VmHWM"))
        return history

    Tuner.follow = measured
    flags = f"--loss mse --optimizer sgd --epochs 1 --threads 1 --trainable {trainable} --json"
    flags += " --lr 0.001 --no-keep-best"
    files = [path, path.with_name("d.npz"), "-o", path.with_stem("o")]
    with contextlib.redirect_stdout(io.StringIO()):
        app(["train", *map(str, files), *flags.split()], standalone_mode=False)
    return {f"`train`, {trainable}": status("VmHWM") - peaks[-1]}


def checkpointing(path: Path) -> dict[str, float]:
    trainer, data = trainer_of(path, optimizer=circlet.SGD(momentum=0.9))
    file, run = path.with_name("state"), path.with_name("run")
    works = {
        "save_checkpoint": lambda: trainer.save_checkpoint(file),
        "load_checkpoint": lambda: trainer.load_checkpoint(file),
        "save, device": lambda: trainer.save_checkpoint(file, "device"),
        "load, device": lambda: trainer.load_checkpoint(file),
        "fit(checkpoint=)": lambda: trainer.fit(*data, 1, checkpoint=run),
        "resume": lambda: trainer.fit(*data, 2, data, keep_best=True, checkpoint=run),
    }
    trainer.evaluate(*data)
    trainer.step(*data)
    return {name: rise(work) for name, work in works.items()}


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[64, 512])
    parser.add_argument("--only", nargs="+", default=[*MODELS, "state.tflite", "state.onnx"])
    options = parser.parse_args()
    commands = [functools.partial(command, trainable=each) for each in ("all", "last:1")]
    for size, name in itertools.product(options.sizes, options.only):
        is_state, rises = name.startswith("state"), {}
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(write_model, Path(folder, name), size // 2 if is_state else size)
            for work in [checkpointing] if is_state else [loading, saving, saving_lora, *commands]:
                rises |= in_new_process(work, Path(folder, name))
        figures = "; ".join(f"{what} {value:.0f}" for what, value in rises.items())
        print(f"{name}, {size} MiB: {figures}", flush=True)


if __name__ == "__main__":
    main()
