"""Only the import is changed: haltode's `odeint` and `odeint_adjoint` beside torchdiffeq's."""

import copy
import statistics
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
import torchdiffeq
from habit_fields import FIELDS, WORKLOADS, Case
from timing import Verdict, describe_machine
from torch import Tensor

import haltode

LEAST_CALLS, LEAST_SECONDS = 11, 1.5
LEAST_MEAN, LEAST_RATIO, MOST_FIRST_SECONDS = 6, 0.9, 2
LEAST_RATIOS = {"latent series": 4, "flow": 3}


class Result(NamedTuple):
    ms: float
    error: float
    first_seconds: float


def gradient(library: ModuleType, case: Case, tol: float, adjoint: bool) -> Tensor:
    parts = case.y0 if isinstance(case.y0, tuple) else (case.y0,)
    solve = library.odeint_adjoint if adjoint else library.odeint
    ys = solve(case.field, case.y0, parts[0].new_tensor(case.times), rtol=tol, atol=tol)
    loss = sum((y[1:] - 0.5).square().mean() for y in (ys if isinstance(ys, tuple) else (ys,)))
    found = torch.autograd.grad(loss, list(case.field.parameters()), materialize_grads=True)
    return torch.cat([g.flatten() for g in found]).double()


def in_float64(case: Case) -> Case:
    case = copy.deepcopy(case)
    case.field.double()
    is_tuple = isinstance(case.y0, tuple)
    case.y0 = tuple(y.double() for y in case.y0) if is_tuple else case.y0.double()
    return case


def compare(case: Case) -> list[Result]:
    """haltode's and torchdiffeq's. They alternate call by call, so neither has warm caches."""
    exact = gradient(torchdiffeq, in_float64(case), case.tol / 1000, adjoint=False)
    times: dict[ModuleType, list[float]] = {haltode: [], torchdiffeq: []}
    errors = {}
    while len(times[haltode]) < LEAST_CALLS or sum(times[torchdiffeq]) < LEAST_SECONDS:
        for library, seconds in times.items():
            start = time.perf_counter()
            found = gradient(library, case, case.tol, case.adjoint)
            seconds.append(time.perf_counter() - start)
            errors[library] = float((found - exact).norm() / exact.norm())
    return [Result(1e3 * statistics.median(x[1:]), errors[who], x[0]) for who, x in times.items()]


def add_row(name: str, make: Callable[[], Case], verdict: Verdict) -> float:
    torch.manual_seed(0)
    ours, theirs = compare(case := make())
    ratio = theirs.ms / ours.ms
    print(
        f"| {name} | {ours.ms:.1f} | {theirs.ms:.1f} | {ratio:.2f} | {ours.error:.0e} "
        f"| {theirs.error:.0e} | {ours.first_seconds:.1f} |",
        flush=True,
    )
    if not ours.error <= max(2 * theirs.error, 10 * case.tol):
        verdict.faults.append(f"{name}: the gradient is off by {ours.error:.0e}")
    if ratio < (least := LEAST_RATIOS.get(name, LEAST_RATIO)):
        verdict.below_target.append(f"{name} is under {least} times as fast")
    if ours.first_seconds > MOST_FIRST_SECONDS:
        verdict.below_target.append(f"{name} takes over {MOST_FIRST_SECONDS} s at first")
    return ratio


def main() -> int:
    verdict, names = Verdict([], []), sys.argv[1:] or [*FIELDS, *WORKLOADS]
    print(describe_machine(), end="\n\n")
    print(
        "| case | ms | torchdiffeq | × torchdiffeq | gradient error | torchdiffeq | first call, s |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    if ratios := [add_row(name, FIELDS[name], verdict) for name in names if name in FIELDS]:
        print(f"| geometric mean | | | {(mean := statistics.geometric_mean(ratios)):.2f} | | | |")
        if mean < LEAST_MEAN:
            verdict.below_target.append(f"the mean is under {LEAST_MEAN}")
    for name in (name for name in names if name not in FIELDS):
        add_row(name, WORKLOADS[name], verdict)
    return verdict.report()


if __name__ == "__main__":
    sys.exit(main())
