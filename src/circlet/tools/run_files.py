"""The files of a fine-tuning run, of which none may replace another."""

import os
from dataclasses import dataclass
from pathlib import Path

from circlet.analysis.branches import find_branches
from circlet.formats import check_savable, gets_own_folder, is_adapter
from circlet.ir import Model
from circlet.support.errors import OutputError, SettingsError, setting
from circlet.support.files import check_writable, is_same_file, new_folder
from circlet.tools.inputs import path_of
from circlet.tools.overwriting import check_output
from circlet.training.fit.run_folder import NAME, make_folder
from circlet.training.step.runner import Runner


@dataclass(frozen=True)
class RunFiles:
    """Those of a run. A model or data that was given as an object has none."""

    model: Path | None
    data: Path | None
    output: Path | None
    checkpoint: Path | None
    report: Path | None
    log: Path | None

    def by_role(self) -> dict[str, Path]:
        files = {"model": self.model, "data": self.data, "output": self.output}
        return {role: path for role, path in files.items() if path}

    def prepare_checkpoint(self) -> None:
        """Refuse a clash with the output, and make the folder early if the output needs it."""
        if not (self.checkpoint and self.output):
            return
        folder, output = (Path(os.path.realpath(path)) for path in (self.checkpoint, self.output))
        if folder.is_relative_to(output):
            given = setting("checkpoint", str(self.checkpoint))
            raise SettingsError(f"{given} must lie outside the output, {self.output}")
        if folder.is_relative_to(output.parent) and not output.parent.exists():
            make_folder(self.checkpoint)

    def check(self, original: Model, model: Model) -> None:
        """Each file to write must be writable, and must replace no other file of the run."""
        if self.output:
            if not is_adapter(self.output):  # which the model gives only once it has branches
                check_savable(model, self.output)
            self._make_shared_folder(model, self.output)
            check_output(self.output, original, self.data, is_model=True)
        folder = self.checkpoint
        taken = self.by_role() | ({"checkpoint folder": folder} if folder else {})
        for role, path in (("report", self.report), ("log", self.log)):
            if path is None:
                continue
            given = setting(role, str(path))
            for other_role, other in taken.items():
                if is_same_file(path, other):
                    raise OutputError(f"{given} would replace the {other_role}")
            if folder and is_same_file(path.parent, folder):
                if NAME.fullmatch(path.name):
                    raise OutputError(f"{given} would replace a checkpoint")
                make_folder(folder)
            saved = folder.glob("checkpoint-*.safetensors") if folder else ()
            check_output(path, original, self.data, checkpoint=saved)
            check_writable(path)
            taken[role] = path

    def _make_shared_folder(self, model: Model, output: Path) -> None:
        """Saving would make it, but the report or the log needs it earlier."""
        others = (path for path in (self.report, self.log) if path)
        is_shared = any(is_same_file(path.parent, output.parent) for path in others)
        if is_shared and gets_own_folder(model, output):
            with new_folder(output.parent):
                pass

    def check_result(self, runner: Runner) -> None:
        """What shows only once the data has its tokenizer, and the weights have been chosen."""
        if self.output is None:
            return
        spec = runner.spec
        if not is_adapter(self.output):
            source = spec.model.source
            if source and (source.tokenizer or spec.model.card != source.card):
                check_savable(spec.model, self.output)
            return
        model = runner.state.model()
        check_savable(model, self.output)
        factors = {t.name for branch in find_branches(model.graph).values() for t in branch}
        if others := [tensor.name for tensor in spec.trained.tensors if tensor.name not in factors]:
            raise OutputError(
                f"cannot write {self.output}: an adapter holds only LoRA's side branches, but "
                f"{others[0]!r} would train too"
            )


def path_to_write(name: str, given: object) -> Path | None:
    if given is not None and path_of(given) is None:
        raise OutputError(f"{setting(name)} must be a path, not a {type(given).__name__}")
    return path_of(given)
