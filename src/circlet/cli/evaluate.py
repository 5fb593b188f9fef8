"""circlet eval"""

from dataclasses import replace
from typing import Annotated

import typer

import circlet
from circlet.cli import options
from circlet.cli.data_flags import DataFlags
from circlet.cli.groups import with_groups
from circlet.cli.output import format_metric, show_json, show_table
from circlet.support.errors import named_errors
from circlet.support.text import show
from circlet.training.metrics import ALL, OutputScores, numbered, scalars, scores_by_output

MOST_CLASSES_SHOWN = 40
WEAKEST_SHOWN = 20


@with_groups
def command(
    model_path: options.ModelPath,
    data_path: options.DataPath,
    reading: DataFlags,
    loss: options.Loss = None,
    top_k: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            metavar="K",
            help="Also show how often the true class is among the K highest. Can be repeated.",
        ),
    ] = None,
    threads: options.Threads = None,
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Score a model on labelled data: on its test part, if it has one."""
    model = circlet.load(model_path, signature=signature)
    data = reading.load(data_path, model)
    split = data.for_evaluation()
    metrics = [*(f"top_{k}" for k in top_k or ()), ALL]
    with named_errors(data_path):
        scores = circlet.evaluate(
            model, *split, options.loss_setting(loss), threads, metrics=metrics
        )
    outputs = scores_by_output(replace(model, class_names=data.class_names), scores)
    classifiers = {index: output for index, output in enumerate(outputs) if output.class_names}
    if as_json:
        for index, output in classifiers.items():
            scores.pop(numbered("confusion_pairs", index, len(outputs)), None)
            scores[numbered("classes", index, len(outputs))] = output.class_names
        show_json(scores)
        return
    show_table((name, format_metric(name, value)) for name, value in scalars(scores).items())
    for index, output in classifiers.items():
        show()
        if len(outputs) > 1:
            show(f"Output {index}, {output.name}:")
        _show_classes(output)


def _show_classes(output: OutputScores) -> None:
    metrics, count = output.metrics, len(output.class_names)
    shown = list(range(count))
    if count > MOST_CLASSES_SHOWN:
        shown = output.weakest_first()[:WEAKEST_SHOWN]
        show(f"The {len(shown)} of {count:,} classes with the lowest recall; --json has them all.")
    rows = [
        (
            output.class_names[index],
            format_metric("precision", metrics["precision"][index]),
            format_metric("recall", metrics["recall"][index]),
            f"{metrics['support'][index]:,}",
        )
        for index in shown
    ]
    show_table([("class", "precision", "recall", "support"), *rows], right=(1, 2, 3))
