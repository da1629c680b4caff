"""A workload in haltode: the call that a user makes, from `HaltingODE` to the gradients."""

from collections.abc import Callable

import torch
from with_torchdiffeq import differentiate, modules
from workloads import EPS, Workload

import haltode
from haltode.solvers.results import Stats
from haltode.solvers.tableaus import TABLEAUS


def build(
    w: Workload,
    engine: str,
    adjoint: str | haltode.Adjoint = "gauss",
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
    **options: object,
) -> Callable[[], dict]:
    field, halting, x0 = modules(w, device=device, dtype=dtype)
    block = haltode.HaltingODE(
        field,
        halting,
        t_max=w.t_max,
        eps=EPS,
        h_min=w.h_min,
        time_dependent=w.time_input,
        method=w.method,
        adjoint=adjoint,
        engine=engine,
        **options,
        **({"dt": w.dt} if w.dt else {"rtol": w.tol, "atol": w.tol}),
    )

    def run() -> dict:
        out = block(x0)
        return differentiate(out.readout, out.time, field, halting, x0) | {"stats": out.stats}

    return run


def flops(w: Workload, stats: Stats) -> int:
    """In the linear layers, if each backward step were a forward step and none was checked.

    A pass through the nets, either way, is two operations for each weight. A backward step
    evaluates them at each of its distinct times, differentiates them at each stage, and makes three
    passes at each Gauss node.
    """
    tableau = TABLEAUS[w.method]
    backward = len(tableau.distinct_nodes[0]) + len(tableau.c) + 3 * ((tableau.order + 1) // 2)
    weights = sum(weight.size for net in w.arrays()[:2] for weight, _ in net)
    return 2 * weights * int((stats.evaluations + backward * stats.steps).sum())
