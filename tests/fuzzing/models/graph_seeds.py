"""Seeds with subgraphs, state, tails, blocks of weights, and weights in files of their own."""

import itertools
import json
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto

import circlet
from fuzzing.container_damage import zipped
from fuzzing.models import folders, seeds
from support import (
    block_files,
    decoder_cases,
    detectors,
    fused_cases,
    integer_forms,
    onnx_branches,
    onnx_cases,
    onnx_loops,
    onnx_tails,
    qdq_models,
    streaming,
    tflite_flow,
)
from support.branches import with_random_factors
from support.cases import CASES
from support.cases.int8 import INT8_CASES
from support.decoders import write_decoder
from support.external_buffers import with_external_weights
from support.int8_lstm import int8_lstm_file
from support.net import cnn, mlp
from support.onnx_models import build, classifier
from support.quantized import quantize
from support.signatures import add_features_signature
from support.tokenizers import VOCABULARY, write_tokenizer

SMALL_DECODER = {"layers": 1, "heads": 2, "kv_heads": 1, "mlp": 32, "positions": 16}


def _written(write, suffix="tflite", /, *arguments, **options):
    def seed(folder):
        write(path := folder / f"seed.{suffix}", *arguments, **options)
        return path.read_bytes()

    return seed


def _proto(make, /, *arguments, **options):
    return lambda folder: make(*arguments, **options).SerializeToString()


def _cases(*parts):
    chosen = [case for case in CASES if any(part in case.op for part in parts)]
    return [partial(seeds.saved, case.model, "tflite") for case in chosen]


def tflite_flow_models():
    forms = itertools.product(("splice", "update", "lists"), ((), (0,), (0, 1)))
    loops = [{"how": how, "open_axes": axes} for how, axes in forms] + [{"int8": True}]
    edits = (seeds.with_composites, add_features_signature)
    return [
        *(_written(tflite_flow.recurrent, **form) for form in loops),
        *(_written(tflite_flow.branching, fixed=fixed) for fixed in (None, None, True)),
        *(partial(seeds.edited, edit, "tflite") for edit in edits),
    ]


def stateful_models():
    forms = [{}, {"coupled": True, "width": 6}, {"peepholes": True, "norm": True}]
    files = [
        _written(streaming.weights_in_variables),
        _written(streaming.int8_weight_in_a_variable),
        _written(streaming.recurrent_cell),
        _written(streaming.int8_delay_line),
        _written(streaming.int8_delay_line, ends_in_uint8=True),
        *(_written(int8_lstm_file, **form) for form in forms),
    ]
    return 4 * files + _cases("LSTM", "RNN", "GRU", "SVDF")


def _with_functions():
    return build(
        """(float[N, 4] x) => (float[N, 4] y) { y = local.Twice <slope = 0.2> (x, w) }
        <domain: "local", opset_import: ["" : 17, "local" : 1]>
        Twice <slope> (a, m) => (c) {
            b = local.Layer <alpha: float = @slope> (a, m)
            c = local.Layer <alpha = 0.5> (b, m)
        }
        <domain: "local", opset_import: ["" : 17]>
        Layer <alpha> (a, m) => (c) {
            b = MatMul(a, m)
            c = LeakyRelu <alpha: float = @alpha> (b)
        }""",
        w=(4, 4),
    )


def onnx_flow_models():
    loops = (onnx_loops.SCANS | onnx_loops.UNROLLED).values()
    names = [name for name in onnx_cases.CASES if name.startswith(("rnn", "gru", "lstm"))]
    builds = [
        *(onnx_branches.by_rate, onnx_branches.two_frame_sizes, _with_functions),
        partial(onnx_branches.by_rate, "high", "Softmax", "float[2, 4] x"),
        *(onnx_branches.decoder, onnx_branches.merged, _with_functions),
        *(onnx_cases.CASES[name].proto for name in names),
    ]
    return [
        *(lambda folder, proto=proto: proto.SerializeToString() for proto in loops),
        *map(_proto, builds),
        _written(streaming.explicit_lstm, "onnx"),
    ]


def _detectors(suffix):
    layouts = (detectors.ssd, detectors.yolov5, detectors.yolov8)
    return [_written(write, suffix, size=16) for write in layouts]


def tflite_tails():
    with_tail = [
        _written(detectors.ssd_with_tail, size=16, background=has) for has in (True, False)
    ]
    return 2 * with_tail + _detectors("tflite") + _cases("TOPK", "SUPPRESSION", "PostProcess")


def onnx_tails_models():
    picking = "places = Gather <axis = 1> (found, two) picked = Gather <axis = 1> (boxes, places)"
    outputs = "int64[K, 3] found, float[N, K, 4] picked"
    best = (
        "(float[N, 6] x) => (float[N, 2] y, int64[N, 2] i) { h = MatMul(x, w) y, i = TopK(h, k) }"
    )
    kinds = ("extractor", "encoder", "linear")
    labels = itertools.product(kinds, (onnx_tails.NUMBERS, onnx_tails.TEXTS))
    return [
        *(_proto(onnx_tails.detector, outputs, picking, n, two=np.array(2)) for n in (0, 1, 0)),
        *(_proto(onnx_tails.classifier, *form) for form in labels),
        *map(_proto, (onnx_tails.pipeline, onnx_tails.regressor)),
        _proto(build, best, w=(6, 7), k=np.array([2])),
        *_detectors("onnx"),
    ]


def tflite_blocks():
    sizes = [{"units": units, "features": n} for units in (1, 17, 48) for n in (32, 96)]
    ggml = itertools.product((4, 8), ("FULLY_CONNECTED", "FULLY_CONNECTED", "GATHER"), sizes)
    ops = ("FULLY_CONNECTED", "FULLY_CONNECTED", "EMBEDDING_LOOKUP")
    litert = itertools.product(ops, (32, 16, None), sizes)
    return [
        *(_written(block_files.ggml_file, "circle", *form, **size) for *form, size in ggml),
        *(_written(block_files.litert_file, "tflite", *form, **size) for *form, size in litert),
    ]


def _gathered(code, has_zeros):
    tensors, _ = block_files.typed_parts((11, 48), 1, 16, code, has_zeros)
    names = ["w", "ids", *list(tensors)[1:]]
    domain = block_files.MICROSOFT
    node = onnx.helper.make_node("GatherBlockQuantized", names, ["rows"], domain=domain)
    node.attribute.append(onnx.helper.make_attribute("block_size", 16))
    nodes = [node, onnx.helper.make_node("MatMul", ["rows", "head"], ["y"])]
    tensors["head"] = np.ones((48, 20), np.float32)
    return block_files.onnx_model(nodes, {"ids": (TensorProto.INT64, [3])}, tensors)


def _qdq_blocks(code, has_zeros):
    return block_files.qdq_layer(80, 19, 16, code=code, has_zeros=has_zeros)[0]


def onnx_blocks():
    shapes = [(1, 16, 16), (17, 40, 16), (43, 96, 32), (9, 130, 128)]
    kinds = [{}, {"zeros": "packed", "flat": True}, {"zeros": "float", "bias": True}]
    kinds.append({"dtype": np.float16})
    weights = [
        block_files.NBits(units, features, bits, block, **kind)
        for (units, features, block), bits, kind in itertools.product(shapes, (2, 4, 8), kinds)
    ]
    typed = list(itertools.product((TensorProto.INT4, TensorProto.UINT4), (False, True)))
    others = [_proto(make, *form) for make in (_gathered, _qdq_blocks) for form in typed]
    return [_proto(weight.model) for weight in weights] + 3 * others


def decoders():
    forms = [{}, {"int4": True}, {"int4": True, "block": 16, "logit_cap": 5.0}]
    whole = [_written(write_decoder, "onnx", vocabulary=24, **SMALL_DECODER, **f) for f in forms]
    return 5 * whole + [_proto(decoder_cases.model_of, *c) for c in decoder_cases.CASES.values()]


def fused_models():
    return [_proto(decoder_cases.model_of, *case, opset=14) for case in fused_cases.CASES.values()]


def _integer_form(make, x, form, folder):
    return integer_forms.in_form(folder, make(), x, form).read_bytes()


def integer_form_models():
    ids, x = np.arange(20).reshape(4, 5), qdq_models.samples(4)[0]
    models = [(integer_forms.transformer, ids), (qdq_models.branching_cnn, x), (qdq_models.mlp, x)]
    forms = integer_forms.STATIC | integer_forms.DYNAMIC
    return [partial(_integer_form, *model, form) for model in models for form in forms]


def _wide(make, bias_type):
    return quantize(make(), np.int16, bias_type=bias_type)


def int16_models():
    builds = [cnn, mlp, *(make for make, _ in INT8_CASES.values())]
    wide = [partial(_wide, make, bias) for make in builds for bias in (np.int64, np.int32)]
    return [partial(seeds.saved, make, "tflite") for make in wide]


def _with_external_data(make, one_file, folder):
    options = {"all_tensors_to_one_file": one_file, "size_threshold": 0, "convert_attribute": True}
    path = folder / "model.onnx"
    onnx.save(make(), path, save_as_external_data=True, location="model.data", **options)
    return path


def external_data():
    builds = [classifier, block_files.NBits(5, 32).model, partial(_qdq_blocks, TensorProto.INT4, 1)]
    builds.append(lambda: onnx.ModelProto.FromString(onnx_branches.by_rate().SerializeToString()))
    writes = [partial(_with_external_data, make, one) for make in builds for one in (True, False)]
    return [folders.seed(write) for write in writes]


def external_buffers():
    return [folders.seed(with_external_weights)]


def genai_folder(folder):
    path = folder / "model.onnx"
    write_decoder(path, vocabulary=VOCABULARY, int4=True, **SMALL_DECODER)
    write_tokenizer(folder)
    decoder = {"filename": path.name, "head_size": 16, "num_attention_heads": 2}
    model = {"type": "llama", "context_length": 16, "eos_token_id": [2], "decoder": decoder}
    (folder / "genai_config.json").write_text(json.dumps({"model": model}))
    for name in ("config.json", "generation_config.json"):
        content = {"model_type": "llama", "eos_token_id": 2, "max_position_embeddings": 16}
        (folder / name).write_text(json.dumps(content))
    return folder / "genai_config.json"


def genai_folders():
    return [folders.seed(genai_folder)]


def _adapter(int4, folder):
    source = write_decoder(folder / "source.onnx", vocabulary=24, int4=int4, **SMALL_DECODER)
    circlet.save(
        with_random_factors(circlet.load(source), "lora:2").model, folder / "a.onnx_adapter"
    )
    source.unlink()
    return folder / "a.onnx_adapter"


def adapters():
    return [folders.seed(partial(_adapter, int4)) for int4 in (False, True)]


def _bundle(is_nested, folder):
    members = {"notes.txt": b"kept", "model.tflite": seeds.saved(mlp, "tflite", folder)}
    return zipped({"inner.task": zipped(members)} if is_nested else members)


def bundles():
    return [partial(_bundle, is_nested) for is_nested in (False, True)]
