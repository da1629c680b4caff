"""Sparing a function the tracing, once its calls have gone to torchdiffeq again and again."""

import weakref
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

_LONGEST_PAUSE, _MOST_FUNCTIONS = 63, 256


@dataclass
class _Pause:
    """In calls."""

    length: int = 0
    left: int = 0


_pauses: dict[Hashable, _Pause] = {}


def _identity_of(func: Any) -> Hashable:
    """Its code and what it calls, which a wrapper keeps though it is made anew for each solve."""
    owner = getattr(func, "__self__", func)
    parts = list(getattr(owner, "__dict__", {}).values())
    with suppress(ValueError):  # A variable has no value yet.
        parts += (cell.cell_contents for cell in getattr(func, "__closure__", None) or ())
    if isinstance(owner, nn.Module):
        parts += owner.children()
    code: Any = getattr(func, "__code__", type(func))
    try:
        called = tuple(map(weakref.ref, filter(callable, parts)))
        hash(called)
    except TypeError:
        return code
    return code, called


def is_paused(func: Any) -> bool:
    """Call this once for each solve."""
    pause = _pauses.get(_identity_of(func)) if _pauses else None
    if pause is None or not pause.left:
        return False
    pause.left -= 1
    return True


def note_refusal(func: Any) -> None:
    """The pause doubles with each refusal in a row. The first makes none."""
    if (pause := _pauses.get(identity := _identity_of(func))) is not None:
        pause.length = pause.left = min(2 * pause.length + 1, _LONGEST_PAUSE)
        return
    if len(_pauses) >= _MOST_FUNCTIONS:
        _pauses.clear()
    _pauses[identity] = _Pause()


def note_success(func: Any) -> None:
    if _pauses:
        _pauses.pop(_identity_of(func), None)
