"""The tokenizer and the configuration that lie beside a model for text."""

from pathlib import Path

from circlet.ir import Model

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
OF_THE_TOKENIZER = (
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    CHAT_TEMPLATE,
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
GENAI_CONFIG = "genai_config.json"
GENERATION_CONFIG = "generation_config.json"
CONFIG = "config.json"
OF_THE_MODEL = (GENAI_CONFIG, GENERATION_CONFIG, CONFIG)


def _folders(model: Model) -> list[Path]:
    """The nearest first. Hugging Face keeps onnx/model.onnx one level below the other files."""
    if model.source is None:
        return []
    path = Path(model.source.path).absolute()
    folder = path if path.is_dir() else path.parent
    return [folder, folder.parent]


def tokenizer_of(model: Model) -> Path | None:
    """The one that its data was read with, or else the one that lies with its file."""
    if model.source and model.source.tokenizer:
        return Path(model.source.tokenizer)
    paths = (folder / TOKENIZER for folder in _folders(model))
    return next(filter(Path.is_file, paths), None)


def text_files(model: Model, tokenizer: Path | None = None) -> dict[str, Path]:
    """All that should go with the model, by the name that each has beside it.

    Without a tokenizer there is nothing.
    """
    tokenizer = tokenizer or tokenizer_of(model)
    if tokenizer is None:
        return {}
    # The folder above is the model's own only if its tokenizer is there.
    beside, *above = _folders(model) or [tokenizer.parent]
    is_nested = not (beside / TOKENIZER).is_file()
    folders = [beside, *(each for each in above if is_nested and (each / TOKENIZER).is_file())]
    paths = [tokenizer.parent / name for name in OF_THE_TOKENIZER]
    paths += [
        each / name for each in (tokenizer.parent, *reversed(folders)) for name in OF_THE_MODEL
    ]
    return {TOKENIZER: tokenizer} | {path.name: path for path in paths if path.is_file()}
