"""The signatures, and the choice between haltode's solver and torchdiffeq's."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from haltode._torch import in_forward_mode, is_any_autocast_enabled, is_replica, never_compiled
from haltode.choices import AdjointName
from haltode.compat import handing_on
from haltode.compat.knots import JUMPING_METHODS, adjoint_options_for, landing_on_knots
from haltode.compat.one_system import (
    Function,
    OdeintCall,
    as_complex,
    is_complex,
    is_real,
    with_moving_root,
)
from haltode.core.interpolant import listening
from haltode.errors import EngineError, SolveError, UnsuitableLayerError
from haltode.frontend.signals import SignalCalled, stop_at_signal
from haltode.options import Adjoint
from haltode.solvers.fused.tracing.branches import GuardError
from haltode.solvers.fused.tracing.budget import NotYetError
from haltode.source import Line

_logger = logging.getLogger("haltode")


@never_compiled
def odeint(
    func: Function,
    y0: Any,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: dict[str, Any] | None = None,
    event_fn: Function | None = None,
    adjoint: AdjointName | Adjoint | None = None,
) -> Any:
    """`torchdiffeq.odeint`, which differentiates by backprop unless another `adjoint` is named."""
    call = OdeintCall(func, y0, t, rtol, atol, method, options, event_fn)
    if adjoint is None and call.is_too_short:
        return _hand_on(call, "odeint")
    chosen = _as_adjoint(adjoint, "gauss" if method == "radau5" else "backprop")
    return _solve(call, chosen, None, call.obstacle(), named=adjoint is not None, extra={})


@never_compiled
def odeint_adjoint(
    func: Function,
    y0: Any,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: dict[str, Any] | None = None,
    event_fn: Function | None = None,
    adjoint_rtol: Any = None,
    adjoint_atol: Any = None,
    adjoint_method: str | None = None,
    adjoint_options: dict[str, Any] | None = None,
    adjoint_params: Iterable[Tensor] | None = None,
    adjoint: AdjointName | Adjoint | None = None,
) -> Any:
    """`torchdiffeq.odeint_adjoint`, with the Gauss adjoint unless another is named."""
    if adjoint_params is None and not isinstance(func, nn.Module):
        raise ValueError(
            "`func` must be an nn.Module, or else its tensors must be listed in `adjoint_params`, "
            "which may be empty."
        )
    params = None if adjoint_params is None else tuple(adjoint_params)
    call = OdeintCall(func, y0, t, rtol, atol, method, options, event_fn)
    listed = tuple(func.parameters()) if params is None and isinstance(func, nn.Module) else params
    # torchdiffeq's adjoint fails for a complex state with real parameters.
    if is_complex(y0) and any(p.requires_grad and not p.is_complex() for p in listed or ()):
        settings = {
            "adjoint_rtol": adjoint_rtol,
            "adjoint_atol": adjoint_atol,
            "adjoint_method": adjoint_method,
            "adjoint_options": adjoint_options,
        }
        out = odeint_adjoint(
            **vars(call.in_real_numbers()), **settings, adjoint_params=listed, adjoint=adjoint
        )
        return as_complex(out) if event_fn is None else (out[0], as_complex(out[1]))
    chosen = _as_adjoint(adjoint, "gauss")
    tolerances = {"rtol": adjoint_rtol, "atol": adjoint_atol}
    given = {name: value for name, value in tolerances.items() if value is not None}
    # The parameters are never in haltode's error norm, which is what "seminorm" asks for.
    others = {k: v for k, v in (adjoint_options or {}).items() if (k, v) != ("norm", "seminorm")}

    obstacle = call.obstacle()
    if adjoint_method not in (None, method or "dopri5"):
        obstacle = "an `adjoint_method` other than `method`"
    elif others:
        obstacle = f"the `adjoint_options` {sorted(others)}"
    elif not all(
        isinstance(value, int | float) and 0 < value < torch.inf for value in given.values()
    ):
        obstacle = "adjoint tolerances other than positive numbers"
    elif is_replica(func):
        obstacle = "a DataParallel replica, which hides its parameters"
    elif chosen.name != "backprop":
        chosen = replace(chosen, **given)
    extra = {
        **{f"adjoint_{name}": value for name, value in given.items()},
        "adjoint_method": adjoint_method,
        "adjoint_options": adjoint_options,
        "adjoint_params": params,
    }
    return _solve(call, chosen, listed, obstacle, named=adjoint is not None, extra=extra)


@never_compiled
def odeint_event(
    func: Function,
    y0: Any,
    t0: Tensor,
    *,
    event_fn: Function,
    reverse_time: bool = False,
    odeint_interface: Function = odeint,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    """`torchdiffeq.odeint_event`, with gradients for the tensors that `event_fn` uses as well.

    `adjoint`, like any other keyword, goes to `odeint_interface`.
    """
    if not is_real(y0):
        import torchdiffeq

        options = {"reverse_time": reverse_time, "odeint_interface": odeint_interface, **kwargs}
        return torchdiffeq.odeint_event(func, y0, t0, event_fn=event_fn, **options)
    start = t0.reshape(1)
    onwards = torch.full_like(start, -torch.inf if reverse_time else torch.inf)
    t = torch.cat([start, torch.nextafter(start.detach() + onwards.sign(), onwards)])
    stop, states = odeint_interface(func, y0, t, event_fn=event_fn, **kwargs)
    if not (torch.is_grad_enabled() or in_forward_mode()):
        return stop, states
    return with_moving_root(func, event_fn, t0, stop, states)


def _as_adjoint(given: AdjointName | Adjoint | None, default: AdjointName) -> Adjoint:
    return given if isinstance(given, Adjoint) else Adjoint(default if given is None else given)


def _solve(
    call: OdeintCall,
    adjoint: Adjoint,
    params: tuple[Tensor, ...] | None,
    obstacle: str | None,
    named: bool,
    extra: dict[str, Any],
) -> Any:
    name = "odeint" if adjoint.name == "backprop" else "odeint_adjoint"
    extra = extra if name == "odeint_adjoint" else {}
    if not (named or call.method_is_only_ours):
        return _fastest(call, adjoint, params, obstacle, partial(_hand_on, call, name, **extra))
    if obstacle is None:
        return call.solve(adjoint, params)
    if call.method_is_only_ours or adjoint.name in ("gauss", "quadrature"):
        ours = f"method {call.method!r}" if call.method_is_only_ours else f"{adjoint.name} adjoint"
        raise ValueError(
            f"Only haltode has the {ours}, and only torchdiffeq takes {obstacle}. Do without one "
            "of them."
        )
    return _hand_on(call, name, **extra)


def _fastest(
    call: OdeintCall,
    adjoint: Adjoint,
    params: tuple[Tensor, ...] | None,
    obstacle: str | None,
    hand_on: Callable[[], Any],
) -> Any:
    """On the fused engine if that gives torchdiffeq's answer sooner, and otherwise by torchdiffeq.

    A solve that fails is torchdiffeq's too, since the code expects its exceptions and its NaNs.
    """
    watching: AbstractContextManager[None] = nullcontext()
    reason = f"it has {obstacle}" if obstacle else call.why_not_by_default(adjoint)
    if reason is None and not handing_on.is_paused(identity := handing_on.identity_of(call.func)):
        try:
            solution = call.solve(adjoint, params, only_fused=True)
        except (EngineError, UnsuitableLayerError) as error:
            line = getattr(error, "line", None)
            reason = f"{error} ({Line(*line)})" if line else str(error)
            if not isinstance(error, NotYetError):
                handing_on.note_refusal(identity)
            if isinstance(error, GuardError) and error.may_teach:
                watching = error.branches.learning()
        else:
            handing_on.note_success(identity)
            return solution
    _logger.info("torchdiffeq solves this call: %s.", reason or "so it did the last ones")
    with watching:
        return hand_on()


def _hand_on(call: OdeintCall, name: str, **extra: Any) -> Any:
    # Imported here because it loads SciPy, which takes half a second.
    import torchdiffeq

    solver = getattr(torchdiffeq, name)
    try:
        with listening(stop_at_signal if call.method in JUMPING_METHODS else None):
            return solver(**vars(call), **extra)
    except SignalCalled as stop:
        first_call = stop.call
    # Only haltode's solver gives the times of a signal their gradient.
    if name == "odeint" and call.obstacle() is None and not is_any_autocast_enabled():
        with suppress(SolveError, UnsuitableLayerError):
            return call.solve(Adjoint("backprop"), None)
    landing = landing_on_knots(call, first_call)
    if name == "odeint_adjoint":
        extra["adjoint_options"] = adjoint_options_for(landing, extra)
    with listening(None):
        return solver(**vars(landing), **extra)
