"""Two modules of the `onnx` package, loaded without the rest of it.

`import onnx` takes up to a second, most of it for types that Circlet does not compute in. The
generated messages and the compiled schemas need none of that. They stay out of `sys.modules`
until somebody imports the package, which is then handed these very modules: a compiled one cannot
be loaded twice, and the messages must be of one class.
"""

import importlib
import importlib.util
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

PACKAGE = "onnx"
MESSAGES = "onnx.onnx_ml_pb2"
COMPILED = "onnx.onnx_cpp2py_export"


def _file_of(name: str) -> ModuleSpec | None:
    package = importlib.util.find_spec(PACKAGE)
    folders = package.submodule_search_locations if package else None
    return PathFinder.find_spec(name, folders) if folders else None


class _EarlyModules:
    """A finder and a loader, for those two names only."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loaded: dict[str, dict[str, ModuleType]] = {}
        """By its name, a module and the submodules that it made."""

    def load(self, spec: ModuleSpec) -> ModuleType:
        assert spec.loader is not None
        with self._lock:
            if spec.name not in self._loaded:
                module = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
                made = [name for name in [*sys.modules] if f"{name}.".startswith(f"{spec.name}.")]
                self._loaded[spec.name] = {name: sys.modules.pop(name) for name in made}
                self._loaded[spec.name][spec.name] = module
            return self._loaded[spec.name][spec.name]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        own = PathFinder.find_spec(name, path) if name in (MESSAGES, COMPILED) else None
        if own is None:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, origin=own.origin, loader_state=own)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self.load(spec.loader_state)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__spec__ = module.__spec__.loader_state
        sys.modules.update(self._loaded[module.__name__])


_EARLY = _EarlyModules()
sys.meta_path.insert(0, _EARLY)


def part(name: str) -> Any:
    """MESSAGES or COMPILED. A package that is laid out otherwise is imported whole."""
    spec = None if PACKAGE in sys.modules else _file_of(name)
    return _EARLY.load(spec) if spec else importlib.import_module(name)
