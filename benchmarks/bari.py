"""Solve the Bari test set, and count the digits that agree with its published answers.

The digits are its mescd: the least of −log₁₀(|error| / (atol/rtol + |answer|)) over the components.
SciPy's Radau or DOP853 gets the same tolerances. A time is that of a later call, with no gradient.
"""

import argparse
import math
import sys
from functools import partial

import bari_in_scipy
from bari_answers import correct_digits
from bari_problems import PROBLEMS
from timing import Verdict, describe_machine, take_turns

import haltode

RTOL = 1e-7
ROUNDS, SECONDS = 3, 0.1
MOST_SCIPY_SECONDS = 10
MOST_DIGITS_LOST = 3  # Against `rtol`, which bounds the error of one step and not of their sum.


def add_row(name: str, verdict: Verdict) -> None:
    problem = PROBLEMS[name]
    runs = {"haltode": partial(problem.solve, RTOL)}
    try:
        sol = runs["haltode"]()
    except haltode.SolveError as error:
        verdict.faults.append(f"{name}: {error}")
        return
    digits = correct_digits(name, sol.y[0].tolist(), problem.atol_share)
    if not digits >= -math.log10(RTOL) - MOST_DIGITS_LOST:
        verdict.faults.append(f"{name}: only {digits:.1f} digits are correct")
    if sol.stats.engine != "fused":
        verdict.below_target.append(f"{name} left the fused engine: {sol.stats.reason}")

    their_digits = ""
    their_ms = ""
    if problem.mass is None:
        try:
            y = bari_in_scipy.solve(problem, RTOL, MOST_SCIPY_SECONDS)
        except TimeoutError:
            their_ms = f"over {1e3 * MOST_SCIPY_SECONDS:,.0f}"
        except RuntimeError:
            their_ms = "fails"
        else:
            their_digits = f"{correct_digits(name, y, problem.atol_share):.1f}"
            runs["SciPy"] = partial(bari_in_scipy.solve, problem, RTOL, math.inf)
    ms = take_turns(runs, ROUNDS, SECONDS)
    if "SciPy" in ms:
        their_ms = f"{ms['SciPy']:,.0f}"

    cells = [
        name,
        str(len(problem.y0)),
        problem.method,
        f"{RTOL:.0e}, {RTOL * problem.atol_share:.0e}",
        f"{digits:.1f}",
        f"{sol.stats.steps.item():,}",
        f"{ms['haltode']:,.1f}",
        sol.stats.engine,
        their_digits,
        their_ms,
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROBLEMS))
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in PROBLEMS]:
        parser.error(f"there is no {unknown[0]}. The problems are {', '.join(PROBLEMS)}.")

    print(describe_machine(), end="\n\n")
    print("| problem | size | method | rtol, atol | mescd | steps | ms | engine |", end=" ")
    print("SciPy's mescd | ms |")
    print("|---|--:|---|---|--:|--:|--:|---|--:|--:|")
    verdict = Verdict([], [])
    for name in options.names or PROBLEMS:
        add_row(name, verdict)
    return verdict.report()


if __name__ == "__main__":
    sys.exit(main())
