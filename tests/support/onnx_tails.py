"""ONNX models that end in suppression or in labels."""

import numpy as np

from support.onnx_models import build, normal

NUMBERS, TEXTS = [3, 7, 9], ["emu", "cat", "dog"]


def detector(outputs, tail, centred=0, **constants):
    text = f"""(float[N, 20, 5] x) => ({outputs}) {{
        boxes = MatMul(x, w)
        by_box = MatMul(x, v)
        scores = Transpose<perm = [0, 2, 1]>(by_box)
        found = NonMaxSuppression<center_point_box = {centred}>(boxes, scores, most, iou, least)
        {tail}
    }}"""
    limits = {"most": np.array([8]), "iou": np.float32([0.1]), "least": np.float32([0.7])}
    return build(text, w=np.abs(normal(5, 4)), v=(5, 3), **limits, **constants)


def classifier(kind, labels):
    """In the forms that skl2onnx writes."""
    is_text = labels is TEXTS
    listed, word = str(labels).replace("'", '"'), "strings" if is_text else "int64s"
    layer = "scores = MatMul(x, w) shares = Softmax(scores) best = ArgMax<axis = 1>(shares)"
    weights, constants = normal(3, 4), {"w": normal(3, 4).T, "flat": np.array([-1])}
    if kind == "extractor":
        nodes = f"""{layer} row = ai.onnx.ml.ArrayFeatureExtractor(classes, best)
            found = Reshape(row, flat)"""
        constants["classes"] = np.array(labels, object if is_text else np.int32)
    elif kind == "encoder":
        encoder = f"LabelEncoder<keys_int64s = [0, 1, 2], values_{word} = {listed}>"
        nodes = f"{layer} row = Reshape(best, flat) found = ai.onnx.ml.{encoder}(row)"
    else:
        constants = {}
        nodes = f"""found, shares = ai.onnx.ml.LinearClassifier<post_transform = "SOFTMAX",
            coefficients = {weights.ravel().tolist()}, intercepts = [0.0, 0.0, 0.0],
            classlabels_{"strings" if is_text else "ints"} = {listed}>(x)"""
    key = "string" if is_text else "int64"
    text = f"""(float[N, 4] x) => ({key}[N] label, seq(map({key}, float[])) maps) {{
        {nodes}
        label = Cast<to = {8 if is_text else 7}>(found)
        maps = ai.onnx.ml.ZipMap<classlabels_{word} = {listed}>(shares)
    }}"""
    proto = build(text, **constants)
    proto.opset_import[-1].version = 2
    return proto


WEIGHTS = "coefficients = [1.0, -2.0, 0.5, 0.25, -1.0, 1.5], intercepts = [0.1, 0.2, -0.3]"
SCALER = "s = ai.onnx.ml.Scaler <offset = [0.5, -1.0], scale = [2.0, 0.5]> (x)"


def pipeline(transform="SOFTMAX", labels="classlabels_ints = [7, 3, 5]"):
    return build(
        f"""(float[N, 2] x) => (int64[N] label, float[N, 3] y) {{
            {SCALER}
            label, scores = ai.onnx.ml.LinearClassifier
                <{WEIGHTS}, {labels}, post_transform = "{transform}"> (s)
            y = ai.onnx.ml.Normalizer <norm = "L1"> (scores)
        }}"""
    )


def regressor():
    node = f"y = ai.onnx.ml.LinearRegressor <{WEIGHTS}, targets = 3> (s)"
    return build(f"(float[N, 2] x) => (float[N, 3] y) {{ {SCALER} {node} }}")
