"""The exhibit of a classifier of text: the texts that it does worst on."""

from dataclasses import replace

import numpy as np

from circlet.analysis.language import text_inputs
from circlet.data.samples import Arrays
from circlet.ir import Array
from circlet.report.exhibits import Exhibit, Showing, Stage, quotation
from circlet.training.lengths import choose_lengths

WORST = 12
MOST_CHARACTERS = 300


def _verdicts(stage: Stage, samples: Arrays, lengths: Array) -> tuple[Array, Array]:
    """Without most of the padding, where a mask hides it."""
    inputs = text_inputs(stage.model.graph)
    if inputs is None or inputs.length or inputs.mask is None:
        return stage.verdicts(samples)
    chosen = choose_lengths(stage.model.graph, lengths, passes=1)
    answers, leads = np.empty(len(lengths), np.int64), np.empty(len(lengths))
    buckets = np.searchsorted(chosen, lengths)
    for bucket, length in enumerate(chosen):
        cut = replace(samples, inputs=[array[:, :length] for array in samples.inputs])
        rows = np.flatnonzero(buckets == bucket)
        answers[rows], leads[rows] = stage.verdicts(cut.read(rows))
    return answers, leads


def exhibit(showing: Showing) -> Exhibit | None:
    samples, text, (first, *others) = showing.samples, showing.text, showing.after.scores.outputs
    lengths = samples.provenance.lengths if samples.provenance else None
    inputs = text_inputs(showing.after.model.graph)
    if text is None or lengths is None or inputs is None or others or not samples.targets:
        return None
    names, labels = first.class_names, np.ravel(samples.targets[0])
    if showing.losses[0] != "cross_entropy" or len(labels) != samples.count or labels.min() < 0:
        return None
    answers, leads = _verdicts(showing.after, samples, lengths)
    is_right, figures = answers == labels, []
    for row in np.lexsort((leads, is_right))[:WORST]:
        words = text.decode(samples.inputs[inputs.ids][row, : lengths[row]].tolist())
        words = words[:MOST_CHARACTERS] + "…" * (len(words) > MOST_CHARACTERS)
        verdict = "right" if is_right[row] else f"as {names[answers[row]]}"
        figures.append(quotation(f"{names[int(labels[row])]}, read {verdict}", words))
    remark = (
        f"The trained model gets {np.count_nonzero(~is_right):,} of {len(labels):,} texts wrong. "
        "Its surest mistakes come first, then its closest calls. They are spelled as the tokenizer "
        "gives them back."
    )
    return Exhibit("Texts", remark, figures, "thirds")
