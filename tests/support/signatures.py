"""Edits that give a file a second signature, or StableHLO composites."""

import copy

import numpy as np
from circle_schema import circle

from circlet.formats.circle import schema
from support.circle_files import record
from support.oracles import litert

X = np.random.default_rng(0).normal(size=(1, 6)).astype(np.float32)


def signature(key, root, number):
    subgraph = root.subgraphs[number]
    inputs = [record("TensorMap", name="x", tensorIndex=int(subgraph.inputs[0]))]
    outputs = [record("TensorMap", name="y", tensorIndex=int(subgraph.outputs[0]))]
    ends = {"inputs": inputs, "outputs": outputs}
    return record("SignatureDef", signatureKey=key, subgraphIndex=number, **ends)


def add_features_signature(root):
    """A second subgraph, on the same buffers, that stops before the last layer."""
    features = copy.deepcopy(root.subgraphs[0])
    features.outputs = [int(features.operators.pop().inputs[0])]
    for tensor in features.tensors:
        tensor.name = b"features/" + tensor.name
    root.subgraphs.append(features)
    root.signatureDefs = [signature("scores", root, 0), signature("features", root, 1)]


def run_signature(path, key):
    return litert(path).get_signature_runner(key)(x=X)["y"]


def expected_outputs(weights):
    w0, b0, w1, b1 = (np.asarray(array, np.float64) for array in weights)
    features = np.maximum(X @ w0.T + b0, 0)
    return {"features": features, "scores": features @ w1.T + b1}


def add_code(root, op, custom=None):
    number = schema.OPERATOR_CODES[op]
    fields = {"deprecatedBuiltinCode": min(number, 127), "builtinCode": number}
    root.operatorCodes.append(record("OperatorCode", customCode=custom, **fields))
    return len(root.operatorCodes) - 1


def call(root, subgraph, inputs, outputs):
    options = record(
        "StableHLOCompositeOptions",
        name="test.block",
        decompositionSubgraphIndex=subgraph,
        compositeAttributes=[0],
    )
    return record(
        "Operator",
        opcodeIndex=add_code(root, "STABLEHLO_COMPOSITE"),
        inputs=inputs,
        outputs=outputs,
        builtinOptions2Type=circle.BuiltinOptions2.BuiltinOptions2.StableHLOCompositeOptions,
        builtinOptions2=options,
    )


def vector(name):
    return record("Tensor", name=name, shape=[1, 6])


def caller(root, *calls):
    """A subgraph that passes a vector through these subgraphs in turn."""
    operators = [call(root, number, [i], [i + 1]) for i, number in enumerate(calls)]
    tensors = [vector(f"v{i}") for i in range(len(calls) + 1)]
    ends = {"inputs": [0], "outputs": [len(calls)]}
    return record("SubGraph", tensors=tensors, operators=operators, **ends)


def nest(root):
    """The model, weights and all, becomes a decomposition that is called twice, once nested."""
    root.subgraphs = [caller(root, 1, 2), caller(root, 2), root.subgraphs[0]]
