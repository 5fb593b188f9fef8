"""The scenarios of the outcome benchmark that check the recipe. It is not to be tuned on them."""

import gzip
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.outcome_common import (
    Array,
    Maker,
    Missing,
    Part,
    Scenario,
    as_part,
    corpus_file,
    log_mel,
    mel_bands,
    sampled,
    spoken_digits,
    write_perceptron,
    written_digits,
)

FASHION = Path("/usr/share/datasets/fashion-mnist")


def new_speakers(folder: Path) -> Scenario:
    """A model of spoken digits that has heard four speakers meets two more."""
    from sklearn.neural_network import MLPClassifier

    data = np.load(corpus_file("datasets/fsdd_mfcc.npz"))
    x, y, speakers = (
        np.concatenate([data[f"{field}_train"], data[f"{field}_test"]])
        for field in ("x", "y", "speaker")
    )
    # In float32, the fitted weights can vary with the number of BLAS threads.
    x, is_known = x.reshape(len(x), -1).astype(np.float64), speakers < 4
    x = (x - x[is_known].mean(0)) / x[is_known].std()
    fitted = MLPClassifier((128, 64), random_state=0).fit(x[is_known], y[is_known])
    model = write_perceptron(fitted, folder / "words.onnx")
    rows = np.random.default_rng(18).permutation(np.flatnonzero(~is_known))
    training, test = (as_part(x[each], y[each]) for each in np.split(rows, [600]))
    return Scenario(model, training, test)


def tilted_camera(folder: Path) -> Scenario:
    """The camera that sees the hand is mounted at 60 degrees."""
    data, angle = np.load(corpus_file("datasets/hand_keypoints.npz")), np.radians(60)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])

    def signs(part: str, count: int) -> Part:
        x = (data[f"x_{part}"].reshape(-1, 21, 2) @ rotation).reshape(-1, 42)
        x /= np.abs(x).max(1, keepdims=True)
        return sampled(as_part(x, data[f"y_{part}"]), [count] * 3)

    model = corpus_file("models/hand_keypoint_f32.tflite")
    return Scenario(model, signs("train", 50), signs("test", 300))


def voice_autoencoder(folder: Path) -> Scenario:
    """An anomaly detector for toy cars learns another normal sound: speech."""
    windows = np.lib.stride_tricks.sliding_window_view
    bands = mel_bands(128, 512, 0)

    def spectra(part: str) -> Part:
        """Of each clip, the first five frames of 64 ms: 128 bands each, in decibels."""
        rows = []
        for sound, _, _ in spoken_digits(part):
            frames = windows(sound / 2**15, 512)[::256][:5] * np.hanning(512)
            if len(frames) == 5:
                power = np.abs(np.fft.rfft(frames)) ** 2 @ bands.T
                rows.append(10 * np.log10(power.ravel() + 1e-10))
        return as_part(np.array(rows), np.array(rows))

    model = corpus_file("models/toycar_autoencoder_f32.tflite")
    return Scenario(model, spectra("train"), spectra("test"))


def clothes_pictures(part: str) -> tuple[Array, Array]:
    """Fashion-MNIST's "train" or "t10k", as bytes, with the labels."""

    def read(name: str, header_size: int) -> Array:
        if not (FASHION / name).exists():
            raise Missing("it needs Debian's package dataset-fashion-mnist")
        content = gzip.decompress((FASHION / name).read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_size)

    pictures = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    return pictures, read(f"{part}-labels-idx1-ubyte.gz", 8)


def mnist_cnn_clothes(folder: Path) -> Scenario:
    def clothes(part: str, count: int) -> Part:
        x, y = clothes_pictures(part)
        return as_part(x[:count, None] / 255, y[:count])

    model = corpus_file("models/mnist_cnn.onnx")
    return Scenario(model, clothes("train", 2000), clothes("t10k", 2000), "--classes")


def resnet8_digits_int8(folder: Path) -> Scenario:
    grey, y = written_digits(lambda picture: picture.resize((32, 32), Image.Resampling.BILINEAR))
    x = np.repeat(np.rint(255 * grey[..., None]), 3, axis=-1)
    training, test = sampled(as_part(x[:1200], y[:1200]), [20] * 10), as_part(x[1200:], y[1200:])
    return Scenario(corpus_file("models/resnet8_int8.tflite"), training, test, "--classes")


def mobilenet_speakers_uint8(folder: Path) -> Scenario:
    """Who is speaking, by a picture of the spectrogram? The test has other words."""
    sounds, words, names = zip(*spoken_digits("test"), strict=True)
    pictures = (Image.fromarray(log_mel(sound).T.astype(np.float32)) for sound in sounds)
    grey = np.array([each.resize((224, 224), Image.Resampling.BILINEAR) for each in pictures])
    x, y = np.repeat(grey[..., None] / 13 - 1, 3, axis=-1), np.unique(names, return_inverse=True)[1]
    trains = np.isin(words, ["zero", "one", "two", "three", "four"])
    training = sampled(as_part(x[trains], y[trains]), [15] * 6)
    model = corpus_file("wild/mobilenet_uint8.tflite")
    return Scenario(model, training, as_part(x[~trains], y[~trains]), "--classes")


CHECKS: dict[str, Maker] = {
    make.__name__: make
    for make in (
        new_speakers,
        tilted_camera,
        voice_autoencoder,
        mnist_cnn_clothes,
        resnet8_digits_int8,
        mobilenet_speakers_uint8,
    )
}
