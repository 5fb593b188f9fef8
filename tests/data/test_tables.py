"""CSV and TSV files: every form gives the same arrays, or an error that says where."""

import datetime

import numpy as np
import openpyxl
import pytest

import circlet
from circlet.cli.main import app
from support.net import Net, labelled, mlp
from support.oracles import run_litert
from support.tables import FORMS, write_table

MODEL = circlet.replace_head(mlp(last="SOFTMAX"), 4)
PAIR, TRIPLE = (circlet.replace_head(mlp(2), classes) for classes in (2, 3))
"""With new heads, whose classes may be sorted."""


def read(tmp_path, text, model=None, **options):
    (tmp_path / "a.csv").write_text(text, "utf-8")
    return circlet.load_data(tmp_path / "a.csv", model or TRIPLE, **options).train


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
        ("x,y,kind\n5,1,2\n6,2,0\n", {}, [[5, 1], [6, 2]], [2, 0]),
        (".5,1,target\n.6,2,a\n.7,3,b\n", {}, [[0.5, 1], [0.6, 2], [0.7, 3]], [2, 0, 1]),
        ("450,550,kind\n" + ".5,7,1\n" * 8, {}, [[0.5, 7]] * 8, [1] * 8),
        ("a,b,c\n-,g,-\n.5,7,1\n", {}, [[0.5, 7]], [1]),
        ("a,b,c\ng,g,\n.5,7,1\n", {}, [[0.5, 7]], [1]),
        ("a,b,c\n.5,1,1\n\ufeffa,b,c\n2,3,0\n", {}, [[0.5, 1], [2, 3]], [1, 0]),
        ("Recordings, again\n.5,1,1\n.7,3,0\n", {}, [[0.5, 1], [0.7, 3]], [1, 0]),
        ("index,a,b\n0,.5,1\n1,2,3\n", {}, [[0.5, 1], [2, 3]], None),
        (".5,1,a\n2,3,b\n", {"label": "none"}, [[0.5, 1], [2, 3]], None),
        (".5,1,1\n2,3,2\n", {"class_names": ["1", "2", "3"]}, [[0.5, 1], [2, 3]], [0, 1]),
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
        ("#DIV/0!,2,0\n.5,2,1\n.5,2,1\n", {}, "row 1, column 1"),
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
        ("1.234;980;0\n1.100;5;1\n", {}, "row 1, column 1.*decimals or thousands"),
        ("1,2,3\n.5,7,1\n.5,7,0\n", {}, "row 1.*a header or a sample"),
        ("#N/A,#N/A,a\n.5,1,b\n.5,1,c\n", {}, "row 1, column 1"),
        ("label,a,b\np,,\nq,.5,1\nr,.5,1\n", {}, "row 2, column 2"),
        ('.5,1,a\n.5,1,b\n.5,1,"c\n.5,1,a\n', {}, "row 3: a quote is not closed"),
        ("id,a,label\n1,.5,0\n2,.5,1\n", {}, "1 columns besides any label"),
        ("x\n0,5\n1,25\n", {}, "decimal commas in quotes"),
        ("", {}, "no rows of numbers"),
        ("a,b\n", {}, "no rows of numbers"),
        ("ab\0\1\2", {}, "no table of text"),
        (".5,1,a\n.5,1,b\n", {}, "has 2 labels.*3 classes"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused(tmp_path, text, options, message):
    with pytest.raises(circlet.DataError, match=message):
        read(tmp_path, text, **options)


def test_accents_count_however_they_are_encoded(tmp_path):
    assert list(read(tmp_path, ".5,1,caf\xe9\n.5,1,cafe\u0301\n.5,1,a\n", PAIR).y) == [1, 1, 0]


def test_whole_quantities_stay_quantities(tmp_path):
    assert read(tmp_path, ".5,1,24\n.5,2,21\n", mlp(2, 1)).y.dtype == np.float32


def test_columns_go_to_inputs_by_name(tmp_path):
    net = Net()
    speed, angle = net.input(1, 2), net.input(1, 1)
    speed.name, angle.name = "speed", "angle"
    model = net.model(net.op("ADD", net.dense(speed, 2), net.dense(angle, 2)))
    found = read(tmp_path, "Angle,speed_0,speed_1,label\n7,8,9,1\n", model)
    assert [array.tolist() for array in found.x] == [[[8, 9]], [[7]]]
    speed.name = "serving_default_speed:0"
    found = read(tmp_path, "speedX,angle (deg),speed_y,label\n8,7,9,1\n", model)
    assert [array.tolist() for array in found.x] == [[[8, 9]], [[7]]]
    with pytest.raises(circlet.DataError, match=r"column 1 \('angle'\) is named after"):
        read(tmp_path, "angle,vx,vy,label\n7,8,9,1\n", model)


@pytest.mark.parametrize("header", ["x0,x1,x2,y0,y1,y2", "x0,y0,x1,y1,x2,y2"])
@pytest.mark.parametrize("shape", [(3, 2), (2, 3)])
def test_a_header_says_which_columns_are_a_channel(tmp_path, header, shape):
    net = Net()
    model = net.model(net.dense(net.reshape(net.input(1, *shape), 1, 6), 2))
    values = header.replace("x", "1").replace("y", "2")
    (sample,) = read(tmp_path, f"{header},label\n{values},1\n", model).x
    assert (sample if shape == (2, 3) else sample.T).tolist() == [[10, 11, 12], [20, 21, 22]]


def test_quantities(tmp_path):
    found = read(tmp_path, "x,y,heat\n.5,1.5,20.5\n", mlp(2, 1))
    assert (found.x.tolist(), found.y.tolist()) == ([[0.5, 1.5]], [20.5])
    for title in ("Sine", ",0,1"):
        index = ["0,", "1,"] if title != "Sine" else ["", ""]
        found = read(tmp_path, f"{title}\n{index[0]}.5,.25\n{index[1]}1.5,.75\n", mlp(1, 1))
        assert (found.x.tolist(), found.y.tolist()) == ([[0.5], [1.5]], [0.25, 0.75])
    switched = "on,a,power\n1,.5,100.5\n0,.5,200.5\n"
    with pytest.raises(circlet.DataError, match="could be the label"):
        read(tmp_path, switched, mlp(2, 1))
    assert read(tmp_path, switched, mlp(2, 1, last="LOGISTIC")).y.tolist() == [1, 0]


def test_pixels_under_a_numbered_header(tmp_path):
    rows = "".join(f"{'9,' * 8}{index % 3}\n" for index in range(9))
    assert len(read(tmp_path, f"1,2,3,4,5,6,7,8,digit\n{rows}", mlp(8, 3)).x) == 9


@pytest.mark.parametrize(("encoding", "name"), [("cp1250", "chůze"), ("cp932", "あ、")])
def test_other_windows_encodings(tmp_path, encoding, name):
    (path := tmp_path / "a.csv").write_text(f".5,1,{name}\n2,3,a\n", encoding)
    assert circlet.load_data(path, PAIR, encoding=encoding).class_names == ("a", name)
    with pytest.raises(circlet.SettingsError, match="unknown encoding"):
        circlet.load_data(path, encoding="hex")


def test_bytes_of_no_known_encoding_ask_for_it(tmp_path):
    (path := tmp_path / "a.csv").write_text(".5,1,あ、\n2,3,a\n", "cp932")
    with pytest.raises(circlet.DataError, match="encoding="):
        circlet.load_data(path, PAIR)


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp1252", "Möwe"), ("utf-8", "猫"), ("utf-16-le", "кот"), ("utf-16", "é")],
)
@pytest.mark.parametrize("rows", [3, 1500])
def test_an_accent_may_come_late(tmp_path, encoding, name, rows):
    text = f"{0.5:.50f},1,a\n" * rows + f"2,3,{name}\n"
    (path := tmp_path / "a.csv").write_text(text, encoding)
    assert circlet.load_data(path, PAIR).class_names == ("a", name)


CELLS = {
    "a": [0.5, 2.25, 1.5],
    "b": [7.5, 3.5, 0.25],
    "label": [1, 0, 1],
    "kind": [1, 0, 1],
    "species": ["dog", "cat", "dog"],
    "date": ["2026-01-10", "2026-01-10", "2026-01-11"],
    "when": ["10.01.2026 9:30", "10.01.2026 9:31", "10.01.2026 9:32"],
    "seconds": [10.5, 11, 11.5],
    "PassengerId": [892, 17, 40],
    "file": ["a.wav", "b.wav", "c.wav"],
    "notes": ["", "wet", ""],
    "weight": [70.5, 80, 64],
    "size": ["3 cm", "4 cm", "5 cm"],
    "split": ["train", "test", "train"],
}


def table_of(header):
    rows = zip(*(CELLS[title] for title in header.split(",")), strict=True)
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)])


def assert_is_the_table(found):
    assert (found.x.T.tolist(), found.y.tolist()) == ([CELLS["a"], CELLS["b"]], CELLS["label"])


@pytest.mark.parametrize(
    "header",
    [
        "date,a,b,label",
        "a,b,label,when",
        "when,a,b,kind",
        "date,a,b,species",
        "seconds,a,b,label",
        "seconds,a,b,species",
        "PassengerId,label,a,file,b,notes",
    ],
)
def test_dates_ids_and_remarks_are_left_out(tmp_path, header):
    assert_is_the_table(read(tmp_path, table_of(header), PAIR))


@pytest.mark.parametrize(
    ("header", "options", "spare"),
    [
        ("weight,a,b,label", {}, "weight"),
        ("weight,a,b,label", {"label": "last"}, "1"),
        ("weight,a,b,kind", {}, "Weight"),
        ("kind,a,b,weight", {}, "4"),
        ("seconds,a,b,kind", {}, "sec*"),
        ("weight,a,b,species", {}, "weight"),
        ("a,size,b,label", {}, "size"),
        ("a,b,split,label", {}, "split"),
    ],
)
def test_a_spare_column_never_shifts_the_others(tmp_path, header, options, spare):
    with pytest.raises(circlet.DataError, match="skip="):
        read(tmp_path, table_of(header), PAIR, **options)
    assert_is_the_table(read(tmp_path, table_of(header), PAIR, skip=spare, **options))


@pytest.mark.parametrize("header", ["species,a,weight", "PassengerId,a,weight"])
def test_an_odd_column_before_a_quantity_needs_the_label_named(tmp_path, header):
    with pytest.raises(circlet.DataError, match="label="):
        read(tmp_path, table_of(header), mlp(2, 1))


def test_totals_and_missing_targets_are_not_hidden_by_spare_columns(tmp_path):
    with pytest.raises(circlet.DataError, match=r"row 5, column 1.*'Total'"):
        read(tmp_path, table_of("date,a,b,weight") + "\nTotal,4.25,11.25,214.5", mlp(2, 1))
    with pytest.raises(circlet.DataError, match="the cell is empty"):
        read(tmp_path, "a,b,power\n.5,1.5,\n.7,2.5,\n", mlp(2, 1))
    assert read(tmp_path, table_of("a,b,weight,notes"), mlp(2, 1)).y.tolist() == CELLS["weight"]


def test_a_last_column_of_times_may_be_the_target(tmp_path):
    assert (
        read(tmp_path, table_of("PassengerId,a,seconds"), mlp(1, 1)).y.tolist() == CELLS["seconds"]
    )


def test_a_date_is_no_label(tmp_path):
    assert read(tmp_path, table_of("date,a,b")).y is None


def test_a_title_goes_before_a_number_to_skip(tmp_path):
    found = read(tmp_path, "0,1,2,label\n.5,.25,.75,1\n", skip="1")
    assert found.x.tolist() == [[0.5, 0.75]]


@pytest.mark.parametrize("delimiter", ";\t| ")
@pytest.mark.parametrize("decimal", [None, ","])
def test_decimal_commas_with_every_delimiter(tmp_path, delimiter, decimal):
    text = "1,5_200,25\n3,75_100,5\n".replace("_", delimiter)
    found = read(tmp_path, text, mlp(1, 1), decimal=decimal)
    assert (found.x.tolist(), found.y.tolist()) == ([[1.5], [3.75]], [200.25, 100.5])


def test_commas_that_could_be_decimal(tmp_path):
    text, model = "3,75\n4,5\n", mlp(1, 1)
    with pytest.raises(circlet.DataError, match=r"3,75 could mark decimals.*decimal="):
        read(tmp_path, text, model)
    assert read(tmp_path, text, model, decimal=".").y.tolist() == [75, 5]
    for title in ("", "volts\n"):
        found = read(tmp_path, f"{title}{text}2\n", model, decimal=",")
        assert (found.x.tolist(), found.y) == ([[3.75], [4.5], [2]], None)
    for decimal, message in ((None, "decimal="), (",", "in quotes")):
        with pytest.raises(circlet.DataError, match=message):
            read(tmp_path, "3,05,1\n4,5,0\n", decimal=decimal)


def test_a_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Recordings"])
    book.active.append([])
    book.active.append([None, "day", "a", "b", "label"])
    for row in zip(CELLS["a"], CELLS["b"], CELLS["species"], strict=True):
        book.active.append([None, datetime.date(2026, 1, 10), *row])
    notes = book.create_sheet("Notes")
    notes.append(["Recorded in", 2026])
    book.save(path)
    assert_is_the_table(circlet.load_data(path, PAIR).train)
    notes.append([1, 2, 3])
    book.save(path)
    with pytest.raises(circlet.DataError, match="sheets Sheet, Notes"):
        circlet.load_data(path, PAIR)
    assert_is_the_table(circlet.load_data(path, PAIR, skip="notes", decimal=",").train)
    book.active["C4"], book.active["C5"] = "1,5", 1.234
    book.save(path)
    with pytest.raises(circlet.DataError, match="row 4, column 4"):
        circlet.load_data(path, PAIR, skip="notes")
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(circlet.DataError, match="as a workbook"):
        circlet.load_data(path)
    path.write_bytes(b"\xd0\xcf\x11\xe0" + bytes(99))
    with pytest.raises(circlet.DataError, match=r"save it as \.xlsx or CSV"):
        circlet.load_data(path)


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
        weights = circlet.load(files[-1]).parameters.values()  # the cards differ by their headers
        written.add(b"".join(weight.data.tobytes() for weight in weights))
    assert len(written) == 1
    is_right = run_litert(files[-1], [data["x_test"]])[0].argmax(1) == data["y_test"]
    assert is_right.mean() >= 0.85
    assert is_right[data["y_test"] == 3].mean() >= 0.5


@pytest.mark.parametrize(
    ("header", "place"), [("class,age,siblings,fare", 3), ("price,rooms,age,area", 0)]
)
def test_a_guessed_quantity_is_checked_against_the_models_answers(tmp_path, header, place):
    model = mlp(3, 1)
    x = labelled(model, 100)[0]
    y = circlet.Session(model).run(x)[0].ravel() + 0.1
    path, name = tmp_path / "a.csv", header.split(",")[place]
    np.savetxt(path, np.insert(x, place, y, 1), "%.6g", ",", header=header, comments="")
    with pytest.raises(circlet.DataError, match=f"answers fit .*{name}"):
        circlet.load_data(path, model)
    np.testing.assert_allclose(circlet.load_data(path, model, label=name).train.y, y, 1e-5)


def test_row_numbers_do_not_stand_in_for_a_missing_column(tmp_path):
    rows = "".join(f"{row},{row % 7}.5,{row % 5}.25,{row % 2}\n" for row in range(30))
    text, model = f"n,a,b,label\n{rows}", mlp(3, 2)
    with pytest.raises(circlet.DataError, match=r"only counts the rows\. Is a column missing"):
        read(tmp_path, text, model)
    assert read(tmp_path, text, model, label="label").x[29].tolist() == [29, 1.5, 4.25]
