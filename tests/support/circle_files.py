"""Circle and TFLite files, edited through the schema's own classes."""

import flatbuffers
import numpy as np
from circle_schema import circle

import circlet
from circlet.formats.circle import schema
from support.cases.basic import behind_dequantize, quantized
from support.net import Net, mlp, random_batch


def unpack(path):
    return circle.Model.ModelT.InitFromPackedBuf(path.read_bytes())


def record(table, **fields):
    made = schema.new_record(table)
    vars(made).update(fields)
    return made


def edited_file(model, path, edit):
    """Saves the model, then changes its tables through the schema's own bindings."""
    circlet.save(model, path)
    root = unpack(path)
    edit(root)
    builder = flatbuffers.Builder()
    builder.Finish(root.Pack(builder), path.read_bytes()[4:8])
    path.write_bytes(builder.Output())
    return path


def add_extras(root):
    main = root.subgraphs[0]
    root.description = "by hand"
    root.buffers.append(record("Buffer", data=list(b"payload")))
    root.metadata = [record("Metadata", name="note", buffer=len(root.buffers) - 1)]
    inputs = [record("TensorMap", name="image", tensorIndex=int(main.inputs[0]))]
    outputs = [record("TensorMap", name="scores", tensorIndex=int(main.outputs[0]))]
    root.signatureDefs = [
        record("SignatureDef", signatureKey="serve", inputs=inputs, outputs=outputs)
    ]


def trained(model, lr=0.1):
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.SGD(lr))
    trainer.step(*random_batch([*model.inputs, *model.outputs], 4))
    return trainer


NARROW = {
    "float16": lambda net: behind_dequantize(net, net.constant(net.weight(6, 40).data, np.float16)),
    "int8": lambda net: behind_dequantize(net, quantized(net, (6, 40))),
    "uint8": lambda net: behind_dequantize(net, quantized(net, (6, 40), np.uint8, zero_point=99)),
    "hybrid": lambda net: quantized(net, (6, 40)),
    "hybrid per channel": lambda net: quantized(net, (6, 40), per_channel=True),
}


def narrow_file(kind, path):
    net = Net()
    circlet.save(
        net.model(net.op("FULLY_CONNECTED", net.input(1, 40), NARROW[kind](net), None)), path
    )
    return circlet.load(path)


def with_tensor(path, index, model=None, **fields):
    def edit(root):
        vars(root.subgraphs[0].tensors[index]).update(fields)

    return edited_file(model or mlp(), path, edit)


class NewerSoftmaxOptions:
    def Pack(self, builder):
        builder.StartObject(2)
        builder.PrependFloat32Slot(0, 1.0, 0.0)
        builder.PrependInt32Slot(1, 0x12345678, 0)
        return builder.EndObject()


def modernize(root):
    root.subgraphs[0].operators[-1].builtinOptions = NewerSoftmaxOptions()
