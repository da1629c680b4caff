"""The choice between haltode's solver and torchdiffeq's."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from haltode import _torch
from haltode.compat import pauses
from haltode.compat.call import OdeintCall
from haltode.compat.knots import JUMPING_METHODS, adjoint_options_for, landing_on_knots
from haltode.compat.one_system import solve_as_one_system
from haltode.core.interpolant import listening
from haltode.errors import EngineError, SolveError, UnsuitableLayerError
from haltode.frontend.signals import SignalCalled, stop_at_signal
from haltode.options import Adjoint
from haltode.solvers.fused.tracing.branches import GuardError
from haltode.solvers.fused.tracing.budget import NotYetError
from haltode.source import Line

Params = tuple[Tensor, ...] | None
_logger = logging.getLogger("haltode")


def solve(
    call: OdeintCall,
    adjoint: Adjoint,
    params: Params,
    obstacle: str | None,
    named: bool,
    extra: dict[str, Any],
) -> Any:
    """On whichever solver suits the call.

    Args:
        obstacle: What haltode's solver does not implement in it.
        named: Whether the user chose the adjoint, and with it haltode's solver.
        extra: The arguments that only `odeint_adjoint` has.
    """
    is_backprop = adjoint.name == "backprop"
    name, extra = ("odeint", {}) if is_backprop else ("odeint_adjoint", extra)
    if not (named or call.method_is_only_ours):
        own = None
        if obstacle is None and not (call.has_fixed_steps or _torch.is_any_autocast_enabled()):
            own = partial(_in_torch, call, adjoint, params)
        return _fastest(call, adjoint, params, obstacle, partial(hand_on, call, name, extra, own))
    if obstacle is None:
        return solve_as_one_system(call, adjoint, params)
    if call.method_is_only_ours or adjoint.name in ("gauss", "quadrature"):
        ours = f"method {call.method!r}" if call.method_is_only_ours else f"{adjoint.name} adjoint"
        raise ValueError(
            f"Only haltode has the {ours}, and only torchdiffeq takes {obstacle}. Do without one "
            "of them."
        )
    return hand_on(call, name, extra, None)


def _in_torch(call: OdeintCall, adjoint: Adjoint, params: Params) -> Any:
    """A model that is not for `fused` may be large, so its adjoint keeps no steps."""
    return solve_as_one_system(
        call, adjoint if params is None else replace(adjoint, name="backsolve"), params
    )


def _fastest(
    call: OdeintCall,
    adjoint: Adjoint,
    params: Params,
    obstacle: str | None,
    otherwise: Callable[[], Any],
) -> Any:
    """On the fused engine, if that gives torchdiffeq's answer sooner.

    A solve that fails is torchdiffeq's too, since the code expects its exceptions and its NaNs.
    """
    watching: AbstractContextManager[None] = nullcontext()
    reason = f"it has {obstacle}" if obstacle else call.why_not_by_default(adjoint)
    if reason is None and not pauses.is_paused(call.func):
        try:
            solution = solve_as_one_system(call, adjoint, params, only_fused=True)
        except (EngineError, UnsuitableLayerError) as error:
            line = getattr(error, "line", None)
            reason = f"{error} ({Line(*line)})" if line else str(error)
            if not isinstance(error, NotYetError):
                pauses.note_refusal(call.func)
            if isinstance(error, GuardError) and error.may_teach:
                watching = error.branches.learning()
        else:
            pauses.note_success(call.func)
            return solution
    _logger.info("This call is not on the fused engine: %s.", reason or "the last ones were not")
    with watching:
        return otherwise()


def hand_on(
    call: OdeintCall, name: str, extra: dict[str, Any], own: Callable[[], Any] | None
) -> Any:
    """To torchdiffeq's function of this name; or to haltode's `own` solver, for what that lacks."""
    # Imported here because it loads SciPy, which takes half a second.
    import torchdiffeq

    if own is not None and name == "odeint_adjoint" and _is_beyond_their_adjoint(call):
        with suppress(SolveError, UnsuitableLayerError):
            return own()
    solver = getattr(torchdiffeq, name)
    try:
        with listening(stop_at_signal if call.method in JUMPING_METHODS else None):
            return solver(**call.arguments, **extra)
    except SignalCalled as stop:
        first_call = stop.call
    if own is not None:  # Only that gives the times of a signal their gradient.
        with suppress(SolveError, UnsuitableLayerError):
            return own()
    landing = landing_on_knots(call, first_call)
    if name == "odeint_adjoint":
        extra = extra | {"adjoint_options": adjoint_options_for(landing, extra)}
    with listening(None):
        return solver(**landing.arguments, **extra)


def _is_beyond_their_adjoint(call: OdeintCall) -> bool:
    atol = call.atol
    has_many = isinstance(atol, tuple | list) or (isinstance(atol, Tensor) and atol.ndim > 0)
    return has_many or _torch.in_forward_mode() or _torch.are_transforms_active()
