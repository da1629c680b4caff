"""The numerical settings of a solve, checked once."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from torch import Tensor

from haltode.choices import Adjoint, Engine, Method, check_choice
from haltode.solvers.tableaus import TABLEAUS, Tableau


def check_number(name: str, value: object, *, zero: bool = False) -> None:
    """Raise unless `value` is a finite number above zero, or zero itself if that is allowed."""
    if not isinstance(value, (float, Real)) or isinstance(value, bool):
        raise TypeError(f"`{name}` must be a number, not {type(value).__name__}.")
    if not (0 < float(value) < math.inf or (zero and value == 0)):
        bound = "zero or more" if zero else "above zero"
        raise ValueError(f"`{name}` must be finite and {bound}, but it is {value}.")


@dataclass(frozen=True)
class Settings:
    method: Method
    adjoint: Adjoint
    engine: Engine
    rtol: float
    atol: float | Tensor
    dt: float | None
    dt_max: float | None
    max_steps: int
    throw: bool

    def __post_init__(self) -> None:
        check_choice("method", self.method, Method)
        check_choice("adjoint", self.adjoint, Adjoint)
        check_choice("engine", self.engine, Engine)
        check_number("rtol", self.rtol)
        check_number("atol", self.least_atol)
        for name in ("dt", "dt_max"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
        if not isinstance(self.max_steps, Integral) or self.max_steps < 1:
            raise ValueError(f"`max_steps` must be a positive integer, not {self.max_steps!r}.")
        if self.dt is None and not self.tableau.adaptive:
            raise ValueError(
                f"Method {self.method!r} takes fixed steps. Pass their size as `dt`, "
                "or choose an adaptive method such as 'tsit5'."
            )

    @property
    def tableau(self) -> Tableau:
        return TABLEAUS[self.method]

    @property
    def least_atol(self) -> float:
        return float(self.atol.min()) if isinstance(self.atol, Tensor) else self.atol

    @property
    def longest_step(self) -> float:
        return self.dt_max or math.inf

    def adjoint_floor(self, resolution: float) -> float:
        """The backward pass's `atol`, as a fraction of the largest entry of a row's adjoint.

        The adjoint's scale is arbitrary (a mean over a large batch makes it tiny), so no absolute
        tolerance means anything for it.
        """
        return max(min(self.least_atol, self.rtol), resolution)

    def integral_tolerance(self, resolution: float) -> float:
        """The error allowed in one panel of the parameter integral, relative to the row's whole."""
        return max(self.rtol, 30 * resolution)
