"""Files that were compiled for one chip or runtime are named as such."""

import pytest

import circlet
from support.circle_files import edited_file
from support.net import mlp
from support.onnx_models import build


@pytest.mark.parametrize(
    ("name", "advice"),
    [("edgetpu-custom-op", "Edge TPU.*edgetpu_compiler"), ("ethos-u", "Vela.*given to vela")],
)
@pytest.mark.parametrize("use", [circlet.Session, circlet.Trainer, circlet.plan])
def test_a_file_for_an_accelerator_points_to_its_source(name, advice, use, tmp_path):
    def compiled(root):
        code = root.operatorCodes[0]
        code.deprecatedBuiltinCode, code.builtinCode, code.customCode = 32, 32, name

    model = circlet.load(edited_file(mlp(), tmp_path / "m.tflite", compiled))
    with pytest.raises(circlet.UnsupportedError, match=advice) as caught:
        use(model)
    assert "register_op" not in str(caught.value)


def test_an_ort_file_points_to_its_onnx_file(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 3
    proto = build("(float[1, 4] x) => (float[1, 2] y) { y = MatMul(x, w) }", w=(4, 2))
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    with pytest.raises(circlet.UnsupportedError, match=r"onnxruntime's own .* the \.onnx file"):
        circlet.load((tmp_path / "m.ort").rename(tmp_path / "renamed.onnx"))
