"""The time series that come with haltode. None is made by its solver."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from haltode.training.data.readers import from_columns
from haltode.training.data.signature import Numbers
from haltode.training.data.table import Table


def _table(columns: Mapping[str, ArrayLike], source: str) -> Table:
    return from_columns({name: np.ravel(x) for name, x in columns.items()}, source)


def _irregular(random: np.random.Generator, start: float, end: float, count: int) -> Numbers:
    gaps = np.concatenate([[0], random.uniform(0.2, 1.8, count - 1)])
    return start + (end - start) * gaps.cumsum() / gaps.sum()


def cosine(seed: int) -> list[Table]:
    """cos 3t at irregular times: 201 on [0, 20] to train on, and 101 on [20, 30] to test."""
    random, tables = np.random.default_rng(seed), []
    for start, end in ((0, 20), (20, 30)):
        t = _irregular(random, start, end, 10 * (end - start) + 1)
        tables.append(from_columns({"t": t, "y": np.cos(3 * t)}, f"cos 3t on [{start}, {end}]"))
    return tables


def pendulum(seed: int) -> list[Table]:
    """40 runs of θ'' = −sin θ − 0.3 θ' + torque, with noise of 0.02 and 15% of values lost."""
    random, runs, rows = np.random.default_rng(seed), 40, 41
    t = np.stack([_irregular(random, 0, 10, rows) for _ in range(runs)])
    torque = 0.4 * np.sin(random.uniform(0.3, 1.5, (runs, 1)) * t + random.uniform(0, 7, (runs, 1)))

    def field(y: Numbers, u: Numbers) -> Numbers:
        return np.stack([y[1], u - np.sin(y[0]) - 0.3 * y[1]])

    path = [random.uniform(-1.5, 1.5, (2, runs)) * [[1], [0.5]]]
    for i in range(rows - 1):
        path.append(
            _advance(field, path[-1], t[:, i + 1] - t[:, i], torque[:, i], torque[:, i + 1])
        )
    seen = np.stack(path, -1) + random.normal(0, 0.02, (2, runs, rows))
    seen[random.random(seen.shape) < 0.15] = np.nan
    columns = {"run": np.arange(runs).repeat(rows), "t": t, "torque": torque}
    columns |= {"angle": seen[0], "velocity": seen[1]}
    return [_table(columns, f"generated from seed {seed}")]


def _advance(
    field: Callable[[Numbers, Numbers], Numbers], y: Numbers, span: Numbers, a: Numbers, b: Numbers
) -> Numbers:
    """Step by the midpoint rule, independently of our solver, while the input goes from a to b."""
    steps = 50
    for along in (np.arange(steps) + 0.5) / steps:
        u, h = a + along * (b - a), span / steps
        y = y + h * field(y + h / 2 * field(y, u), u)
    return y


def influenza(seed: int) -> list[Table]:
    """How many of a boarding school's 763 boys were in bed on each day of an outbreak.

    The figures are from "Influenza in a boarding school", British Medical Journal, 4 March 1978.
    """
    in_bed = [3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4]
    return [_table({"day": np.arange(1, 15), "in_bed": in_bed}, "British Medical Journal, 1978")]


def patients(seed: int) -> list[Table]:
    """24 patients take four doses, 12 hours apart, and give six samples, with errors of 10%.

    The drug is absorbed at 1.2 an hour. Clearance and volume are log-normal about 0.05 l/h/kg and
    0.5 l/kg, with spreads of 0.3 and 0.2. The concentrations are Bateman's closed form.
    """
    random, count, ka = np.random.default_rng(seed), 24, 1.2
    weight = random.uniform(50, 100, (count, 1)).round()
    clearance = 0.05 * weight * random.lognormal(0, 0.3, (count, 1))
    volume = 0.5 * weight * random.lognormal(0, 0.2, (count, 1))
    dosed, dose = np.tile([0.0, 12, 24, 36], (count, 1)), random.choice([100, 200], (count, 1))
    sampled = (np.array([0.5, 2, 9, 26, 38, 52]) * random.uniform(0.95, 1.05, (count, 6))).round(2)
    since, ke = (sampled[..., None] - dosed[:, None]).clip(0), (clearance / volume)[..., None]
    curves = ka / (ka - ke) * (np.exp(-ke * since) - np.exp(-ka * since))
    conc = dose / volume * curves.sum(2) * random.lognormal(0, 0.1, sampled.shape)
    columns: dict[str, ArrayLike] = {
        "patient": np.arange(1, count + 1).repeat(10),
        "weight": weight.repeat(10),
        "hour": np.hstack([dosed, sampled]),
        "dose": np.hstack([dose + 0 * dosed, np.nan * sampled]),
        "conc": np.hstack([np.nan * dosed, conc]),
    }
    return [_table(columns, f"generated from seed {seed}")]


def species(seed: int) -> list[Table]:
    """Predators and prey, with errors of 3%: 41 rows of 10 years to train on, and 20 years to test.

    It is Rosenzweig and MacArthur's model. The prey grow by x (1 − x / 400), and each predator eats
    3 x / (150 + x) of them a year, turns half of those into young, and dies at the rate 0.5.
    """

    def field(y: Numbers, u: Numbers) -> Numbers:
        eaten = y[1] * 3 * y[0] / (150 + y[0])
        return np.stack([y[0] * (1 - y[0] / 400) - eaten, 0.5 * eaten - 0.5 * y[1]])

    random, years, path = np.random.default_rng(seed), np.arange(121) / 4, [np.array([300.0, 20.0])]
    for span in np.diff(years):
        path.append(_advance(field, path[-1], span, 0 * span, 0 * span))
    prey, predators = np.transpose(path * random.lognormal(0, 0.03, (len(years), 2)))
    return [
        _table(
            {"year": years[part], "prey": prey[part], "predators": predators[part]},
            f"{name} generated from seed {seed}",
        )
        for name, part in (("10 years", slice(41)), ("20 more", slice(41, None)))
    ]


TABLES: dict[str, Callable[[int], list[Table]]] = {
    "cosine": cosine,
    "pendulum": pendulum,
    "1978_influenza": influenza,
    "24_patients": patients,
    "2_species": species,
}
