"""Where LoRA's change stays a side branch, and where a model has such branches already.

Merging erases a small change to weights in blocks, which sit on a coarse grid. It would also copy
all of a language model.
"""

from functools import cached_property

from circlet.analysis.branches import find_branches, output_weight, rank_of
from circlet.analysis.language import scores_tokens
from circlet.formats.branches import branch_obstacles
from circlet.ir import Model, Tensor
from circlet.passes.variables import Adapter, LowRank, Use
from circlet.support.errors import SettingsError, UnsupportedError, setting

USUAL_RANK = 8


class Branching:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._is_language_model = scores_tokens(model.graph)
        self._existing = find_branches(model.graph)
        self.factors = {factor for branch in self._existing.values() for factor in branch}
        self.output_weight = None
        """A language model's, which LoRA leaves out unless it is named."""
        if self._is_language_model:
            self.output_weight = output_weight(model.graph, self.factors)

    @cached_property
    def _obstacles(self) -> dict[Tensor, str]:
        return branch_obstacles(self._model)

    def selection(
        self, weight: Tensor, use: Use, rank: int | None = None
    ) -> dict[Tensor, Adapter | None]:
        """What trains for the weight's branch. It is empty if the change is to be merged."""
        if branch := self._existing.get(weight):
            own = rank_of(branch, weight)
            if rank not in (None, own):
                raise SettingsError(
                    f"{self._model.label} has a LoRA branch of rank {own} beside {weight.name!r}, "
                    f"which {setting('trainable', f'lora:{rank}')} cannot continue; use "
                    f"'lora:{own}', or start from the original model"
                )
            return dict.fromkeys(branch)
        if not (self._is_language_model or weight.blocks):
            return {}
        obstacle = self._obstacles.get(weight)
        if obstacle is None:
            return {weight: LowRank(weight, use, rank or USUAL_RANK, is_branch=True)}
        if weight.blocks:
            raise UnsupportedError(
                f"{weight.name!r} is quantized in blocks, so it needs a side branch to learn, but "
                f"{obstacle}"
            )
        return {}
