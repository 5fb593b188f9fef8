"""The parsers under test: for each, its seeds, how to damage them, and how the result is used."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import circlet
from fuzzing import circle_damage, onnx_damage, seeds, uses
from fuzzing import container_damage as containers
from fuzzing.mutation import damage_bytes, damage_json, damage_table

# Against so small a machine, a model that asks for much must be refused and not attempted.
MACHINE_BYTES = 64 << 20


@dataclass
class Target:
    seeds: list[Callable]
    damage: Callable
    use: Callable
    file_name: str = "input"
    _built: dict = field(default_factory=dict)

    def any_seed(self, rng, folder):
        seed = rng.choice(self.seeds)
        if seed not in self._built:
            try:
                self._built[seed] = seed(folder)
            except circlet.UnsupportedError:  # the format lacks this operator
                return self.any_seed(rng, folder)
        return self._built[seed]

    def accepts(self, content, folder):
        """False for a CircletError. Any other exception is a fault."""
        path = folder / self.file_name
        path.write_bytes(content)
        try:
            self.use(path)
        except circlet.CircletError:
            return False
        return True


TARGETS = {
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
    "npz": Target([seeds.npz], containers.damage_archive, uses.data, "input.npz"),
    "npy": Target([seeds.npy], containers.damage_npy, uses.inputs, "input.npy"),
    "csv": Target(seeds.tables(), damage_table, uses.data, "input.csv"),
    "text-jsonl": Target(seeds.text_samples(), damage_json, uses.language, "input.jsonl"),
    "text-plain": Target([seeds.prose], damage_bytes, uses.language, "input.txt"),
    "text-table": Target(seeds.text_tables(), damage_table, uses.labelled_text, "input.csv"),
    "tokenizer-config": Target([seeds.tokenizer_config], damage_json, uses.tokenizer_config),
}
