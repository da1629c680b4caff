"""Numbers as people write them: either decimal mark, grouped digits, a currency or a percent."""

import math
import re
from collections import Counter
from collections.abc import Iterable

from haltode.training.data.signature import Mark

# Among numbers, these mark a missing value in any letter case.
BLANKS = {"", "na", "n/a", "#n/a", "<na>", "\\n", "nan", "null", "none", "?", "--", *"-.—–"}
_SYMBOL = re.compile("[$€£¥%]")
_CURRENCY = re.compile(r"^([-+]?)[$€£¥]\s*|\s?[$€£¥]$")


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?P<by>[{other}\s'’])\d{{3}}(?:(?P=by)\d{{3}})*|\d*"
    return re.compile(rf"([-+]?)({whole})(?:[{mark}](\d*))?([eE][-+]?\d+)?(\s*%)?")


_PATTERNS: dict[Mark, re.Pattern[str]] = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}


def parse(cell: str, mark: Mark) -> float | None:
    """The cell's value, or None if it is not a finite number."""
    bare = _CURRENCY.sub(r"\1", cell.replace("\N{MINUS SIGN}", "-"), count=1)
    if not (found := _PATTERNS[mark].fullmatch(bare)):
        return None
    sign, whole, separator, fraction, exponent, percent = found.groups("")
    if not whole and not fraction:
        return None
    value = float(f"{sign}{whole.replace(separator, '')}.{fraction}{exponent}")
    return (value / 100 if percent else value) if math.isfinite(value) else None


def symbol(number: str) -> str:
    """A number's currency or percent sign, if it has one."""
    return "".join(_SYMBOL.findall(number))


def is_number(cell: str) -> bool:
    return any(parse(cell, mark) is not None for mark in _PATTERNS)


def mostly_numbers(cells: Iterable[str]) -> bool:
    """Whether at least half of the cells are numbers, of which there must be one."""
    counts = Counter(map(is_number, cells))
    return counts[True] >= max(counts[False], 1)


def marks_in(cells: Iterable[str]) -> Counter[Mark]:
    """For each decimal mark, count the cells that are numbers only when read with that mark."""
    fitting = ([mark for mark in _PATTERNS if parse(cell, mark) is not None] for cell in cells)
    return Counter(marks[0] for marks in fitting if len(marks) == 1)


def could_be_a_list(cell: str) -> bool:
    """`1,2` may be one number or two, so it says little about a file's decimal mark."""
    pair = re.fullmatch(r"([1-9]\d{0,8}),([1-9]\d{0,8})", cell)
    return pair is not None and int(pair[1]) < int(pair[2])
