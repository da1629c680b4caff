"""Giving the time of an event its gradient, whichever solver has found it."""

from typing import Any

import torch
from torch import Tensor

from haltode.compat.states import Function, RowByRow, each
from haltode.frontend.arguments import read_state
from haltode.sensitivity.failures import no_slope
from haltode.solvers.batched.adjoints.backprop import follow_root, taylor_step


def with_moving_root(
    func: Function, event_fn: Function, t0: Tensor, stop: Tensor, states: Any
) -> tuple[Tensor, Any]:
    """From states whose gradients take the `stop` as a constant, results that let it move."""
    y, layout = read_state(each(lambda part: part[-1:], states))
    first, _ = read_state(each(lambda part: part[:1].detach(), states))
    root = stop.detach().reshape(1).to(y.device)

    def field(t: Tensor, y: Tensor) -> Tensor:
        slope = RowByRow(func)(t.to(y.dtype), layout.unflatten(y))
        return layout.flatten("func", slope, 1, y.dtype)

    def event_values(t: Tensor, y: Tensor) -> Tensor:
        return RowByRow(event_fn, is_event=True)(t.to(y.dtype), layout.unflatten(y))[0]

    def state(t: Tensor) -> Tensor:
        return taylor_step(field, root.clone(), y, t - root)

    with torch.no_grad():
        fired = (
            event_values(root, y) * event_values(t0.reshape(1).to(root), first).sign()
        ).argmin()[None]
    with torch.enable_grad():
        probe = root.clone().requires_grad_()
        line = y.detach() + (probe - root).to(y.dtype) * field(root.clone(), y.detach()).detach()
        if not (g := event_values(probe, line)[fired]).requires_grad:
            return stop, states
        slope = torch.autograd.grad(g, probe, materialize_grads=True)[0].detach()
    steep = bool((1 / slope).isfinite())
    moved = follow_root(
        lambda t: event_values(t, state(t))[fired], root, slope if steep else slope + 1
    )
    if moved.requires_grad and not steep:
        moved.register_hook(_refuse)
    last = layout.unflatten(state(moved))
    return moved[0].to(stop), each(lambda old, new: torch.cat([old[:-1], new]), states, last)


def _refuse(gradient: Tensor) -> None:
    if gradient.any():
        raise no_slope([0])
