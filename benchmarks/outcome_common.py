"""What a scenario of the outcome benchmark is, and the pieces that both groups are made of."""

import os
import wave
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

Array = np.ndarray[Any, Any]


class Part(NamedTuple):
    inputs: list[Array]
    """Real values, as the deployed application feeds them."""
    targets: Array


@dataclass(frozen=True)
class Scenario:
    model: Path
    training: Part
    test: Part
    head: str | None = None
    """The flag that gives the model the data's classes, if it needs one."""
    input_names: Sequence[str] = ()
    """Needed only for several inputs."""

    @property
    def is_regression(self) -> bool:
        return self.training.targets.dtype.kind == "f"

    @property
    def classes(self) -> int:
        return int(self.training.targets.max()) + 1


Maker = Callable[[Path], Scenario]
"""It may write its model to the folder that it is given."""


class Missing(Exception):
    """A model or a data set that this machine does not have."""


def corpus_file(name: str) -> Path:
    folder = os.environ.get("CIRCLET_CORPUS")
    if not folder or not Path(folder, name).exists():
        raise Missing(f"it needs {name} in the folder that CIRCLET_CORPUS names")
    return Path(folder, name)


def as_part(x: Array, y: Array) -> Part:
    return Part([x.astype(np.float32)], y.astype(np.float32 if y.dtype.kind == "f" else np.int64))


def sampled(part: Part, counts: Sequence[int]) -> Part:
    """With at most this many samples of each class."""
    random = np.random.default_rng(18)
    by_class = [np.flatnonzero(part.targets == label) for label in range(len(counts))]
    picks = [random.permutation(rows)[:count] for rows, count in zip(by_class, counts, strict=True)]
    rows = random.permutation(np.concatenate(picks))
    return Part([array[rows] for array in part.inputs], part.targets[rows])


def written_digits(edit: Callable[[Image.Image], Image.Image]) -> tuple[Array, Array]:
    """From 0 to 1. They lie in the order of their writers, so a slice holds other hands."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pictures = (Image.fromarray(image.astype(np.float32) / 16) for image in digits.images)
    return np.array([edit(picture) for picture in pictures]), digits.target


def spoken_digits(part: str) -> Iterator[tuple[Array, str, str]]:
    """Each clip of "train" or "test": its 16-bit sound at 8 kHz, up to a second; word; speaker."""
    with zipfile.ZipFile(corpus_file("datasets/fsdd_wav.zip")) as archive:
        for name in sorted(name for name in archive.namelist() if name.startswith(part)):
            with wave.open(archive.open(name)) as file:
                sound = np.frombuffer(file.readframes(8000), "<i2")
            _, word, take = name.split("/")
            yield sound, word, take.split("_")[0]


def mel_bands(count: int, fft_size: int, lowest_hertz: float) -> Array:
    """Triangular weights for the spectrum of sound at 8 kHz, one row for each band."""
    mels = np.log1p(np.fft.rfftfreq(fft_size, 1 / 8000) / 700)
    edges = np.linspace(np.log1p(lowest_hertz / 700), mels[-1], count + 2)
    return np.array([np.interp(mels, edges[i : i + 3], (0, 1, 0)) for i in range(count)])


def log_mel(sound: Array) -> Array:
    """Centred in a second at 8 kHz: 49 frames of 40 bands, from 0 to 26 as micro_speech's are."""
    margin = 8000 - len(sound)
    sound = np.pad(sound, (margin // 2, margin - margin // 2))
    frames = np.lib.stride_tricks.sliding_window_view(sound, 240)[::160] * np.hanning(240)
    energies = np.abs(np.fft.rfft(frames, 512)) @ mel_bands(40, 512, 125).T
    return np.asarray(26 + 5 * np.log(energies / energies.max() + 1e-6)).clip(0)


class OnnxFile:
    def __init__(self, weights: dict[str, Array]) -> None:
        self.weights, self._nodes = weights, list[onnx.NodeProto]()

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op.lower()}{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def write(self, path: Path, sample_shape: Sequence[int], outputs: int) -> Path:
        """Its input is "x", and its output that of the last node."""
        used = {name for node in self._nodes for name in node.input} & self.weights.keys()
        kind, last = onnx.TensorProto.FLOAT, self._nodes[-1].output[0]
        graph = helper.make_graph(
            self._nodes,
            path.stem,
            [helper.make_tensor_value_info("x", kind, [1, *sample_shape])],
            [helper.make_tensor_value_info(last, kind, [1, outputs])],
            [numpy_helper.from_array(np.float32(self.weights[n]), n) for n in sorted(used)],
        )
        opsets = [helper.make_opsetid("", 15)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
        return path


def write_perceptron(fitted: Any, path: Path) -> Path:
    """One that scikit-learn has trained."""
    file, x = OnnxFile({}), "x"
    for index, (matrix, bias) in enumerate(zip(fitted.coefs_, fitted.intercepts_, strict=True)):
        file.weights |= {f"matrix{index}": matrix, f"bias{index}": bias}
        x = file.add("Gemm", file.add("Relu", x) if index else x, f"matrix{index}", f"bias{index}")
    if fitted.out_activation_ == "softmax":
        file.add("Softmax", x)
    return file.write(path, [fitted.n_features_in_], fitted.n_outputs_)
