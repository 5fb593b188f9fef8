"""A few kilobytes can stand for any amount of work. Each kind is refused before the work begins."""

import json
import os
import zipfile

import numpy as np
import onnx
import pytest
from fuzzing.container_damage import zipped
from fuzzing.models import graph_seeds

import circlet
from circlet.formats import task_bundle
from circlet.formats.cards import metadata_tables
from circlet.formats.circle import encode
from circlet.support import limits
from support import block_files, signatures, tflite_flow
from support.circle_files import edited_file
from support.net import mlp
from support.onnx_models import build, classifier, normal, run_onnxruntime, write
from support.oracles import assert_close


def nested_loops(depth, steps):
    body = "r0 = MatMul(h0, w)"
    for n in range(1, depth + 1):
        body = f"""r{n} = Loop(steps, yes, h{n}) <body = b{n}
            (int64 i{n}, bool g{n}, float[1, 4] h{n - 1}) => (bool o{n}, float[1, 4] r{n - 1}) {{
                o{n} = Identity(g{n}) {body}
            }}>"""
    text = f"(float[1, 4] h{depth}) => (float[1, 4] r{depth}) {{ {body} }}"
    return build(text, w=(4, 4), steps=np.int64(steps), yes=np.array(True))


@pytest.mark.parametrize(
    ("depth", "steps", "limit"), [(2, 10**6, "100,000,000"), (3, 2000, "100,000,000"), (25, 1, "6")]
)
def test_loops_within_each_other(depth, steps, limit, tmp_path):
    path = write(tmp_path, nested_loops(depth, steps))
    with pytest.raises(circlet.UnsupportedError, match=f"each other, above the limit of {limit}"):
        circlet.Session(circlet.load(path))


def test_loops_as_deep_as_allowed_run(tmp_path):
    proto, x = nested_loops(limits.MAX_LOOP_DEPTH, 1), normal(1, 4)
    session = circlet.Session(circlet.load(write(tmp_path, proto)))
    assert_close(session.run(x)[0], run_onnxruntime(proto, x)[0])


def doubling_functions(folder):
    header = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
    bodies = ["c = Relu(a)", *(f"b = local.F{n}(a) c = local.F{n}(b)" for n in range(40))]
    functions = "\n".join(f"{header} F{n} (a) => (c) {{ {x} }}" for n, x in enumerate(bodies))
    return write(folder, build(f"(float[1] x) => (float[1] y) {{ y = local.F40(x) }} {functions}"))


def doubling_composites(folder):
    def edit(root):
        callers = [signatures.caller(root, n, n) for n in range(1, 41)]
        root.subgraphs = [*callers, *root.subgraphs]

    return edited_file(mlp(outputs=6), folder / "model.tflite", edit)


def doubling_branches(folder):
    f = tflite_flow.FlowFile()
    for number in range(1, 16):
        graph = f.subgraph()
        x, holds = graph.inputs = [f.tensor([1, 3]), f.tensor([1], "BOOL")]
        for _ in range(3 * (number < 15)):
            sides, y = {"thenSubgraphIndex": number, "elseSubgraphIndex": number}, f.tensor([1, 3])
            f.call("IF", [holds, x, holds], [y], "IfOptions", **sides)
            x = y
        graph.outputs = [x]
    return f.write(folder / "model.tflite")


@pytest.mark.parametrize("make", [doubling_functions, doubling_composites, doubling_branches])
def test_calls_are_counted_before_they_are_inlined(make, tmp_path):
    with pytest.raises(circlet.UnsupportedError, match="once it is inlined, above the limit"):
        circlet.load(make(tmp_path))


def test_the_rank_of_lora(tmp_path):
    model = circlet.load(write(tmp_path, block_files.NBits(4, 32).model(1)))
    weights = circlet.Trainer(model, loss="mse", trainable="lora:1024").get_weights()
    assert weights["w/lora_a"].shape == (1024, 32)
    with pytest.raises(circlet.SettingsError, match="at most 1024"):
        circlet.Trainer(model, loss="mse", trainable="lora:1025")


def test_configurations_and_cards_are_not_parsed_past_their_limit(tmp_path, monkeypatch):
    configuration = graph_seeds.genai_folder(tmp_path)
    model = circlet.load(tmp_path)
    os.truncate(configuration, limits.MAX_JSON_BYTES + 1)
    for use in (
        lambda: circlet.load(tmp_path),
        lambda: circlet.save(model, tmp_path / "new" / "model.onnx"),
        lambda: circlet.configure(mlp(), configuration),
    ):
        with pytest.raises(circlet.UnsupportedError, match=r"genai_config.json has 16.0 MiB"):
            use()
    monkeypatch.setattr(limits, "MAX_JSON_BYTES", 20)
    proto = classifier()
    onnx.helper.set_model_props(proto, {"circlet_card": json.dumps([0] * 20)})
    with pytest.raises(circlet.UnsupportedError, match=r"the card of .* above the limit"):
        circlet.load(write(tmp_path, proto))


def test_the_values_of_model_metadata():
    def with_maxima(count):
        return metadata_tables.pack({"subgraphs": [{"inputs": [{"stats": {"max": [1] * count}}]}]})

    (graph,) = metadata_tables.unpack(with_maxima(9000))["subgraphs"]
    assert graph["inputs"][0]["stats"]["max"] == [1] * 9000
    with pytest.raises(circlet.ModelError, match="more than 10,000 values"):
        metadata_tables.unpack(with_maxima(10_000))


def test_what_a_bundle_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr(task_bundle, "ALWAYS_UNPACKED", 1 << 10)
    members, path = {"a.tflite": encode(mlp(), "tflite"), "b": bytes(1 << 20)}, tmp_path / "a.task"
    path.write_bytes(zipped(members, zipfile.ZIP_STORED))
    assert circlet.load(path).source.bundle
    path.write_bytes(zipped(members))
    with pytest.raises(circlet.UnsupportedError, match=r"unpacks to 1.0 MiB, above the limit"):
        circlet.load(path)


def test_the_images_in_a_dump(tmp_path):
    trainer, path = circlet.Trainer(mlp()), tmp_path / "dump"
    trainer.save_checkpoint(path, "device")
    image = path.read_bytes()
    path.write_bytes(image * 64)
    trainer.load_checkpoint(path)
    path.write_bytes(image * 65)
    with pytest.raises(circlet.CheckpointError, match="over 64 device checkpoints"):
        trainer.load_checkpoint(path)
