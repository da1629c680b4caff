"""A table's column of times, in whichever form it is written."""

import re
import reprlib
from typing import NamedTuple

import numpy as np

from haltode.errors import DataError
from haltode.training.config.sections import DataConfig
from haltode.training.data import dates
from haltode.training.data.signature import Numbers, TimeForm
from haltode.training.data.table import Table

_KINDS = {"number": "plain numbers", "clock": "clock times"}
_YEAR = 365.25 * 86_400
_THIRTY_YEARS = 30 * _YEAR
_SECONDS = {"seconds": 1.0, "minutes": 60.0, "hours": 3600.0, "days": 86_400.0, "weeks": 604_800.0}
_SECONDS |= {"months": _YEAR / 12, "years": _YEAR}
_ADVICE = "Write dates like 2026-01-31 14:05"


class Times(NamedTuple):
    values: Numbers  # in seconds, unless they were written as numbers
    form: TimeForm


def read_times(
    table: Table, name: str, expected: TimeForm | None = None, near: float | None = None
) -> Times:
    """One time for each row.

    `expected` decides what can be read in more than one way, and `near` the century.
    """
    column = table.columns[name]
    if not table.is_numeric(name):
        times = _written_out(table, name, expected, near)
    elif isinstance(column, np.ndarray) and column.dtype.kind == "M":
        times = Times(table.numbers(name)[:, 0], "date")
    else:
        times = Times(table.numbers(name)[:, 0], "number")
        if expected != "number" and (compact := _compact(times.values)) is not None:
            table.note(
                f"The times in {name!r}, such as {times.values[0]:.0f}, are taken as dates. If "
                "they are not, set `data.time_format: number`."
            )
            times = Times(compact, "date")
        elif expected is None and _could_count_days(times.values):
            table.note(
                f"The times in {name!r}, such as {times.values[0]:g}, are taken as plain numbers. "
                "If they are a spreadsheet's day counts, give that column a date format."
            )
    if len(missing := np.flatnonzero(np.isnan(times.values))):
        skipping = table.reading.skipping(table.rows[missing])
        raise table.error(name, missing[0], f"the time is missing. Fill it in, or {skipping}.")
    return times


def training_times(table: Table, config: DataConfig) -> Times:
    """Its form is that in which later files are read."""
    assert config.time is not None
    asked: TimeForm | None = None if config.time_format == "auto" else config.time_format
    times = read_times(table, table.find(config.time, "data.time"), asked)
    if asked and asked != "number" and times.form == "date":
        return times._replace(form=asked)
    return times


def seconds_in_a_unit(config: DataConfig, form: TimeForm) -> float:
    """What times of this form are divided by. Plain numbers have their unit already."""
    return 1.0 if form == "number" else _SECONDS[config.time_unit or "seconds"]


def _could_count_days(values: Numbers) -> bool:
    """A spreadsheet counts days from 1900, so these would be dates from 1954 to 2064."""
    return bool(values.min() >= 20_000 and values.max() < 60_000)


def _compact(values: Numbers) -> Numbers | None:
    """The seconds of numbers such as 20260131, if they are all dates."""
    different, codes = np.unique(values, return_inverse=True)
    found = []
    for value in different.tolist():
        if (date := dates.compact(str(value).removesuffix(".0"))) is None:
            return None
        found.append(date)
    return np.array(found)[codes]


def _written_out(table: Table, name: str, expected: TimeForm | None, near: float | None) -> Times:
    text = table.text(name)
    # The year is first only when that is asked for, or is plain from its four digits.
    orders = [x for x in dates.ORDERS if x != "year_first" or x == expected]
    readings = {
        order: [np.nan if table.is_blank(x) else dates.seconds(x, order) for x in text.values]
        for order in sorted(orders, key=lambda order: order != expected)
    }
    order, other, *_ = sorted(readings, key=lambda order: readings[order].count(None))
    best, clocks = readings[order], [bool(dates.CLOCK.fullmatch(x)) for x in text.values]

    def error(bad: int, problem: str) -> DataError:
        return table.error(name, text.first_row(bad), f"{reprlib.repr(text.values[bad])} {problem}")

    if None in best:
        bad = np.array([value is None for value in best])[text.codes]
        advice = f"{_ADVICE} and a zone as +01:00, or {table.reading.skipping(table.rows[bad])}"
        raise error(best.index(None), f"is not a number or a date. {advice}.")
    values = np.array(best, np.float64)[text.codes]
    if all(clocks) or np.isnan(values).any():
        if any(cell.count(":") == 1 for cell in text.values):
            table.note(f"The times in {name!r} are taken as hours and minutes.")
        return Times(values, "clock")
    if any(clocks):
        raise error(clocks.index(True), f"has no date, and other rows have. {_ADVICE}.")
    if not re.search(r"\d{4}", text.values[0]):
        values = _in_one_century(text.values, order, near)[text.codes]
        years = values.astype("datetime64[s]").astype("datetime64[Y]")
        table.note(f"The years in {name!r} are read as {years.min()} to {years.max()}.")
    if best == readings[other]:
        return Times(values, "date")
    if order != expected and None not in readings[other]:
        raise error(
            [a == b for a, b in zip(best, readings[other], strict=True)].index(False),
            "could have its day or its month first. Set `data.time_format: day_first` or "
            "`data.time_format: month_first` before training, or write dates like 2026-01-31.",
        )
    if order != expected and _closer_with_the_year_first(text.values, values):
        raise error(
            0,
            "could have its year first or last. Set `data.time_format: year_first` or "
            f"`data.time_format: {order}` before training, or write dates like 2026-01-31.",
        )
    table.note(f"The dates in {name!r} are read with the {order.replace('_', ' ')}.")
    return Times(values, order)


def _in_one_century(cells: list[str], order: TimeForm, near: float | None) -> Numbers:
    """Read years of two digits so that the dates, and `near`, lie closest together."""
    readings = []
    for last_year in dates.LAST_YEARS:
        values = np.array([dates.seconds(cell, order, last_year) for cell in cells], np.float64)
        span = np.ptp(values if near is None else np.append(values, near))
        if span < _THIRTY_YEARS:  # No other reading can be closer.
            return values
        readings.append((np.nan_to_num(span // _YEAR, nan=np.inf), values))
    return min(readings, key=lambda pair: pair[0])[1]


def _closer_with_the_year_first(cells: list[str], seconds: Numbers) -> bool:
    """With the day first, 26-01-14 and 26-01-15 would be a year apart."""
    if not re.match(r"\d\d\D\d\d?\D\d\d?(?!\d)", cells[0]):
        return False
    other = np.array([dates.seconds(cell, "year_first") for cell in cells], np.float64)
    return bool(np.ptp(other) < np.ptp(seconds))


def times_like_training(table: Table, name: str, form: TimeForm | None, origin: float) -> Times:
    """Read times, and refuse another kind than those of training, which began at `origin`.

    A model that was saved without its times' `form` must go on predicting, so it gives a notice.
    """
    trained = form or ("date" if _since_1970(origin) else "number")
    times = read_times(table, name, trained, origin)
    here, there = (_KINDS.get(x, "dates") for x in (times.form, trained))
    both_since_1970 = _since_1970(origin) and _since_1970(times.values.min())
    if here != there and not both_since_1970:
        problem = f"The times in {name!r} of {table.source} are {here}, and those of training"
        if form is not None:
            raise DataError(
                f"{problem} were {there}, so their units differ. Write them as {there}."
            )
        table.note(f"{problem} seem to have been {there}. Dates count in seconds since 1970.")
    return times


def _since_1970(time: float) -> bool:
    """Whether a number looks like a date in seconds, between 1973 and 2286."""
    return 1e8 <= time < 1e10
