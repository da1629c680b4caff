"""Time one sample, without gradients, beside SciPy's `solve_ivp` at equal error.

SciPy runs at a fixed tolerance, and haltode at the loosest that is at least as accurate. Beside
SciPy's Runge–Kutta methods stands LSODA, which is compiled and switches between two multistep ones.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.integrate import solve_ivp
from timing import take_turns

import haltode

TARGET = 10
MOON = (
    0.012277471  # Its share of the mass, in the orbit of Hairer, Nørsett and Wanner, section II.0.
)


def robertson(a: Any, b: Any, c: Any) -> list[Any]:
    slow, fast, back = 0.04 * a, 3e7 * b**2, 1e4 * b * c
    return [back - slow, slow - back - fast, fast]


def arenstorf(x: Any, y: Any, u: Any, v: Any) -> list[Any]:
    earth = (1 - MOON) / ((x + MOON) ** 2 + y**2) ** 1.5
    moon = MOON / ((x - 1 + MOON) ** 2 + y**2) ** 1.5
    return [
        u,
        v,
        x + 2 * v - earth * (x + MOON) - moon * (x - 1 + MOON),
        y - 2 * u - (earth + moon) * y,
    ]


class Case(NamedTuple):
    slopes: Callable[..., list[Any]]
    y0: Sequence[float]
    t1: float
    rtol: float
    atol_share: float  # of `rtol`
    method: str
    peers: Sequence[str]


CASES = [
    Case(robertson, [1, 0, 0], 1e5, 1e-6, 1e-4, "radau5", ["Radau", "LSODA"]),
    Case(
        arenstorf,
        [0.994, 0, 0, -2.00158510637908252],
        t1=17.06521656015796256,
        rtol=1e-9,
        atol_share=1,
        method="tsit5",
        peers=["RK45", "DOP853", "LSODA"],
    ),
]


def in_scipy(case: Case, method: str, rtol: float) -> np.ndarray:
    def field(t: float, y: np.ndarray) -> list[float]:
        return case.slopes(*y.tolist())

    options = {"method": method, "rtol": rtol, "atol": rtol * case.atol_share}
    return solve_ivp(field, (0, case.t1), case.y0, **options).y[:, -1]


def in_haltode(case: Case, rtol: float) -> np.ndarray:
    def field(t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.stack(case.slopes(*y.unbind(1)), 1)

    options = {"method": case.method, "rtol": rtol, "atol": rtol * case.atol_share}
    y0 = torch.tensor([case.y0], dtype=torch.float64)
    return haltode.solve(field, y0, t1=case.t1, **options).y[0].numpy()


def main() -> None:
    print("| problem | SciPy's method | ms | error | haltode, ms | error | × SciPy |")
    print("|---|---|--:|--:|--:|--:|--:|")
    below = []
    for case in CASES:
        # The orbit is periodic.
        exact = case.y0 if case.slopes is arenstorf else in_scipy(case, "Radau", 1e-13)

        def error(y: np.ndarray, exact: Any = exact) -> float:
            return np.abs(y - exact).max()

        for peer in case.peers:
            theirs = partial(in_scipy, case, peer, case.rtol)
            ladder = (partial(in_haltode, case, rtol) for rtol in np.logspace(-3, -13, 41))
            ours = next(run for run in ladder if error(run()) <= error(theirs()))
            ms = take_turns({"SciPy": theirs, "haltode": ours}, rounds=7, seconds=0.2)
            name, ratio = case.slopes.__name__, ms["SciPy"] / ms["haltode"]
            cells = [name, peer, f"{ms['SciPy']:.1f}", f"{error(theirs()):.0e}"]
            cells += f"{ms['haltode']:.2f}", f"{error(ours()):.0e}", f"{ratio:.1f}"
            print("|", " | ".join(cells), "|", flush=True)
            if peer != "LSODA" and ratio < TARGET:
                below.append(f"Below its target: {name}: {ratio:.1f}× {peer}, not {TARGET}×")
    print("", *below, sep="\n")


if __name__ == "__main__":
    main()
