"""The scenarios of the outcome benchmark that serve to develop the recipe."""

import csv
import re
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

import circlet
from benchmarks.outcome_common import (
    Array,
    Maker,
    Missing,
    OnnxFile,
    Part,
    Scenario,
    as_part,
    corpus_file,
    log_mel,
    sampled,
    spoken_digits,
    write_perceptron,
    written_digits,
)


def _hub_file(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except OSError as error:
        raise Missing(f"cannot download {name} of {repository}: {error}") from error


def _write_resnet18(path: Path, size: int) -> Path:
    """With its batch normalizations, as PyTorch exports it without optimizing."""
    from safetensors.numpy import load_file

    file = OnnxFile(load_file(_hub_file("timm/resnet18.a1_in1k", "model.safetensors")))

    def normalized(x: str, convolution: str, norm: str, stride: int) -> str:
        filters = f"{convolution}.weight"
        margin = file.weights[filters].shape[-1] // 2
        x = file.add("Conv", x, filters, strides=(stride, stride), pads=4 * [margin])
        parts = ("weight", "bias", "running_mean", "running_var")
        return file.add("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = file.add("Relu", normalized("x", "conv1", "bn1", 2))
    x = file.add("MaxPool", x, kernel_shape=(3, 3), strides=(2, 2), pads=4 * [1])
    for number in range(8):
        block = f"layer{number // 2 + 1}.{number % 2}"
        stride = 2 if number in (2, 4, 6) else 1
        branch = file.add("Relu", normalized(x, f"{block}.conv1", f"{block}.bn1", stride))
        branch = normalized(branch, f"{block}.conv2", f"{block}.bn2", 1)
        if stride > 1:
            x = normalized(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = file.add("Relu", file.add("Add", x, branch))
    features = file.add("ReduceMean", x, axes=(2, 3), keepdims=0)
    file.add("Gemm", features, "fc.weight", "fc.bias", transB=1)
    return file.write(path, (3, size, size), 1000)


def resnet18_digits(folder: Path) -> Scenario:
    size = 48
    grey, y = written_digits(
        lambda picture: picture.resize((size, size), Image.Resampling.BILINEAR)
    )
    x = np.repeat((grey[:, None] - 0.45) / 0.225, 3, axis=1)
    training = sampled(as_part(x[:1200], y[:1200]), [10] * 10)
    model = _write_resnet18(folder / "resnet18.onnx", size)
    return Scenario(model, training, as_part(x[1200:], y[1200:]), "--classes")


def slanted_digits_int8(folder: Path) -> Scenario:
    from sklearn.neural_network import MLPClassifier

    upright, y = written_digits(lambda picture: picture)
    slanted, _ = written_digits(lambda picture: picture.rotate(30, Image.Resampling.BILINEAR))
    upright, slanted = upright.reshape(-1, 64), slanted.reshape(-1, 64)
    fitted = MLPClassifier((64, 32), max_iter=500, random_state=0).fit(upright[:900], y[:900])
    model = circlet.load(write_perceptron(fitted, folder / "digits.onnx"))
    circlet.save(circlet.quantize(model, upright[:900]), folder / "digits.tflite")
    training, test = (as_part(slanted[rows], y[rows]) for rows in (np.s_[900:1100], np.s_[1200:]))
    return Scenario(folder / "digits.tflite", training, test)


def diabetes(folder: Path) -> Scenario:
    """Another clinic's instruments each have a gain and an offset of their own."""
    from sklearn.datasets import load_diabetes
    from sklearn.neural_network import MLPRegressor

    x, y = ((each - each.mean(0)) / each.std(0) for each in load_diabetes(return_X_y=True))
    fitted = MLPRegressor(hidden_layer_sizes=(32, 16), alpha=3, max_iter=2000, random_state=0)
    model = write_perceptron(fitted.fit(x[:170], y[:170]), folder / "diabetes.onnx")
    random = np.random.default_rng(18)
    x, y = x * random.uniform(0.4, 1.6, 10) + random.normal(0, 1, 10), y[:, None]
    return Scenario(model, as_part(x[170:290], y[170:290]), as_part(x[290:], y[290:]))


def blood_cells_int8(folder: Path) -> Scenario:
    """Two of the three kinds are rare in training, and all count alike in the test."""
    kinds = ["RBC", "WBC", "Platelets"]

    def cells(archive: zipfile.ZipFile, listing: str) -> Part:
        crops, labels = [], []
        for name in archive.read(f"BCCD/ImageSets/Main/{listing}.txt").decode().split():
            picture = Image.open(archive.open(f"BCCD/JPEGImages/{name}.jpg"))
            notes = ElementTree.fromstring(archive.read(f"BCCD/Annotations/{name}.xml"))
            for cell in notes.iter("object"):
                edges = ("xmin", "ymin", "xmax", "ymax")
                left, top, right, bottom = (int(cell.findtext(f"bndbox/{e}", "")) for e in edges)
                if right > left and bottom > top:
                    crops.append(picture.crop((left, top, right, bottom)).resize((80, 80)))
                    labels.append(kinds.index(cell.findtext("name", "")))
        return as_part(np.array(crops, np.float32) / 127.5 - 1, np.array(labels))

    with zipfile.ZipFile(corpus_file("datasets/bccd.zip")) as archive:
        training, test = cells(archive, "val"), cells(archive, "test")
    model = corpus_file("models/mcunet_vww_int8.tflite")
    return Scenario(model, sampled(training, [80, 6, 6]), sampled(test, [69] * 3), "--classes")


def turned_sensor(folder: Path) -> Scenario:
    """The accelerometer has other axes and twice the range. No recording is in both parts."""
    data = np.load(corpus_file("datasets/st_har.npz"))
    turned = data["recordings"][..., [1, 0, 2]] * -1 / 8000
    windows = np.lib.stride_tricks.sliding_window_view(turned, 260, axis=1)[:, ::185]

    def part(recordings: Array) -> Part:
        x = windows[recordings].reshape(-1, 3, 260).swapaxes(1, 2)
        return as_part(x, data["labels"][recordings].repeat(windows.shape[1]))

    trains = np.arange(len(turned)) % 5 == 0
    return Scenario(corpus_file("models/har_conv1d_f32.tflite"), part(trains), part(~trains))


def lstm_digits(folder: Path) -> Scenario:
    def framed(picture: Image.Image) -> Image.Image:
        return picture.resize((20, 20), Image.Resampling.BILINEAR).crop((-4, -4, 24, 24))

    x, y = written_digits(framed)
    model = corpus_file("models/mnist_lstm_f32.tflite")
    return Scenario(model, as_part(x[:300], y[:300]), as_part(x[1200:], y[1200:]))


def spoken_digits_int8(folder: Path) -> Scenario:
    words = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]

    def clips(part: str) -> Part:
        features, labels = [], []
        for sound, word, _ in spoken_digits(part):
            features.append(log_mel(sound).ravel())
            labels.append(words.index(word))
        return as_part(np.array(features), np.array(labels))

    training, test = sampled(clips("train"), [30] * 10), clips("test")
    return Scenario(corpus_file("models/micro_speech_int8.tflite"), training, test, "--classes")


def restaurant_ratings(folder: Path) -> Scenario:
    """Which rating does a description state? The test describes other restaurants."""
    from tokenizers import Padding, Tokenizer, Truncation

    repository, length = "Xenova/all-MiniLM-L6-v2", 24
    ratings = {"low": 0, "1 out of 5": 0, "average": 1, "3 out of 5": 1, "high": 2, "5 out of 5": 2}
    texts, labels, names = [], [], []
    with corpus_file("text/e2e_dev.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            facts = dict(re.findall(r"(\w[\w ]*)\[(.*?)\]", row["mr"]))
            if "customer rating" in facts and len(row["ref"].split()) <= 17:
                texts.append(row["ref"])
                labels.append(ratings[facts["customer rating"]])
                names.append(facts["name"])
    tokenizer = Tokenizer.from_file(str(_hub_file(repository, "tokenizer.json"))).compile()
    encodings = tokenizer.encode_batch(
        texts, padding=Padding(length=length), truncation=Truncation(length)
    )
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = [
        np.array([getattr(e, field) for e in encodings], np.int64) for field in fields.values()
    ]

    def part(rows: Array, count: int) -> Part:
        return sampled(Part([x[rows] for x in inputs], np.array(labels)[rows]), [count] * 3)

    trains = np.isin(names, sorted(set(names))[::2])
    model = _hub_file(repository, "onnx/model.onnx")
    return Scenario(model, part(trains, 16), part(~trains, 100), "--add-head", list(fields))


SCENARIOS: dict[str, Maker] = {
    make.__name__: make
    for make in (
        resnet18_digits,
        slanted_digits_int8,
        diabetes,
        blood_cells_int8,
        turned_sensor,
        lstm_digits,
        spoken_digits_int8,
        restaurant_ratings,
    )
}
