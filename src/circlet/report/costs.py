"""The memory plan and the speed."""

from circlet.kernels import host_target
from circlet.report.markup import Markup, columns, counted, figure, key, section, table, tag
from circlet.report.run import Run
from circlet.text import format_bytes
from circlet.training.plan import Plan

LAYERS_SHOWN = 5


def format_seconds(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 3600:.1f} h" if seconds >= 7200 else f"{seconds / 60:.1f} min"
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def _memory(plan: Plan, budget: int | None) -> Markup:
    parts = {
        "weights": plan.weight_bytes,
        "optimizer state": plan.optimizer_bytes,
        "gradients": plan.gradient_bytes,
        "activations": plan.activation_bytes,
        "scratch": plan.scratch_bytes,
    }
    bar = []
    sizes: list[tuple[object, int]] = []
    for index, (name, size) in enumerate(parts.items()):
        bar.append(tag("i", class_=f"part{index}", style=f"flex-grow:{size}", title=name))
        sizes.append((key(f"part{index}", name), size))
    sizes += [
        (tag("b", "Arena"), plan.arena_bytes),
        ("Prepared copies of frozen weights", plan.prepared_bytes),
        ("Frozen weights, used as they lie", plan.constant_bytes),
        ("RAM that a budget counts", plan.ram_bytes),
    ]
    if budget is not None:
        sizes.append(("Budget", budget))
    rows = ((name, f"{size:,} B", format_bytes(size)) for name, size in sizes)
    return figure("Memory plan", tag("div", *bar, class_="bar"), table((), rows))


def _speed(run: Run) -> Markup:
    timeline, plan = run.timeline, run.plan
    rows = []
    if timeline.timed_seconds:
        rate = timeline.timed_samples / timeline.timed_seconds
        rows.append(("Samples per second", f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"))
        rows.append(("A step", format_seconds(timeline.timed_seconds / timeline.timed_steps)))
    if timeline.epochs:
        rows.append(("An epoch", format_seconds(timeline.seconds / len(timeline.epochs))))
    if timeline.steps:
        rows.append(
            (f"The run, {counted(timeline.steps, 'step')}", format_seconds(timeline.seconds))
        )
    rows += [
        ("Weights in training", f"{plan.weight_bytes // 4:,}"),
        ("FLOPs of a step", f"{plan.flops:,}"),
        ("Micro-batches", f"of {plan.micro_batch}, {plan.lanes} at a time"),
        ("Kernels", f"{host_target().isa.name}, {counted(run.threads, 'thread')}"),
    ]
    return figure("Speed", table((), rows))


def _one_line(name: str) -> Markup:
    """Converters join the names of all that they fuse, which can fill a paragraph."""
    return tag("div", name, title=name, class_="one-line")


def _layers(plan: Plan) -> Markup:
    rows = (
        (
            _one_line(layer.name),
            f"{layer.flops / max(plan.flops, 1):.0%}",
            format_bytes(layer.bytes),
        )
        for layer in plan.layers[:LAYERS_SHOWN]
    )
    return table(("costliest layers", "FLOPs", "held at the peak"), rows)


def costs_section(run: Run) -> Markup:
    figures = columns(_memory(run.plan, run.budget), _speed(run))
    return section("Memory and speed", figures, _layers(run.plan))
