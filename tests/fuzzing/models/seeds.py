"""Sound files to start from. Each seed is a function from a scratch folder to the file's bytes."""

import json
import struct
from functools import partial

import numpy as np

import circlet
from fuzzing.container_damage import zipped
from support import onnx_cases, qdq_models
from support.cases import CASES
from support.cases.int8 import INT8_CASES
from support.circle_files import edited_file
from support.net import cnn, labelled, mlp
from support.onnx_models import classifier, text_model
from support.quantized import quantize
from support.signatures import add_code, nest, signature

MANIFEST = b'{"major-version": "1", "models": ["model.circle"], "model-types": ["circle"]}'


def saved(build, suffix, folder):
    circlet.save(build(), folder / f"seed.{suffix}")
    return (folder / f"seed.{suffix}").read_bytes()


def edited(edit, suffix, folder):
    return edited_file(mlp(outputs=6), folder / f"seed.{suffix}", edit).read_bytes()


def with_composites(root):
    nest(root)
    root.signatureDefs = [signature("twice", root, 0), signature("once", root, 1)]


def _with_custom_operator(root):
    from flatbuffers import flexbuffers

    operator = root.subgraphs[0].operators[0]
    operator.opcodeIndex = add_code(root, "CUSTOM", "Mystery")
    options = flexbuffers.Dumps({"sizes": [1, [2, 3]], "mode": "fast", "rate": 0.5})
    operator.customOptions = np.frombuffer(options, np.uint8)


def float_models(suffix):
    """Every operator's cases, which include recurrent layers and hybrid weights."""
    builds = [*[cnn] * 10, *(case.model for case in CASES)]
    edits = [with_composites, _with_custom_operator] * 10
    return [partial(saved, build, suffix) for build in builds] + [
        partial(edited, edit, suffix) for edit in edits
    ]


def _quantized(build, dtype):
    return quantize(build(), dtype)


def int8_models():
    builds = [cnn, mlp, *(build for build, _ in INT8_CASES.values())]
    return [
        partial(saved, partial(_quantized, build, dtype), "tflite")
        for build in builds
        for dtype in (np.int8, np.uint8)
    ]


def _configured(optimizer):
    return circlet.configure(cnn(), optimizer=optimizer, batch_size=2, trainable="last:1", epochs=2)


def circle_plus_models():
    return [partial(saved, partial(_configured, name), "circle") for name in ("sgd", "adam")]


def _settings(optimizer, folder):
    return json.dumps(circlet.configuration(_configured(optimizer))).encode()


def circle_plus_json():
    return [partial(_settings, name) for name in ("sgd", "adam")]


def _serialized(build, folder):
    return build().SerializeToString()


def onnx_models():
    builds = [classifier, text_model, qdq_models.branching_cnn] * 4
    builds += [case.proto for case in onnx_cases.CASES.values()]
    return [partial(_serialized, build) for build in builds]


def _qdq(build, options, folder):
    return qdq_models.quantized(folder, build(), qdq_models.samples(4)[0], **options).read_bytes()


def qdq():
    builds = (qdq_models.branching_cnn, qdq_models.mlp)
    return [partial(_qdq, build, each) for build in builds for each in qdq_models.SCHEMES.values()]


def package_members(folder):
    model = saved(mlp, "circle", folder)
    return {"model.circle": model, "metadata/MANIFEST": MANIFEST, "metadata/notes": b"[1]"}


def package_archive(folder):
    return zipped(package_members(folder))


def _checkpoint(format_name, optimizer, folder):
    trainer = circlet.Trainer(mlp(), optimizer=optimizer, batch_size=2, threads=1)
    x, y = labelled(mlp(), 4)
    trainer.fit(x, y, epochs=1, validation=(x, y), keep_best=True)
    trainer.save_checkpoint(folder / "seed", format_name)
    return (folder / "seed").read_bytes()


def checkpoints(format_name):
    return [partial(_checkpoint, format_name, name) for name in ("adam", "adam", "sgd")]


def checkpoint_of_a_run(folder):
    trainer = circlet.Trainer(mlp(), batch_size=2, threads=1)
    x, y = labelled(mlp(), 4)
    trainer.fit(x, y, epochs=1, validation=(x, y), keep_best=True, checkpoint=folder / "seed-run")
    return max((folder / "seed-run").glob("*.safetensors")).read_bytes()


def weights(suffix, folder):
    circlet.strip(mlp(), folder / f"seed.{suffix}")
    return (folder / f"seed.{suffix}").read_bytes()


def training_config(folder):
    return struct.pack("<HBxI2H2B", 29, 1, 2, 0, 1, 1, 3)
