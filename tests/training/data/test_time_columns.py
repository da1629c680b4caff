"""Times in the forms that people write, and the series that they belong to."""

from datetime import UTC, datetime

import numpy as np
import pytest
import torch
from support.runs import dataset, write_csv
from torch.testing import assert_close

from haltode.errors import DataError
from haltode.training.data.readers import from_columns
from haltode.training.data.times import read_times, times_like_training

FIT = {"kind": "trajectory"}


def times(cells, expected=None):
    return read_times(from_columns({"t": cells}, "it"), "t", expected).values.tolist()


def at(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("cell", "seconds"),
    [
        ("3/14/2025 1:00:00 PM", at(2025, 3, 14, 13)),
        ("3/14/2025 12:05 am", at(2025, 3, 14, 0, 5)),
        ("14.03.2025 13:05:01,5", at(2025, 3, 14, 13, 5, 1, 500_000)),
        ("3/14/25", at(2025, 3, 14)),
        ("14/3/25 9:30", at(2025, 3, 14, 9, 30)),
        ("2025/3/4", at(2025, 3, 4)),
        ("2025/03/04T10:00:00", at(2025, 3, 4, 10)),
        ("14-Mar-2025", at(2025, 3, 14)),
        ("04-Mar-25", at(2025, 3, 4)),
        ("March 4, 2025", at(2025, 3, 4)),
        ("Fri Mar 14 13:00:00 2025", at(2025, 3, 14, 13)),
        ("2025-01", at(2025, 1, 1)),
        ("2025-W03-1", at(2025, 1, 13)),
        ("2025-03-30 00:30:00 UTC", at(2025, 3, 30, 0, 30)),
        ("2025-03-30 02:30 UTC+2", at(2025, 3, 30, 0, 30)),
        ("30/03/2025 02:30:00+02:00", at(2025, 3, 30, 0, 30)),
        ("00:00:05", 5),
        ("26:00:00.25", 93_600.25),
        ("1:05 PM", 47_100),
        ("20250131", at(2025, 1, 31)),
        (20250131, at(2025, 1, 31)),
        (202512, at(2025, 12, 1)),
        (20250131140500, at(2025, 1, 31, 14, 5)),
        (20250132, 20250132),
        (2025, 2025),
    ],
)
def test_a_time_is_read_as_it_was_meant(cell, seconds):
    assert times([cell]) == [seconds]


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["01.01.2025", "01.02.2025"], r"row 1.*day or its month first.*data\.time_format"),
        (["14/3/2025", "3/15/2025", "15/3/2025"], "row 1.*not a number or a date"),
        (["2025-01-01", "2025-13"], "row 1.*not a number or a date"),
        (["2025-01-01", "2025-01-02", "1999"], "row 2.*not a number or a date"),
        (["25-03-14", "25-03-15"], "its year first or last"),
        (["3/14"], "not a number or a date"),
        (["Monday"], "not a number or a date"),
        (["2025-03-30 00:30 CST"], r"a zone as \+01:00"),
        (["2025-01-01 23:00", "23:30"], "row 1.*has no date"),
    ],
)
def test_a_time_that_would_need_a_guess_is_refused(cells, words):
    with pytest.raises(DataError, match=words):
        times(cells)


@pytest.mark.parametrize("year", [1949, 1968, 1975, 1999, 2002, 2035])
def test_years_of_two_digits_do_not_jump_a_century(year):
    last, first = times([f"31/12/{year % 100:02}", f"01/01/{(year + 1) % 100:02}"])
    assert first - last == 86_400


def test_years_of_two_digits_lie_together_and_near_those_of_training():
    cells = [f"15/01/{year % 100:02}" for year in range(1950, 2021, 10)]
    assert times(cells) == [at(year, 1, 15) for year in range(1950, 2021, 10)]
    table = from_columns({"t": ["15/01/61"]}, "it")
    for century in (1900, 2000):
        found = times_like_training(table, "t", "day_first", at(century + 49, 1, 15))
        assert found.values.tolist() == [at(century + 61, 1, 15)]


def test_a_setting_decides_what_reads_in_several_ways():
    assert times(["01.02.03"], "day_first") == [at(2003, 2, 1)]
    assert times(["01.02.03"], "month_first") == [at(2003, 1, 2)]
    assert times(["01.02.03"], "year_first") == [at(2001, 2, 3)]
    assert times(["2025/1/2"], "day_first") == [at(2025, 1, 2)]
    assert times([20250131], "number") == [20250131]


def series(tmp_path, columns, **keys):
    path = write_csv(tmp_path / "s.csv", columns | {"y": range(len(columns["t"]))})
    return dataset(path, FIT, time="t", test_fraction=0, normalize=False, **keys)


@pytest.mark.parametrize(
    ("cells", "keys"),
    [
        ([20250130, 20250131, 20250201], {}),
        (["01.01.2025", "02.01.2025", "03.01.2025"], {"time_format": "day_first"}),
    ],
)
def test_days_are_even_steps(tmp_path, cells, keys):
    data = series(tmp_path, {"t": cells}, **keys)
    assert data.test.inputs[:, 0].tolist() == [0, 86_400, 172_800]
    assert "'t'" in data.describe()["notice"]


def test_numbers_that_could_be_a_spreadsheets_dates_are_pointed_out(tmp_path):
    assert "day counts" in series(tmp_path, {"t": [45717, 45718, 45719]}).describe()["notice"]
    assert "day counts" not in " ".join(series(tmp_path, {"t": [0, 45718, 45719]}).notices)


def test_clock_times_that_pass_midnight_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"row 4.*pass midnight"):
        series(tmp_path, {"t": ["23:58:00", "23:59:00", "00:00:00"]})


def test_a_test_file_must_have_times_of_the_same_kind(tmp_path):
    test = write_csv(tmp_path / "test.csv", {"t": [45717, 45727], "y": [1, 2]})
    with pytest.raises(DataError, match="are plain numbers, and those of training were dates"):
        series(tmp_path, {"t": ["2025-01-01", "2025-01-02"]}, test_path=str(test))


@pytest.mark.parametrize(
    ("other", "t", "keys", "lengths", "words"),
    [
        ("run a", [0, 1, 2, 3], {}, [4], "one series"),
        ("Run\xa0A", [0, 1, 2, 3], {"case_sensitive": True}, [4], "one series"),
        ("run a", [0, 1, 2, 3], {"case_sensitive": True}, [2, 2], ""),
        ("run a", [0, 1, 0, 1], {}, [2, 2], "two series"),
    ],
)
def test_series_that_are_spelled_alike_are_one(tmp_path, other, t, keys, lengths, words):
    data = series(tmp_path, {"s": ["Run A"] * 2 + [other] * 2, "t": t}, series="s", **keys)
    assert data.test.lengths.tolist() == lengths
    assert words in " ".join(data.notices)


def test_a_long_series_does_not_lengthen_the_others(tmp_path):
    lengths = [3] * 150 + [2000] + [4] * 150
    columns = {"s": np.repeat(range(301), lengths), "t": np.concatenate([*map(range, lengths)])}
    test = series(tmp_path, columns, series="s").test
    batches = list(test.parts(1024))
    assert len(test.inputs) == sum(lengths)
    assert sum(batch.inputs.numel() for batch in batches) <= 2 * sum(lengths)
    found = torch.cat([x[x.isfinite()] for b in batches for x in (b.known, b.targets)])
    assert_close(found.sort().values, torch.arange(sum(lengths)).float())
