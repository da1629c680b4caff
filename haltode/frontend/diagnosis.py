"""Telling the user what may lie behind a failed solve."""

import torch
from torch import Tensor

from haltode.core.problem import HORIZON, Problem
from haltode.core.solution import Status, name_rows
from haltode.core.system import States, System, Times
from haltode.solvers.engine import EngineResult

_POWER_ITERATIONS = 8


@torch.no_grad()
def diagnose(problem: Problem, result: EngineResult, h: Times) -> str:
    """A sentence for each likely cause, or nothing."""
    settings, span, status, notes = problem.settings, problem.span, result.status, []
    if not settings.implicit and not settings.noisy:
        t, y = result.t.to(span.t0), torch.cat([result.y, *result.quadratures], 1)
        symptom = Status.MAX_STEPS
        if not settings.adaptive:  # An unstable fixed step has left nothing to look at but y0.
            t, y, symptom = span.t0, problem.whole_y0(), Status.NONFINITE
        rows = ((status == symptom) & (t.abs() < HORIZON / 2)).nonzero()[:, 0]
        if len(rows):
            rows = rows[_looks_stiff(problem.system.take(rows), t[rows], y[rows], h[rows])]
        if len(rows):
            notes.append(f"{name_rows(rows.tolist())} look stiff: try method='radau5'.")
    if len(rows := ((status == Status.MAX_STEPS) & (span.t1.abs() == HORIZON)).nonzero()[:, 0]):
        notes.append(
            f"{name_rows(rows.tolist())} have an infinite `t1`, and no event fired. A row that "
            "starts beyond its event never crosses it; to stop it at once, give it `t1 = t0`."
        )
    return " ".join(notes)


def _looks_stiff(system: System, t: Times, y: States, h: Times) -> Tensor:
    """Whether a step of `h` is near the edge of stability, where h |λ| is 2 to 3.

    The largest |λ| of ∂f/∂y comes from the power method, with differences for the products.
    """
    f = system(t, y)
    delta = torch.finfo(y.dtype).eps ** 0.5 * y.norm(dim=1, keepdim=True).clamp(min=1e-3)
    v = torch.rand(y.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(y) + 0.5
    growth = []
    for _ in range(_POWER_ITERATIONS):
        v = (system(t, y + delta * v / v.norm(dim=1, keepdim=True)) - f) / delta
        growth.append(v.norm(dim=1))
    # Take two products together, because a complex pair of eigenvalues makes single ones swing.
    return h * (growth[-1] * growth[-2]).sqrt() > 1.7
