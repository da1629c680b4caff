"""Dates and clock times as seconds. dateutil reads them, and is kept from guessing."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

from dateutil import parser

from haltode.training.data.signature import TimeForm

CLOCK = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?(?![\d:.,])( ?[ap]\.?m\b\.?)?", re.I)
_THREE_NUMBERS = re.compile(r"(\d+)[-./ ]+(\d+)[-./ ]+(\d+)(?![\d:])")
# The day comes first, second and third in these.
ORDERS: tuple[TimeForm, ...] = ("day_first", "month_first", "year_first")
# A year of two digits is one of the hundred up to one of these. The first is POSIX's.
LAST_YEARS = (2068, 2035, 2002, 2099)


class _Calendar(parser.parserinfo):  # type: ignore[misc]
    """dateutil would choose a year's century by today's date."""

    last_year = LAST_YEARS[0]

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        if year >= 100 or century_specified:
            return year
        return self.last_year - (self.last_year - year) % 100


def seconds(cell: str, order: TimeForm, last_year: int = LAST_YEARS[0]) -> float | None:
    """Seconds since 1970, in UTC unless a zone is given; or since midnight; or else None."""
    with suppress(ValueError):
        date = datetime.fromisoformat(cell)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    if not (clock := CLOCK.search(cell)):
        return _midnight(cell, order, last_year)
    # The clock is taken out, so that dateutil, which is slow, sees each day only once.
    hours, half = int(clock[1]), (clock[4] or "").strip().lower()
    since = 3600 * (hours % 12 + 12 * half.startswith("p") if half else hours) + 60 * int(clock[2])
    since_midnight = since + float((clock[3] or "0").replace(",", "."))
    if clock[0] == cell:
        return since_midnight
    day = _midnight(cell.replace(clock[0], "00:00", 1), order, last_year) if hours < 24 else None
    return None if day is None else day + since_midnight


def compact(cell: str) -> float | None:
    """The seconds of a date in digits alone, from 202601 to 20260131140500, or else None."""
    form = "%Y%m%d%H%M%S"[: len(cell) - 2]
    with suppress(ValueError):
        if re.fullmatch(r"(19|20)\d\d(\d\d){1,5}", cell):
            return datetime.strptime(cell, form).replace(tzinfo=UTC).timestamp()
    return None


@lru_cache(maxsize=1 << 16)
def _midnight(text: str, order: TimeForm, last_year: int) -> float | None:
    numbers = _THREE_NUMBERS.search(text)
    order = "year_first" if numbers and len(numbers[1]) > 2 else order
    text = re.sub(r"(UTC|GMT)(?=[-+])", "", text)  # dateutil would put UTC+2 west of Greenwich.
    info = _Calendar(bool(numbers) and order == "day_first", order == "year_first")
    info.last_year = last_year
    try:
        date, again = (
            parser.parse(text, info, default=datetime(default, default, 1), tzinfos=_offset)
            for default in (1, 3)
        )
        # It fills in a missing year or month, and swaps a day and a month that do not fit.
        swapped = numbers and date.day != int(numbers[ORDERS.index(order) + 1])
        return None if swapped or date != again else date.timestamp()
    except (ValueError, ArithmeticError):
        return None


def _offset(zone: str | None, offset: int | None) -> int:
    if zone and offset is None:
        raise ValueError(f"{zone} stands for different zones in different countries.")
    return offset or 0
