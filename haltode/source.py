"""Finding the line of the user's source that a message is about."""

import contextlib
import os
import sys
from collections.abc import Iterable
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType
from typing import NamedTuple

import torch

_HALTODE = os.path.dirname(__file__) + os.sep
_LIBRARIES = _HALTODE, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def is_in_haltode(code: CodeType) -> bool:
    return code.co_filename.startswith(_HALTODE)


def _first_of_the_user(frames: Iterable[tuple[FrameType, int]]) -> Line | None:
    for frame, number in frames:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return Line(frame.f_code.co_filename, number)
    return None


def current_line() -> Line | None:
    """The innermost one that is running, outside haltode and torch."""
    return _first_of_the_user(walk_stack(sys._getframe(1)))


def line_that_raised(error: BaseException) -> Line | None:
    return _first_of_the_user(reversed(list(walk_tb(error.__traceback__))))


def first_line(function: object) -> Line | None:
    """Where a function, or a module's `forward`, is defined."""
    code = getattr(getattr(function, "forward", function), "__code__", None)
    if not isinstance(code, CodeType) or code.co_filename.startswith(_LIBRARIES):
        return None
    return Line(code.co_filename, code.co_firstlineno)
