"""What the tools' settings may be, and are by default, for a front end to list."""

from circlet.export.library import default_target
from circlet.kernels import host_target
from circlet.kernels.target import EXPORT_TARGETS
from circlet.passes.driver import PASSES
from circlet.training.fit.callbacks import DEFAULT_SECONDS
from circlet.training.settings import DECLARED, Settings
from circlet.training.step.losses import BALANCED, LOSSES

CHOSEN = ("lr", "optimizer", "batch_size", "epochs")


def _help() -> dict[str, str]:
    texts = {name: entry.metadata["help"] for name, entry in DECLARED.items()}
    texts["lr"] = "The learning rate."
    for name, default in Settings().as_dict().items():
        if name in CHOSEN:
            texts[name] += f" By default, train chooses; other commands take {default}."
        elif name in texts and (default or name == "seed"):
            texts[name] += f" By default, {default}."
    texts["trainable"] += " For a language model that learns text, train takes lora:8."
    return texts


HELP = _help()
PASS_SUMMARIES = {one.name: one.summary for one in PASSES}

__all__ = [
    "BALANCED",
    "DEFAULT_SECONDS",
    "EXPORT_TARGETS",
    "HELP",
    "LOSSES",
    "PASS_SUMMARIES",
    "default_target",
    "host_target",
]
