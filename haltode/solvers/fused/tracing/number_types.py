"""torch's types of number, in a program that computes everything in the state's type.

A truth value is 0 or 1. A float32 in a float64 solve is rounded after each operation. A float64 in
a float32 solve is narrowed, and the program's check is then stricter. An integer is exact only
while it is small, which the program requires as it runs. Other types are refused.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from haltode.solvers.fused.program.graph import UntraceableError
from haltode.solvers.fused.tracing.symbolic import Symbolic

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def is_integer(dtype: torch.dtype) -> bool:
    return dtype in _INTEGERS


def check_type(dtype: torch.dtype, state_type: torch.dtype) -> None:
    if dtype.to_real() not in (torch.float64, torch.float32, torch.bool, *_INTEGERS):
        raise UntraceableError(f"computes in {dtype}, which is not the state's type")


class NumberTypes:
    def __init__(self, state_type: torch.dtype) -> None:
        self.state_type = state_type
        self.resolution = torch.finfo(state_type).eps  # of the narrowest type that has been used
        self.is_narrowed = False
        self._largest_integer = int(1 / self.resolution)  # A sum of two such is still exact.

    def check_exact(self, dtype: torch.dtype) -> None:
        """For an operation with a step, where the last digit of an operand decides the result."""
        if dtype.is_floating_point and dtype.itemsize > self.state_type.itemsize:
            raise UntraceableError(f"compares or rounds in {dtype}, which is not the state's type")

    def convert(self, value: Symbolic, source: torch.dtype, target: torch.dtype) -> Symbolic:
        if source == target:
            return value
        check_type(target, self.state_type)
        if source == torch.bool:
            return value
        truncates = is_integer(target) and source.is_floating_point
        return self.as_result(value.trunc() if truncates else value, target)

    def convert_number(self, number: Any, target: torch.dtype) -> Any:
        """The same for an argument that is no tensor, and may be no number either."""
        if is_integer(target) and isinstance(number, int | float):
            self.check_integers(np.array(number, float), target)
            return int(number)
        if target == torch.float32 != self.state_type and isinstance(number, float):
            return torch.tensor(number, dtype=target).item()
        return number

    def as_result(self, value: Symbolic, dtype: torch.dtype) -> Symbolic:
        """What has been computed in the state's type, as torch would hold it in another."""
        check_type(dtype, self.state_type)
        if dtype == torch.bool:
            return value.ne(0)
        if is_integer(dtype):
            self.require_small(value, dtype)
            return value + 0  # No integer is −0.
        if dtype.itemsize >= self.state_type.itemsize:
            self.is_narrowed |= dtype != self.state_type
            return value
        self.resolution = torch.finfo(dtype).eps
        return value.apply("to_float32", value)

    def require_small(self, value: Symbolic, dtype: torch.dtype, terms: int = 1) -> None:
        """Small enough that a sum of so many `terms` is exact, and does not wrap around."""
        least, most = self._range(dtype)
        (value >= least // max(terms, 1)).require()
        (value <= most // max(terms, 1)).require()

    def check_integers(self, integers: NDArray[np.float64], dtype: torch.dtype) -> None:
        least, most = self._range(dtype)
        if not ((integers >= least) & (integers <= most)).all():
            raise UntraceableError(f"uses an integer that {self.state_type} cannot hold")

    def _range(self, dtype: torch.dtype) -> tuple[int, int]:
        limits = torch.iinfo(dtype)
        return max(limits.min, -self._largest_integer), min(limits.max, self._largest_integer)
