"""Loading, saving and checkpointing hold no copy of what they move.

The tests count allocations. `benchmarks.file_memory` measures resident memory at full size.
"""

import resource
import signal
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import circlet
from circlet.formats.onnx.document import document_of
from circlet.ir import blocks
from circlet.training import state
from circlet.training.trainer import score_like
from support.net import Net, cnn, labelled
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import assert_close, assert_same_weights, run_litert
from support.quantized import quantize

WIDTH = 1024
MATRIX_BYTES = 4 * WIDTH**2
MOST_BYTES = MATRIX_BYTES // 8
"""Half of what a single matrix takes in int8."""
X = normal(2, WIDTH)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a model of a few megabytes counts as large."""
    monkeypatch.setattr(blocks, "MAPPED_FROM_BYTES", 1 << 16)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 15)
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 1 << 14)
    monkeypatch.setattr(blocks, "GATHERED_VALUES", 1 << 15)


def within_bounds(work):
    """The first call pays for imports. Python's own tables may grow in any one call, while a copy
    of the weights would show in each."""
    work()
    for _ in range(2):
        tracemalloc.start()
        try:
            result, peak = work(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        if peak < MOST_BYTES:
            break
    assert peak < MOST_BYTES
    return result


def dense():
    net = Net()
    return net.model(net.dense(net.input(1, WIDTH), WIDTH))


def stored(kind, folder):
    if kind in ("float", "int8"):
        circlet.save(quantize(dense()) if kind == "int8" else dense(), folder / "m.tflite")
        return folder / "m.tflite"
    proto = build(f"(float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{ y = MatMul(x, w) }}")
    weight = numpy_helper.from_array(normal(WIDTH, WIDTH) / np.float32(32), "w")
    if kind == "constant":
        proto.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=weight))
    else:
        proto.graph.initializer.append(weight)
    onnx.save(proto, folder / "m.onnx", save_as_external_data=kind == "external", location="data")
    return folder / "m.onnx"


def stepped(model, **settings):
    trainer = circlet.Trainer(model, loss="mse", batch_size=2, threads=1, **settings)
    trainer.step(X, X[::-1])
    return trainer


@pytest.mark.parametrize(
    ("kind", "trainable", "suffix"),
    [
        *(("float", "all", suffix) for suffix in (".tflite", ".circle", ".nnpackage", ".zip")),
        *(("float", trainable, ".tflite") for trainable in ("lora:2", "all@0.3-0.7")),
        *((kind, "all", ".onnx") for kind in ("inline", "external", "constant")),
        *(("inline", trainable, ".onnx") for trainable in ("lora:2", "all@0.3-0.7")),
        ("inline", "all", ".tflite"),
    ],
)
def test_a_model_is_loaded_and_saved_in_blocks(kind, trainable, suffix, tmp_path):
    source, path = stored(kind, tmp_path), tmp_path / f"out{suffix}"
    trainer = stepped(within_bounds(lambda: circlet.load(source)), trainable=trainable)
    within_bounds(lambda: circlet.save(trainer.model, path))
    saved = within_bounds(lambda: circlet.load(path))
    if suffix == ".onnx":
        assert document_of(saved, "measured").proto.ByteSize() < 1000  # tracemalloc cannot see it
        result = run_onnxruntime(path, X)
    else:
        result = run_litert(path, [X]) if suffix == ".tflite" else circlet.Session(saved).run(X)
    assert_close(result[0], trainer.predict(X)[0])


def test_a_quantized_model_is_rounded_in_blocks_to_the_same_file(tmp_path, monkeypatch):
    source, paths = stored("int8", tmp_path), [tmp_path / "a.tflite", tmp_path / "b.tflite"]
    trainer = stepped(circlet.load(source))
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 1 << 13)
    within_bounds(lambda: circlet.save(trainer.model, paths[0]))
    monkeypatch.setattr(blocks, "BLOCK_VALUES", WIDTH**2)
    circlet.save(trainer.model, paths[1])
    assert paths[0].read_bytes() == paths[1].read_bytes() != source.read_bytes()


def test_many_small_data_files_count_together(tmp_path):
    layers = "\n".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(3))
    weights = {f"w{i}": (80, 80) for i in range(3)}
    proto = build(f"(float[N, 80] t0) => (float[N, 80] t3) {{ {layers} }}", **weights)
    path = write(tmp_path, proto)
    onnx.save(proto, path, save_as_external_data=True, all_tensors_to_one_file=False)
    parameters = circlet.load(path).parameters.values()
    (mapping,) = {blocks.mapping_behind(tensor.data) for tensor in parameters}
    assert mapping is not None


@pytest.mark.parametrize("format_name", ["circlet", "device", "onert", "onert-micro"])
def test_a_checkpoint_is_written_and_read_in_blocks(format_name, tmp_path):
    model, path = circlet.load(stored("float", tmp_path)), tmp_path / "state"
    first, second = stepped(model), stepped(model)
    first.step(X, X)
    within_bounds(lambda: first.save_checkpoint(path, format_name))
    within_bounds(lambda: second.load_checkpoint(path))
    for trainer in (first, second):
        trainer.step(X, X)
    assert_same_weights(second.get_weights(), first.get_weights())


def test_a_run_is_kept_and_resumed_in_blocks(tmp_path):
    model, epochs = circlet.load(stored("inline", tmp_path)), iter([1, 2])
    resumed, straight = stepped(model), stepped(model)
    settings = {"validation": (X, X), "keep_best": True}
    within_bounds(lambda: resumed.fit(X, X, next(epochs), checkpoint=tmp_path / "run", **settings))
    straight.fit(X, X, 2, **settings)
    assert_same_weights(resumed.get_weights(), straight.get_weights())


def test_an_interrupt_waits_until_a_checkpoint_is_loaded_whole(tmp_path, monkeypatch):
    first, second = circlet.Trainer(cnn()), circlet.Trainer(cnn())
    first.step(*labelled(cnn(), 4))
    first.save_checkpoint(tmp_path / "state")

    def interrupted_copy(*arrays):
        signal.raise_signal(signal.SIGINT)
        blocks.copy_into(*arrays)

    monkeypatch.setattr(state, "copy_into", interrupted_copy)
    with pytest.raises(KeyboardInterrupt):
        second.load_checkpoint(tmp_path / "state")
    np.testing.assert_equal(second.get_optimizer_state(), first.get_optimizer_state())
    assert_same_weights(second.get_weights(), first.get_weights())


def test_trained_weights_stay_in_memory_if_no_file_can_hold_them():
    trainer, limits = stepped(dense()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MATRIX_BYTES // 2, limits[1]))
    try:
        weights = {name: tensor.data for name, tensor in trainer.model.parameters.items()}
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_weights(weights, trainer.get_weights())


def test_a_trainer_goes_on_after_lending_its_memory():
    first, second = stepped(dense()), stepped(dense())
    score_like(first, first.model, X, X)
    assert first.step(X, X) == second.step(X, X)
    assert_same_weights(first.get_weights(), second.get_weights())
