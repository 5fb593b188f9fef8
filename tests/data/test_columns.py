"""A model that was trained on a table finds its columns in the next one."""

import numpy as np
import pytest

import circlet
from support.net import mlp
from support.oracles import assert_close

VALUES = np.random.default_rng(0).normal(size=(20, 3))
COLUMNS = dict(zip(("temp", "humidity", "wind"), VALUES.T, strict=True))
COLUMNS |= {"state": np.arange(20) % 2, "spare": VALUES[:, 0] * 2, "rain": VALUES[:, 1] + 1}
BRIEFLY = {"epochs": 1, "lr": 0.01, "keep_best": False, "threads": 1}


def table(root, titles, has_header=True):
    columns = [COLUMNS[title.strip().lower()] for title in titles.split(",")]
    rows = [",".join(map(str, row)) for row in zip(*columns, strict=True)]
    (root / "a.csv").write_text("\n".join([titles] * has_header + rows))
    return root / "a.csv"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("columns")
    data = table(root, "temp,humidity,wind,state")
    return circlet.finetune(mlp(3, 2), data, output=root / "a.tflite", **BRIEFLY).model


@pytest.mark.parametrize(
    ("titles", "has_header"),
    [
        ("wind,state,temp,humidity", True),
        ("spare,State, HUMIDITY ,wind,temp,rain", True),
        ("temp,humidity,wind,state", False),
    ],
)
def test_columns_are_found(tmp_path, model, titles, has_header):
    x, y = circlet.load_data(table(tmp_path, titles, has_header), model).train
    assert_close(x, VALUES)
    np.testing.assert_array_equal(y, COLUMNS["state"])


def test_a_table_without_labels_can_run(tmp_path, model):
    x, y = circlet.load_data(table(tmp_path, "wind,temp,humidity"), model).train
    assert_close(x, VALUES)
    assert y is None


def test_another_column_does_not_stand_in(tmp_path, model):
    with pytest.raises(circlet.DataError, match=r"lacks the column.*'wind'.*'spare'"):
        circlet.load_data(table(tmp_path, "temp,humidity,spare,state"), model)


def test_a_table_that_was_read_without_the_model_is_checked(tmp_path, model):
    data = circlet.load_data(table(tmp_path, "wind,temp,humidity,state"), label="state")
    with pytest.raises(circlet.DataError, match="give load_data the model too"):
        circlet.finetune(model, data, **BRIEFLY)


def test_targets_keep_their_order(tmp_path):
    data = table(tmp_path, "temp,humidity,wind,rain,spare")
    model = circlet.finetune(mlp(3, 2), data, label="rain,spare", **BRIEFLY).model
    y = circlet.load_data(table(tmp_path, "spare,temp,rain,humidity,wind"), model).train.y
    assert_close(y, np.stack([COLUMNS["rain"], COLUMNS["spare"]], 1))
