"""An int8 keyword model learns the spoken digits on an emulated Cortex-M4 with 256 KiB of RAM.

Usage: python examples/keywords_on_cortex_m4.py MODEL DATA FOLDER
"""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import circlet

LEAST_ACCURACY = 0.75


class Scores(NamedTuple):
    on_board: float
    restored: float


def learn_digits(
    model_path: Path, data_path: Path, folder: Path, epochs: int = 5, every: int = 1
) -> Scores:
    """`every` thins the data out, for a short run."""
    model = circlet.replace_head(circlet.load(model_path), classes=10)
    data = circlet.load_data(data_path)
    x, y = (array[::every] for array in data.for_training())
    x_test, y_test = (array[::every] for array in data.for_evaluation())
    circlet.export_c(
        model,
        folder,
        target="cortex-m4",
        name="keywords",
        trainable="last:1",
        optimizer=circlet.Adam(lr=1e-2),
        epochs=epochs,
        data=(x, y),
        validation=(x_test, y_test),
    )
    slots = [folder / "slot0.bin", folder / "slot1.bin"]
    for slot in slots:
        slot.write_bytes(b"")  # erased, or the board would go on from an earlier run

    command = ["make", "-s", "run", "RAM_BYTES=256K", "FLASH_BYTES=1M"]
    printed = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
    print(printed.stdout, end="")
    (percent,) = re.findall(r"test accuracy: ([\d.]+)", printed.stdout)

    circlet.save(circlet.restore(model, slots, "last:1"), folder / "digits.tflite")
    restored = circlet.evaluate(circlet.load(folder / "digits.tflite"), x_test, y_test)
    print(f"test accuracy of digits.tflite: {restored['accuracy']:.1%}")
    return Scores(float(percent) / 100, restored["accuracy"])


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    sys.exit(min(learn_digits(*map(Path, sys.argv[1:]))) < LEAST_ACCURACY)
