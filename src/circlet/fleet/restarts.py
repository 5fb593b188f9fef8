"""Whether a server that starts goes on with the folder's run, begins anew, or stops."""

from pathlib import Path

from circlet.errors import CheckpointError, OutputError
from circlet.files import atomic_write
from circlet.fleet.config import RunConfig
from circlet.fleet.protocol import log
from circlet.fleet.shared_model import ROUNDS, SharedModel
from circlet.ir import Model
from circlet.training.checkpoint_folder import saved_setup
from circlet.training.resuming import run_settings
from circlet.training.selection import as_in_version_1
from circlet.training.settings import Settings, Trainable

FINISHED = "FINISHED"
"""A file in the folder, from when the output is written until another round is saved."""


def mark_finished(folder: Path) -> None:
    with atomic_write(folder / FINISHED):
        pass


def mark_unfinished(folder: Path) -> None:
    try:
        (folder / FINISHED).unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(f"cannot remove {folder / FINISHED}: {error.strerror}") from error


def first_version_terms(model: Model, settings: Settings, config: RunConfig) -> Trainable | None:
    """`trainable` as Circlet 0.1.0 read it, if the run that goes on began there."""
    saved = saved_setup(config.checkpoint)
    if saved is None:
        return None
    is_extended = config.rounds > saved.settings.get(ROUNDS, 0)
    if (config.checkpoint / FINISHED).exists() and not (is_extended or config.is_checkpoint_given):
        return None
    terms = as_in_version_1(model, settings.trainable)
    return terms if run_settings(model, settings, config.checkpoint).trainable == terms else None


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
