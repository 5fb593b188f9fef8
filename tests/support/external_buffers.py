"""TFLite files whose weights lie in files beside them."""

import flatbuffers
import pytest

from circlet.formats.circle import encode
from support.net import mlp

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")


def with_external_weights(folder, names=("first.bin", "second.bin"), **fields):
    """Each layer's matrix is in a file of its own, numbered as LiteRT's converter does."""
    root = schema.ModelT.InitFromPackedBuf(encode(mlp(), "tflite"), 0)
    graph, root.externalBufferGroups, root.externalBuffers = root.subgraphs[0], [], []
    folder.mkdir(exist_ok=True)
    for index, (operator, name) in enumerate(zip(graph.operators, names, strict=True)):
        tensor = graph.tensors[operator.inputs[1]]
        values, root.buffers[tensor.buffer].data = bytes(root.buffers[tensor.buffer].data), None
        (folder / name).write_bytes(bytes(64) + values)
        group, entry = schema.ExternalBufferGroupT(), schema.ExternalBufferT()
        group.name, tensor.externalBuffer = name, 1 << 31 | index
        vars(entry).update(id=tensor.externalBuffer, group=index, offset=64, length=len(values))
        vars(entry).update(fields)
        root.externalBufferGroups.append(group)
        root.externalBuffers.append(entry)
    builder = flatbuffers.Builder()
    builder.Finish(root.Pack(builder), b"TFL3")
    (folder / "model.tflite").write_bytes(builder.Output())
    return folder / "model.tflite"
