"""What every peer is asked to train. It needs only NumPy, so any peer's Python can read it."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.layers import Layer

Array = NDArray[Any]
Step = Callable[[int], float | Array]
"""Takes a batch's index. Returns the loss from before the update, or an inference's output."""

# So small that hundreds of timed steps do not fit the batches and drive gradients to denormals.
LEARNING_RATE = 1e-5
BETA1 = 0.9
BETA2 = 0.999
EPSILON = 1e-7

BATCH_COUNT = 2
CHECKED_STEPS = BATCH_COUNT + 1
"""The last of these steps meets the first batch again, and so shows what the updates did."""

DESCRIPTION_FILE = "workload.json"
BATCHES_FILE = "batches.npz"
LAYERS_FILE = "layers.json"
WEIGHTS_FILE = "weights.npz"
CIRCLE_FILE = "float.circle"
TFLITE_FILE = "model.tflite"
TRAINING_TFLITE_FILE = "training.tflite"


@dataclass(frozen=True)
class Workload:
    folder: Path
    """Holds the files named above."""
    model_file: str
    """What Circlet trains."""
    loss: str
    """Either "cross_entropy", with class indices as targets, or "mse"."""
    batch_size: int
    sample_shape: list[int]
    output_size: int

    @property
    def takes_images(self) -> bool:
        return len(self.sample_shape) == 3

    @classmethod
    def read(cls, folder: Path) -> "Workload":
        return cls(folder, **json.loads((folder / DESCRIPTION_FILE).read_text()))

    def write(self, layers: Sequence[Layer], weights: Mapping[str, Array]) -> None:
        description = asdict(self)
        del description["folder"]
        (self.folder / DESCRIPTION_FILE).write_text(json.dumps(description))
        (self.folder / LAYERS_FILE).write_text(json.dumps([asdict(layer) for layer in layers]))
        np.savez(self.folder / WEIGHTS_FILE, **weights)

    def write_batches(self, to_circle_layout: Callable[[Array], Array]) -> None:
        random = np.random.default_rng(1)
        samples = (BATCH_COUNT, self.batch_size)
        # At unit variance no classifier saturates its softmax.
        inputs = random.standard_normal((*samples, *self.sample_shape), np.float32)
        # The only models without classes are autoencoders, whose target is their input.
        targets = inputs if self.loss == "mse" else random.integers(self.output_size, size=samples)
        circle_inputs = np.ascontiguousarray([to_circle_layout(batch) for batch in inputs])
        np.savez(
            self.folder / BATCHES_FILE, inputs=inputs, circle_inputs=circle_inputs, targets=targets
        )

    def batches(self, for_circle: bool = False) -> list[tuple[Array, Array]]:
        """As the layer list takes them, or else as the Circle and TFLite files do."""
        with np.load(self.folder / BATCHES_FILE) as arrays:
            inputs = arrays["circle_inputs" if for_circle else "inputs"]
            return list(zip(inputs, arrays["targets"], strict=True))

    def layers(self) -> list[Layer]:
        return [Layer(**fields) for fields in json.loads((self.folder / LAYERS_FILE).read_text())]

    def weights(self) -> Iterator[tuple[str, Array]]:
        """One at a time, so that no second copy of them all counts towards a peer's memory."""
        with np.load(self.folder / WEIGHTS_FILE) as arrays:
            yield from arrays.items()


def channels_last(array: Array) -> Array:
    """NCHW images as NHWC, and OIHW filters as OHWI. Other arrays stay as they are."""
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)) if array.ndim == 4 else array
