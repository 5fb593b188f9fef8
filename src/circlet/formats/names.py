"""Names for the tensors that a load or a save adds."""

from collections.abc import Iterable

from circlet.ir import Tensor


class Names:
    def __init__(self, taken: Iterable[Tensor | str] = (), separator: str = "#") -> None:
        self._uses = {each if isinstance(each, str) else each.name: 1 for each in taken}
        self._separator = separator

    def claim(self, wanted: str) -> str:
        """The name, with a number if it is taken."""
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}{self._separator}{self._uses[wanted]}"
        self._uses[name] = 1
        return name
