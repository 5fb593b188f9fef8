"""What fills an export's README and build files: its sizes, and the flags that restore it."""

import logging
import shlex

from circlet.export import c_text
from circlet.export.firmware import Firmware
from circlet.ir import WORD_BYTES
from circlet.ir.model import missing_weights
from circlet.support.errors import setting

STACK_BYTES = {"one lane": 1536, "vectors": 24 * 1024}
"""The most that any function of the API takes, also in a debug build."""
KERNEL_CODE_BYTES = 40 * 1024
"""All kernels together on a Cortex-M4, with the parts of libm that they use."""
BOARD_RAM, BOARD_FLASH = 256 * 1024, 1024 * 1024
EXAMPLE_RAM, EXAMPLE_FLASH = 16 * 1024, 64 * 1024
"""What the example program takes besides the model, with its stack, heap and stdio."""

log = logging.getLogger("circlet")


def _doubled_to_hold(size: int, needed: int) -> int:
    return size if needed <= size else 1 << (needed - 1).bit_length()


def _shell_word(text: str) -> str:
    return shlex.quote("".join(c if c.isprintable() else "?" for c in text))


def project_fields(firmware: Firmware, target: str, sample_bytes: int) -> dict[str, object]:
    plan, settings = firmware.plan, firmware.spec.settings
    outputs = WORD_BYTES * sum(output.count for output in firmware.signature.outputs)
    ram = plan.arena_bytes + sample_bytes + outputs + EXAMPLE_RAM
    if missing_weights(firmware.spec.model.graph):
        ram += firmware.block.size  # the example reads them from a file
    flash = firmware.block.size + firmware.table_bytes + KERNEL_CODE_BYTES + EXAMPLE_FLASH
    board = firmware.target.board
    if board and (ram > board.machine.ram.size or flash > board.machine.flash.size):
        log.warning(
            "The example needs more RAM or flash than QEMU's board has; %s or %s may make it fit",
            setting("memory", ...),
            setting("trainable", ...),
        )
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
        "table_bytes": firmware.table_bytes,
        "kernel_code_bytes": KERNEL_CODE_BYTES,
        "stack_bytes": STACK_BYTES["one lane" if firmware.target.isa.lanes == 1 else "vectors"],
        "board_ram": _doubled_to_hold(BOARD_RAM, ram),
        "board_flash": _doubled_to_hold(BOARD_FLASH, flash),
        "trainable": _shell_word(trainable),
        "class_names_flag": f" --class-names {_shell_word(classes)}" if classes else "",
    }
