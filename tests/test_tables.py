"""CSV and TSV files: every form gives the same arrays, or an error that says where."""

import numpy as np
import pytest

import circlet
from circlet.cli.main import app
from support.net import Net, labelled, mlp
from support.oracles import run_litert
from support.tables import FORMS, write_table

MODEL = mlp(last="SOFTMAX")


def read(tmp_path, text, model=None, **options):
    (tmp_path / "a.csv").write_text(text)
    return circlet.load_data(tmp_path / "a.csv", model or mlp(2, 3), **options).train


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_arrays(tmp_path, form):
    x, y = labelled(MODEL, 300)
    path = write_table(tmp_path / "a.csv", x, y, form, ["ant", "Bee", "cat", "dog é"])
    found = circlet.load_data(path, MODEL).train
    assert (found.x.dtype, found.y.dtype) == (np.float32, np.int64)
    np.testing.assert_array_equal(found.x, x)
    np.testing.assert_array_equal(found.y, y)


@pytest.mark.parametrize(
    ("text", "options", "x", "y"),
    [
        ("1.5,2\n3,4\n", {}, [[1.5, 2], [3, 4]], None),
        ("1,2,0\n0,1,1\n", {"label": "first"}, [[2, 0], [1, 1]], [1, 0]),
        ("a,Kind,b\n1,2,0\n0,1,1\n", {"label": " kind"}, [[1, 0], [0, 1]], [2, 1]),
        ("1,2,0\n0,1,1\n", {"label": "2"}, [[1, 0], [0, 1]], [2, 1]),
        ("1,200,0\n2,17,0\n", {}, [[200, 0], [17, 0]], [1, 2]),  # the last pixel is always 0
        ("1,234;2;0\n5,678;3;1\n", {"decimal": ","}, [[1.234, 2], [5.678, 3]], [0, 1]),
        ("1.234,5;\u22122;0\n7;1 000;1\n", {}, [[1234.5, -2], [7, 1000]], [0, 1]),
        ('"a","b","c"\n"r1",.5,1e3,1\n"r2",2,3,0\n', {}, [[0.5, 1000], [2, 3]], [1, 0]),
        ("a,b,c\n.5,1,1\na,b,c\n2,3,0\n", {}, [[0.5, 1], [2, 3]], [1, 0]),
        ("# a,b,c\n.5,1,1.0e+00\n# pause\n2,3,0.0\n", {}, [[0.5, 1], [2, 3]], [1, 0]),
        ("0,1,0,.5,7\n0,0,1,2,3\n", {}, [[0.5, 7], [2, 3]], [[0, 1, 0], [0, 0, 1]]),
        (".5,7,.1,.2,.3\n", {}, [[0.5, 7]], [[0.1, 0.2, 0.3]]),
        ("0,1,2\n3,4,1\n", {}, [[0, 1], [3, 4]], [2, 1]),
    ],
)
def test_small_tables(tmp_path, text, options, x, y):
    found = read(tmp_path, text, **options)
    np.testing.assert_allclose(found.x, x)
    assert found.y is None if y is None else np.allclose(found.y, y)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b,label\n1,2,0\n\n1,x,1\n1,2,1\n", {}, r"row 4, column 2 \('b'\): 'x' is not a"),
        ("1,oops,0\n.5,2,1\n.5,2,1\n", {}, "row 1, column 2"),
        (".5,2,0\n1,,1\n", {}, "row 2, column 2: the cell is empty"),
        (".5,2,0\n1,nan,1\n", {}, "row 2, column 2"),
        (".5,2,0\n1,1e39,1\n", {}, "row 2, column 2"),
        (".5,2,0\n1,1_0,1\n", {}, "row 2, column 2"),
        (".5,2,0\n.5,2,0\n1,2,3,1\n", {}, "row 3: it has 4 cells"),
        (".5,2,a\n1,2,\n1,2,b\n", {}, "row 2, column 3: the label is missing"),
        ("1,2,0\n0,1,1\n", {}, "both column 1 and column 3"),
        (".5,2,.5\n", {}, "neither column 1 nor column 3"),
        ("1,234;2;0\n5,678;3;1\n", {}, "row 1, column 1.*decimals or thousands"),
        ("1,5;2;0\n2.5;3;1\n", {}, "row 2, column 1"),
        ("7,.5,2,0\n9,1,2,1\n", {}, "4 columns of data, but the model takes 2"),
        ("a,label\n.5,1\n", {}, "1 columns besides any label"),
        ("a,b,c\n1,2,0\n", {"label": "d"}, "no columns 'd'; it has a, b, c"),
        ("", {}, "no rows of numbers"),
        ("a,b\n", {}, "no rows of numbers"),
        ("ab\0\1\2", {}, "no table of text"),
        (".5,1,a\n.5,1,b\n", {}, "has 2 labels.*3 classes"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused(tmp_path, text, options, message):
    with pytest.raises(circlet.DataError, match=message):
        read(tmp_path, text, **options)


def test_whole_quantities_stay_quantities(tmp_path):
    assert read(tmp_path, ".5,1,24\n.5,2,21\n", mlp(2, 1)).y.dtype == np.float32


def test_columns_go_to_inputs_by_name(tmp_path):
    net = Net()
    speed, angle = net.input(1, 2), net.input(1, 1)
    speed.name, angle.name = "speed", "angle"
    model = net.model(net.op("ADD", net.dense(speed, 2), net.dense(angle, 2)))
    found = read(tmp_path, "Angle,speed_0,speed_1,label\n7,8,9,1\n", model)
    assert [array.tolist() for array in found.x] == [[[8, 9]], [[7]]]


@pytest.mark.slow
def test_the_hand_sign_model_learns_a_fourth_sign_from_any_form(corpus, tmp_path):
    data, written = np.load(corpus / "datasets/hand_keypoints.npz"), set()
    flags = ["--add-classes=1", "--epochs=10", "--keep-best", "--class-weights=balanced"]
    flags += ["--lr=0.003", f"--class-names={','.join(data['classes'])}"]
    for form in FORMS:
        path = write_table(
            tmp_path / "a.csv", data["x_train"], data["y_train"], form, data["classes"]
        )
        files = corpus / "models/hand_keypoint_f32.tflite", path, "-o", tmp_path / "out.tflite"
        assert not app(["train", *map(str, files), *flags], standalone_mode=False)
        written.add(files[-1].read_bytes())
    assert len(written) == 1
    is_right = run_litert(files[-1], [data["x_test"]])[0].argmax(1) == data["y_test"]
    assert is_right.mean() >= 0.85
    assert is_right[data["y_test"] == 3].mean() >= 0.5
