"""A call in torchdiffeq's terms, and whether haltode's solver can take it."""

import math
import operator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from haltode import _torch
from haltode.choices import FIXED_STEP_METHODS, MethodName
from haltode.compat.states import Function, as_complex, each, is_real, parts_of
from haltode.core.tableaus import TABLEAUS
from haltode.options import Adjoint

_SHARED_METHODS: dict[str | None, MethodName] = {
    None: "dopri5",
    "dopri5": "dopri5",
    "bosh3": "bosh3",
    "rk4": "rk4",
    "heun2": "heun",
    "midpoint": "midpoint",
    "euler": "euler",
}
_OUR_METHODS: dict[str | None, MethodName] = {
    name: name for name in ("tsit5", "dop853", "heun", "radau5")
}
METHODS = _SHARED_METHODS | _OUR_METHODS
_ADAPTIVE_OPTIONS = {"first_step", "max_step", "max_num_steps", "jump_t"}
_CALLBACKS = {
    f"callback_{step}{of}"
    for step in ("step", "accept_step", "reject_step")
    for of in ("", "_adjoint")
}
_FEWEST_EVALUATIONS = 32  # that are worth a trace, or half as many with their gradient
_PLAIN = Tensor, torch.nn.Parameter


@dataclass(frozen=True)
class OdeintCall:
    """The arguments of `torchdiffeq.odeint`."""

    func: Function
    y0: Any
    t: Tensor
    rtol: Any
    atol: Any
    method: str | None
    options: dict[str, Any] | None
    event_fn: Function | None

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def outline(self) -> "Outline | None":
        """It has none if it has an event, or a tensor other than a plain `t` and `y0` on a CPU."""
        t, parts, options = self.t, parts_of(self.y0), tuple((self.options or {}).items())
        numbers = self.rtol, self.atol, *(value for _, value in options)
        if self.event_fn is not None or not all(type(x) in (float, int) for x in numbers):
            return None
        if _torch.are_transforms_active() or not all(
            type(x) in _PLAIN and x.is_cpu for x in (t, *parts)
        ):
            return None
        if t.ndim != 1 or _torch.is_tracked(t):
            return None
        shapes = tuple((part.shape, part.dtype) for part in parts)
        times, is_tuple = tuple(t.tolist()), isinstance(self.y0, tuple)
        return Outline(shapes, is_tuple, times, t.dtype, self.rtol, self.atol, self.method, options)

    @property
    def method_is_only_ours(self) -> bool:
        return self.method in _OUR_METHODS

    @property
    def has_fixed_steps(self) -> bool:
        return METHODS.get(self.method) in FIXED_STEP_METHODS

    @property
    def is_too_short(self) -> bool:
        """Whether its few fixed steps would take torchdiffeq less time than a trace takes."""
        if not self.has_fixed_steps or self.method_is_only_ours or not isinstance(self.t, Tensor):
            return False
        steps, dt = self.t.numel() - 1, (self.options or {}).get("step_size")
        if dt and self.t.ndim == 1 and steps > 0 and not _torch.is_wrapped(self.t):
            times = self.t.tolist()
            steps = abs(times[-1] - times[0]) / float(dt)
        least = _FEWEST_EVALUATIONS // (2 if torch.is_grad_enabled() else 1)
        return steps * len(TABLEAUS[METHODS[self.method]].c) < least

    def why_not_by_default(self, adjoint: Adjoint) -> str | None:
        """Why torchdiffeq is to run this call, though haltode's solver has no `obstacle`."""
        if _torch.is_any_autocast_enabled():
            return "torchdiffeq runs the field under autocast"
        if _torch.in_forward_mode() or _torch.are_transforms_active() or _torch.is_being_traced():
            return "a transform of torch's is active"
        if not parts_of(self.y0)[0].is_cpu or not self.t.is_cpu:
            return "the state is not on a CPU"
        if len(self.t) == 1 or self.is_too_short:
            return "it is too short to gain"
        if self.has_fixed_steps and self.t.requires_grad and torch.is_grad_enabled():
            return "the times of fixed steps require grad"
        if self.has_fixed_steps and self.event_fn is not None:
            return "torchdiffeq finds an event on a straight line between two fixed steps"
        if self.has_fixed_steps and adjoint.name != "backprop" and torch.is_grad_enabled():
            return "torchdiffeq's adjoint takes fixed steps of its own, and so has another gradient"
        return None

    def in_real_numbers(self) -> "OdeintCall":
        """The same call, with the two parts of each complex number along a last axis."""

        def wrap(function: Function, convert: Function) -> Function:
            return lambda t, y: convert(function(t, as_complex(y)))

        def to_real(state: Any) -> Any:
            return each(
                lambda part, like: torch.view_as_real(part.to(like.dtype).resolve_conj()),
                state,
                self.y0,
            )

        def for_both_parts(tolerance: Any) -> Any:
            is_for_each_entry = isinstance(tolerance, Tensor) and tolerance.ndim > 0
            return tolerance[..., None] if is_for_each_entry else tolerance

        event_fn = self.event_fn and wrap(self.event_fn, lambda g: g)
        real = replace(self, func=wrap(self.func, to_real), y0=to_real(self.y0), event_fn=event_fn)
        if isinstance(self.y0, tuple):  # Its tolerances have an entry for each tensor.
            return real
        return replace(real, rtol=for_both_parts(self.rtol), atol=for_both_parts(self.atol))

    def obstacle(self) -> str | None:
        """What haltode's solver does not implement in this call, if anything."""
        if any(hasattr(self.func, name) for name in _CALLBACKS):
            return "callbacks"
        return self._obstacle() if self.outline is None else _obstacle_of(self.outline)

    def _obstacle(self) -> str | None:
        if self.method not in METHODS:
            return f"the method {self.method!r}"
        fixed, t, options = self.has_fixed_steps, self.t, self.options or {}
        if others := set(options) - ({"step_size"} if fixed else _ADAPTIVE_OPTIONS):
            return f"the options {sorted(others)}"
        if not is_real(self.y0):
            return "states that are empty, or not all float32 or all float64"
        atols = self.atol if isinstance(self.atol, tuple | list) else [self.atol]
        one_rtol = isinstance(self.rtol, float) or torch.as_tensor(self.rtol).ndim == 0
        if not one_rtol or not all(map(_is_positive, (self.rtol, *atols))):
            return "a tolerance of zero or infinity, or an `rtol` for each component"
        if not _is_monotonic(t):
            return "a `t` that is not a strictly monotonic vector"
        if self.event_fn is not None and (len(t) != 2 or (fixed and not options.get("step_size"))):
            return "an event without two times in `t`, or without `step_size` for a fixed step"
        return None


class Outline(NamedTuple):
    """All of a call but its function and the values of its state. A training loop repeats it."""

    parts: tuple[tuple[torch.Size, torch.dtype], ...]
    is_tuple: bool
    times: tuple[float, ...]
    time_dtype: torch.dtype
    rtol: float
    atol: float
    method: str | None
    options: tuple[tuple[str, float], ...]

    def example(self) -> OdeintCall:
        y0 = [
            torch.zeros((), dtype=dtype, device="cpu").expand(shape) for shape, dtype in self.parts
        ]
        t = torch.tensor(self.times, dtype=self.time_dtype, device="cpu")
        state = tuple(y0) if self.is_tuple else y0[0]
        return OdeintCall(
            lambda t, y: y, state, t, self.rtol, self.atol, self.method, dict(self.options), None
        )


@lru_cache(maxsize=64)
def _obstacle_of(outline: Outline) -> str | None:
    return outline.example()._obstacle()


def _is_positive(tolerance: Any) -> bool:
    if isinstance(tolerance, float):
        return 0 < tolerance < math.inf
    each = torch.as_tensor(tolerance)
    return bool(((each > 0) & each.isfinite()).all())


def _is_monotonic(t: Any) -> bool:
    if not (isinstance(t, Tensor) and t.ndim == 1 and len(t) and t.is_floating_point()):
        return False
    if _torch.is_wrapped(t):
        return bool(t.isfinite().all() and t.diff().sign().sum().abs() == len(t) - 1)
    times = t.tolist()
    in_order = operator.lt if times[0] < times[-1] else operator.gt
    return math.isfinite(times[-1] - times[0]) and all(map(in_order, times, times[1:]))
