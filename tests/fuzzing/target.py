"""A parser under test: its seeds, how to damage them, and how the result is used."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

import circlet

# Against so small a machine, a model that asks for much must be refused and not attempted.
MACHINE_BYTES = 64 << 20


@dataclass
class Target:
    seeds: list[Callable]
    damage: Callable
    use: Callable
    file_name: str = "input"
    _built: dict = field(default_factory=dict)

    def any_seed(self, rng, folder):
        seed = rng.choice(self.seeds)
        if seed not in self._built:
            try:
                self._built[seed] = seed(folder)
            except circlet.UnsupportedError:  # the format lacks this operator
                return self.any_seed(rng, folder)
        return self._built[seed]

    def accepts(self, content, folder):
        """False for a CircletError. Any other exception is a fault."""
        path = folder / self.file_name
        path.write_bytes(content)
        try:
            self.use(path)
        except circlet.CircletError:
            return False
        return True


def may_refuse():
    """A refusal here says nothing about the next use."""
    return contextlib.suppress(circlet.CircletError)
