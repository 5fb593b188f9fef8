"""TFLite files whose weights lie in files beside them."""

import numpy as np
import pytest

import circlet
from support.circle_files import trained
from support.external_buffers import with_external_weights
from support.net import mlp, random_batch
from support.oracles import assert_close, assert_same_weights, run_litert


def weights_of(model):
    return {name: tensor.data for name, tensor in model.parameters.items()}


@pytest.mark.slow
def test_they_run_as_in_litert(tmp_path):
    compiled_model = pytest.importorskip("ai_edge_litert.compiled_model")
    path = with_external_weights(tmp_path)
    (x,) = random_batch(mlp().inputs, 1)
    stock = compiled_model.CompiledModel.from_file(str(path))
    inputs, outputs = stock.create_input_buffers(0), stock.create_output_buffers(0)
    inputs[0].write(x)
    stock.run_by_index(0, inputs, outputs)
    assert_close(circlet.Session(circlet.load(path)).run(x)[0][0], outputs[0].read(4, np.float32))


@pytest.mark.parametrize("mapped", [False, True])
def test_a_saved_file_holds_its_weights(mapped, tmp_path):
    model = circlet.load(with_external_weights(tmp_path / "source"), mapped=mapped)
    circlet.save(model, tmp_path / "copy.circle")
    assert_same_weights(weights_of(circlet.load(tmp_path / "copy.circle")), weights_of(mlp()))
    x = random_batch(model.inputs, 3)
    for saved, expected in ((model, mlp()), (trained(model).model, trained(mlp()).model)):
        circlet.save(saved, tmp_path / "saved.tflite")
        (actual,) = run_litert(tmp_path / "saved.tflite", x)
        assert_close(actual, circlet.Session(expected).run(*x)[0])


def test_a_data_file_is_never_replaced(tmp_path):
    model = circlet.load(with_external_weights(tmp_path, ("first.bin", "data.tflite")))
    with pytest.raises(circlet.OutputError, match="would replace the data"):
        circlet.save(model, tmp_path / "data.tflite")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ("first.bin", "../second.bin")}, "outside its folder"),
        ({"offset": 2**40}, "'first.bin' is truncated"),
        ({"length": 4}, "needs 216 bytes"),
        ({"group": 2}, "external file 2, but has 2"),
        ({"id": 7}, "lacks the external buffer of 'c0'"),
        ({"packing": "tiled"}, "packing 'tiled'"),
    ],
)
def test_faults_are_named(options, message, tmp_path):
    with pytest.raises(circlet.ModelError, match=message):
        circlet.load(with_external_weights(tmp_path / "source", **options))


def test_a_missing_file_is_named(tmp_path):
    path = with_external_weights(tmp_path)
    (tmp_path / "second.bin").unlink()
    with pytest.raises(circlet.ModelError, match=r"external buffers are in 'second\.bin', but"):
        circlet.load(path)
