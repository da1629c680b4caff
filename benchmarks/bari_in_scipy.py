"""The ODEs of `bari_problems.py` in SciPy's `solve_ivp`, which has no mass matrices."""

import itertools
import time

import bari_problems
import numpy as np
from bari_problems import OnScalars, Problem
from scipy.integrate import solve_ivp
from scipy.sparse import diags_array

METHODS = {"radau5": "Radau", "dop853": "DOP853"}
ADVECTION = bari_problems.ADVECTION.numpy()
DIFFUSION = bari_problems.DIFFUSION.numpy()
STAR_MASSES = bari_problems.STAR_MASSES.numpy()
BEAM_DIAGONAL = bari_problems.BEAM_DIAGONAL.numpy()


def medical_akzo(t: float, y: np.ndarray) -> np.ndarray:
    u, v = y[::2], y[1::2]
    edged = np.concatenate([[2.0 * (t <= 5)], u, [0.0]])
    reaction = 100 * u * v
    spread = ADVECTION * (edged[2:] - edged[:-2]) + DIFFUSION * np.diff(edged, 2)
    return np.stack([spread - reaction, -reaction], 1).ravel()


def pleiades(t: float, y: np.ndarray) -> np.ndarray:
    places = y[:14].reshape(2, 7)
    gaps = places[:, None, :] - places[:, :, None]
    squares = (gaps**2).sum(0) + np.eye(7)
    return np.concatenate([y[14:], (gaps / squares**1.5 @ STAR_MASSES).ravel()])


def beam(t: float, y: np.ndarray) -> np.ndarray:
    angle, speed = y[:40], y[40:]
    push = 1.5 * np.sin(t) ** 2 * (t <= np.pi)
    bending = np.diff(np.concatenate([-angle[:1], angle, angle[-1:]]), 2)
    torque = 40**4 * bending + 40**2 * push * (np.cos(angle) + np.sin(angle))
    cosines = np.diag(np.cos(np.diff(angle)), 1)
    sines = np.diag(np.sin(np.diff(angle)), 1)
    c = np.diag(BEAM_DIAGONAL) - cosines - cosines.T
    d = sines - sines.T
    tension = np.linalg.solve(c, d @ torque + speed**2)
    return np.concatenate([speed, c @ torque + d @ tension])


TWINS = {
    bari_problems.medical_akzo: medical_akzo,
    bari_problems.pleiades: pleiades,
    bari_problems.beam: beam,
}


def solve(problem: Problem, rtol: float, most_seconds: float) -> np.ndarray:
    """The final state. It raises `TimeoutError` if that takes too long."""
    deadline = time.perf_counter() + most_seconds

    def field(t: float, y: np.ndarray) -> np.ndarray:
        if time.perf_counter() > deadline:
            raise TimeoutError
        if isinstance(problem.field, OnScalars):
            return problem.field.equations(np, t, y.tolist())
        return TWINS[problem.field](t, y)

    options = {"method": METHODS[problem.method], "rtol": rtol, "atol": rtol * problem.atol_share}
    if problem.field is bari_problems.medical_akzo:
        options["jac_sparsity"] = diags_array([1.0] * 5, offsets=range(-2, 3), shape=(400, 400))
    y = np.array(problem.y0, dtype=float)
    for span in itertools.pairwise([0, *(problem.jump_t or []), problem.t1]):
        with np.errstate(over="ignore"):  # A diode's current may overflow in a rejected step.
            solution = solve_ivp(field, span, y, **options)
        if not solution.success:
            raise RuntimeError(solution.message)
        y = solution.y[:, -1]
    return y
