"""A language model's own answers to a few prompts, by always taking its likeliest token."""

from collections.abc import Collection

import numpy as np

from circlet.compiler import Task
from circlet.ir import INT32, Array, Model, Tensor
from circlet.kernels import host_target
from circlet.ops import Builder
from circlet.passes.variables import Variables
from circlet.runtime.engine import Engine, Planner
from circlet.runtime.interface import Interface
from circlet.training.step.ignoring import IGNORED


class Answerer:
    """For a network that takes only token ids, and texts of one length.

    It keeps no cache, so each run takes the whole text. A run also checks a guess at the rest of
    the answer, which is what the run before it gave, and so often gains several tokens.
    """

    def __init__(self, network: Model, length: int, threads: int) -> None:
        interface = Interface(network)
        forward = interface.forward(((length,),), Variables()).graph
        (ids,), (logits,) = forward.inputs, forward.outputs
        g, wanted = Builder(forward.nodes), Tensor("wanted", (*ids.shape, 1), INT32)
        graph = g.graph([ids, wanted], [g.emit("likeliest_token", logits, wanted)])
        self._task = Task(graph, interface.file_batch_size)
        self._engine = Engine(Planner(host_target(threads), interface.file_batch_size))

    def answer(self, text: Array, start: int, stop: int, ends: Collection[int]) -> list[int]:
        """What follows `text[:start]`, with the token that ends it. The rest is a first guess."""
        ids, places, done = np.array([text], np.int64), np.arange(len(text)), start
        while done < stop and (done == start or ids[0, done - 1] not in ends):
            wanted = np.where((places >= done - 1) & (places < stop - 1), 0, IGNORED)
            (likeliest,), _ = self._engine.run(self._task, [ids, wanted[None]])
            following = likeliest[0, done - 1 : stop - 1].astype(np.int64)
            is_last = (following != ids[0, done:stop]) | np.isin(following, list(ends))
            ids[0, done:stop] = following
            done += int(is_last.argmax()) + 1 if is_last.any() else len(following)
        return list(ids[0, start:done].tolist())
