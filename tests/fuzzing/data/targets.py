"""The targets for data files."""

from fuzzing import container_damage as containers
from fuzzing.data import seeds, uses
from fuzzing.mutation import damage_bytes, damage_json, damage_table
from fuzzing.target import Target

DATA_TARGETS = {
    "npz": Target([seeds.npz], containers.damage_archive, uses.data, "input.npz"),
    "npy": Target([seeds.npy], containers.damage_npy, uses.inputs, "input.npy"),
    "csv": Target(seeds.tables(), damage_table, uses.data, "input.csv"),
    "text-jsonl": Target(seeds.text_samples(), damage_json, uses.language, "input.jsonl"),
    "text-plain": Target([seeds.prose], damage_bytes, uses.language, "input.txt"),
    "text-table": Target(seeds.text_tables(), damage_table, uses.labelled_text, "input.csv"),
    "tokenizer-config": Target([seeds.tokenizer_config], damage_json, uses.tokenizer_config),
}
