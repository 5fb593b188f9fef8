"""The targets for data files."""

from functools import partial

from fuzzing.container_damage import damage_archive, damage_npy, damage_safetensors
from fuzzing.data import damage, folder_seeds, seeds, uses
from fuzzing.data.damage import either
from fuzzing.data.folders import KEYWORDS, damage_folder
from fuzzing.mutation import damage_bytes, damage_json, damage_table
from fuzzing.target import Target

PICTURES = dict.fromkeys((".png", ".jpg", ".tif"), damage.picture)
SOUNDS = dict.fromkeys((".wav", ".flac", ".ogg", ".mp3"), damage.sound)
LISTS = {".txt": damage.lines}
FLAGS = {KEYWORDS: damage.keywords}


def _folder(starts, damages, use):
    return Target(starts, partial(damage_folder, damages), use, "input.zip")


DATA_TARGETS = {
    "npz": Target([seeds.npz], either(damage_archive, damage.named_arrays), uses.data, "input.npz"),
    "npy": Target([seeds.npy], damage_npy, uses.data, "input.npy"),
    "hdf5": Target(seeds.hdf5(), damage.hdf5, uses.data, "input.h5"),
    "safetensors-data": Target([seeds.safetensors], damage_safetensors, uses.data),
    "array-folder": _folder(
        folder_seeds.arrays(), {".npy": damage_npy, ".bin": damage_bytes}, uses.arrays
    ),
    "csv": Target(seeds.tables(), damage_table, uses.data, "input.csv"),
    "xlsx": Target([seeds.workbook], damage.workbook, uses.data, "input.xlsx"),
    "logs": _folder(
        folder_seeds.sensor_logs(),
        {".csv": either(damage_table, damage.lines)} | FLAGS,
        uses.sensor_logs,
    ),
    "sound": _folder(folder_seeds.recordings(), SOUNDS | LISTS, uses.recordings),
    "front-end": Target(seeds.front_ends(), damage.front_end, uses.front_end_spec),
    "pictures": _folder(folder_seeds.pictures(), PICTURES, uses.pictures),
    "masks": _folder(folder_seeds.segmented(), PICTURES | LISTS, uses.segmented),
    "voc": _folder(folder_seeds.voc(), {".xml": damage.xml} | PICTURES | LISTS, uses.boxes),
    "coco": _folder(folder_seeds.coco(), {".json": damage.json_file}, uses.boxes),
    "yolo": _folder(folder_seeds.yolo(), {".yaml": damage.yaml} | LISTS, uses.boxes),
    "text-jsonl": Target(seeds.text_samples(), damage.json_file, uses.language, "input.jsonl"),
    "text-plain": Target([seeds.prose], damage_bytes, uses.language, "input.txt"),
    "text-table": Target(seeds.text_tables(), damage_table, uses.labelled_text, "input.csv"),
    "text-folder": _folder(
        folder_seeds.text_folders(), LISTS | {".jsonl": damage.json_file}, uses.text_folder
    ),
    "tokenizer": _folder(
        folder_seeds.tokenizer(), {"tokenizer.json": damage.json_file}, uses.tokenizer
    ),
    "tokenizer-config": Target(
        [seeds.tokenizer_config], damage_json, uses.beside_tokenizer, "tokenizer_config.json"
    ),
    "chat-template": Target(
        seeds.chat_templates(), damage.template, uses.beside_tokenizer, "chat_template.jinja"
    ),
}
