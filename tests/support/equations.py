"""Small fits of written equations, and SciPy's fit of a closed form to compare them with."""

import numpy as np
from scipy.optimize import least_squares

from support.runs import run, write_csv

DECAY = {
    "parameters": {"k": 1, "y0": 3},
    "states": {"y": "y0"},
    "derivatives": {"y": "-k * y"},
}
ORAL = {
    "parameters": {"ke": 0.1, "ka": 1, "Cl": {"start": 0.05, "min": 0}},
    "t0": 0,
    "states": {"gut": "Dose", "blood": 0},
    "derivatives": {"gut": "-ka * gut", "blood": "ka * gut - ke * blood"},
    "observe": {"conc": "blood * ke / Cl"},
}
TIMES = np.linspace(0, 12, 25)


def noise(scale, shape=TIMES.shape, seed=0):
    return np.random.default_rng(seed).normal(0, scale, shape)


def decay():
    return {"t": TIMES, "y": 5 * np.exp(-0.3 * TIMES) + noise(0.05)}


def bateman(t, dose, ke, ka, clearance):
    return dose * ka * ke / (clearance * (ka - ke)) * (np.exp(-ke * t) - np.exp(-ka * t))


def subjects(count=6):
    """Each takes a dose of their own by mouth, and is sampled at times of their own."""
    t = np.sort(np.random.default_rng(1).uniform(0.2, 24, (count, 9)) ** 2 / 24, 1).ravel().round(3)
    dose = np.linspace(3, 6, count).round(1).repeat(9)
    conc = bateman(t, dose, 0.08, 1.5, 0.04) + noise(0.3, t.shape)
    return {"Subject": np.arange(1, count + 1).repeat(9), "Dose": dose, "t": t, "conc": conc}


def config_of(folder, columns, model, data=None, **sections):
    """Four starts are enough for most, and quicker."""
    cells = {name: ["" if x != x else x for x in column] for name, column in columns.items()}
    keys = {"path": str(write_csv(folder / "data.csv", cells)), "time": "t"} | (data or {})
    defaults = {"optimizer": {"starts": 4}}
    return {"data": keys, "model": {"kind": "equations"} | model} | defaults | sections


def fit(folder, *arguments, **sections):
    """The last evaluation, with the run's `notice`."""
    steps, evaluations = run(folder, config_of(folder, *arguments, **sections))
    return evaluations[-1] | {"notice": steps[0]["run"]["data"]["notice"] or ""}


def in_scipy(residuals, start):
    """Estimates, standard errors and correlations."""
    found = least_squares(residuals, start, "3-point", x_scale="jac", ftol=1e-13, xtol=1e-13)
    variance = 2 * found.cost / (len(found.fun) - len(start))
    covariance = variance * np.linalg.inv(found.jac.T @ found.jac)
    errors = np.sqrt(covariance.diagonal())
    return found.x, errors, covariance / np.outer(errors, errors)


def estimates(result):
    return [list(result[key].values()) for key in ("field_parameters", "standard_errors")]
