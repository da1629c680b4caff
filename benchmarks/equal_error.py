"""Each side's fastest settings for one of `hard_problems.py`, at a given error of the gradient."""

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from hard_problems import Contenders, Gradient, Problem, Run

import haltode

TOLERANCES = [10 ** (-k / 2) for k in range(4, 29)]
LOOSEST = 3000  # The loosest tolerance that is tried, in times the error to reach.


class Choice(NamedTuple):
    run: Run
    settings: str
    error: float


def in_haltode(problem: Problem, tol: float, **options: Any) -> Run:
    y0, p, w = (torch.tensor(x.astype(problem.dtype)) for x in (problem.y0, problem.p, problem.w))
    wanted = [y0.requires_grad_()] if problem.wants_y0 else []
    if p.numel():
        wanted.append(p.requires_grad_())
        options["args"] = p
    options |= {"rtol": tol, "atol": tol * problem.atol_share, "max_steps": 200_000}

    def run() -> Gradient:
        y = haltode.solve(problem.field, y0, t1=problem.t1, engine="fused", **options).y
        gradients = torch.autograd.grad((w * y**problem.power).sum(1).mean(), wanted)
        return problem.gradient(gradients[0].numpy(), gradients[-1].numpy())

    return run


def our_contenders(problem: Problem, compile: bool) -> Contenders:
    return {
        f"{method}, {adjoint}": partial(
            in_haltode, problem, method=method, adjoint=adjoint, compile=compile
        )
        for method in problem.methods
        for adjoint in ("backprop", "gauss")
        if (method, adjoint) != ("radau5", "backprop")
    }


def worst_error(gradient: Gradient, exact: Gradient) -> float:
    pairs = zip(gradient, exact, strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def seconds_of(run: Run) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def fastest(
    contenders: Contenders, tolerances: Sequence[float], exact: Gradient, target: float
) -> Choice | None:
    """The best of the contenders, each at the loosest tolerance that reaches `target`."""
    best = None
    least_seconds = math.inf
    for name, build in contenders.items():
        for tol in (x for x in tolerances if x < LOOSEST * target):
            run = build(tol)
            try:
                error = worst_error(run(), exact)
            except RuntimeError:  # A solve may fail at a loose tolerance.
                continue
            seconds = seconds_of(run)
            if error <= target:
                seconds = min(seconds, seconds_of(run))
                if seconds < least_seconds:
                    best = Choice(run, f"{name}, {tol:.0e}", error)
                    least_seconds = seconds
                break
            if seconds > 2 * least_seconds:
                break
    return best
