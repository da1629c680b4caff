"""Sums of binary numbers, whose difficulty is their longest carry."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltode.training.data.readers import from_columns
from haltode.training.data.table import Table

COLUMNS: dict[str, Any] = {"targets": ["sum"], "difficulty": "carry", "task": "multilabel"}

Bits = NDArray[np.int64]  # (sums, places), with the lowest place first


def tables(seed: int) -> list[Table]:
    """8,000 sums of up to 10 bits, and to test on, 2,000 of 32 bits.

    Random digits seldom carry far, so ways for a carry are planted: of 1 to 8 places in half of the
    training sums, and of 8 to 30 in 42% of the test sums. A carry comes down about half of them,
    so that no guess can stand in for following it.
    """
    random = np.random.default_rng(seed)
    short = _numbers(random, 8000, 10, planted=0.5, shortest=1)
    # Half of them are shorter, from which a model first learns that the digits matter.
    short *= np.arange(10) < random.integers(1, 20, (short.shape[1], 1))
    long = _numbers(random, 2000, 32, planted=0.42, shortest=8)
    names = f"10 bits from seed {seed}", f"32 bits from seed {seed}"
    return [from_columns(_columns(*x), name) for x, name in zip((short, long), names, strict=True)]


def _numbers(
    random: np.random.Generator, count: int, bits: int, planted: float, shortest: int
) -> NDArray[np.int64]:
    """Two numbers for each sum. A carry starts at two ones, and passes where the digits differ."""
    a, b = random.integers(2, size=(2, count, bits))
    length = random.integers(shortest, bits - 1, (count, 1))
    start, place = random.integers(bits - length), np.arange(bits)
    differ = (random.random((count, 1)) < planted) & (place > start) & (place <= start + length)
    return np.stack([a, np.where(differ, 1 - a, b)])


def _columns(a: Bits, b: Bits) -> dict[str, NDArray[np.int64]]:
    """The digits as they are written, with the highest first. An overflow is dropped."""
    place = np.arange(a.shape[1])
    total = ((a + b) @ 2**place)[:, None] >> place & 1
    last_alike = np.maximum.accumulate(np.where(a == b, place, 0), 1)
    longest = ((place - last_alike) * np.take_along_axis(a & b, last_alike, 1)).max(1)
    return {"a": a[:, ::-1], "b": b[:, ::-1], "sum": total[:, ::-1], "carry": longest}
