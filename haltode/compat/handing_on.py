"""Sparing a function the tracing, once its calls have been handed to torchdiffeq again and again."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

_LONGEST_PAUSE = 63  # calls


@dataclass
class _Pause:
    length: int = 0
    left: int = 0


_pauses: WeakKeyDictionary[Any, _Pause] = WeakKeyDictionary()


def _pause_of(func: Any) -> _Pause | None:
    with suppress(TypeError):  # It cannot be hashed, or referred to weakly.
        return _pauses.get(getattr(func, "__self__", func))
    return None


def is_paused(func: Any) -> bool:
    """Call this once for each solve."""
    if (pause := _pause_of(func)) is None or not pause.left:
        return False
    pause.left -= 1
    return True


def note_refusal(func: Any) -> None:
    """The pause doubles with each refusal in a row. The first makes none."""
    if (pause := _pause_of(func)) is not None:
        pause.length = pause.left = min(2 * pause.length + 1, _LONGEST_PAUSE)
        return
    with suppress(TypeError):
        _pauses[getattr(func, "__self__", func)] = _Pause()


def note_success(func: Any) -> None:
    if _pause_of(func) is not None:
        del _pauses[getattr(func, "__self__", func)]
