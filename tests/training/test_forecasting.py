"""Which measurements a forecast starts from, with a field that is known to be right."""

import numpy as np
import pytest
from support.runs import run, write_csv

import haltode

OMEGA = 0.3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model of y'' = −ω² y, of which only y is measured."""
    out, day = tmp_path_factory.mktemp("oscillator"), np.arange(40)
    path = write_csv(out / "days.csv", {"site": "a" * 40, "day": day, "y": np.cos(OMEGA * day)})
    field = {"field": "oscillator", "field_options": {"omega": OMEGA}, "augment": 1}
    config = {
        "data": {"path": str(path), "time": "day", "series": "site"},
        "model": {"kind": "trajectory"} | field,
        "optimizer": {"lr": 1e-20},
        "train": {"epochs": 1},
    }
    run(out, config)
    return out


def solved(folder, columns):
    """The rows that are predicted, why the others are not, and the notices."""
    found = haltode.load(folder).predict(columns)
    reasons = {row: found.notes[row] for row in found.failed.nonzero()[:, 0].tolist()}
    return (~found.failed).nonzero()[:, 0].tolist(), reasons, found.notices


def test_each_empty_row_follows_from_the_latest_measurements_before_it(folder):
    day = np.arange(320)
    # The phase is knocked twice, so no one solve can follow all the measurements.
    truth = np.cos(OMEGA * day + 2 * (day >= 100) + 2 * (day >= 200))
    empty = (day >= 300) | ((day >= 150) & (day < 160))
    order = np.random.default_rng(0).permutation(320)
    columns = {"day": day[order], "y": np.where(empty, np.nan, truth)[order]}
    outputs = haltode.load(folder).predict(columns, batch_size=7).outputs[:, 0]
    np.testing.assert_allclose(outputs, truth[order], atol=0.01)
    assert solved(folder, columns) == (list(range(320)), {}, [])


def test_too_few_rows_to_settle_the_velocity_get_a_notice(folder):
    (notice,) = solved(folder, {"day": [0, 1, 2], "y": [1, np.nan, np.nan]})[2]
    assert "1 measured value, too few to settle the 2 entries" in notice
    assert not solved(folder, {"day": [0, 1, 2], "y": [1, 0.9, np.nan]})[2]


def test_a_series_that_cannot_be_predicted_has_a_reason_and_spares_the_others(folder):
    columns = {
        "site": ["good", "good", "empty", "empty", "short", "twice", "twice", "", "good"],
        "day": [0, 1, 0, 1, 0, 3, 3, 0, 2],
        "y": [1, 0.9, np.nan, np.nan, 1, 1, 2, 1, np.nan],
    }
    rows, reasons, _ = solved(folder, columns)
    assert rows == [0, 1, 8]
    causes = ["no measured state"] * 2 + ["one row"] + ["the same time"] * 2 + ["not named"]
    assert sorted(reasons) == [2, 3, 4, 5, 6, 7]
    assert all(cause in reasons[row] for row, cause in enumerate(causes, 2))
    with pytest.raises(haltode.HaltodeError, match=r"row 0.*no measured state"):
        solved(folder, {"day": [0, 1], "y": [np.nan, np.nan]})
