"""A page's sections that show the samples themselves. Each task has a module that makes its own."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from markupsafe import Markup

from circlet.data.labels import gives_probabilities
from circlet.data.preprocessing import is_channels_first
from circlet.data.samples import Arrays
from circlet.data.spool import rows_per_chunk
from circlet.data.tokenizer import Text
from circlet.ir import Array, Model
from circlet.ir.storage import widen
from circlet.report.charts import Chart, tag
from circlet.report.run import Evaluation
from circlet.runtime.session import Session

WIDEST_PICTURE = 400
COLOURS = ("#e8590c", "#1c7ed6", "#2f9e44", "#ae3ec9", "#f2b705", "#0ca678", "#e64980", "#845c3a")


@dataclass(frozen=True)
class Stage:
    """Before training, or after it."""

    model: Model
    """Up to the tensors that the targets are for."""
    scores: Evaluation
    threads: int

    def answers(self, samples: Arrays) -> Iterator[tuple[Arrays, list[Array]]]:
        """A few samples at a time, with the model's real outputs for them."""
        session, stride = Session(self.model, self.threads), rows_per_chunk(samples.inputs[0])
        for start in range(0, samples.count, stride):
            some = samples.read(slice(start, start + stride))
            pairs = zip(session.run(*some.inputs), self.model.outputs, strict=True)
            yield some, [widen(array, tensor.quantization) for array, tensor in pairs]

    def verdicts(self, samples: Arrays) -> tuple[Array, Array]:
        """Each sample's answer, and by how much the score of its label leads all others."""
        threshold = 0.5 if gives_probabilities(self.model) else 0.0
        answers, leads = [], []
        for some, (scores, *_) in self.answers(samples):
            scores = scores.reshape(some.count, -1).astype(np.float64)
            if scores.shape[1] == 1:
                scores = np.hstack([np.full_like(scores, threshold), scores])
            is_label = np.arange(scores.shape[1]) == labels_of(some)[:, None]
            answers.append(scores.argmax(1))
            own = np.where(is_label, scores, 0).sum(1)
            leads.append(own - np.where(is_label, -np.inf, scores).max(1))
        return np.concatenate(answers), np.concatenate(leads)


@dataclass(frozen=True)
class Showing:
    """What an exhibit is made from."""

    samples: Arrays
    losses: Sequence[str]
    before: Stage
    after: Stage
    ignore_label: int | None = None
    text: Text | None = None
    """If the samples were read from text."""


@dataclass(frozen=True)
class Exhibit:
    title: str
    remark: str
    figures: Sequence[Chart]
    layout: Literal["columns", "thirds", "quarters"] = "columns"
    legend: Sequence[tuple[str, str]] = ()
    """The colour and the name of each class."""


def labels_of(samples: Arrays) -> Array:
    """Each sample's class, from an index, a share for yes, or a row of shares."""
    rows = np.reshape(samples.targets[0], (samples.count, -1))
    return np.asarray(rows.argmax(1) if rows.shape[1] > 1 else np.rint(rows[:, 0]), np.int64)


def worst_to_best(merits: Sequence[float], count: int) -> Array:
    """Up to so many rows, evenly spread over the ranks."""
    places = np.unique(np.linspace(0, len(merits) - 1, count).round().astype(int))
    return np.asarray(np.argsort(merits, kind="stable")[places])


def quotation(title: str, words: str) -> Chart:
    lines = (tag("p", line) for line in words.strip().splitlines())
    return Chart(title, tag("blockquote", Markup().join(lines)))


def colour_of(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def as_pixels(sample: Array, model: Model) -> Array:
    """A picture as the model takes it, as bytes [height, width, 3] that use their whole range."""
    values = np.asarray(sample, np.float32)
    values = values.transpose(1, 2, 0) if is_channels_first(values[None]) else np.atleast_3d(values)
    values = values[..., :3] if values.shape[2] >= 3 else values[..., :1].repeat(3, 2)
    if model.card.input(0).colour == "bgr":
        values = values[..., ::-1]
    return np.asarray(np.rint(255 * (values - values.min()) / (np.ptp(values) or 1)), np.uint8)


def embedded(pixels: Array, width: float, height: float, is_photo: bool = True) -> Markup:
    """An SVG image of that size, from RGB or RGBA bytes. What is no photo stays sharp."""
    from PIL import Image

    image, file, kind = Image.fromarray(pixels), io.BytesIO(), "jpeg" if is_photo else "png"
    if is_photo:
        image.thumbnail((WIDEST_PICTURE, WIDEST_PICTURE))
    image.save(file, kind)
    return tag(
        "image",
        href=f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}",
        width=width,
        height=height,
        preserveAspectRatio="none",
        class_="photo" if is_photo else "sharp",
    )
