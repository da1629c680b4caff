"""The numerical settings of a solve, checked once."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from haltode.choices import (
    FIXED_STEP_METHODS,
    AdjointName,
    Calculus,
    Default,
    EngineName,
    MethodName,
    conflicts,
    sde_defaults,
)
from haltode.core.tableaus import EULER, TABLEAUS, THREE_EIGHTHS, Tableau
from haltode.errors import EngineError
from haltode.spelling import check_choice

# They are typed loosely so that they can stand as the defaults of `Literal` arguments.
DEFAULT_METHOD: Any = Default("tsit5")
DEFAULT_ADJOINT: Any = Default("gauss")


def check_number(name: str, value: object, *, zero: bool = False) -> None:
    """Raise unless `value` is a finite number above zero, or zero itself if that is allowed."""
    if not isinstance(value, (float, Real)) or isinstance(value, bool):
        raise TypeError(f"`{name}` must be a number, not {type(value).__name__}.")
    if not (0 < float(value) < math.inf or (zero and value == 0)):
        bound = "zero or more" if zero else "above zero"
        raise ValueError(f"`{name}` must be finite and {bound}, but it is {value}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, (int, Integral)) or isinstance(value, bool) or int(value) < least:
        kind = "a positive integer" if least else "an integer, zero or more"
        raise ValueError(f"`{name}` must be {kind}, not {value!r}.")


@dataclass(frozen=True)
class Adjoint:
    """An adjoint with settings, to pass as `adjoint`.

    Args:
        name: "gauss", "quadrature", "backsolve" or "backprop".
        rtol: The backward pass's relative tolerance. By default, the forward pass's.
        atol: Its absolute tolerance, as a fraction of the largest entry of a sample's adjoint. By
            default, the smaller of the forward pass's two tolerances.
        checkpoint_every: Keep one state every so many steps, and solve each stretch again in the
            backward pass. For "gauss" and "quadrature".
    """

    name: AdjointName = "gauss"
    _: KW_ONLY
    rtol: float | None = None
    atol: float | None = None
    checkpoint_every: int | None = None

    def __post_init__(self) -> None:
        check_choice("adjoint", self.name, AdjointName)
        for name in ("rtol", "atol"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
                if self.name == "backprop":
                    raise ValueError(
                        f"backprop follows the forward steps, so it has no `{name}` of its own. "
                        "Set the solve's."
                    )
        if self.checkpoint_every is not None:
            check_count("checkpoint_every", self.checkpoint_every)


@dataclass(frozen=True)
class Settings:
    method: MethodName
    adjoint: Adjoint
    engine: EngineName
    rtol: float
    atol: float | Tensor
    max_steps: int
    dt: float | None = None
    dt_max: float | None = None
    throw: bool = True
    max_events: int = 1_000
    noisy: bool = False
    compile: bool = False
    norm_weights: Tensor | None = None  # of the state's entries in the error norm
    three_eighths: bool = False  # Whether "rk4" means the 3/8 rule, as it does in torchdiffeq.
    calculus: Calculus = "ito"
    algebraic: tuple[int, ...] = ()  # the entries i of the state with 0 = fᵢ in place of yᵢ′ = fᵢ

    @staticmethod
    def check(method: MethodName, adjoint: AdjointName | Adjoint, **others: Any) -> "Settings":
        """Make settings from a user's arguments, which are named as the fields are."""
        types = {type(method), type(adjoint), *map(type, others.values())}
        check = _remembered_settings if types <= _IMMUTABLE else _checked_settings
        return check(method, adjoint, **others)

    @property
    def tableau(self) -> Tableau:
        """The tableau of an explicit method. Milstein's is Euler's, with one more term of noise."""
        if self.method == "milstein":
            return EULER
        return THREE_EIGHTHS if self.three_eighths else TABLEAUS[self.method]

    @property
    def implicit(self) -> bool:
        return self.method == "radau5"

    @property
    def adaptive(self) -> bool:
        return self.method not in FIXED_STEP_METHODS

    @property
    def order(self) -> int:
        """The power of the step in its error estimate, if it has one; else the method's order.

        An SDE's dense output is a straight line, which makes it 1 whatever the tableau.
        """
        return 4 if self.implicit else 1 if self.noisy else self.tableau.order

    @property
    def evaluations_in_a_step(self) -> int:
        """How often a step calls the field, or one Newton iteration of the implicit method."""
        return 3 if self.implicit else len(self.tableau.c)

    @property
    def least_atol(self) -> float:
        return float(self.atol.min()) if isinstance(self.atol, Tensor) else self.atol

    @property
    def longest_step(self) -> float:
        return self.dt_max or math.inf

    @property
    def adjoint_rtol(self) -> float:
        return self.adjoint.rtol or self.rtol

    def adjoint_floor(self, resolution: float) -> float:
        """The backward pass's `atol`, as a fraction of the largest entry of a row's adjoint.

        The adjoint's scale is arbitrary (a mean over a large batch makes it tiny), so no absolute
        tolerance means anything for it.
        """
        return max(self.adjoint.atol or min(self.least_atol, self.adjoint_rtol), resolution)

    def integral_tolerance(self, resolution: float) -> float:
        """The error allowed in one panel of the parameter integral, relative to the row's whole."""
        return max(self.adjoint_rtol, 30 * resolution)


def _checked_settings(
    method: MethodName, adjoint: AdjointName | Adjoint, **others: Any
) -> Settings:
    calculus = others.get("calculus", Settings.calculus)
    check_choice("calculus", calculus, Calculus)
    if others.get("noisy"):
        defaults = sde_defaults(calculus)
        method = defaults["method"] if isinstance(method, Default) else method
        adjoint = defaults["adjoint"] if isinstance(adjoint, Default) else adjoint
    adjoint = adjoint if isinstance(adjoint, Adjoint) else Adjoint(adjoint)
    settings = Settings(method, adjoint, **others)
    check_choice("method", settings.method, MethodName)
    check_choice("engine", settings.engine, EngineName)
    check_number("rtol", settings.rtol)
    check_number("atol", settings.least_atol)
    for name in ("dt", "dt_max"):
        if getattr(settings, name) is not None:
            check_number(name, getattr(settings, name))
    check_count("max_steps", settings.max_steps)
    check_count("max_events", settings.max_events, least=0)
    for name, text in conflicts(
        method,
        adjoint.name,
        settings.engine,
        has_dt=settings.dt is not None,
        noisy=settings.noisy,
        calculus=calculus,
        checkpointed=adjoint.checkpoint_every is not None,
    ):
        raise EngineError(text) if name == "engine" else ValueError(text)
    return settings


# By type too, since `True` equals 1 but is no count, and a `Default` equals the same name.
_remembered_settings = lru_cache(maxsize=64, typed=True)(_checked_settings)
_IMMUTABLE = {bool, int, float, str, type(None), Default, Adjoint}
