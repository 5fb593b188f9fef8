"""LoRA as a side branch: on language models, and on weights in blocks."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic

import circlet
from circlet.ir.storage import real_values
from support.block_files import ggml_file, litert_file, qdq_layer
from support.branches import IDS, changes_of, stored_bytes, with_random_factors, write_merged
from support.circle_files import edited_file
from support.decoders import reference_logits, write_decoder
from support.net import Net
from support.onert import run_onert
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import assert_close, assert_same_weights, run_litert
from support.signatures import add_features_signature

LAYERS = ("attn.qkv_proj", "attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
MASK = np.ones_like(IDS)
both_kinds = pytest.mark.parametrize("int4", [False, True])


def decoder(folder, int4=False, **settings):
    return write_decoder(folder / f"int4-{int4}.onnx", int4=int4, layers=1, **settings)


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


@both_kinds
def test_lora_covers_the_linear_layers_but_neither_the_embedding_nor_the_output(tmp_path, int4):
    trainer = circlet.Trainer(circlet.load(decoder(tmp_path, int4)), trainable="lora:4", loss="mse")
    suffix = "_Q4" if int4 else ""
    weights = [f"model.layers.0.{layer}.MatMul.weight{suffix}" for layer in LAYERS]
    factors = trainer.get_weights()
    assert set(factors) == {f"{weight}/lora_{part}" for weight in weights for part in "ab"}
    assert factors[f"{weights[0]}/lora_a"].shape == (4, 64)
    assert factors[f"{weights[0]}/lora_b"].shape == (128, 4)


@both_kinds
def test_the_saved_file_computes_the_merged_weights_and_keeps_the_base(tmp_path, int4):
    source, tuned = decoder(tmp_path, int4, external=True), tmp_path / "tuned.onnx"
    trainer = with_random_factors(circlet.load(source))
    circlet.save(trainer.model, tuned)

    twin = write_decoder(tmp_path / "twin.onnx", layers=1)
    expected = reference_logits(write_merged(twin, trainer.get_weights(), tmp_path / "m.onnx"), IDS)
    assert np.abs(expected - reference_logits(source, IDS)).max() > 0.3
    assert_close(reference_logits(tuned, IDS), expected)
    assert_close(trainer.predict(IDS, MASK)[0], expected)
    for model in (trainer.model, circlet.load(tuned)):
        assert_close(circlet.Session(model, threads=1).run(IDS, MASK)[0], expected)

    assert stored_bytes(source).items() <= stored_bytes(tuned).items()
    assert operators(tuned) - operators(source) == {"MatMul": 10, "Add": 5}
    old, new = onnx.load(source).graph, onnx.load(tuned).graph
    assert (new.input, new.output) == (old.input, old.output)


@pytest.mark.parametrize("int4", [pytest.param(False, marks=pytest.mark.slow), True])
def test_training_again_continues_the_branches(tmp_path, int4):
    first, second = tmp_path / "first.onnx", tmp_path / "second.onnx"
    source = decoder(tmp_path, int4)
    settings = {"loss": "mse", "optimizer": circlet.SGD(0.5), "threads": 1}
    unbroken = with_random_factors(circlet.load(source), optimizer=circlet.SGD(0.5))
    circlet.save(unbroken.model, first)
    again = circlet.Trainer(circlet.load(first), trainable="lora:4", **settings)
    targets = normal(2, 7, 96)
    losses = [[each.step([IDS, MASK], targets) for _ in range(3)] for each in (unbroken, again)]
    assert losses[0][2] < 0.99 * losses[0][0]
    assert_close(losses[1], losses[0])

    circlet.save(again.model, second)
    assert operators(second) == operators(first)
    assert stored_bytes(source).items() <= stored_bytes(second).items()
    assert_close(reference_logits(second, IDS), unbroken.predict(IDS, MASK)[0])
    with pytest.raises(circlet.SettingsError, match=r"branch of rank 4 .* use 'lora:4'"):
        circlet.Trainer(circlet.load(second), trainable="lora:8", loss="mse")


@both_kinds
def test_a_checkpoint_holds_only_the_factors_and_fits_only_its_base(tmp_path, int4):
    from safetensors.numpy import load_file

    model, path = circlet.load(decoder(tmp_path, int4)), tmp_path / "state.safetensors"
    trainer = with_random_factors(model)
    trainer.save_checkpoint(path)
    assert all("/lora_" in name for name in load_file(path))
    resumed = with_random_factors(model, seed=1)
    resumed.load_checkpoint(path)
    assert_same_weights(resumed.get_weights(), trainer.get_weights())
    other = with_random_factors(circlet.load(decoder(tmp_path, int4, seed=1)))
    with pytest.raises(circlet.CheckpointError):
        other.load_checkpoint(path)


def test_a_layer_in_blocks_gets_a_branch_whatever_selects_it(tmp_path):
    model = circlet.load(decoder(tmp_path, int4=True))
    trained = circlet.Trainer(model, trainable="all", loss="mse").get_weights()
    kinds = Counter(name.rpartition(".")[2] for name in trained)
    assert kinds == {"weight": 3, "weight_Q4/lora_a": 5, "weight_Q4/lora_b": 5}
    trained = circlet.Trainer(model, trainable="*o_proj*", loss="mse").get_weights()
    assert [values.shape for values in trained.values()] == [(8, 64), (64, 8)]
    with pytest.raises(circlet.SettingsError, match="quantized in blocks"):
        circlet.Trainer(model, trainable="lm_head*", loss="mse")


def test_saving_over_the_source_leaves_its_data_file(tmp_path):
    source = decoder(tmp_path, external=True)
    data = source.with_name(f"{source.name}.data")
    before, trainer = data.read_bytes(), with_random_factors(circlet.load(source, mapped=True))
    circlet.save(trainer.model, source)
    assert data.read_bytes() == before
    assert_close(reference_logits(source, IDS), trainer.predict(IDS, MASK)[0])


def gemm_model(dtype):
    """GPT-2 keeps [in, out] behind a Gemm, and PyTorch's Linear [out, in]. The head is untied."""
    shapes = {"table": (96, 16), "conv": (16, 24), "b": (24,), "linear": (16, 24), "head": (16, 96)}
    weights = {name: (normal(*shape) / 3).astype(dtype) for name, shape in shapes.items()}
    kind = "float16" if dtype == np.float16 else "float"
    text = f"""(int64[2, 7] ids) => ({kind}[2, 7, 96] logits) {{
        x = Gather(table, ids)
        rows = Reshape(x, flat)
        wide = Gemm(rows, conv, b)
        bent = Tanh(wide)
        narrow = Gemm <transB = 1> (bent, linear)
        y = Reshape(narrow, tokens)
        logits = MatMul(y, head)
    }}"""
    return build(text, flat=[14, 16], tokens=[2, 7, 16], **weights)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 3e-3)])
def test_gemm_in_both_layouts_and_both_types(tmp_path, dtype, tolerance):
    source, tuned = write(tmp_path, gemm_model(dtype)), tmp_path / "tuned.onnx"
    trainer = with_random_factors(circlet.load(source))
    assert set(changes_of(trainer.get_weights())) == {"conv", "linear"}
    circlet.save(trainer.model, tuned)
    onnx.checker.check_model(tuned, full_check=True)
    merged = write_merged(source, trainer.get_weights(), tmp_path / "m.onnx", ["linear"])
    assert_close(run_onnxruntime(tuned, IDS)[0], run_onnxruntime(merged, IDS)[0], tolerance)
    assert stored_bytes(source).items() <= stored_bytes(tuned).items()


@pytest.mark.parametrize("is_fused", [False, True])
def test_the_branch_of_a_dynamic_int8_layer_reads_its_unrounded_input(tmp_path, is_fused):
    text = """(int64[1, T] ids) => (float[1, T, 96] logits) {
        x = Gather(table, ids)
        product = MatMul(x, w)
        y = Add(product, b)
        logits = MatMul(y, head)
    }"""
    table, b, head = normal(96, 16), normal(24), normal(24, 96)
    proto = build(text, table=table, w=(16, 24), b=b, head=head)
    proto.graph.node[1].name = "layer"
    source, tuned = tmp_path / "int8.onnx", tmp_path / "tuned.onnx"
    # With all eight bits, the sums of onnxruntime's AVX2 kernel saturate.
    quantize_dynamic(write(tmp_path, proto), source, nodes_to_quantize=["layer"], reduce_range=True)
    if is_fused:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "fused.onnx")
        onnxruntime.InferenceSession(source, options)
        source = tmp_path / "fused.onnx"
    assert operators(source)["DynamicQuantizeMatMul" if is_fused else "MatMulInteger"] == 1
    trainer, ids = with_random_factors(circlet.load(source)), IDS[:1]
    circlet.save(trainer.model, tuned)
    (change,) = changes_of(trainer.get_weights()).values()
    expected = run_onnxruntime(source, ids)[0] + table[ids] @ change.T @ head
    assert_close(run_onnxruntime(tuned, ids)[0], expected)
    assert_close(trainer.predict(ids)[0], expected)
    assert_close(circlet.Session(circlet.load(tuned)).run(ids)[0], expected)
    assert stored_bytes(source).items() <= stored_bytes(tuned).items()


def test_both_sides_of_a_merged_decoder_get_the_branch(tmp_path):
    text = """(int64[1, T] ids, float[1, P, 16] past_key, bool[1] use_cache_branch)
        => (float[1, T, 96] logits, float[1, S, 16] present) {
        x = Gather(table, ids)
        y, present = If (use_cache_branch) <
            then_branch = cached () => (float[1, T, 16] y1, float[1, S, 16] p1) {
                y1 = MatMul(x, copy)
                p1 = Concat <axis = 1> (past_key, y1)
            },
            else_branch = fresh () => (float[1, T, 16] y2, float[1, S, 16] p2) {
                y2 = MatMul(x, w)
                p2 = Identity(y2)
            }>
        logits = MatMul(y, head)
    }"""
    w = normal(16, 16)
    source = write(tmp_path, build(text, table=(96, 16), w=w, copy=w, head=(16, 96)))
    trainer = with_random_factors(circlet.load(source))
    circlet.save(trainer.model, tmp_path / "tuned.onnx")
    table, head = normal(96, 16, seed=1) / 2, normal(16, 96, seed=4) / 2
    expected = table[IDS[:1]] @ (w + changes_of(trainer.get_weights())["w"].T) @ head
    for is_cached in (False, True):
        inputs = IDS[:1], normal(1, 3, 16), np.array([is_cached])
        assert_close(run_onnxruntime(tmp_path / "tuned.onnx", *inputs)[0], expected)
    assert stored_bytes(source).items() <= stored_bytes(tmp_path / "tuned.onnx").items()


def flatbuffer_model():
    net = Net()
    x = net.op("GATHER", net.weight(96, 16), net.integers(1, 7, values=range(96)))
    x = net.dense(x, 24, activation="RELU", keep_num_dims=True)
    x = net.reshape(net.dense(x, 16, bias=False), 1, 7, 16)
    return net.model(net.dense(x, 96, keep_num_dims=True))


@pytest.mark.parametrize("suffix", ["tflite", "circle"])
def test_a_fused_activation_moves_behind_the_sum(tmp_path, suffix):
    source, tuned = tmp_path / f"model.{suffix}", tmp_path / f"tuned.{suffix}"
    circlet.save(flatbuffer_model(), source)
    model, ids = circlet.load(source), IDS.astype(np.int32)
    trainer = with_random_factors(model)
    changes = changes_of(trainer.get_weights())
    table, w1, b1, w2, head, shift = (
        real_values(tensor) + changes.get(name, 0) for name, tensor in model.parameters.items()
    )
    expected = np.maximum(table[ids] @ w1.T + b1, 0) @ w2.T @ head.T + shift
    circlet.save(trainer.model, tuned)
    saved = circlet.load(tuned)
    assert_close(circlet.Session(saved).run(ids)[0], expected)
    if suffix == "tflite":
        assert_close(run_litert(tuned, [ids])[0], expected)
    for name, tensor in model.parameters.items():
        assert saved.parameters[name].data.tobytes() == tensor.data.tobytes()
    again = circlet.Trainer(saved, trainable="lora:4", loss="mse")
    assert_same_weights(again.get_weights(), trainer.get_weights())


def test_a_float_weight_that_another_signature_reads_is_merged(tmp_path):
    path = tmp_path / "model.tflite"
    edited_file(flatbuffer_model(), path, add_features_signature)
    model = circlet.load(path, signature="scores")
    trainer = with_random_factors(model)
    tuned = trainer.model
    assert len(tuned.graph.nodes) == len(model.graph.nodes)
    for name, change in changes_of(trainer.get_weights()).items():
        assert_close(tuned.parameters[name].data, model.parameters[name].data + change)


def block_layer(kind, folder):
    """Its file, its real weights, and how the stock runtime runs such a file."""
    if kind == "ggml":
        path = folder / "model.circle"
        reals = ggml_file(path, 4, units=48, rows=1)
        return path, reals, lambda file, x: run_onert(file, [x], [(1, 48)])
    if kind == "litert":
        path = folder / "model.tflite"
        return path, litert_file(path, rows=1), lambda file, x: run_litert(file, [x], False)
    proto, reals = qdq_layer(rows=1)
    return write(folder, proto), reals, run_onnxruntime


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ggml", "litert", "qdq"])
def test_a_small_change_to_weights_in_blocks_survives_in_each_format(tmp_path, kind):
    source, reals, run_stock = block_layer(kind, tmp_path)
    tuned, x = source.with_stem("tuned"), normal(1, 160)
    trainer = with_random_factors(circlet.load(source))
    trainer.set_weights({name: values / 8 for name, values in trainer.get_weights().items()})
    circlet.save(trainer.model, tuned)
    (change,) = changes_of(trainer.get_weights()).values()
    assert_close(circlet.Session(circlet.load(tuned)).run(x)[0], x @ (reals + change).T)
    # The runtimes round x for the base, alike in both files.
    assert_close(run_stock(tuned, x)[0] - run_stock(source, x)[0], x @ change.T, 1e-3)
    again = circlet.Trainer(circlet.load(tuned), trainable="lora:4", loss="mse")
    assert again.get_weights().keys() == trainer.get_weights().keys()


def test_auto_chooses_among_branches(tmp_path):
    text = """(float[N, 32] x) => (float[N, 4] y) {
        hidden = com.microsoft.MatMulNBits <K = 32, N = 256, block_size = 32> (x, w, scales)
        y = Gemm <transB = 1> (hidden, head, bias)
    }"""
    codes = np.random.default_rng(0).integers(0, 256, (256, 1, 16), np.uint8)
    proto = build(text, w=codes, scales=normal(256, 1) / 20, head=(4, 256), bias=(4,))
    model, x = circlet.load(write(tmp_path, proto)), normal(40, 32)
    chosen = []
    for memory in ("32KB", "1MB"):
        trainer = circlet.Trainer(model, trainable="auto", memory=memory, threads=1)
        trainer.prepare(x, x[:, :4].argmax(1))
        chosen.append(set(trainer.get_weights()))
    assert chosen == [{"head", "bias"}, {"w/lora_a", "w/lora_b", "head", "bias"}]
