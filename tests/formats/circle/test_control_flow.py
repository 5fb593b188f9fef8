"""WHILE and IF, against LiteRT."""

import numpy as np
import pytest

import circlet
from circlet.ir.loop import is_loop
from circlet.ir.storage import real_values
from support.oracles import assert_close, litert, run_litert
from support.tflite_flow import CLASSES, FEATURES, branching, operators_of, recurrent


def draw(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def run(model, x):
    return circlet.Session(model, threads=1).run(x)[0]


def stock(path, x):
    return run_litert(path, [x], reference=False)[0]


def stock_at_once(path, x):
    runtime = litert(path)
    index = runtime.get_input_details()[0]["index"]
    runtime.resize_tensor_input(index, x.shape, strict=True)
    runtime.allocate_tensors()
    runtime.set_tensor(index, x)
    runtime.invoke()
    return runtime.get_tensor(runtime.get_output_details()[0]["index"])


def trained(model, x, steps=1, rate=1.0):
    """Towards zeros."""
    options = {"optimizer": circlet.SGD(rate), "batch_size": len(x), "threads": 1}
    trainer = circlet.Trainer(model, loss="mse", **options)
    for _ in range(steps):
        trainer.step(x, np.zeros((len(x), CLASSES), np.float32))
    return trainer.model


def saved(model, path):
    circlet.save(model, path)
    return path


def assert_gradients_match_litert(model, x, path):
    after, rng = trained(model, x), np.random.default_rng(2)
    for name, weight in model.parameters.items():
        values = real_values(weight)
        direction = rng.choice(np.float32([-1, 1]), values.shape)
        losses = [
            np.mean(stock(saved(model.with_weights({weight: moved}), path), x).astype(float) ** 2)
            for moved in (values + direction / 512, values - direction / 512)
        ]
        slope = np.sum((values - real_values(after.parameters[name])) * direction)
        assert slope == pytest.approx((losses[0] - losses[1]) * 256, abs=1e-3)


@pytest.mark.parametrize("how", ["splice", "update", "lists"])
def test_reads_and_writes_at_the_counter_become_a_sequence_and_a_stack(how, tmp_path):
    model, x = circlet.load(recurrent(tmp_path / "a.tflite", how)), draw(3, 5, FEATURES)
    (loop,) = filter(is_loop, model.graph.nodes)
    assert (loop.attrs["carries"], loop.attrs["sequences"], len(loop.outputs)) == (1, 1, 2)
    assert len(model.parameters) == 6
    # LiteRT has no tensor lists.
    assert_close(run(model, x), stock(recurrent(tmp_path / "b.tflite"), x))


def test_weights_in_a_body_train_and_are_saved_in_place(tmp_path):
    source = recurrent(tmp_path / "a.tflite")
    model, x = circlet.load(source), draw(3, 5, FEATURES)
    assert_gradients_match_litert(model, x, tmp_path / "b.tflite")
    after = trained(model, x)
    path = saved(after, tmp_path / "b.tflite")
    assert path.stat().st_size == source.stat().st_size
    assert_close(stock(path, x), run(after, x))


@pytest.mark.slow
def test_a_change_of_format_keeps_the_files_own_loop(tmp_path):
    source, x = recurrent(tmp_path / "a.tflite"), draw(3, 5, FEATURES)
    after = trained(circlet.load(source), x)
    back = saved(circlet.load(saved(after, tmp_path / "b.circle")), tmp_path / "b.tflite")
    assert operators_of(back) == operators_of(source)
    assert_close(stock(back, x), run(after, x))


@pytest.mark.parametrize("how", ["lists", pytest.param("splice", marks=pytest.mark.slow)])
def test_a_rewritten_model_keeps_a_loop_and_its_open_batch(how, tmp_path):
    model = circlet.load(recurrent(tmp_path / "a.tflite", how, steps=40, open_axes=[0]))
    x = draw(3, 40, FEATURES)
    after = circlet.replace_head(model, 7)
    after = after.with_weights({w: draw(*w.shape) / 3 for w in after.parameters.values()})
    path = saved(after, tmp_path / "b.tflite")
    assert "WHILE" in operators_of(path)[0]
    assert sum(map(len, operators_of(path))) < 40
    assert_close(stock_at_once(path, x), run(after, x))
    assert list(circlet.load(path).parameters) == list(after.parameters)


@pytest.mark.slow
def test_optimizing_and_quantizing_keep_the_loop(tmp_path):
    source, x = recurrent(tmp_path / "a.tflite"), draw(16, 5, FEATURES)
    model, expected = circlet.load(source), stock(source, x)
    assert_close(stock(saved(circlet.optimize(model), tmp_path / "b.tflite"), x), expected)
    path = saved(circlet.quantize(model, x, float_io=True), tmp_path / "c.tflite")
    assert "WHILE" in operators_of(path)[0]
    assert_close(stock(path, x), expected, tolerance=0.03)


@pytest.mark.slow
def test_the_count_follows_an_open_length(tmp_path):
    source = recurrent(tmp_path / "a.tflite", steps=1, open_axes=[0, 1])
    after = trained(circlet.load(source), draw(3, 6, FEATURES))
    path = saved(after, tmp_path / "b.tflite")
    for x in (draw(2, 1, FEATURES), draw(2, 9, FEATURES)):
        assert_close(run(after, x), stock_at_once(path, x))
    fixed = circlet.with_input_shapes(after, {after.inputs[0].name: (1, 9, FEATURES)})
    assert_close(stock(saved(fixed, tmp_path / "c.tflite"), x), stock_at_once(path, x))
    with pytest.raises(circlet.UnsupportedError, match="depend on the unknown sizes"):
        saved(circlet.replace_head(after, 7), tmp_path / "d.tflite")


@pytest.mark.slow
def test_a_long_loop_is_no_larger_than_a_short_one(tmp_path):
    short, long = (recurrent(tmp_path / f"{n}.tflite", "update", n) for n in (5, 5000))
    model, x = circlet.load(long), draw(1, 5000, FEATURES)
    assert len(model.graph.nodes) == len(circlet.load(short).graph.nodes)
    assert_close(run(model, x), stock(long, x))


@pytest.mark.slow
def test_a_body_in_int8_rounds_as_litert_does_and_trains(tmp_path):
    source, x = recurrent(tmp_path / "a.tflite", int8=True), draw(8, 5, FEATURES)
    model = circlet.load(source)
    assert_close(run(model, x), run_litert(source, [x])[0])
    after = trained(model, x, steps=20, rate=0.2)
    path = saved(after, tmp_path / "b.tflite")
    back = circlet.load(path)
    for name, weight in model.parameters.items():
        assert not np.array_equal(real_values(weight), real_values(back.parameters[name]))
    assert operators_of(path) == operators_of(source)
    assert_close(run(after, x), run_litert(path, [x])[0])
    assert np.mean(stock(path, x) ** 2) < np.mean(stock(source, x) ** 2) / 2


def test_a_count_that_depends_on_the_data_is_refused_and_saved_unchanged(tmp_path):
    source = recurrent(tmp_path / "a.tflite", until_large=True)
    model = circlet.load(source)
    assert saved(model, tmp_path / "b.tflite").read_bytes() == source.read_bytes()
    assert operators_of(saved(model, tmp_path / "b.circle")) == operators_of(source)
    with pytest.raises(circlet.UnsupportedError, match="number of steps depends on the data"):
        run(model, draw(1, 5, FEATURES))


def test_the_side_that_is_not_taken_leaks_no_nan(tmp_path):
    source, x = branching(tmp_path / "a.tflite"), draw(6, FEATURES)
    assert set(np.sign(x[:, 0])) == {-1, 1}
    model = circlet.load(source)
    assert len(model.parameters) == 6
    assert_close(run(model, x), stock(source, x))
    assert_gradients_match_litert(model, x, tmp_path / "b.tflite")
    assert operators_of(tmp_path / "b.tflite") == operators_of(source)


@pytest.mark.slow
@pytest.mark.parametrize("fixed", [None, True, False])
def test_a_rewritten_branch_gives_the_same(fixed, tmp_path):
    source, x = branching(tmp_path / "a.tflite", fixed), draw(6, FEATURES)
    x = np.abs(x) if fixed else x
    model = circlet.load(source)
    assert len(model.parameters) == (6 if fixed is None else 4)
    assert_close(stock(saved(circlet.optimize(model), tmp_path / "b.tflite"), x), stock(source, x))
