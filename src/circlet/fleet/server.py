"""The server: from a run config to a trained model file."""

from functools import partial
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import Strategy

from circlet.fleet.aggregator import Aggregator
from circlet.fleet.config import STRATEGY_OPTIONS, RunConfig, read_run_config
from circlet.fleet.courier import Courier
from circlet.fleet.parcel import Parcel
from circlet.fleet.protocol import log, to_record
from circlet.fleet.restarts import first_version_terms, mark_finished, mark_unfinished, take_up_run
from circlet.fleet.shared_model import SharedModel
from circlet.fleet.strategies import choose_strategy
from circlet.fleet.supervisor import Supervisor
from circlet.formats import check_savable, load, save
from circlet.formats.class_names import with_class_names
from circlet.ir.offline import require_weights
from circlet.training.checkpoint_folder import CheckpointFolder
from circlet.training.settings import resolve_settings


def _pack(config: RunConfig) -> Parcel:
    model = load(config.model, signature=config.signature)
    require_weights(model)
    model = config.with_head(model)
    if config.class_names:
        model = with_class_names(model, config.class_names)
    training = dict(config.training)
    settings = resolve_settings(model, **training)
    if "trainable" in training:  # it may name a file, which devices do not have
        training["trainable"] = settings.trainable
    if terms := first_version_terms(model, settings, config):
        training["trainable"] = terms
    return Parcel.pack(model, config.signature, training, config.scaling)


def _plan(config: RunConfig, aggregator: Aggregator) -> dict[str, Any]:
    options = {STRATEGY_OPTIONS + key: value for key, value in config.strategy_options.items()}
    training = dict(config.training)
    training["local-epochs"] = training.pop("epochs")
    others = {"strategy": aggregator.name, "class-names": config.class_names}
    plan = training | config.scaling | options | others
    return {key.replace("_", "-"): value for key, value in plan.items()}


def _serve(grid: Grid, config: RunConfig, aggregator: Aggregator) -> None:
    parcel = _pack(config)
    # The server too works on the parcel's copy, since a save may round or rename a new head.
    model, settings = parcel.unpack()
    check_savable(model, config.output)
    folder = CheckpointFolder(config.checkpoint)
    shared = SharedModel(model, settings, folder, aggregator, _plan(config, aggregator))
    courier = Courier(grid, parcel, config.timeout)
    after_round = partial(mark_unfinished, folder.path)
    supervisor = Supervisor(
        aggregator, shared, courier, parcel.digest, config.max_examples, after_round
    )
    with folder:
        take_up_run(shared, config)
        if shared.rounds < config.rounds:
            courier.wait_for(config.min_devices)
        # It takes more than one pass if some rounds bring nothing.
        while left := config.rounds - shared.rounds:
            supervisor.start(courier, to_record(shared.weights), left, config.timeout)
        save(shared.model, config.output)
        mark_finished(folder.path)
    log.info("Wrote %s", config.output)


def make_server_app(strategy: Strategy | str | None = None) -> ServerApp:
    """A server with this Flower strategy, or the stock one of this name; else the run config's."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        config = read_run_config(context.run_config)
        choice = config.strategy if strategy is None else strategy
        _serve(grid, config, choose_strategy(choice, config.strategy_options))

    return app


server_app = make_server_app()
