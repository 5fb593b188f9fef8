"""A language model's exhibit: some prompts with their answers, and its own before and after."""

from collections.abc import Sequence

import numpy as np

from circlet.data.dataset import IGNORED
from circlet.data.tokenizer import Text
from circlet.report.charts import Chart
from circlet.report.exhibits import Exhibit, Showing, quotation
from circlet.training.answers import Answerer

PROMPTS, CANDIDATES = 3, 200
MOST_TOKENS = 40
OPENING = 12
"""Of a text that has no prompt, these tokens stand in for one."""
MOST_CHARACTERS = 300


def _answer(title: str, text: Text, ids: Sequence[int]) -> Chart:
    ends = [place for place, token in enumerate(ids) if token in text.end_ids]
    return quotation(title, text.decode(ids[: ends[0]]) if ends else text.decode(ids) + "…")


def _prompt(text: Text, ids: Sequence[int]) -> Chart:
    words = text.decode(ids)
    is_long = len(words) > MOST_CHARACTERS
    return quotation("Prompt", "…" + words[-MOST_CHARACTERS:] if is_long else words)


def exhibit(showing: Showing) -> Exhibit | None:
    text = showing.text
    if text is None or "perplexity" not in showing.after.scores.whole:
        return None
    samples = showing.samples.read(slice(CANDIDATES))
    ids, is_scored = samples.inputs[0], samples.targets[0] != IGNORED
    starts, ends = is_scored.argmax(1), ids.shape[1] - is_scored[:, ::-1].argmax(1)
    starts = np.where(starts > 1, starts, np.clip(ends // 2, 1, OPENING))
    # Short prompts are the quickest to answer, and to read.
    different = {ids[row, : starts[row]].tobytes(): row for row in range(len(ids))}
    rows = sorted(different.values(), key=lambda row: starts[row])[:PROMPTS]
    stops = np.minimum(starts + MOST_TOKENS, ids.shape[1])
    is_open = 1 in showing.after.model.inputs[0].unknown_axes
    length = int(stops[rows].max()) if is_open else ids.shape[1]

    answers = {"In the data": [ids[r, starts[r] : min(ends[r], stops[r])].tolist() for r in rows]}
    for title, stage in (("Before", showing.before), ("After", showing.after)):
        answerer = Answerer(stage.model, length, stage.threads)
        answers[title] = [
            answerer.answer(ids[row, :length], starts[row], stops[row], text.end_ids)
            for row in rows
        ]
    figures = []
    for place, row in enumerate(rows):
        figures.append(_prompt(text, ids[row, : starts[row]].tolist()))
        figures += [_answer(title, text, found[place]) for title, found in answers.items()]
    remark = f"The model always takes its likeliest token, for up to {MOST_TOKENS} tokens."
    return Exhibit("Answers", remark, figures, "quarters")
