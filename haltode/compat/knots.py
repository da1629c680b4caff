"""Telling torchdiffeq's own solvers the knots of the signals that a function calls."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from haltode._torch import tree_leaves, tree_map
from haltode.compat.call import OdeintCall
from haltode.core.functions import StateLayout
from haltode.errors import HaltodeError
from haltode.frontend.arguments import build_problem
from haltode.frontend.jumps import moves
from haltode.frontend.probing import SignalCall
from haltode.frontend.signals import with_knots
from haltode.options import Settings

# Those of torchdiffeq's methods that take `jump_t`.
JUMPING_METHODS = (None, "dopri8", "dopri5", "bosh3", "fehlberg2", "adaptive_heun")


def landing_on_knots(call: OdeintCall, first_call: SignalCall) -> OdeintCall:
    """The same call, with the knots in its option `jump_t`."""

    def functions(t: Tensor, shift: Tensor) -> Tensor:
        """Its state is one number, which moves the user's, since that may be of any type."""
        y = tree_map(lambda part: part + shift.item() * (1 + part.abs()), call.y0)
        for function in filter(None, (call.func, call.event_fn)):
            function(t[0], y)
        return shift

    like, options = tree_leaves(call.y0)[0].real, call.options or {}
    dtype = torch.promote_types(like.dtype, torch.float32)
    t0, t1 = float(call.t[0].detach()), float(call.t[-1].detach())
    problem = build_problem(
        functions,
        like.new_zeros(1, 1, dtype=dtype),
        StateLayout(((1,),)),
        t0,
        t1 if call.event_fn is None else math.copysign(math.inf, t1 - t0),
        Settings.check("dopri5", "backprop", engine="batched", rtol=1e-7, atol=1e-9, max_steps=1),
        event=None if call.event_fn is None else lambda t, shift: t,
        one_system=True,
    )
    if (knots := with_knots(problem, first_call).jump_t) is None:
        return call
    if moves(knots):
        raise HaltodeError(
            "This call needs torchdiffeq's solver, which gives no gradient to the times at which "
            "an `Interpolant` jumps. Detach those, or use dopri5 with options that haltode takes."
        )
    given, steps = (torch.as_tensor(options.get(key, ())).to(knots) for key in ("jump_t", "step_t"))
    times = torch.cat([given, knots[knots.isfinite()]]).unique()
    # torchdiffeq refuses a time that is in both.
    more = {"step_t": steps[~torch.isin(steps, times)]} if len(steps) else {}
    return replace(call, options=options | {"jump_t": times} | more)


def adjoint_options_for(landing: OdeintCall, settings: dict[str, Any]) -> dict[str, Any] | None:
    """With the `jump_t` of a call, given the other `settings` of torchdiffeq's adjoint."""
    given, options = settings["adjoint_options"], landing.options or {}
    if "jump_t" not in options:
        return given
    if given is None:
        given = {name: value for name, value in options.items() if name != "norm"}
    jumps = torch.as_tensor(options["jump_t"])
    if settings["adjoint_method"] not in JUMPING_METHODS:
        return {name: value for name, value in given.items() if name != "jump_t"}
    # torchdiffeq negates a time that runs backwards, but not in the options of the adjoint.
    jumps = jumps if landing.t[0] < landing.t[-1] else -jumps
    return given | {"jump_t": jumps.unique()}
