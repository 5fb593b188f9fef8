from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import pytest

import circlet
from circlet.data.provenance import BETWEEN
from circlet.data.samples import with_provenance
from circlet.data.splits import divisible, split_part
from circlet.runtime.interface import Interface
from support.logs import NAMES, counting, log_lines, window_model, write_log

MODEL = circlet.with_class_names(window_model(8, 3), NAMES)


def windows(starts, rows=8):
    return np.array([counting(rows, start) for start in starts])


def starts_of(split):
    return (np.asarray(split.x)[:, 0, 0] // 10).astype(int).tolist()


def with_card_of(data, model=MODEL):
    return replace(model, card=data.completing(model.card))


def written(path, lines):
    path.write_text("\n".join(lines) + "\n")
    return path


def test_windows_stop_at_a_change_of_label_and_at_one_lost_row(tmp_path):
    times = [f"{(row + (row >= 33)) / 50:.2f}" for row in range(45)]
    path = write_log(tmp_path / "a.csv", counting(45), ["walk"] * 18 + ["idle"] * 27, times)
    data = circlet.load_data(path, MODEL)
    assert np.array_equal(data.train.x, windows([0, 4, 8, 18, 22, 33, 37]))
    assert data.train.y.tolist() == [2, 2, 2, 0, 0, 0, 0]
    card = data.card.input(0)
    assert (card.columns, card.label_columns) == (("x", "y", "z"), ("label",))
    assert (card.window, card.hop, card.sample_rate) == (8, 4, 50)


def test_axes_come_in_the_order_that_a_sensor_gives(tmp_path):
    rows = "".join(f"{row / 50},{row + 200},{row + 100},{row},walk\n" for row in range(8))
    (tmp_path / "a.csv").write_text(f"time,acc_z,acc_y,acc_x,label\n{rows}")
    data = circlet.load_data(tmp_path / "a.csv", MODEL)
    assert data.train.x[0, 0].tolist() == [0, 100, 200]
    assert data.card.input(0).columns == ("acc_x", "acc_y", "acc_z")


def moment(row):
    return datetime(2024, 3, 1, 23, 59, 58) + timedelta(seconds=row / 50)


@pytest.mark.parametrize(
    ("title", "spelled"),
    [
        ("timestamp", lambda row: 20 * row),
        ("time", lambda row: 1_700_000_000_000 + 20 * row),
        ("time", lambda row: 1_700_000_000 * 10**9 + 20_000_000 * row),
        ("Time (us)", lambda row: 20_000 * row),
        ("t", lambda row: row / 50),
        ("Zeit", lambda row: row / 50),
        ("when", lambda row: moment(row).isoformat() + "Z"),
        ("time", lambda row: (moment(row) - timedelta(hours=9)).time()),
        ("date,time", lambda row: moment(row).isoformat(",")),
        ("time", lambda row: moment(row).isoformat(" ", "seconds")),
    ],
)
def test_every_clock_gives_the_same_windows_and_rate(tmp_path, title, spelled):
    times = list(map(spelled, range(240)))
    path = write_log(
        tmp_path / "a.csv", counting(240) % 7, times=times, header=f"{title},x,y,z,label"
    )
    data = circlet.load_data(path, MODEL)
    assert np.array_equal(data.train.x, windows(range(0, 233, 4)) % 7)
    assert data.card.input(0).sample_rate == 50


def test_another_spelling_is_no_change_of_label(tmp_path):
    path = write_log(tmp_path / "a.csv", counting(12), ["walk", "WALK"] * 6)
    assert starts_of(circlet.load_data(path, MODEL).train) == [0, 4]


def test_jitter_is_no_gap(tmp_path):
    times = np.cumsum(np.random.default_rng(0).uniform(8, 32, 400)).round()
    data = circlet.load_data(write_log(tmp_path / "a.csv", counting(400), times=times), MODEL)
    assert starts_of(data.train) == list(range(0, 393, 4))


def test_a_log_needs_neither_times_nor_a_header(tmp_path):
    lines = log_lines(counting(20) % 7, times=[""] * 20)
    data = circlet.load_data(written(tmp_path / "a.csv", lines[1:]), MODEL, hop=6)
    assert np.array_equal(data.train.x, windows([0, 6, 12]) % 7)
    assert data.card.input(0).sample_rate is None


@pytest.mark.parametrize(
    ("model", "channels", "is_first"),
    [
        (window_model(8, 3, 1), None, False),
        (window_model(3, 8), None, True),
        (window_model(3, 1, 8), None, True),
        (window_model(24), "last", False),
        (window_model(24), "first", True),
        (window_model(24, reshaped=(3, 8)), None, True),
    ],
)
def test_each_channel_is_scaled_and_put_where_the_input_has_it(tmp_path, model, channels, is_first):
    path = write_log(tmp_path / "a.csv", counting(12))
    options = {"class_names": NAMES, "channels": channels, "mean": [1, 2, 3], "std": [2, 4, 8]}
    data = circlet.load_data(path, model, **options)
    expected = (windows([0, 4]) - [1, 2, 3]) / [2, 4, 8]
    expected = expected.transpose(0, 2, 1) if is_first else expected
    assert np.array_equal(data.train.x, expected.reshape(2, *model.inputs[0].shape[1:]))
    again = circlet.load_data(path, with_card_of(data, model))
    assert np.array_equal(again.train.x, data.train.x)


@pytest.mark.parametrize("shape", [(24,), (3, 3)])
def test_an_order_that_the_input_does_not_show_is_asked_for(tmp_path, shape):
    with pytest.raises(circlet.DataError, match=r"channels='last'.*channels='first'"):
        circlet.load_data(write_log(tmp_path / "a.csv", counting(12)), window_model(*shape))


def test_a_flat_input_may_take_features(tmp_path):
    path = write_log(tmp_path / "a.csv", counting(12)[:, :1] % 7, "", header="time,x")
    with pytest.raises(circlet.DataError, match=r"window=10.*features"):
        circlet.load_data(path, window_model(10))
    assert circlet.load_data(path, window_model(10), window=10).train.x.shape == (1, 10)


def test_a_later_log_is_read_by_the_card(tmp_path):
    model = with_card_of(
        circlet.load_data(write_log(tmp_path / "a.csv", counting(40)), MODEL, hop=5)
    )
    values, times = np.c_[counting(20)[:, ::-1], np.ones(20)], 20_000 * np.arange(20)
    path = write_log(tmp_path / "b.csv", values, times=times, header="time,Z,Y,X,volts,label")
    assert np.array_equal(circlet.load_data(path, model).train.x, windows([0, 5, 10]))


def test_a_table_of_whole_samples_still_suits_a_model_that_knows_logs(tmp_path):
    model = with_card_of(circlet.load_data(write_log(tmp_path / "a.csv", counting(40)), MODEL))
    header = ",".join([*(f"v{n}" for n in range(24)), "label"])
    path = write_log(
        tmp_path / "b.csv", windows([3, 9]).reshape(2, 24), times=["", ""], header=header
    )
    data = circlet.load_data(path, model)
    assert np.array_equal(data.train.x, windows([3, 9]))
    assert with_card_of(data, model).card == model.card


@pytest.mark.parametrize("name", ["{}/{}.csv", "{}.anna{}.csv", "{}_0{}.csv", "training/{}.{}.csv"])
def test_folders_and_names_give_labels(tmp_path, name):
    for index, label in enumerate(["walk", "idle", "walk"]):
        write_log(
            tmp_path / name.format(label, index), counting(11, 100 * index), "", header="time,x,y,z"
        )
    data = circlet.load_data(tmp_path, MODEL)
    assert dict(zip(starts_of(data.train), data.train.y, strict=True)) == {0: 2, 100: 0, 200: 2}


def sides_of_a_split(data, seed):
    part = divisible(with_provenance(Interface(MODEL), data.train, data.provenance))
    sides = (samples.inputs[0][:, :, 0] // 10 for samples, _ in split_part(part, 0.2, seed))
    return [set(rows.astype(int).ravel().tolist()) for rows in sides]


@pytest.mark.parametrize("hop", [1, 3, 8, 11])
def test_no_row_is_on_both_sides_of_a_split_by_time(tmp_path, hop):
    path = write_log(tmp_path / "a.csv", counting(1500), ["walk"] * 900 + ["idle"] * 600)
    data = circlet.load_data(path, MODEL, hop=hop)
    assert np.mean(data.provenance.recordings == BETWEEN) < 0.25
    kept, held = sides_of_a_split(data, hop)
    assert not kept & held
    assert 0.15 < len(held) / len(kept | held) < 0.25
    assert min(held) < 900 < max(held)


def test_a_split_keeps_a_subject_whole(tmp_path):
    labels = [f"{NAMES[row // 20 % 3]},{row // 60}" for row in range(300)]
    times = [row % 60 / 50 for row in range(300)]
    path = write_log(tmp_path / "a.csv", counting(300), labels, times, "time,x,y,z,activity,user")
    kept, held = sides_of_a_split(circlet.load_data(path, MODEL), 0)
    assert len(held) == 60
    assert not {row // 60 for row in kept} & {row // 60 for row in held}


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("0.10,1,2,3,walk", r"column 1 \('time'\): the time runs backwards, from 0.18 to 0.10"),
        (",1,2,3,walk", "the time is missing"),
        ("noon,1,2,3,walk", "'noon' is no number"),
        ("0.20,1,,3,walk", r"column 3 \('y'\): the cell is empty"),
        ("0.20,1,NaN,3,walk", "'NaN' is not a finite number"),
        ("0.20,1,2,3,", "the label is missing"),
        ("0.20,1,2,3,0.5", "0.5 is no class"),
    ],
)
def test_a_faulty_row_is_named(tmp_path, line, problem):
    lines = log_lines(counting(30))
    lines[11] = line
    with pytest.raises(circlet.DataError, match=rf"a\.csv, row 12, .*{problem}"):
        circlet.load_data(written(tmp_path / "a.csv", lines), MODEL)


def test_too_few_rows_are_named(tmp_path):
    path = write_log(tmp_path / "a.csv", counting(12), ["walk"] * 3 + ["idle"] * 7 + ["run"] * 2)
    with pytest.raises(
        circlet.DataError, match=r"a\.csv, row 5: .* 7 row.* label changes.* takes 8"
    ):
        circlet.load_data(path, MODEL)


def test_another_rate_is_refused(tmp_path):
    first = write_log(tmp_path / "walk.1.csv", counting(40))
    model = with_card_of(circlet.load_data(first, MODEL))
    other = write_log(tmp_path / "walk.2.csv", counting(40), times=10 * np.arange(40))
    with pytest.raises(circlet.DataError, match=r"2\.csv, row 2: .* 100 rows .* card says 50"):
        circlet.load_data(other, model)
    with pytest.raises(circlet.DataError, match=r"2\.csv, row 2: .* 100 rows .*1\.csv.* 50"):
        circlet.load_data(tmp_path, MODEL)
    assert circlet.load_data(other, model, sample_rate=100).card.input(0).sample_rate == 100


def test_spare_channels_and_another_window_are_refused(tmp_path):
    values = np.c_[counting(20) % 7, np.ones(20)]
    path = write_log(tmp_path / "a.csv", values, header="time,x,y,z,volts,label")
    with pytest.raises(circlet.DataError, match=r"4 channel.*volts.*\[8, 3\].*skip"):
        circlet.load_data(path, MODEL)
    assert len(circlet.load_data(path, MODEL, skip="volts").train.x) == 4
    with pytest.raises(circlet.DataError, match="window of 10 rows"):
        circlet.load_data(path, MODEL, skip="volts", window=10)


@pytest.mark.parametrize(
    "spelled",
    [
        lambda row: "1.70000E+12",
        lambda row: f"1.7000{row // 20}E+12",
        lambda row: f"2024-03-01 14:0{row // 20}",
    ],
)
def test_times_that_a_spreadsheet_flattened_are_refused(tmp_path, spelled):
    path = write_log(tmp_path / "a.csv", counting(40), times=list(map(spelled, range(40))))
    with pytest.raises(circlet.DataError, match=r"row 2: the time stays the same.*spreadsheet"):
        circlet.load_data(path, MODEL)
    assert len(circlet.load_data(path, MODEL, skip="time").train.x) == 9


@pytest.mark.parametrize("start", [13 * 60, 45 * 60, 3599])
@pytest.mark.parametrize("mark", ".,")
def test_excels_minutes_and_seconds(tmp_path, start, mark):
    seconds = [start + (row + 30 * (row >= 20)) / 10 for row in range(40)]
    rows = (f"{t // 60 % 60:02.0f}:{t % 60:04.1f};{10 * n};1;2;walk" for n, t in enumerate(seconds))
    lines = ["time;x;y;z;label", *(row.replace(".", mark) for row in rows)]
    data = circlet.load_data(written(tmp_path / "a.csv", lines), MODEL)
    assert data.card.input(0).sample_rate == 10
    assert starts_of(data.train) == [0, 4, 8, 12, 20, 24, 28, 32]


@pytest.mark.parametrize("flags", [{}, {"std": 4000}])
@pytest.mark.parametrize("factor", [1000, 0.001])
def test_a_log_in_another_unit_is_refused_with_the_flags_that_mend_it(tmp_path, flags, factor):
    values = np.random.default_rng(0).normal([0, 0, 1000], 400, (200, 3)).round()
    tuned = circlet.load_data(write_log(tmp_path / "a.csv", values), MODEL, **flags)
    model, other = with_card_of(tuned), write_log(tmp_path / "b.csv", values * factor)
    with pytest.raises(circlet.DataError, match=rf"another unit.*scale=\[{1 / factor}\]"):
        circlet.load_data(other, model)
    with pytest.raises(circlet.DataError, match="another unit"):
        circlet.load_data(other, model, **flags)
    circlet.load_data(other, model, scale=1, **flags)
    mended = circlet.load_data(other, model, scale=1 / factor, **flags)
    np.testing.assert_allclose(mended.train.x, tuned.train.x, rtol=1e-5)


@pytest.mark.parametrize("rests", [True, False])
@pytest.mark.parametrize("factor", [np.pi / 180, 1e-3])
def test_a_gyroscope_in_a_smaller_unit_is_refused(tmp_path, rests, factor):
    values = np.random.default_rng(0).normal(0, 200, (400, 3))
    values[:100] /= 500 if rests else 1
    model = with_card_of(circlet.load_data(write_log(tmp_path / "a.csv", values), MODEL))
    with pytest.raises(circlet.DataError, match="another unit"):
        circlet.load_data(write_log(tmp_path / "b.csv", values * factor), model)


@pytest.mark.parametrize("gravity", [1000, 0])
def test_a_sensor_at_rest_is_in_no_other_unit(tmp_path, gravity):
    noise, offset = np.random.default_rng(0).normal(0, 1, (200, 3)), np.array([0, 0, gravity])
    sizes = np.where(np.arange(200) < 20, 1 / 9, 900)[:, None]
    moving = circlet.load_data(write_log(tmp_path / "a.csv", offset + sizes * noise), MODEL)
    rest = circlet.load_data(
        write_log(tmp_path / "b.csv", offset + noise / 9), with_card_of(moving)
    )
    assert rest.card.input(0).raw_sizes == moving.card.input(0).raw_sizes


def write_logs(folder, names):
    for name in names:
        write_log(folder / name, counting(8), "", header="time,x,y,z")


@pytest.mark.parametrize(
    ("names", "skip"),
    [
        (("walk/monday/Accelerometer.csv", "walk/monday/Gyroscope.csv"), "*gyro*"),
        (("walk/monday/TotalAcceleration.csv", "walk/monday/Accelerometer.csv"), "acc*"),
        (("walk/anna_acc.csv", "walk/anna_mag.csv"), "*_mag.csv"),
        (("walk/accel/1.csv", "walk/gyro/1.csv"), "gyro"),
        (("walk.anna-acc.csv", "walk.anna-gyro.csv"), "*gyro*"),
    ],
)
def test_other_sensors_are_not_taken_for_more_recordings(tmp_path, names, skip):
    write_logs(tmp_path, [name.replace("walk", label) for name in names for label in NAMES])
    with pytest.raises(circlet.DataError, match=r"logs of several sensors.*skip"):
        circlet.load_data(tmp_path, MODEL)
    assert circlet.load_data(tmp_path, MODEL, skip=skip).train.y.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "names",
    [
        ("walk/acc_1.csv", "walk/Accelerometer 2.csv", "run/anna.csv", "run/user_linear.csv"),
        ("gravity/acc.csv", "gravity/2.csv", "compass/acc.csv", "compass/2.csv"),
        ("gravity_1.csv", "gravity_2.csv", "acceleration_1.csv", "acceleration_2.csv"),
    ],
)
def test_one_sensor_may_have_several_names_and_a_class_that_of_a_sensor(tmp_path, names):
    write_logs(tmp_path, names)
    data = circlet.load_data(tmp_path, circlet.replace_head(MODEL, 2))
    assert sorted(data.train.y.tolist()) == [0, 0, 1, 1]


@pytest.mark.parametrize("name", ["Accelerometer.csv", "TotalAcceleration.csv"])
def test_an_apps_notes_among_the_logs_are_named_for_skipping(tmp_path, name):
    write_logs(tmp_path, [f"walk/{name}", f"run/{name}"])
    written(tmp_path / "run/Metadata.csv", ["version,device name", "3,Pixel"])
    with pytest.raises(circlet.DataError, match=r"leave it out with skip='Metadata\.csv'"):
        circlet.load_data(tmp_path, MODEL)
