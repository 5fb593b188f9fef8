"""Training moves only what it learns: ranges, grids and implied clamps are part of the model."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import circlet
from circlet.analysis.layers import model_of
from circlet.ir import Node, Quantization, Tensor
from circlet.ir.storage import real_values
from support import firmware as c
from support import qdq_models
from support.net import Net, cnn, labelled
from support.onnx_models import build, initializers, normal, run_onnxruntime, write
from support.oracles import Float64Model, assert_close, run_litert
from support.quantized import quantize, random_steps, reals_of, steps_of

TRAINABLE = ["all", "last:1", "bias,last:1@0.5", "lora:3"]
STILL = [circlet.Adam(0), circlet.SGD(1e-12)]
ACTIVATION = "fused_activation_function"


def without_activations(model):
    """As old converters write it: only a range that starts at 0 tells of a ReLU."""
    nodes = [
        replace(node, attrs={**node.attrs, ACTIVATION: "NONE"})
        if ACTIVATION in node.attrs
        else node
        for node in model.graph.nodes
    ]
    return model_of(replace(model.graph, nodes=tuple(nodes)))


def with_weights_as(model, convert):
    matrices = [t for t in model.parameters.values() if t.rank > 1]
    return model_of(model.graph.with_tensors({t: convert(t) for t in matrices}))


def on_loose_grid(tensor):
    """Codes that span less than their type, as after training with fake quantization."""
    centre = tensor.quantization.zero_point[0]
    codes = np.rint((tensor.data - centre) * 0.8) + centre
    return replace(tensor, data=codes.astype(tensor.dtype))


def with_lowest_code(tensor):
    codes = tensor.data.copy()
    codes.flat[0] = -128
    return replace(tensor, data=codes)


def as_hybrid(tensor, reach=127):
    scale = np.abs(tensor.data).max() / reach
    codes = np.rint(tensor.data / scale).astype(np.int8)
    scales = Quantization(np.float32([scale]), np.int64([0]))
    return replace(tensor, dtype=codes.dtype, data=codes, quantization=scales)


def behind_dequantize(model, convert):
    reals = {t: Tensor(f"{t.name}/real", t.shape) for t in model.parameters.values() if t.rank > 1}
    widening = [Node("DEQUANTIZE", (convert(t),), (real,)) for t, real in reals.items()]
    graph = model.graph.with_tensors(reals)
    return model_of(replace(graph, nodes=(*widening, *graph.nodes)))


def as_half(tensor):
    return replace(tensor, dtype=np.dtype(np.float16), data=tensor.data.astype(np.float16))


def dense_classifier():
    net = Net()
    x = net.reshape(net.input(1, 6, 5, 3), 1, 90)
    return net.model(net.op("SOFTMAX", net.dense(net.dense(x, 16, activation="RELU"), 4)))


FORMS = {
    "int8 by channel": lambda: quantize(cnn()),
    "int8": lambda: quantize(cnn(), per_channel=False),
    "int8 with -128": lambda: with_weights_as(quantize(cnn()), with_lowest_code),
    "int8 loose": lambda: with_weights_as(quantize(cnn()), on_loose_grid),
    "uint8": lambda: quantize(cnn(), np.uint8),
    "uint8 loose": lambda: with_weights_as(quantize(cnn(), np.uint8), on_loose_grid),
    "uint8 implied": lambda: without_activations(quantize(cnn(), np.uint8)),
    "hybrid": lambda: with_weights_as(dense_classifier(), as_hybrid),
    "dequantized": lambda: behind_dequantize(cnn(), as_hybrid),
    "float16": lambda: behind_dequantize(cnn(), as_half),
}
NARROW_WEIGHTS = ["hybrid", "dequantized", "float16"]


def saved(model, path):
    circlet.save(model, path)
    return path


def inputs_for(model, samples):
    (tensor,) = model.inputs
    return (
        random_steps([tensor], samples)[0] if tensor.quantization else labelled(model, samples)[0]
    )


def stand_still(model, x, trainable):
    """Trainers that have seen one class only: faint samples, and some far too strong."""
    for optimizer in STILL:
        trainer = circlet.Trainer(model, optimizer=optimizer, trainable=trainable, threads=1)
        for gain in [0.01] * 20 + [10] * 20:
            trainer.step(x * gain, np.zeros(len(x), int))
        yield trainer


@pytest.mark.parametrize("trainable", TRAINABLE)
@pytest.mark.parametrize("form", FORMS)
def test_steps_at_no_rate_leave_what_litert_computes(form, trainable, tmp_path):
    source = saved(FORMS[form](), tmp_path / "a.tflite")
    model = circlet.load(source)
    probes = [inputs_for(model, 32)]
    (expected,) = run_litert(source, probes)
    for trainer in stand_still(model, labelled(model, 2)[0], trainable):
        (outputs,) = run_litert(saved(trainer.model, tmp_path / "b.tflite"), probes)
        assert_close(outputs, expected, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", qdq_models.SCHEMES)
def test_steps_at_no_rate_leave_what_onnxruntime_computes(scheme, tmp_path):
    x, options = qdq_models.samples()[0], qdq_models.SCHEMES[scheme]
    source = qdq_models.quantized(tmp_path, qdq_models.branching_cnn(), x[:16], **options)
    for trainer in stand_still(circlet.load(source), x[:2], "all"):
        (outputs,) = run_onnxruntime(saved(trainer.model, tmp_path / "b.onnx"), x)
        assert_close(outputs, run_onnxruntime(source, x)[0], 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_steps_at_no_rate_leave_a_board_as_it_was(fused, tmp_path):
    model = FORMS["uint8 implied"]()
    library = c.Library(model, tmp_path, optimizer=circlet.SGD(0), fused_update=fused)
    device, loss = library.started(), np.zeros(1, np.float32)
    before = device.tensors()
    for sample in inputs_for(model, 20):
        assert (device.train if fused else device.add_sample)(sample, 0, loss) == c.OK
        assert fused or device.update() == c.OK
    for name, values in device.tensors().items():
        np.testing.assert_array_equal(values, before[name])


def test_a_range_that_stands_for_a_relu_has_the_relus_gradient(isa):
    fused, (x, y) = quantize(cnn()), labelled(cnn(), 64)
    gradients = []
    for model in (fused, without_activations(fused)):
        trainer = circlet.Trainer(model, optimizer=circlet.SGD(0, momentum=0.5))
        trainer.step(x, y)
        gradients.append(trainer.get_optimizer_state()["velocity"])
    for name, expected in gradients[0].items():
        assert_close(gradients[1][name], expected, 1e-2)


def test_real_training_keeps_every_range_before_the_last_layer():
    model = FORMS["uint8 implied"]()
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(0.03))
    x, y = labelled(model, 64)
    losses = trainer.fit(3 * x, y, 10)["loss"]
    assert losses[-1] < losses[0] / 2
    old, new = (
        [repr(n.output.quantization) for n in m.graph.nodes] for m in (model, trainer.model)
    )
    assert new[:-2] == old[:-2]
    assert new[-2] != old[-2]


def regression(activation=None, output=None):
    net = Net()
    model = quantize(net.model(net.dense(net.input(1, 4), 1, activation=activation)))
    scales = output and Quantization(np.float32([output[0]]), np.int64([output[1]]))
    changes = {t: replace(t, quantization=scales) for t in model.outputs if scales}
    return without_activations(model_of(model.graph.with_tensors(changes)))


def fitted(model, x, y, path, **settings):
    """What LiteRT computes after training, and the ends of the output's range."""
    trainer = circlet.Trainer(model, loss="mse", **{"optimizer": circlet.Adam(0.1)} | settings)
    trainer.fit(x, y, 60)
    result = circlet.load(saved(trainer.model, path))
    (steps,) = run_litert(path, [steps_of(x, result.inputs[0])])
    return reals_of(steps, result.outputs[0]), reals_of(np.array([-128, 127]), result.outputs[0])


X = np.random.default_rng(0).uniform(-1.5, 1.5, (256, 4))


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("activation", [None, "RELU"])
def test_an_outputs_range_widens_to_hold_the_targets(activation, fused, isa, tmp_path):
    """Also below 0, since a range may start there only because its samples did."""
    settings = {"fused_update": True, "optimizer": circlet.Adam(3e-3)} if fused else {}
    outputs, ends = fitted(
        regression(activation), X, 10 * X[:, :1], tmp_path / "a.tflite", **settings
    )
    assert np.abs(outputs - 10 * X[:, :1]).mean() < 0.5
    assert 28 < np.ptp(ends) < 45


@pytest.mark.slow
@pytest.mark.parametrize("gain", [0.02, 0.3])
@pytest.mark.parametrize("fused", [False, True])
def test_a_new_heads_range_fits_its_own_outputs(gain, fused, isa, tmp_path):
    model, targets = circlet.replace_head(regression(), 2), gain * X[:, :2]
    settings = {"fused_update": fused, "optimizer": circlet.Adam(1e-4 if fused else 2e-3)}
    outputs, ends = fitted(model, X, targets, tmp_path / "a.tflite", **settings)
    assert np.abs(outputs - targets).mean() < 0.02 * gain
    assert np.ptp(ends) < 4 * np.ptp(targets)


def test_an_outputs_range_never_narrows(tmp_path):
    model = regression()
    outputs, ends = fitted(model, X, 0.1 * X[:, :1], tmp_path / "a.tflite")
    assert np.abs(outputs - 0.1 * X[:, :1]).mean() < 0.02
    assert np.ptp(ends) == pytest.approx(255 * model.outputs[0].quantization.scale[0])


@pytest.mark.parametrize(
    ("output", "low", "high"),
    [((4 / 255, -128), 0, np.inf), ((6 / 255, -128), 0, 6), ((2 / 255, 0), -1, 1)],
)
def test_a_clamp_that_only_the_outputs_range_implies_stays(output, low, high, tmp_path):
    targets = np.clip(6 * X[:, :1], low, high)
    outputs, ends = fitted(regression(output=output), X, targets, tmp_path / "a.tflite")
    assert np.abs(outputs - targets).mean() < 0.15
    assert ends[0] == pytest.approx(low, abs=0.01)
    assert np.isinf(high) or ends[1] == pytest.approx(high, abs=0.01)


@pytest.mark.parametrize(
    "form", ["int8 by channel", "int8 loose", "uint8", "uint8 loose", "hybrid"]
)
def test_a_weight_keeps_its_grid_until_it_outgrows_it(form, tmp_path):
    model = FORMS[form]()
    name, old = next(iter(model.parameters.items()))
    values, step = real_values(old).copy(), old.quantization.scale[0]
    first = np.unravel_index(np.abs(values[0]).argmin(), old.shape)

    def after_moving_by(distance):
        moved = values.copy()
        moved[first] += distance
        path = saved(model.with_weights({old: moved}), tmp_path / "a.tflite")
        return moved, circlet.load(path).parameters[name]

    _, near = after_moving_by(2.2 * step)
    assert repr(near.quantization) == repr(old.quantization)
    assert (near.data.astype(int) - old.data).tolist() == (2 * (near.data != old.data)).tolist()
    assert np.count_nonzero(near.data != old.data) == 1
    moved, far = after_moving_by(500 * step)
    assert np.abs(real_values(far) - moved).max() <= 0.51 * far.quantization.scale.max()


def test_weights_of_seven_bits_stay_within_seven(tmp_path):
    model = with_weights_as(dense_classifier(), lambda tensor: as_hybrid(tensor, 64))
    grown = {t: 3 * real_values(t) for t in model.parameters.values()}
    result = circlet.load(saved(model.with_weights(grown), tmp_path / "a.tflite"))
    assert [np.abs(t.data).max() for t in result.parameters.values() if t.rank > 1] == [64, 64]


@pytest.mark.parametrize("trainable", TRAINABLE)
@pytest.mark.parametrize("form", NARROW_WEIGHTS)
def test_a_float_model_trains_on_its_weights_as_they_will_be_saved(form, trainable, isa, tmp_path):
    model = FORMS[form]()
    (x, y), rate = labelled(model, 32), 1e-5 if form == "float16" else 1e-3
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(rate), trainable=trainable)
    before = trainer.evaluate(x, y)["loss"]
    trainer.fit(x, y, 20)
    after = trainer.evaluate(x, y)["loss"]
    result = circlet.load(saved(trainer.model, tmp_path / "a.tflite"))
    probabilities = Float64Model(result).run([x])[0]
    in_file = -np.log(probabilities[np.arange(len(y)), y]).mean()
    assert after < before
    assert abs(in_file - after) < 0.02 * (before - after)
    assert_close(circlet.Session(trainer.model).run(x)[0], probabilities, 1e-6)


@pytest.mark.parametrize("kind", ["float16", "int8"])
def test_so_does_an_onnx_model_whose_weights_are_transposed(kind, tmp_path):
    weights = normal(16, 4) / 4
    scales = np.abs(weights).max(0) / 127
    widening, stored = {
        "float16": ("Cast<to=1>(w)", {"w": weights.astype(np.float16)}),
        "int8": (
            "DequantizeLinear<axis=1>(w, s)",
            {"w": np.rint(weights / scales).astype(np.int8), "s": scales},
        ),
    }[kind]
    text = f"(float[N,16] x) => (float[N,4] y) {{ r = {widening}  y = MatMul(x, r) }}"
    model = circlet.load(write(tmp_path, build(text, **stored)))
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(1e-3), loss="mse")
    x = normal(32, 16)
    trainer.fit(x, normal(32, 4), 5)
    path = saved(trainer.model, tmp_path / "b.onnx")
    assert (initializers(onnx.load(path))["w"] != stored["w"]).any()
    assert_close(trainer.predict(x)[0], run_onnxruntime(path, x)[0], 1e-6)
