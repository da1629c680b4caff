"""The event correction: how the moment of stopping enters the gradient. Shared by all adjoints."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from haltode.errors import SolveError
from haltode.sensitivity.vjp import Gradients, dot, vjp
from haltode.solvers.results import name_rows
from haltode.solvers.system import Rhs, Rows, States, System, Times


def correct_for_event(
    system: System,
    leaves: Sequence[Tensor],
    rows: Rows,
    t: Times,
    z: States,
    event: Rows,
    velocity: States,
    dloss_dt: Times,
) -> tuple[States, Gradients]:
    """What to add to ∂L/∂z and to dL/dθ, for rows that were stopped by an event.

    The stop satisfies g(T, z(T), θ) = 0, so moving z or θ also moves T. With `dloss_dt`, the
    derivative ∂L/∂z · F + ∂L/∂T of the loss along the trajectory:

        μ = dloss_dt / (∂g/∂t + ∂g/∂z · F),    a(T) = ∂L/∂z − μ ∂g/∂z,    dL/dθ ∋ −μ ∂g/∂θ.
    """
    with torch.enable_grad():
        t, z = t.to(z.dtype).requires_grad_(), z.requires_grad_()
        gap = system.take(rows).gap_of(event, t, z)
    dg_dt, dg_dz = vjp(gap, (t, z), torch.ones_like(gap))
    dg_dz = torch.zeros_like(z) if dg_dz is None else dg_dz
    g_dot = dot(dg_dz, velocity) + (0 if dg_dt is None else dg_dt)
    mu = torch.where(dloss_dt == 0, 0, dloss_dt / g_dot)
    if flat := system.rows[rows[~mu.isfinite()]].tolist():
        raise no_slope(flat)
    return -mu[:, None] * dg_dz, vjp(gap, leaves, -mu)


def no_slope(rows: list[int]) -> SolveError:
    return SolveError(
        f"{name_rows(rows)} stopped where the event has no slope along the trajectory, so their "
        "stop time has no derivative. Use an event that is smooth and crosses zero.",
        rows=rows,
    )


def follow_root(gap: Callable[[Times], Tensor], t: Times, slope: Tensor) -> Times:
    """The root `t` of `gap`, as a function of whatever `gap` depends on. `slope` is ġ there.

    Each Newton step from the detached root makes one more order of derivatives right, and the
    correction above is only the first. The residual is taken out, so the value stays `t`.
    """
    for _ in range(2):
        g = gap(t)
        t = t - (g - g.detach()) / slope
    return t


def glide(field: Rhs, t: Times, y: States, span: Times) -> States:
    """y(t + span) for a span whose value is zero. Heun's step has its first two derivatives."""
    f, h = field(t, y), span.to(y.dtype)[:, None]
    return y + h * (f + field(t + span, y + h * f)) / 2
