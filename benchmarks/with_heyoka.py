"""heyoka: Taylor series in SIMD batches, with the gradient from its variational equations."""

import math
from functools import partial

import heyoka
import numpy as np
from hard_problems import Contenders, Gradient, Problem, Run

heyoka.set_nthreads(1)
NAME = "heyoka"
TOLERANCES = [math.exp(3 - 2 * order) for order in range(4, 22)]  # One for each order.


def in_lanes(x: np.ndarray, lanes: int) -> np.ndarray:
    """From (batch, columns) to (batch / lanes, columns, lanes)."""
    return x.reshape(len(x) // lanes, lanes, x.shape[1]).transpose(0, 2, 1)


def build(problem: Problem, tol: float, lanes: int, dtype: str) -> Run:
    real = getattr(np, dtype)
    batch, size = problem.y0.shape
    rates = problem.p.shape[1]
    y = heyoka.make_vars(*[f"y{i}" for i in range(size)])
    p = [heyoka.par[i] for i in range(rates)]
    system = heyoka.var_ode_sys(list(zip(y, problem.equations(y, p), strict=True)), [*y, *p])
    solver = heyoka.taylor_adaptive_batch(
        system, np.zeros((size, lanes), real), tol=real(tol), fp_type=real, fast_math=True
    )
    state = solver.state
    pars = solver.pars.reshape(rates, lanes)
    identity = state[size:].copy()
    starts = in_lanes(problem.y0.astype(real), lanes)
    parameters = in_lanes(problem.p.astype(real), lanes)

    def run() -> Gradient:
        ends = np.empty((batch // lanes, len(state), lanes), real)
        for end, start, values in zip(ends, starts, parameters, strict=True):
            state[:size] = start
            state[size:] = identity
            pars[:] = values
            solver.set_time(real(0))
            solver.propagate_until(real(problem.t1))
            end[:] = state
        final = ends[:, :size].transpose(0, 2, 1).reshape(batch, size)
        cotangent = problem.cotangent(final).astype(real).reshape(-1, lanes, size)
        jacobian = ends[:, size:].reshape(-1, size, size + rates, lanes)
        gradient = np.einsum("cld,cdal->cla", cotangent, jacobian).reshape(batch, -1)
        return problem.gradient(gradient[:, :size], gradient[:, size:])

    return run


def exact(problem: Problem) -> Gradient:
    return build(problem, 1e-18, lanes=4, dtype="float64")()


def contenders(problem: Problem) -> Contenders:
    widths = (8, 16) if problem.dtype == "float32" else (4, 8)
    return {
        f"{lanes} lanes": partial(build, problem, lanes=lanes, dtype=problem.dtype)
        for lanes in widths
    }
