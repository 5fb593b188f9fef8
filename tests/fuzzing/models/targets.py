"""The targets for models, their weights and their checkpoints."""

from functools import partial

from fuzzing import container_damage as containers
from fuzzing.models import (
    card_damage,
    card_seeds,
    checkpoint_seeds,
    circle_damage,
    folders,
    graph_seeds,
    onnx_damage,
    seeds,
    uses,
)
from fuzzing.mutation import damage_bytes, damage_json
from fuzzing.target import Target


def _folder(folder_seeds, damage_by_pattern, use):
    return Target(folder_seeds, folders.damage(damage_by_pattern), folders.use(use))


MODEL_TARGETS = {
    "circle": Target(seeds.float_models("circle"), circle_damage.damage, uses.model),
    "tflite": Target(seeds.float_models("tflite"), circle_damage.damage, uses.model),
    "int8": Target(seeds.int8_models(), circle_damage.damage, uses.model),
    "onnx": Target(seeds.onnx_models(), onnx_damage.damage, uses.model),
    "onnx-qdq": Target(seeds.qdq(), onnx_damage.damage, uses.model),
    "int16": Target(graph_seeds.int16_models(), circle_damage.damage, uses.model),
    "tflite-flow": Target(graph_seeds.tflite_flow_models(), circle_damage.damage, uses.model),
    "tflite-state": Target(graph_seeds.stateful_models(), circle_damage.damage, uses.model),
    "tflite-tails": Target(graph_seeds.tflite_tails(), circle_damage.damage, uses.model),
    "tflite-blocks": Target(graph_seeds.tflite_blocks(), circle_damage.damage, uses.with_lora),
    "tflite-external": _folder(
        graph_seeds.external_buffers(),
        {"*.tflite": circle_damage.damage_fields, "first.bin": damage_bytes},
        uses.model,
    ),
    "task-bundle": Target(graph_seeds.bundles(), containers.damage_archive, uses.bundle),
    "onnx-flow": Target(graph_seeds.onnx_flow_models(), onnx_damage.damage, uses.model),
    "onnx-tails": Target(graph_seeds.onnx_tails_models(), onnx_damage.damage, uses.model),
    "onnx-blocks": Target(graph_seeds.onnx_blocks(), onnx_damage.damage, uses.with_lora),
    "onnx-decoder": Target(graph_seeds.decoders(), onnx_damage.damage, uses.with_lora),
    "onnx-fused": Target(graph_seeds.fused_models(), onnx_damage.damage, uses.model),
    "onnx-integer": Target(graph_seeds.integer_form_models(), onnx_damage.damage, uses.model),
    "onnx-external": _folder(
        graph_seeds.external_data(),
        {"*.onnx": onnx_damage.damage_external_data, "w": damage_bytes},
        uses.model,
    ),
    "onnx-adapter": _folder(
        graph_seeds.adapters(),
        {"*.onnx_adapter": damage_bytes, "base.onnx": onnx_damage.damage},
        uses.adapter,
    ),
    "genai-folder": _folder(
        graph_seeds.genai_folders(),
        {"gen*.json": card_damage.configuration, "config.json": card_damage.configuration},
        uses.genai_folder,
    ),
    "card": _folder(
        card_seeds.own_entries(),
        {"*.circle": card_damage.own_entry, "*.onnx": card_damage.properties},
        uses.card,
    ),
    "card-properties": _folder(
        card_seeds.properties(),
        {"*.onnx": card_damage.properties, "*.json": card_damage.configuration},
        uses.card,
    ),
    "card-metadata": _folder(
        card_seeds.model_metadata(), {"*.tflite": card_damage.model_metadata}, uses.card
    ),
    "checkpoint-kinds": _folder(
        checkpoint_seeds.checkpoints("circlet"),
        {"checkpoint": containers.damage_checkpoint},
        uses.checkpoint_in_folder,
    ),
    "device-kinds": _folder(
        checkpoint_seeds.checkpoints("device"),
        {"checkpoint": containers.damage_device_image},
        uses.checkpoint_in_folder,
    ),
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
