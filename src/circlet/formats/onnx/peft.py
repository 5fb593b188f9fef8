"""Side branches as an adapter for PEFT, which knows layers by their modules in transformers."""

import ast
import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from circlet.analysis.branches import Factors
from circlet.analysis.language import scores_tokens
from circlet.formats import PEFT_STEM
from circlet.formats.onnx import protos
from circlet.formats.onnx.branches import Place, find_places, stored_factors
from circlet.formats.onnx.document import document_of
from circlet.formats.onnx.messages import NodeProto
from circlet.formats.onnx.writer import has_trained_base
from circlet.formats.text_files import GENAI_CONFIG, text_files
from circlet.formats.weights import safetensors_file
from circlet.ir import Model
from circlet.ir.blocks import byte_blocks
from circlet.support import limits
from circlet.support.errors import UnsupportedError
from circlet.support.files import atomic_write, check_writable

PURPOSE = "saved for PEFT"

GENAI_WEIGHT = re.compile(r"(?:model\.layers\.(\d+)\.(attn|mlp)\.(\w+)|lm_head)\.MatMul\.weight")
GENAI_LAYERS = {
    "attn": ("self_attn", ("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj")),
    "mlp": ("mlp", ("gate_proj", "up_proj", "down_proj")),
}
# onnxruntime-genai gives all families the names of a Llama. These have them in transformers too.
NAMED_AS_LLAMA = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"),
    *("granite", "olmo", "smollm3"),
)
MODULE = r"[A-Za-z_]\w*(?:\.\w+)*"
PARAMETER = re.compile(rf"({MODULE})\.weight(?:_Q\d+\w*)?")
WRAPPER = re.compile(r"^.*?(?<![^.])(?=(model|gpt_neox)\.layers\.\d|transformer\.h\.\d|lm_head$)")
"""A script often exports a module of its own, which holds the language model."""
SCOPES = "pkg.torch.onnx.name_scopes"


def _refusal(model: Model, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{model.label} cannot be {PURPOSE}: {reason}")


def _check_family(model: Model) -> None:
    beside = Path(model.label).with_name(GENAI_CONFIG)
    path = text_files(model).get(GENAI_CONFIG, beside)
    try:
        family = json.loads(limits.read_json_bytes(path))["model"]["type"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        reason = f"its modules depend on the model's type, which {path} should state"
        raise _refusal(model, reason) from None
    if family not in NAMED_AS_LLAMA:
        known = ", ".join(NAMED_AS_LLAMA)
        raise _refusal(model, f"the modules of the type {family!r} are unknown, unlike {known}")


def _genai_module(weight: str) -> str | None:
    found = GENAI_WEIGHT.match(weight)
    if found is None or found[1] is None:
        return found and "lm_head"
    block, layers = GENAI_LAYERS[found[2]]
    return f"model.layers.{found[1]}.{block}.{found[3]}" if found[3] in layers else None


def _scope(node: NodeProto) -> str:
    """The module in which one of PyTorch's exporters says that it met the node."""
    for entry in node.metadata_props:
        if entry.key == SCOPES:
            with contextlib.suppress(ValueError, SyntaxError, LookupError, TypeError):
                return str(ast.literal_eval(entry.value)[-2])
    path = node.name.split("/")[1:-1] if node.name.startswith("/") else []
    # A member of a Sequential repeats the name of that: /mlp/mlp.0/Gemm.
    following = [*path[1:], ""][: len(path)]
    pairs = zip(path, following, strict=True)
    return ".".join(part for part, after in pairs if not after.startswith(f"{part}."))


def _module(place: Place) -> str | None:
    if ".MatMul." in place.weight:
        return _genai_module(place.weight)
    if named := PARAMETER.fullmatch(place.weight):
        return named[1]
    scope = _scope(place.node)
    return scope if re.fullmatch(MODULE, scope) else None


def _head_counts(place: Place) -> tuple[int, int] | None:
    """Of queries, and of keys or values, in the attention that the product leads to."""
    reached = set(place.node.output)
    for node in place.graph.node[place.position :]:
        if reached.isdisjoint(node.input):
            continue
        if heads := protos.attribute(node, "num_heads", 0):
            shared = protos.attribute(node, "kv_num_heads", 0)
            if shared or node.op_type.endswith("Attention"):
                return heads, shared or heads
        reached.update(node.output)
    return None


def _unpacked(
    model: Model, module: str, factors: Factors, place: Place
) -> Iterator[tuple[str, Factors]]:
    """The three layers that onnxruntime-genai joined. They share A."""
    heads, shared = _head_counts(place) or (0, 0)
    if not heads or len(factors.b) % (heads + 2 * shared):
        raise _refusal(model, f"nothing says how {place.weight!r} divides into q, k and v")
    size = len(factors.b) // (heads + 2 * shared)
    parts = np.split(factors.b, [heads * size, (heads + shared) * size])
    for letter, b in zip("qkv", parts, strict=True):
        yield module.replace("qkv_proj", f"{letter}_proj"), Factors(factors.a, b)


def _by_module(model: Model) -> dict[str, Factors]:
    stored, document = stored_factors(model, PURPOSE), document_of(model, PURPOSE)
    if has_trained_base(model):
        raise _refusal(model, "other weights than its side branches were trained too")
    if any(map(GENAI_WEIGHT.match, stored)):
        _check_family(model)
    places = {place.weight: place for place in find_places(document.proto.graph, document)}
    found: list[tuple[str, Factors]] = []
    for weight, (a, b) in stored.items():
        module = _module(places[weight])
        factors = Factors(np.asarray(a.data).T, np.asarray(b.data).T)
        if module is None:
            raise _refusal(model, f"neither {weight!r} nor its node is named after a module")
        module = WRAPPER.sub("", module, count=1)
        if GENAI_WEIGHT.match(weight) and module.endswith(".qkv_proj"):
            found += _unpacked(model, module, factors, places[weight])
        else:
            found.append((module, factors))
    for module, count in Counter(module for module, _ in found).items():
        if count > 1:
            raise _refusal(model, f"{count} of its layers are named after the module {module!r}")
    return dict(found)


def _configuration(model: Model, modules: Mapping[str, Factors]) -> dict[str, Any]:
    """PEFT scales the change by lora_alpha / r, so the two are equal."""
    ranks = {module: len(factors.a) for module, factors in modules.items()}
    rank = Counter(ranks.values()).most_common(1)[0][0]
    others = {module: own for module, own in ranks.items() if own != rank}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if scores_tokens(model.graph) else None,
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": others,
        "alpha_pattern": others,
        "target_modules": list(modules),
    }


def _config_of(path: Path) -> Path:
    """That of a rescued adapter has its mark too, and so replaces no other's."""
    mark = path.stem.removeprefix(PEFT_STEM)
    return path.with_name(f"adapter_config{mark}.json")


def check_savable(model: Model, path: Path) -> None:
    _by_module(model)
    check_writable(path)
    check_writable(_config_of(path))


def save(model: Model, path: Path) -> None:
    modules = _by_module(model)
    arrays = {
        f"base_model.model.{module}.lora_{letter}.weight": values
        for module, factors in modules.items()
        for letter, values in zip("AB", factors, strict=True)
    }
    header, values = safetensors_file.encode(arrays, {"format": "pt"})
    with atomic_write(_config_of(path)) as config, atomic_write(path) as file:
        config.write(json.dumps(_configuration(model, modules), indent=2).encode() + b"\n")
        file.writelines(byte_blocks(header, *values))
