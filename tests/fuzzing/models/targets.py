"""The targets for models, their weights and their checkpoints."""

from functools import partial

from fuzzing import container_damage as containers
from fuzzing.models import circle_damage, onnx_damage, seeds, uses
from fuzzing.mutation import damage_bytes, damage_json
from fuzzing.target import Target

MODEL_TARGETS = {
    "circle": Target(seeds.float_models("circle"), circle_damage.damage, uses.model),
    "tflite": Target(seeds.float_models("tflite"), circle_damage.damage, uses.model),
    "int8": Target(seeds.int8_models(), circle_damage.damage, uses.model),
    "onnx": Target(seeds.onnx_models(), onnx_damage.damage, uses.model),
    "onnx-qdq": Target(seeds.qdq(), onnx_damage.damage, uses.model),
    "circle-plus": Target(
        seeds.circle_plus_models(), circle_damage.damage_settings, uses.circle_plus
    ),
    "circle-plus-json": Target(seeds.circle_plus_json(), damage_json, uses.circle_plus_json),
    "nnpackage-manifest": Target([lambda folder: seeds.MANIFEST], damage_json, uses.manifest),
    "nnpackage-zip": Target([seeds.package_archive], containers.damage_archive, uses.package),
    "checkpoint": Target(
        seeds.checkpoints("circlet"), containers.damage_checkpoint, uses.checkpoint
    ),
    "checkpoint-run": Target(
        [seeds.checkpoint_of_a_run], containers.damage_checkpoint, uses.run_folder
    ),
    "checkpoint-onert": Target(seeds.checkpoints("onert"), damage_bytes, uses.checkpoint),
    "checkpoint-micro": Target(seeds.checkpoints("onert-micro"), damage_bytes, uses.checkpoint),
    "checkpoint-device": Target(
        seeds.checkpoints("device"), containers.damage_device_image, uses.device_image
    ),
    "safetensors": Target(
        [partial(seeds.weights, "safetensors")], containers.damage_safetensors, uses.weights
    ),
    "wof": Target([partial(seeds.weights, "wof")], damage_bytes, uses.weights),
    "training-config": Target([seeds.training_config], damage_bytes, uses.training_config),
}
