"""pydiffsol: BDF on equations compiled by LLVM, a sample at a time, with sparse LU if that pays.

Its inputs are p over the first row's, so that one tolerance suits every sensitivity.
"""

from functools import cache, partial

import numpy as np
import pydiffsol
from hard_problems import Brusselator, Contenders, Gradient, Problem, Run

NAME = "pydiffsol"
TOLERANCES = [10 ** (-k / 2) for k in range(4, 21)]


class Text(str):
    """Arithmetic that writes DiffSL, the peer's language."""

    def __neg__(self) -> "Text":
        return Text(f"(-{self})")

    def __add__(self, other: object) -> "Text":
        return Text(f"({self} + {other})")

    def __sub__(self, other: object) -> "Text":
        return Text(f"({self} - {other})")

    def __mul__(self, other: object) -> "Text":
        return Text(f"({self} * {other})")


def scalar_code(problem: Problem) -> str:
    y = [Text(f"y{i}") for i in range(problem.y0.shape[1])]
    p = [Text(f"p{i}") * float(scale) for i, scale in enumerate(problem.p[0])]
    states = ", ".join(f"y{i} = {value:.17f}" for i, value in enumerate(problem.y0[0]))
    return f"u_i {{ {states} }} F_i {{ {', '.join(problem.equations(y, p))} }}"


def brusselator_code(problem: Brusselator) -> str:
    n = problem.n
    a, b, c = problem.p[0] * [1, 1, (n + 1) ** 2]
    first = ", ".join(f"{value:.17f}" for value in problem.y0[0, :n])
    return f"""
    L_ij {{ (0..{n - 1}, 1..{n}): 1.0, (0..{n}, 0..{n}): -2.0, (1..{n}, 0..{n - 1}): 1.0 }}
    edge_i {{ (0): 1.0, (1:{n - 1}): 0.0, ({n - 1}): 1.0 }}
    first_i {{ {first} }}
    u_i {{ (0:{n}): x = first_i, ({n}:{2 * n}): y = 3.0 }}
    lx_i {{ L_ij * x_j }}
    ly_i {{ L_ij * y_j }}
    r_i {{ x_i * x_i * y_i - {b} * p1 * x_i }}
    F_i {{
        {a} * p0 + r_i - x_i + {c} * p2 * (lx_i + edge_i),
        {c} * p2 * (ly_i + 3.0 * edge_i) - r_i
    }}"""


@cache
def compiled(problem: Problem) -> pydiffsol.Ode:
    inputs = ", ".join(f"p{i} = 1" for i in range(problem.p.shape[1]))
    is_sparse = isinstance(problem, Brusselator)
    code = brusselator_code(problem) if is_sparse else scalar_code(problem)
    ode = pydiffsol.Ode(
        f"in_i {{ {inputs} }} {code}",
        jit_backend=pydiffsol.llvm,
        matrix_type=pydiffsol.faer_sparse if is_sparse else pydiffsol.nalgebra_dense,
    )
    if is_sparse:
        ode.linear_solver = pydiffsol.lu  # Release 0.6.2 crashes with KLU.
    return ode


def build(problem: Problem, tol: float, adjoint: bool, control: bool) -> Run:
    """With `control`, the sensitivities' errors take part in choosing the steps."""
    ode = compiled(problem)
    end = np.array([problem.t1])
    rows = list(problem.p / problem.p[0])
    atol = tol * problem.atol_share

    def by_adjoint(inputs: np.ndarray) -> np.ndarray:
        solution, tape = ode.solve_adjoint_fwd(inputs, end)
        cotangent = np.asfortranarray(problem.cotangent(solution.ys.T).T)
        return ode.solve_adjoint_bkwd(solution, tape, cotangent).ravel()

    def by_tangents(inputs: np.ndarray) -> np.ndarray:
        solution = ode.solve_fwd_sens(inputs, end)
        return np.array(solution.sens)[..., 0] @ problem.cotangent(solution.ys.T)[0]

    differentiate = by_adjoint if adjoint else by_tangents
    sens_atol = tol if adjoint else atol

    def run() -> Gradient:
        # Every setting is made again, since the contenders share one compiled model.
        ode.ode_solver = pydiffsol.bdf
        ode.rtol = tol
        ode.atol = atol
        ode.sens_rtol = tol if control else None
        ode.sens_atol = sens_atol if control else None
        ode.param_rtol = tol if control and adjoint else None
        ode.param_atol = tol if control and adjoint else None
        gradient = np.array([differentiate(inputs) for inputs in rows])
        return problem.gradient(None, gradient / len(rows) / problem.p[0])

    return run


def exact(problem: Problem) -> Gradient:
    return build(problem, 1e-9, adjoint=False, control=True)()


def contenders(problem: Problem) -> Contenders:
    return {
        "tangents": partial(build, problem, adjoint=False, control=False),
        "controlled tangents": partial(build, problem, adjoint=False, control=True),
        "adjoint": partial(build, problem, adjoint=True, control=False),
        "controlled adjoint": partial(build, problem, adjoint=True, control=True),
    }
