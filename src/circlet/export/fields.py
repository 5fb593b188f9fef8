"""What fills an export's README and build files: its sizes, and the flags that restore it."""

import shlex

from circlet.export import c_text
from circlet.export.firmware import Firmware
from circlet.export.sizes import sized_plan
from circlet.formats.class_names import class_count
from circlet.ir import Model
from circlet.ir.card import Card

RAM_SIZES = ("stack_bytes", "library_bytes", "total_ram_bytes")
FLASH_SIZES = ("table_bytes", "code_bytes", "slot_bytes", "flash_bytes")


def _shell_word(text: str) -> str:
    return shlex.quote("".join(c if c.isprintable() else "?" for c in text))


def _scaling_flags(model: Model) -> str:
    """Those that put on the restored file's card what the export's has and its source's lacks."""
    card, stored = model.card.input(0), (model.source.card if model.source else Card()).input(0)
    pairs = ((card.scaling, stored.scaling), (card.pixels, stored.pixels))
    scaling = next((own for own, old in pairs if own and own != old), None)
    if scaling is None:
        return ""
    numbers = {"scale": scaling.scale, "mean": scaling.mean, "std": scaling.std}
    listed = {flag: ",".join(repr(float(x)) for x in values) for flag, values in numbers.items()}
    return "".join(f" --{flag}={values}" for flag, values in listed.items())


def _front_end_flag(model: Model) -> str:
    spec = model.card.input(0).frontend
    stored = model.source.card.input(0).frontend if model.source else None
    return f" --frontend {_shell_word(spec)}" if spec and spec != stored else ""


def _head_flag(model: Model) -> str:
    """The one that gives the source file the export's head."""
    if model.source is None or model.source.new_head is None:
        return ""
    count, kept = class_count(model), model.source.kept_classes
    if model.source.new_head == "added":
        return f" --add-head {count}"
    if not kept:
        return f" --classes {count}"
    return f" --add-classes {count - kept}" if count > kept else ""


def project_fields(firmware: Firmware, target: str) -> dict[str, object]:
    plan, settings = sized_plan(firmware), firmware.spec.settings
    terms = (
        [settings.trainable]
        if isinstance(settings.trainable, str)
        else settings.as_dict()["trainable"]
    )
    trainable = ",".join(term if isinstance(term, str) else f"op:{term}" for term in terms)
    model = firmware.spec.model
    # The file's own names need no flag, which could not take those with commas.
    stored = model.source.card.class_names if model.source and not model.source.new_head else None
    classes = "" if model.class_names == stored else ",".join(model.class_names or ())
    return {
        "target": target,
        "epochs": settings.epochs,
        "optimizer": settings.optimizer.name,
        "losses_named": c_text.plain(", ".join(map(str, firmware.spec.objective.losses))),
        "weight_count": f"{plan.weight_count:,}",
        **{size: getattr(plan, size) for size in (*RAM_SIZES, *FLASH_SIZES)},
        "trainable": _shell_word(trainable),
        "head_flag": _head_flag(model),
        "class_names_flag": f" --class-names {_shell_word(classes)}" if classes else "",
        "scaling_flags": _scaling_flags(model) + _front_end_flag(model),
    }
