"""Inputs to predict from, written as JSON."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from haltode.errors import DataError
from haltode.training.data.table import heading

_SHAPES = (
    'Send {"inputs": ...} with a list of rows, each of numbers or an object of named values; or '
    "with an object of named columns."
)
_RARE_NAMES_KEPT = 30


def is_json(text: str) -> bool:
    """A CSV header may be in brackets too, but then a letter follows."""
    return re.match(r"\s*(\{|\[(?![^\W\d]))", text) is not None


def read_json(text: str, wanted: Sequence[str]) -> Any:
    """Returns a mapping of columns, or nested lists."""
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"The input is not valid JSON ({error}). {_SHAPES}") from None
    if isinstance(given, dict) and set(given) == {"inputs"}:
        given = given["inputs"]
    if not given or not isinstance(given, list | dict):
        raise DataError(f"The input has no rows. {_SHAPES}")
    if isinstance(given, dict) or not all(isinstance(row, dict) for row in given):
        return given
    # If each row had a key of its own, a column for every key would take quadratic time.
    counts, headings = Counter(name for row in given for name in row), set(map(heading, wanted))
    names = [
        name
        for place, (name, count) in enumerate(counts.items())
        if place < _RARE_NAMES_KEPT or 2 * count >= len(given) or heading(name) in headings
    ]
    return {name: [row.get(name) for row in given] for name in names}
