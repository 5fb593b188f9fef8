"""The model's files and the training settings: all that a device has to be sent only once."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from circlet.fleet.protocol import from_record, to_record
from circlet.formats import load, save
from circlet.ir import Model
from circlet.support.errors import ModelError, OutputError
from circlet.training.settings import Settings, resolve_settings

FILES, MANIFEST = "circlet.support.files", "circlet.manifest"


@dataclass(frozen=True)
class Parcel:
    files: Mapping[str, bytes]
    """By name. An ONNX model may have its weights in a second file."""
    manifest: str
    """JSON: which file is the model, its signature, the settings, and the scaling of data."""

    @classmethod
    def pack(
        cls,
        model: Model,
        signature: str | None,
        settings: Mapping[str, Any],
        scaling: Mapping[str, Any],
    ) -> Self:
        assert model.source is not None
        name = "model.zip" if model.source.package else f"model.{model.source.format}"
        with tempfile.TemporaryDirectory(prefix="circlet-") as folder:
            save(model, Path(folder, name))
            files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        manifest = {"model": name, "signature": signature, "settings": settings, "scaling": scaling}
        return cls(files, json.dumps(manifest, sort_keys=True))

    @classmethod
    def found_in(cls, records: RecordDict) -> Self | None:
        """In a message's content, or in a device's state."""
        if FILES not in records:
            return None
        arrays = from_record(records.array_records[FILES])
        files = {name: array.tobytes() for name, array in arrays.items()}
        return cls(files, str(records.config_records[MANIFEST]["json"]))

    def put_in(self, records: RecordDict) -> None:
        records.update(self._records)

    @cached_property
    def _records(self) -> RecordDict:
        # As arrays, since those are what Flower cuts into chunks when they are large.
        arrays = {name: np.frombuffer(content, np.uint8) for name, content in self.files.items()}
        manifest = ConfigRecord({"json": self.manifest})
        return RecordDict({FILES: to_record(arrays), MANIFEST: manifest})

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(self.manifest.encode())
        for name in sorted(self.files):
            digest.update(hashlib.sha256(self.files[name]).digest())
        return digest.hexdigest()

    @property
    def scaling(self) -> dict[str, Any]:
        return dict(json.loads(self.manifest)["scaling"])

    def unpack(self) -> tuple[Model, Settings]:
        manifest = json.loads(self.manifest)
        for name in (manifest["model"], *self.files):
            if Path(name).name != name:
                raise ModelError(f"the server's model has a file with a folder in its name: {name}")
        try:
            with tempfile.TemporaryDirectory(prefix="circlet-") as folder:
                for name, content in self.files.items():
                    Path(folder, name).write_bytes(content)
                path = Path(folder, manifest["model"])
                model = load(path, signature=manifest["signature"], mapped=False)
        except OSError as error:
            raise OutputError(
                f"cannot put the model in a temporary folder: {error.strerror}; set TMPDIR"
            ) from error
        assert model.source is not None
        # Errors should not speak of a temporary file.
        model = replace(model, source=replace(model.source, path="the fleet's model"))
        return model, resolve_settings(model, **manifest["settings"])
