"""Six speakers teach a keyword model the digits, each on a device of their own.

Usage: python examples/fleet/spoken_digits.py MODEL DATA FOLDER ['RUN CONFIG']
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from local_fleet import as_flag, local_fleet

import circlet

CLASSES, ROUNDS, LOCAL_EPOCHS, RATE = 10, 10, 2, 3e-3
LEAST_ACCURACY = 0.9


def litert_accuracy(path: Path, x: np.ndarray, y: np.ndarray) -> float:
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    x = x.astype(np.float32)
    scale, zero_point = source["quantization"]
    if scale:
        limits = np.iinfo(source["dtype"])
        x = np.clip(np.rint(x / scale) + zero_point, limits.min, limits.max)
    right = 0
    for clip, digit in zip(x.astype(source["dtype"]), y, strict=True):
        interpreter.set_tensor(source["index"], clip[None])
        interpreter.invoke()
        right += interpreter.get_tensor(result["index"]).argmax() == digit
    return right / len(y)


def split_by_speaker(data: Path, folder: Path) -> list[Path]:
    with np.load(data) as clips:
        x, y, speakers = clips["x_train"], clips["y_train"], clips["speaker_train"]
        paths = [folder / f"{name}.npz" for name in clips["speakers"]]
    for index, path in enumerate(paths):
        np.savez(path, x=x[speakers == index], y=y[speakers == index])
    return paths


def train_alone(model: Path, data: Path) -> Path:
    """For as many epochs as the device trains in the fleet."""
    with_head = circlet.replace_head(circlet.load(model), CLASSES)
    trainer = circlet.Trainer(with_head, optimizer=circlet.Adam(RATE), threads=1)
    trainer.fit(*circlet.load_data(data).for_training(), epochs=ROUNDS * LOCAL_EPOCHS)
    output = data.with_suffix(".tflite")
    circlet.save(trainer.model, output)
    return output


def train_together(model: Path, devices: list[Path], output: Path, overrides: str) -> None:
    config = {"model": model, "output": output, "classes": CLASSES, "min-devices": len(devices)}
    config |= {"rounds": ROUNDS, "local-epochs": LOCAL_EPOCHS, "lr": RATE, "keep-best": False}
    with local_fleet() as fleet:
        for path in devices:
            fleet.add_device(data=path, threads=1)
        for line in fleet.run(as_flag(config), overrides):
            print(line, end="", file=sys.stderr)


def main() -> None:
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    model, data, folder = (Path(argument).absolute() for argument in sys.argv[1:4])
    folder.mkdir(parents=True, exist_ok=True)
    test = circlet.load_data(data).for_evaluation()
    devices = split_by_speaker(data, folder)

    output = folder / "fleet.tflite"
    train_together(model, devices, output, overrides="".join(sys.argv[4:]))
    together = litert_accuracy(output, *test)
    alone = {path.stem: litert_accuracy(train_alone(model, path), *test) for path in devices}
    for speaker, accuracy in alone.items():
        print(f"{speaker} alone: {accuracy:.1%}")
    print(f"The fleet: {together:.1%}")
    if together < LEAST_ACCURACY or together <= max(alone.values()):
        sys.exit(f"The fleet should reach {LEAST_ACCURACY:.0%}, and beat every speaker")


if __name__ == "__main__":
    main()
