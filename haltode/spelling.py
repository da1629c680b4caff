"""Reading a name as a user typed it, and offering the nearest when it is unknown."""

import difflib
import reprlib
import unicodedata
from collections.abc import Sequence
from typing import get_args

_COMPARED = 64  # characters of a name, since the time grows with their square


def fold(name: object) -> str:
    """The one spelling of a key or of a choice."""
    return unicodedata.normalize("NFKC", str(name)).strip().lower().replace("-", "_")


def nearest(given: object, valid: Sequence[str]) -> str | None:
    """The valid name that is most like `given`, whatever its letter case, if any is like it."""
    names = {name.lower()[:_COMPARED]: name for name in reversed(valid)}
    start = given.lower()[:_COMPARED] if isinstance(given, str) else ""
    found = start and difflib.get_close_matches(start, names, 1, 0.5)
    return names[found[0]] if found else None


def suggest(given: object, valid: Sequence[str]) -> str:
    """A sentence or two that offer the valid name nearest to `given`, and list the rest."""
    hint = f"Did you mean {likely!r}? " if (likely := nearest(given, valid)) else ""
    return f"{hint}Valid names: {', '.join(valid)}."


def check_choice(name: str, given: object, choices: object) -> None:
    """Raise unless `given` is one of the `Literal` type's names."""
    valid = get_args(choices)
    if given not in valid:
        raise ValueError(f"Unknown `{name}` {reprlib.repr(given)}. {suggest(given, valid)}")
