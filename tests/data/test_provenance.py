import numpy as np
import pytest

from circlet.data.groups import group_folds, held_out_groups, independent_count
from circlet.data.provenance import MADE_UP, Provenance
from circlet.data.samples import Arrays
from circlet.data.splits import rows_of, split_part
from circlet.data.spool import spooled
from circlet.support.errors import DataError


def recorded(count=120, per_recording=6):
    """A sample's one value is its row, and so are those of its waveform."""
    rows = np.arange(count)
    waveforms = spooled([np.repeat(rows[:, None], 4000, 1).astype(np.float32)])
    recordings = rows // per_recording
    provenance = Provenance(recordings, waveforms)
    return Arrays([rows[:, None].astype(np.float32)], [recordings % 2], provenance=provenance)


def test_waveforms_and_recordings_follow_the_rows():
    batch = rows_of(recorded(), np.arange(119, 0, -2)).read(slice(5, 30)).read(np.array([7, 0, 3]))
    rows = batch.inputs[0][:, 0]
    assert rows.tolist() == [95, 109, 103]
    assert np.array_equal(batch.provenance.waveforms[:, -1], rows)
    assert np.array_equal(batch.provenance.recordings, rows // 6)


def test_made_up_samples_are_marked_and_silent():
    joined = recorded().provenance.read(np.array([9, 13])).with_made_up(2)
    assert joined.recordings.tolist() == [1, 2, MADE_UP, MADE_UP]
    assert joined.waveforms[:, 0].tolist() == [9, 13, 0, 0]
    assert joined.groups is None


@pytest.mark.parametrize("seed", range(3))
def test_a_split_keeps_recordings_whole_and_the_shares_of_classes(seed):
    (kept, _), (held, _) = split_part((recorded(), None), 0.2, seed)
    assert not set(kept.groups) & set(held.groups)
    assert np.bincount(held.targets[0]).tolist() == [12, 12]


def test_a_class_with_one_recording_trains_and_one_with_two_gives_one():
    classes, groups = np.repeat([0, 1, 1], 10), np.repeat([0, 1, 2], 10)
    assert classes[held_out_groups(classes, groups, 0.2, 0)].tolist() == [1] * 10
    with pytest.raises(DataError, match="too few"):
        held_out_groups(classes[:20], groups[:20], 0.2, 0)


def test_folds_hold_each_recording_once_and_every_class():
    samples = recorded()
    folds = group_folds(samples.targets[0], samples.groups, 5, np.random.default_rng(0))
    assert np.array_equal(np.sum(folds, 0), np.ones(120))
    for fold in folds:
        assert not set(samples.groups[fold]) & set(samples.groups[~fold])
        assert np.bincount(samples.targets[0][fold]).tolist() == [12, 12]


def test_a_recording_counts_once():
    assert independent_count(120, recorded().groups) == 20
    assert independent_count(120, None) == 120
