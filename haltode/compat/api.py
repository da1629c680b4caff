"""torchdiffeq's signatures."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from haltode._torch import in_forward_mode, is_replica, never_compiled
from haltode.choices import AdjointName
from haltode.compat.call import OdeintCall
from haltode.compat.choosing import hand_on, solve
from haltode.compat.roots import with_moving_root
from haltode.compat.states import Function, as_complex, is_complex, is_real
from haltode.options import Adjoint

_BACKPROP, _GAUSS = Adjoint("backprop"), Adjoint("gauss")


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
    if call.method_is_only_ours and is_complex(y0):
        return _in_real_numbers(odeint, call, adjoint=adjoint)
    if adjoint is None and call.is_too_short:
        return hand_on(call, "odeint", {}, None)
    chosen = _as_adjoint(adjoint, _GAUSS if method == "radau5" else _BACKPROP)
    return solve(call, chosen, None, call.obstacle(), named=adjoint is not None, extra={})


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
    if is_complex(y0) and (
        call.method_is_only_ours
        or any(p.requires_grad and not p.is_complex() for p in listed or ())
    ):
        settings = {
            "adjoint_rtol": adjoint_rtol,
            "adjoint_atol": adjoint_atol,
            "adjoint_method": adjoint_method,
            "adjoint_options": adjoint_options,
        }
        return _in_real_numbers(
            odeint_adjoint, call, **settings, adjoint_params=listed, adjoint=adjoint
        )
    chosen = _as_adjoint(adjoint, _GAUSS)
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
    elif given and chosen.name != "backprop":
        chosen = replace(chosen, **given)
    extra = {
        **{f"adjoint_{name}": value for name, value in given.items()},
        "adjoint_method": adjoint_method,
        "adjoint_options": adjoint_options,
        "adjoint_params": params,
    }
    return solve(call, chosen, listed, obstacle, named=adjoint is not None, extra=extra)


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


def _in_real_numbers(solver: Function, call: OdeintCall, **others: Any) -> Any:
    out = solver(**call.in_real_numbers().arguments, **others)
    return as_complex(out) if call.event_fn is None else (out[0], as_complex(out[1]))


def _as_adjoint(given: AdjointName | Adjoint | None, default: Adjoint) -> Adjoint:
    return default if given is None else given if isinstance(given, Adjoint) else Adjoint(given)
