"""The server: from a run config to a trained model file."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import Strategy

from circlet.errors import CheckpointError
from circlet.fleet.config import RunConfig, read_run_config
from circlet.fleet.courier import Courier
from circlet.fleet.parcel import Parcel
from circlet.fleet.protocol import log, to_record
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
    return Parcel.pack(model, config.signature, training, config.scaling)


def _resume(shared: SharedModel, config: RunConfig) -> None:
    shared.resume()
    if shared.rounds > config.rounds:
        raise CheckpointError(
            f"the run in {config.checkpoint} has had {shared.rounds} rounds, more than the "
            f"{config.rounds} asked for; raise rounds, or use a new checkpoint folder"
        )
    if shared.rounds == config.rounds:
        log.warning("The run in %s is finished already", config.checkpoint)
    elif shared.rounds:
        log.info("Resuming after round %d of %d", shared.rounds, config.rounds)


def _serve(grid: Grid, config: RunConfig, strategy: Strategy) -> None:
    parcel = _pack(config)
    # The server too works on the parcel's copy, since a save may round or rename a new head.
    model, settings = parcel.unpack()
    check_savable(model, config.output)
    folder = CheckpointFolder(config.checkpoint)
    shared = SharedModel(model, settings, folder)
    courier = Courier(grid, parcel, config.timeout)
    supervisor = Supervisor(strategy, shared, courier, parcel.digest, config.max_examples)
    with folder:
        _resume(shared, config)
        if shared.rounds < config.rounds:
            courier.wait_for(config.min_devices)
        # It takes more than one pass if some rounds bring nothing.
        while left := config.rounds - shared.rounds:
            supervisor.start(courier, to_record(shared.weights), left, config.timeout)
        save(shared.model, config.output)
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
