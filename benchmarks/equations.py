"""Fits equations to four public series through a server, beside values that were found otherwise.

FOLDER has flu.csv (day, in_bed), pelts.csv (year, hare, lynx), and Theoph.csv and Phenobarb.csv as
R's `datasets` and `nlme` packages have them.
"""

import argparse
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from support.servers import Server

import haltode

IDLE_SECONDS = 5  # in which the server starts the next training process, as it does between jobs


class Fit(NamedTuple):
    file: str
    data: dict[str, Any]
    model: dict[str, Any]
    reference: dict[str, tuple[float, float | None]]  # estimates, with their standard errors


def phenobarbital(each_series: bool | str) -> Fit:
    """The reference is Grasela and Donn's (1985), in l/h/kg and l/kg."""
    own = {"min": 0, "each_series": each_series}
    model = {
        "parameters": {"clearance": {"start": 0.01, **own}, "volume": {"start": 0.5, **own}},
        "states": {"drug": 0},
        "derivatives": {"drug": "-clearance / volume * drug"},
        "doses": {"drug": "dose"},
        "observe": {"conc": "drug / (volume * Wt)"},
    }
    data = {"time": "time", "series": "Subject", "targets": ["conc"]}
    return Fit("Phenobarb.csv", data, model, {"clearance": (0.0047, None), "volume": (0.96, None)})


# The references of the first three are SciPy's least squares, around its own solver.
FITS = {
    "influenza": Fit(
        "flu.csv",
        {"time": "day", "targets": ["in_bed"]},
        {
            "parameters": {"beta": 1, "gamma": 0.1},
            "t0": 0,
            "states": {"S": 762, "I": 1},
            "derivatives": {"S": "-beta * S * I / 763", "I": "beta * S * I / 763 - gamma * I"},
            "observe": {"in_bed": "I"},
        },
        {"beta": (1.669, 0.026), "gamma": (0.4435, 0.0156)},
    ),
    "theophylline": Fit(
        "Theoph.csv",
        {"time": "Time", "series": "Subject", "targets": ["conc"]},
        {
            "parameters": {"ke": 0.1, "ka": 1, "Cl": {"start": 0.05, "min": 0}},
            "t0": 0,
            "states": {"gut": "Dose", "blood": 0},
            "derivatives": {"gut": "-ka * gut", "blood": "ka * gut - ke * blood"},
            "observe": {"conc": "blood * ke / Cl"},
        },
        {"ke": (0.0801, 0.0088), "ka": (1.491, 0.175), "Cl": (0.03884, 0.00289)},
    ),
    "pelts": Fit(
        "pelts.csv",
        {"time": "year", "targets": ["hare", "lynx"]},
        {
            "parameters": {"a": 1, "b": 0.05, "c": 1, "d": 0.05, "hare0": 30, "lynx0": 4},
            "states": {"hare": "hare0", "lynx": "lynx0"},
            "derivatives": {"hare": "(a - b * lynx) * hare", "lynx": "(d * hare - c) * lynx"},
            "errors": "proportional",
        },
        {"a": (0.540, 0.059), "b": (0.0272, 0.0038), "c": (0.796, 0.084), "d": (0.0237, 0.0033)},
    ),
    "phenobarbital, a population": phenobarbital("population"),
    "phenobarbital, each infant alone": phenobarbital(True),
}


def with_error(value: float, error: float | None) -> str:
    return f"{value:.4g}" + ("" if error is None else f" ± {error:.3g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    folder = parser.parse_args().folder
    print("| Fit | Seconds | Parameter | Estimate | Reference |\n|---|--:|---|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch, Server(Path(scratch)) as server:
        client = haltode.Client(server.url)
        for name, fit in FITS.items():
            data = fit.data | {"path": client.upload(folder / fit.file)}
            time.sleep(IDLE_SECONDS)
            job = client.wait(
                client.submit({"data": data, "model": {"kind": "equations"} | fit.model})
            )
            start, end = (datetime.fromisoformat(job[key]) for key in ("started_at", "finished_at"))
            head = f"{name} | {(end - start).total_seconds():.1f}"
            for key, reference in fit.reference.items():
                found = (
                    job["result"][part][key] for part in ("field_parameters", "standard_errors")
                )
                print(f"| {head} | {key} | {with_error(*found)} | {with_error(*reference)} |")
                head = "|"


if __name__ == "__main__":
    main()
