"""The sizes of an ONNX file's other inputs that follow from the shapes of some."""

from collections.abc import Mapping

from circlet.formats.onnx import protos
from circlet.formats.onnx.symbols import Relations
from circlet.ir import Model, Shape


def _solved(
    model: Model, declared: Mapping[str, list[str]], sizes: dict[str, int]
) -> dict[str, int]:
    """With the symbols that formulas or a decoder's cache tie to the given ones alone."""
    assert model.source is not None
    relations = Relations(model.source.document.proto.graph)
    symbols = {symbol for each in declared.values() for symbol in each}
    empty = set(declared) - {tensor.name for tensor in model.inputs}
    # What comes out the same, whatever the open sizes are, does not depend on them.
    first, second = (
        relations.solved(dict.fromkeys(symbols, other) | sizes, other, empty) for other in (1, 2)
    )
    return {symbol: size for symbol, size in first.items() if second.get(symbol) == size} | sizes


def following_sizes(model: Model, given: Mapping[str, Shape]) -> dict[str, dict[int, int]]:
    """For each input that is not given, the sizes that follow, by axis."""
    assert model.source is not None
    declared = {
        value.name: [str(each) for each in protos.declared_dimensions(value) or ()]
        for value in protos.data_inputs(model.source.document.proto.graph)
    }
    inputs = [x for x in model.inputs if len(declared.get(x.name, ())) == x.rank]
    sizes: dict[str, int] = {}
    for x in inputs:
        for axis in x.unknown_axes if x.name in given else ():
            sizes.setdefault(declared[x.name][axis], given[x.name][axis])
    batches = {given[x.name][0] for x in inputs if x.name in given and 0 in x.unknown_axes}
    sizes, found = _solved(model, declared, sizes), {}
    for x in inputs:
        if x.name in given:
            continue
        symbols = declared[x.name]
        own = {axis: sizes[symbols[axis]] for axis in x.unknown_axes if symbols[axis] in sizes}
        # PyTorch may give the batch of a mask a name of its own.
        if own and 0 in x.unknown_axes and len(batches) == 1 and "mask" in x.name.lower():
            own.setdefault(0, min(batches))
        found[x.name] = own
    return found
