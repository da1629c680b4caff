"""Which of a series' measurements each stretch of a forecast starts from."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltode.training.data.signature import Numbers

_LONG_PAUSE = 8  # times the usual one


class Window(NamedTuple):
    """One solve: it runs over the rows `begin:end`, from the state that fits `begin:given`.

    It answers for the rows `first:end`. Those before them belong to an earlier window.
    """

    begin: int
    first: int
    given: int
    end: int


def long_pauses(times: Numbers) -> NDArray[np.intp]:
    """The index of each time that follows a long pause."""
    gaps = np.diff(times)
    return np.flatnonzero(gaps > _LONG_PAUSE * np.median(gaps) if len(gaps) else []) + 1


def windows(times: Numbers, states: Numbers, start_rows: int, size: int) -> Iterator[Window]:
    """Cover a series, so that each empty row follows from the latest measurements before it.

    Measured rows are followed `start_rows` at a time. The first window has that many, whatever
    lies between them, since fewer may not settle the state.

    Args:
        size: How many entries the state has, which is how many values it takes to settle them.
    """
    counts, first = np.isfinite(states).sum(1), 0
    for rows, stop in _stretches(times, counts, size):
        is_last = np.diff(rows, append=stop + 1) > 1  # before an empty row, or the stretch's end
        done = 0
        for count in range(min(start_rows, len(rows)), len(rows) + 1):
            if is_last[count - 1] or count - done >= start_rows:
                begin = rows[max(0, count - start_rows)] if first else 0
                end = rows[count] if count < len(rows) else stop
                yield Window(int(begin), first, int(rows[count - 1]) + 1, int(end))
                first, done = int(end), count


def _stretches(
    times: Numbers, counts: NDArray[np.intp], size: int
) -> Iterator[tuple[NDArray[np.intp], int]]:
    """Yield the measured rows between long pauses, and the row at which the next stretch begins.

    A model drifts over a long pause, so no start is fitted across one, unless it needs the values.
    """
    rows = np.flatnonzero(counts)
    before, begin = np.concatenate([[0], counts[rows].cumsum()]), 0
    for cut in long_pauses(times[rows]):
        if min(before[cut] - before[begin], before[-1] - before[cut]) >= size:
            yield rows[begin:cut], int(rows[cut])
            begin = cut
    yield rows[begin:], len(times)
