"""Side branches as an .onnx_adapter and for PEFT, and the files that go along with a model."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import load_file

import circlet
from circlet.formats import check_savable
from circlet.tools.tuning import Observer
from support.branches import IDS, changes_of, with_random_factors
from support.command import run
from support.decoders import reference_logits, write_decoder
from support.encoders import write_encoder
from support.net import mlp
from support.onnx_models import build, write
from support.oracles import assert_close
from support.tokenizers import VOCABULARY, write_tokenizer

PEFT = "adapter_model.safetensors"


def deployed(folder, family="llama", **settings):
    path = write_decoder(folder / "model.onnx", layers=1, external=True, **settings)
    write_tokenizer(folder)
    configuration = {"model": {"type": family, "decoder": {"filename": "model.onnx"}}}
    (folder / "genai_config.json").write_text(json.dumps(configuration))
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def named_file(folder):
    return json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]["filename"]


def logits_with(base, adapter):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session, running = onnxruntime.InferenceSession(base, options), onnxruntime.RunOptions()
    loaded = onnxruntime.LoraAdapter()
    loaded.Load(str(adapter))
    running.add_active_adapter(loaded)
    feeds = {value.name: np.zeros((2, 2, 0, 16), np.float32) for value in session.get_inputs()}
    feeds |= {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}
    return session.run(["logits"], feeds, running)[0]


def test_the_tokenizer_and_the_configuration_go_along(tmp_path):
    source, output = deployed(tmp_path / "source"), tmp_path / "new" / "tuned" / "chat.onnx"
    model = with_random_factors(circlet.load(source)).model
    check_savable(model, output)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    circlet.save(model, output)
    old, new = contents(source.parent), contents(output.parent)
    for name in old.keys() - {"model.onnx", "model.onnx.data", "genai_config.json"}:
        assert new[name] == old[name]
    assert "tokenizer.json" in new
    assert named_file(output.parent) == "chat.onnx"
    circlet.save(model, output)
    assert contents(output.parent) == new


def test_they_come_from_the_folder_above_too(tmp_path):
    source = write_decoder(tmp_path / "hub" / "onnx" / "model.onnx", layers=1)
    write_tokenizer(tmp_path / "hub")
    (tmp_path / "hub" / "config.json").write_text('{"model_type": "llama"}')
    circlet.save(circlet.load(source), tmp_path / "tuned" / "model.onnx")
    assert contents(tmp_path / "hub").items() < contents(tmp_path / "tuned").items()
    circlet.save(circlet.load(source), source.with_name("copy.onnx"))
    assert contents(source.parent).keys() == {"model.onnx", "copy.onnx"}


@pytest.mark.parametrize("attempt", [check_savable, circlet.save])
@pytest.mark.parametrize("name", ["tuned.onnx", "tuned.onnx_adapter"])
def test_saving_where_the_runtime_would_go_on_loading_the_source_is_refused(
    tmp_path, name, attempt
):
    model = with_random_factors(circlet.load(deployed(tmp_path))).model
    before = contents(tmp_path)
    with pytest.raises(circlet.OutputError, match=r"genai_config\.json describes another model"):
        attempt(model, tmp_path / name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("below", ["", "onnx"])
def test_new_classes_never_lie_under_the_configuration_of_the_old(tmp_path, below):
    (tmp_path / below).mkdir(exist_ok=True)
    source = write_encoder(tmp_path / below)
    write_tokenizer(tmp_path, framed=True)
    (tmp_path / "config.json").write_text('{"model_type": "bert", "id2label": {"0": "old"}}')
    model = circlet.add_head(circlet.load(source), 2)
    with pytest.raises(circlet.OutputError, match=r"config\.json describes another model"):
        circlet.save(model, source.with_name("tuned.onnx"))
    circlet.save(model, source)
    stated = json.loads(source.with_name("config.json").read_text())
    assert stated["id2label"] == {"0": "0", "1": "1"}


@pytest.mark.parametrize("name", ["tokenizer.json", "genai_config.json", "merges.txt"])
@pytest.mark.parametrize("attempt", [check_savable, circlet.save])
def test_the_files_of_another_model_are_never_replaced_or_adopted(tmp_path, name, attempt):
    model, folder = circlet.load(deployed(tmp_path / "source")), tmp_path / "other"
    folder.mkdir()
    (folder / name).write_text('{"model": {}}')
    with pytest.raises(circlet.OutputError, match=f"{name} belongs to another model"):
        attempt(model, folder / "model.onnx")
    assert contents(folder) == {name: b'{"model": {}}'}


def test_a_folder_that_cannot_be_made_is_refused_early(tmp_path):
    source = deployed(tmp_path)
    with pytest.raises(circlet.OutputError, match="cannot write"):
        check_savable(circlet.load(source), source / "tuned" / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("int4", [False, True])
def test_adapters_of_two_ranks_share_a_base_in_onnxruntime(tmp_path, int4):
    source, folder = deployed(tmp_path / "source", int4=int4), tmp_path / "adapters"
    for rank in (2, 4):
        model = with_random_factors(circlet.load(source), f"lora:{rank}", seed=rank).model
        circlet.save(model, tmp_path / str(rank) / "model.onnx")
        saved = model if rank == 2 else circlet.load(tmp_path / str(rank) / "model.onnx")
        circlet.save(saved, folder / f"{rank}.onnx_adapter")
    for rank in (2, 4):
        logits = logits_with(folder / "base.onnx", folder / f"{rank}.onnx_adapter")
        assert_close(logits, reference_logits(tmp_path / str(rank) / "model.onnx", IDS))
    assert_close(reference_logits(folder / "base.onnx", IDS), reference_logits(source, IDS))
    assert named_file(folder) == "base.onnx"

    other = with_random_factors(circlet.load(deployed(tmp_path / "other", int4=int4, seed=1))).model
    before = contents(folder)
    with pytest.raises(circlet.OutputError, match=r"base\.onnx is another model"):
        circlet.save(other, folder / "other.onnx_adapter")
    assert contents(folder) == before


def test_an_adapter_loads_with_its_base_and_the_base_as_the_original(tmp_path):
    source, adapter = deployed(tmp_path / "source", int4=True), tmp_path / "new" / "a.onnx_adapter"
    model, base = with_random_factors(circlet.load(source)).model, adapter.with_name("base.onnx")
    circlet.save(model, adapter)
    circlet.save(circlet.load(adapter), tmp_path / "joined.onnx")
    assert_close(reference_logits(tmp_path / "joined.onnx", IDS), logits_with(base, adapter))
    circlet.save(circlet.load(base), tmp_path / "plain" / "model.onnx")
    assert onnx.load(tmp_path / "plain" / "model.onnx").graph.node == onnx.load(source).graph.node
    circlet.save(with_random_factors(circlet.load(base)).model, base.with_name("b.onnx_adapter"))
    assert base.with_name("b.onnx_adapter").read_bytes() == adapter.read_bytes()

    other = with_random_factors(circlet.load(deployed(tmp_path / "other", int4=True, seed=1))).model
    circlet.save(other, stranger := tmp_path / "strange" / "a.onnx_adapter")
    content = adapter.read_bytes()
    for damaged, reason in ((stranger.read_bytes(), "not the base"), (content[:900], "damaged")):
        adapter.write_bytes(damaged)
        with pytest.raises(circlet.ModelError, match=reason):
            circlet.load(adapter)


def peft_changes(folder):
    arrays, configuration = load_file(folder / PEFT), (folder / "adapter_config.json").read_text()
    stated = json.loads(configuration)
    assert (stated["peft_type"], stated["r"], stated["lora_alpha"]) == ("LORA", 4, 4)
    assert len(arrays) == 2 * len(stated["target_modules"])
    key = "base_model.model.{}.lora_{}.weight".format
    return {
        name: arrays[key(name, "B")] @ arrays[key(name, "A")] for name in stated["target_modules"]
    }


@pytest.mark.parametrize("int4", [False, True])
def test_peft_gets_queries_keys_and_values_apart(tmp_path, int4):
    trainer = with_random_factors(circlet.load(deployed(tmp_path / "source", int4=int4)))
    circlet.save(trainer.model, tmp_path / "tuned" / "model.onnx")
    circlet.save(circlet.load(tmp_path / "tuned" / "model.onnx"), tmp_path / "peft" / PEFT)
    own = {name.split(".")[4]: change for name, change in changes_of(trainer.get_weights()).items()}
    q, k, v = np.split(own["qkv_proj"], [64, 96])
    attention = {"q_proj": q, "k_proj": k, "v_proj": v, "o_proj": own["o_proj"]}
    expected = {f"self_attn.{name}": change for name, change in attention.items()}
    expected |= {f"mlp.{name}": own[name] for name in ("gate_proj", "up_proj", "down_proj")}
    found = peft_changes(tmp_path / "peft")
    assert found.keys() == {f"model.layers.0.{name}" for name in expected}
    for name, change in expected.items():
        assert_close(found[f"model.layers.0.{name}"], change)


def exported(folder, weight="val_1", node="", scopes=None):
    text = """(int64[N, T] ids) => (float[N, T, 96] logits) {
        x = Gather(table, ids)
        y = MatMul(x, w)
        logits = MatMul(y, head)
    }"""
    proto = build(text, table=(96, 16), w=(16, 24), head=(24, 96))
    product = proto.graph.node[1]
    product.name, product.input[1], proto.graph.initializer[1].name = node, weight, weight
    if scopes:
        product.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
    return with_random_factors(circlet.load(write(folder, proto))).model


@pytest.mark.parametrize(
    "names",
    [
        {"weight": "transformer.h.0.mlp.1.weight"},
        {"weight": "wrapped.transformer.h.0.mlp.1.weight"},
        {"weight": "onnx::MatMul_7", "node": "/transformer/h.0/mlp/mlp.1/MatMul"},
        {"node": "node_linear", "scopes": ["", "transformer", "transformer.h.0.mlp.1", "linear"]},
    ],
)
def test_peft_gets_the_modules_of_pytorchs_exports(tmp_path, names):
    circlet.save(exported(tmp_path, **names), tmp_path / PEFT)
    assert list(peft_changes(tmp_path)) == ["transformer.h.0.mlp.1"]


def test_peft_is_refused_where_it_would_give_another_model(tmp_path):
    def refused(model, reason):
        with pytest.raises(circlet.UnsupportedError, match=reason):
            circlet.save(model, tmp_path / "peft" / PEFT)
        assert not (tmp_path / "peft").exists()

    refused(exported(tmp_path), "named after a module")
    refused(with_random_factors(mlp(), "lora:1").model, "not loaded from an ONNX file")
    refused(with_random_factors(circlet.load(deployed(tmp_path / "phi", "phi3"))).model, "'phi3'")
    llama = circlet.load(deployed(tmp_path / "llama"))
    refused(llama, "no side branches")
    with_gains = with_random_factors(llama, "lora:4,*layernorm.weight").model
    circlet.save(with_gains, tmp_path / "gains" / "model.onnx")
    for model in (with_gains, circlet.load(tmp_path / "gains" / "model.onnx")):
        refused(model, "other weights")


def write_sentences(folder):
    lines = [json.dumps({"text": f"the {n} cats sat on the mat"}) for n in range(20)]
    (folder / "data.jsonl").write_text("\n".join(lines))
    return folder / "data.jsonl"


@pytest.mark.slow
def test_the_command_trains_into_each_form_and_resumes(tmp_path):
    source = deployed(tmp_path / "source", int4=True, vocabulary=VOCABULARY)
    flags = ["--trainable", "lora:4", "--loss", "next_token", "--lr", 0.01, "--threads", 1]
    command = ["train", source, write_sentences(tmp_path), *flags, "--checkpoint", tmp_path / "run"]
    tuned, adapter = tmp_path / "tuned" / "model.onnx", tmp_path / "adapters" / "a.onnx_adapter"
    run(*command, "--epochs", 2, "-o", tuned, "--log", tuned.with_name("log.jsonl"))
    assert {"tokenizer.json", "genai_config.json", "log.jsonl"} < contents(tuned.parent).keys()
    assert "already finished" in run(*command, "--epochs", 2, "-o", adapter).stderr
    expected = reference_logits(tuned, IDS)
    assert np.abs(expected - reference_logits(source, IDS)).max() > 0.1
    assert_close(logits_with(adapter.with_name("base.onnx"), adapter), expected)
    converted = run("convert", tuned, "-o", adapter.with_name("b.onnx_adapter"))
    assert f"its base {adapter.with_name('base.onnx')}" in converted.stdout
    assert adapter.with_name("b.onnx_adapter").read_bytes() == adapter.read_bytes()
    assert "Resuming" in run(*command, "--epochs", 3, "-o", tmp_path / "peft" / PEFT).stderr
    assert len(peft_changes(tmp_path / "peft")) == 7


@pytest.mark.parametrize(
    ("name", "trainable", "reason"),
    [
        ("a.onnx_adapter", "lora:4,*layernorm.weight", "would train too"),
        (PEFT, "all", "no side branches"),
        ("model.onnx", "lora:4", "tokenizer.json belongs to another model"),
    ],
)
def test_an_output_that_cannot_be_written_stops_a_run_before_it_starts(
    tmp_path, name, trainable, reason
):
    class Unstarted(Observer):
        def on_start(self, *arguments):
            raise AssertionError("it began to train")

    source = write_decoder(tmp_path / "source" / "model.onnx", layers=1, vocabulary=VOCABULARY)
    write_tokenizer(tmp_path / "words")
    write_tokenizer(tmp_path / "out", VOCABULARY + 1)
    if name != "model.onnx":
        shutil.rmtree(tmp_path / "out")
    settings = {"tokenizer": tmp_path / "words" / "tokenizer.json", "callbacks": [Unstarted()]}
    with pytest.raises(circlet.CircletError, match=reason):
        circlet.finetune(
            source,
            write_sentences(tmp_path),
            output=tmp_path / "out" / name,
            trainable=trainable,
            loss="next_token",
            **settings,
        )


def test_an_encoders_configuration_gets_its_new_classes(tmp_path):
    source = write_encoder(tmp_path)
    write_tokenizer(tmp_path, framed=True)
    (tmp_path / "config.json").write_text('{"model_type": "bert", "id2label": {"0": "old"}}')
    model = circlet.add_head(circlet.load(source), 2)
    for names in (("no", "yes"), ("cat", "dog")):
        named = replace(model, card=model.card.with_class_names(names))
        circlet.save(named, tmp_path / "tuned" / "model.onnx")
        stated = json.loads((tmp_path / "tuned" / "config.json").read_text())
        assert stated["id2label"] == {"0": names[0], "1": names[1]}
        assert stated["model_type"] == "bert"
