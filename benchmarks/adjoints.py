"""Gradient error against time for each adjoint, beside diffrax and torchdiffeq, on the CPU.

Each cell is the time of a loss and its gradient, and the gradient's relative error in the 2-norm.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import damped
import numpy as np
import torch
import torchdiffeq
import with_diffrax
import with_haltode
import with_torchdiffeq
from compare import FIRST_STEPS
from timing import describe_machine, take_turns
from workloads import WORKLOADS, Workload

import haltode

Contenders = dict[str, Callable[[], dict]]

TOLERANCES = (1e-2, 1e-4, 1e-6)
DIFFRAX_STEP_BOUND = {1e-2: 16, 1e-4: 32, 1e-6: 48}
ADJOINTS = {
    "gauss": "gauss",
    "gauss, checkpoint every 4": haltode.Adjoint("gauss", checkpoint_every=4),
    "quadrature": "quadrature",
    "backsolve": "backsolve",
    "backprop": "backprop",
}


def halting(w: Workload) -> Contenders:
    """diffrax has no backsolve with events."""
    return {
        **{f"fused: {k}": with_haltode.build(w, "fused", k) for k in ("gauss", "backprop")},
        **{f"batched: {k}": with_haltode.build(w, "batched", v) for k, v in ADJOINTS.items()},
        "torchdiffeq engine: gauss": with_haltode.build(w, "torchdiffeq"),
        "diffrax: backprop": with_diffrax.build(
            w, max_steps=DIFFRAX_STEP_BOUND[w.tol], first_step=FIRST_STEPS["latent"]
        ),
        "torchdiffeq loop: `odeint`": with_torchdiffeq.build(w, events=True),
        "torchdiffeq loop: `odeint_adjoint`": with_torchdiffeq.build(w, events=True, adjoint=True),
    }


def converging(w: Workload) -> Contenders:
    bound = DIFFRAX_STEP_BOUND[w.tol]
    return {
        **{f"fused: {k}": damped.with_solve(w, "fused", k) for k in ("gauss", "backprop")},
        **{f"batched: {k}": damped.with_solve(w, "batched", v) for k, v in ADJOINTS.items()},
        "torchdiffeq engine: gauss": damped.with_solve(w, "torchdiffeq", "gauss"),
        "`haltode.odeint_adjoint`": damped.with_odeint(w, haltode.odeint_adjoint),
        "diffrax: backprop": damped.with_diffrax(w, bound, backsolve=False),
        "diffrax: backsolve": damped.with_diffrax(w, bound, backsolve=True),
        "`torchdiffeq.odeint`": damped.with_odeint(w, torchdiffeq.odeint),
        "`torchdiffeq.odeint_adjoint`": damped.with_odeint(w, torchdiffeq.odeint_adjoint),
    }


def table(name: str, rounds: int, seconds: float) -> None:
    latent = WORKLOADS["latent"]
    if name == "halting":
        build, exact = halting, np.load(Path(__file__).with_name("exact.npz"))["latent.grad"]
    else:
        tight = damped.with_odeint(replace(latent, tol=1e-12), torchdiffeq.odeint, torch.float64)
        build, exact = converging, tight()["grad"]

    cells: dict[str, list[str]] = {}
    for tol in TOLERANCES:
        contenders, errors = build(replace(latent, tol=tol)), {}
        for who, run in contenders.items():  # This first call also compiles, and warms up.
            with warnings.catch_warnings(record=True, action="always") as caught:
                error = np.linalg.norm(run()["grad"] - exact) / np.linalg.norm(exact)
            warned = any("did not retrace" in str(warning.message) for warning in caught)
            errors[who] = f"{error:.0e}" + ", warns" * warned
        with warnings.catch_warnings(action="ignore"):
            for who, ms in take_turns(contenders, rounds, seconds).items():
                cells.setdefault(who, []).append(f"{ms:,.0f} ms, {errors[who]}")

    print(f"\n| {name} | " + " | ".join(f"tolerance {tol:.0e}" for tol in TOLERANCES) + " |")
    print("|---|" + "--:|" * len(TOLERANCES))
    for who, row in cells.items():
        print(f"| {who} | {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["halting", "damped"], help="one of the two problems")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--seconds", type=float, default=0.7, help="least length of a turn")
    options = parser.parse_args()
    print(describe_machine())
    for name in [options.only] if options.only else ["halting", "damped"]:
        table(name, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
