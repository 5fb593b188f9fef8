"""The server: from a run config to a trained model file."""

from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import Strategy

from circlet.analysis.tail import network_of
from circlet.data.loader import with_cutting
from circlet.fleet.config import (
    HELD_OUT_SHARE,
    STRATEGY_OPTIONS,
    RunConfig,
    as_key,
    read_run_config,
)
from circlet.fleet.protocol import BEST, HeldOut, Payload, log, to_record
from circlet.fleet.recipe import choose_recipe, decay
from circlet.fleet.rounds import Supervisor, Transport
from circlet.fleet.shared_model import ROUNDS, SharedModel
from circlet.fleet.strategies import Aggregator, choose_strategy
from circlet.fleet.verdict import decide, lacking_classes
from circlet.formats import check_savable, load, save
from circlet.formats.class_names import with_class_names
from circlet.ir import Model
from circlet.ir.model import require_weights
from circlet.support.errors import CheckpointError, CircletError, OutputError, spelling_settings
from circlet.support.files import atomic_write
from circlet.tools.inputs import Reading, with_given_scaling
from circlet.training.fit.resumption import earlier_readings, run_settings
from circlet.training.fit.run_folder import CheckpointFolder, saved_setup
from circlet.training.settings import Settings, Trainable, resolve_settings

FINISHED = "FINISHED"
"""A file in the folder, from when the output is written or refused until another round is saved."""

NOTHING_WRITTEN = "nothing was written"
"""How the error of a run that improved nothing begins. Flower passes on only its text."""


def mark_finished(folder: Path) -> None:
    with atomic_write(folder / FINISHED):
        pass


def mark_unfinished(folder: Path) -> None:
    try:
        (folder / FINISHED).unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(f"cannot remove {folder / FINISHED}: {error.strerror}") from error


def earlier_terms(model: Model, settings: Settings, config: RunConfig) -> Trainable | None:
    """`trainable` as an earlier Circlet read it, if the run that goes on began there."""
    saved = saved_setup(config.checkpoint)
    if saved is None:
        return None
    is_extended = config.rounds > saved.settings.get(ROUNDS, 0)
    if (config.checkpoint / FINISHED).exists() and not (is_extended or config.is_checkpoint_given):
        return None
    terms = run_settings(model, settings, config.checkpoint).trainable
    return terms if terms in earlier_readings(model, settings.trainable) else None


def _refusal(config: RunConfig, cause: str, advice: str) -> CheckpointError:
    return CheckpointError(
        f"the run in {config.checkpoint} {cause}; {advice}, or for a new run remove that folder"
    )


def take_up_run(shared: SharedModel, config: RunConfig) -> None:
    """A finished run is never passed off as a new one, and an unfinished one is never dropped."""
    is_finished = (config.checkpoint / FINISHED).exists()
    if is_finished and not config.is_checkpoint_given and not shared.extends_saved(config.rounds):
        log.info("The last run to %s is finished, so this is a new one", config.output)
        return
    saved = shared.resume()
    if saved is None:
        return
    if shared.rounds > config.rounds:
        cause = f"has had {shared.rounds} rounds, more than the {config.rounds} asked for"
        raise _refusal(config, cause, "raise rounds")
    name_it = f'to take it up all the same, give checkpoint="{config.checkpoint}"'
    if saved.changed and not config.is_checkpoint_given:
        raise _refusal(config, f"is unfinished, and had another {saved.changed[0]}", name_it)
    if shared.rounds < config.rounds:
        log.info("Resuming after round %d of %d", shared.rounds, config.rounds)
        return

    cause = f"has had its {shared.rounds} rounds, so nothing would train"
    if saved.changed or (is_finished and config.output.exists()):
        raise _refusal(config, cause, "raise rounds")
    if not saved.has_plan and not config.is_checkpoint_given and config.output.exists():
        raise _refusal(config, cause, name_it)
    log.warning("The run in %s has had its rounds; writing its result", config.checkpoint)


def _pack(original: Model, config: RunConfig) -> Payload:
    require_weights(original)
    reading = Reading(**config.reading)
    model = with_cutting(with_given_scaling(config.with_head(original), reading), reading)
    if config.class_names:
        model = with_class_names(model, config.class_names)
    training = dict(config.training)
    settings = resolve_settings(model, **training)
    if "trainable" in training:  # it may name a file, which devices do not have
        training["trainable"] = settings.trainable
    if terms := earlier_terms(model, settings, config):
        training["trainable"] = terms
    return Payload.pack(model, config.signature, training, config.reading)


def _plan(config: RunConfig, aggregator: Aggregator) -> dict[str, Any]:
    options = {STRATEGY_OPTIONS + key: value for key, value in config.strategy_options.items()}
    training = dict(config.training)
    training["local-epochs"] = training.pop("epochs")
    others = {"strategy": aggregator.name, "class-names": config.class_names}
    plan = training | config.reading | options | others
    return {key.replace("_", "-"): value for key, value in plan.items()}


def _held_out(shared: SharedModel, config: RunConfig, seed: int) -> HeldOut | None:
    """A run keeps what it began with, since it has trained on all other samples."""
    if config.keep_best is False:
        return None
    if not shared.rounds:
        return HeldOut(config.validation_split or HELD_OUT_SHARE, seed)
    if shared.held_out is None:
        if config.keep_best or config.validation_split:
            raise _refusal(config, "has trained on all samples", "give keep-best=false")
        log.warning("This run has held no samples out, so its last round is written unchecked")
    elif config.validation_split not in (None, shared.held_out.share):
        cause = f"began with validation-split={shared.held_out.share}"
        raise _refusal(config, cause, "give that")
    return shared.held_out


def _for_run(
    payload: Payload, original: Model, start: Model, shared: SharedModel, config: RunConfig
) -> Payload:
    recipe, settings = None, dict[str, Any]()
    if shared.may_use_recipe:
        recipe, settings = choose_recipe(
            start, config.training, config.has_new_head, config.has_open_epochs
        )
    if recipe:
        log.info(
            "Devices use %(optimizer)s, at a rate of %(lr)g and batch %(batch_size)d", settings
        )
    # A new head of the same size must also beat the one that it replaces.
    old, new = ([tensor.shape for tensor in network_of(each).outputs] for each in (original, start))
    is_rival = shared.held_out and config.has_new_head and old == new
    return payload.for_run(settings, recipe, shared.held_out, original if is_rival else None)


def _keep_best(supervisor: Supervisor, shared: SharedModel, config: RunConfig) -> None:
    """Leaves the best round in `shared`, or ends the run if the original is as good."""
    reports, classes = supervisor.final_scores(config.timeout)
    lacking = lacking_classes(classes, shared.model.class_names) if config.keeps_classes else []
    winner, reason = decide(reports, lacking)
    if winner is None:
        mark_finished(config.checkpoint)
        raise CircletError(
            f"{NOTHING_WRITTEN}: {reason}; or to write the last round unchecked, give "
            "keep-best=false"
        )
    if winner == BEST:
        shared.go_back_to_best()
    log.info("Keeping round %d: %s", shared.rounds, reason)


def _serve(grid: Grid, config: RunConfig, aggregator: Aggregator) -> None:
    original = load(config.model, signature=config.signature)
    payload = _pack(original, config)
    # The server too works on the payload's copy, since a save may round or rename a new head.
    model, settings = payload.unpack()
    check_savable(model, config.output)
    folder = CheckpointFolder(config.checkpoint)
    shared = SharedModel(model, settings, folder, aggregator, _plan(config, aggregator))
    after_round = partial(mark_unfinished, folder.path)
    with folder:
        take_up_run(shared, config)
        shared.held_out = _held_out(shared, config, settings.seed)
        payload = _for_run(payload, original, model, shared, config)
        if payload.recipe:
            aggregator.pace = lambda number: decay(number - 0.5, config.rounds)
        transport = Transport(grid, payload, config.timeout)
        supervisor = Supervisor(
            aggregator, shared, transport, payload, config.rounds, config.max_examples, after_round
        )
        if shared.rounds < config.rounds or shared.held_out:
            transport.wait_for(config.min_devices)
        # It takes more than one pass if some rounds bring nothing.
        while left := config.rounds - shared.rounds:
            supervisor.start(transport, to_record(shared.weights), left, config.timeout)
        if shared.held_out:
            _keep_best(supervisor, shared, config)
        save(shared.model, config.output)
        mark_finished(folder.path)
    log.info("Wrote %s", config.output)


def make_server_app(strategy: Strategy | str | None = None) -> ServerApp:
    """A server with this Flower strategy, or the stock one of this name; else the run config's."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        with spelling_settings(as_key):
            config = read_run_config(context.run_config)
            choice = config.strategy if strategy is None else strategy
            _serve(grid, config, choose_strategy(choice, config.strategy_options))

    return app


server_app = make_server_app()
