"""Telling whether stiffness is why an explicit method failed."""

import torch
from torch import Tensor

from haltode.solvers.results import name_rows
from haltode.solvers.system import States, System, Times

_ITERATIONS = 8


def stiffness_note(system: System, suspects: Tensor, t: Times, y: States, h: Times) -> str:
    """A sentence that names the `suspects` that look stiff, or nothing."""
    if len(rows := suspects.nonzero()[:, 0]):
        rows = rows[_looks_stiff(system.take(rows), t[rows], y[rows], h[rows])]
    return f"{name_rows(rows.tolist())} look stiff: try method='radau5'." if len(rows) else ""


@torch.no_grad()
def _looks_stiff(system: System, t: Times, y: States, h: Times) -> Tensor:
    """Whether a step of `h` is near the edge of stability, where h |λ| is 2 to 3.

    The largest |λ| of ∂f/∂y comes from the power method, with differences for the products.
    """
    f = system(t, y)
    nudge = torch.finfo(y.dtype).eps ** 0.5 * y.norm(dim=1, keepdim=True).clamp(min=1e-3)
    v = torch.rand(y.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(y) + 0.5
    growth = []
    for _ in range(_ITERATIONS):
        v = (system(t, y + nudge * v / v.norm(dim=1, keepdim=True)) - f) / nudge
        growth.append(v.norm(dim=1))
    # Two products together, because a complex pair makes single ones swing.
    return h * (growth[-1] * growth[-2]).sqrt() > 1.7
