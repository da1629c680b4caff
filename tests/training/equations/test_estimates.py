"""Estimates and standard errors, against SciPy's fits of closed forms and textbook formulas."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.stats import t as student
from support.equations import (
    DECAY,
    ORAL,
    TIMES,
    bateman,
    decay,
    estimates,
    fit,
    in_scipy,
    noise,
    subjects,
)
from support.runs import run

from haltode.training.fitting import regression

BY_SUBJECT = {"series": "Subject", "targets": ["conc"]}


def assert_as_in_scipy(result, residuals, start, rel=1e-4):
    values, errors, _ = in_scipy(residuals, start)
    assert estimates(result)[0] == pytest.approx(values, rel=rel)
    assert estimates(result)[1] == pytest.approx(errors, rel=10 * rel)
    assert "warnings" not in result


def test_the_influenza_has_the_rates_that_scipy_finds(tmp_path):
    steps, (result,) = run(tmp_path, "influenza")
    assert estimates(result)[0] == pytest.approx([1.669, 0.4435], rel=5e-4)
    assert estimates(result)[1] == pytest.approx([0.026, 0.0156], rel=0.02)
    assert (result["converged"], result["stiff"], steps[0]["engine"]) == (True, False, "fused")
    assert steps[0]["loss"] > 100 * steps[-1]["loss"]


def test_a_series_own_column_starts_a_hidden_state(tmp_path):
    data = subjects()
    result = fit(tmp_path, data, ORAL, BY_SUBJECT, optimizer={})

    def residuals(x):
        return bateman(data["t"], data["Dose"], *x) - data["conc"]

    assert_as_in_scipy(result, residuals, [0.1, 1, 0.05])
    (ke, ka, clearance), errors, correlations = in_scipy(residuals, [0.1, 1, 0.05])
    found = [list(row.values()) for row in result["correlations"].values()]
    assert np.array(found) == pytest.approx(correlations, abs=1e-3)
    reach = student.ppf(0.975, len(data["t"]) - 3) * errors[1]
    assert result["intervals"]["ka"] == pytest.approx([ka - reach, ka + reach], rel=1e-3)
    # The two rates can change places, and the start decides between them.
    (other,) = result["other_fits"]
    assert other == pytest.approx({"ke": ka, "ka": ke, "Cl": clearance}, rel=1e-3)


def test_proportional_errors_are_fitted_in_the_logarithms(tmp_path):
    y = 5e3 * np.exp(-TIMES + noise(0.1))
    model = DECAY | {"parameters": {"k": 0.2, "y0": 1e3}, "errors": "proportional"}
    result = fit(tmp_path, {"t": TIMES, "y": y}, model)
    assert_as_in_scipy(result, lambda x: np.log(x[1] / y) - x[0] * TIMES, [1, 5e3], rel=1e-3)
    assert result["error_deviations"]["y"] == pytest.approx(0.1, rel=0.2)


def test_each_target_has_errors_of_its_own_size(tmp_path):
    """The two share nothing, so each must come out as it would alone."""
    first, second = decay(), 4000 * np.exp(-0.1 * TIMES) + noise(300, seed=1)
    second[::3] = np.nan
    model = {
        "parameters": {"k": 1, "q": 1},
        "states": {"y": 5, "z": 4000},
        "derivatives": {"y": "-k * y", "z": "-q * z"},
    }
    result = fit(tmp_path, first | {"Z": second}, model, {"targets": ["y", "Z"]})
    for place, (start, y) in enumerate([(5, first["y"]), (4000, second)]):
        t, y = TIMES[y == y], y[y == y]
        value, error, _ = in_scipy(lambda x: start * np.exp(-x[0] * t) - y, [0.2])  # noqa: B023
        found = [each[place] for each in estimates(result)]
        assert found == pytest.approx([*value, *error], rel=1e-3)


def test_doses_count_from_their_own_row_on(tmp_path):
    nan = np.nan
    t = np.array([0, 1, 4, 6, 6, 6, 6, 8, 12, 12, 0, 2, 5, 9])
    dose = np.array([8, nan, nan, nan, 3, 2, nan, nan, nan, 4, nan, 6, nan, nan])
    who, weight = np.repeat(["a", "b"], [10, 4]), np.repeat([70, 50], [10, 4])

    def concentrations(k, volume):
        is_earlier = np.tri(len(t)) * (who[:, None] == who)
        return (is_earlier * np.nan_to_num(dose) * np.exp(k * (t - t[:, None]))).sum(1) / (
            volume * weight
        )

    conc = np.where(dose == dose, nan, concentrations(0.2, 0.05) + noise(0.05, t.shape))
    model = {
        "parameters": {"k": 1, "volume": 1},
        "states": {"drug": 0},
        "derivatives": {"drug": "-k * drug"},
        "doses": {"drug": "Dose (mg)"},
        "observe": {"conc": "drug / (volume * Weight_kg)"},
    }
    columns = {"who": who, "t": t, "Dose (mg)": dose, "conc": conc}
    columns["Weight (kg)"] = np.where(t == 0, weight, nan)
    result = fit(tmp_path, columns, model, {"series": "who", "targets": ["conc"]})
    assert_as_in_scipy(result, lambda x: (concentrations(*x) - conc)[conc == conc], [0.2, 0.05])


@pytest.mark.parametrize("most_dense", [300, 0], ids=["dense", "sparse"])
def test_each_series_has_a_parameter_of_its_own(tmp_path, monkeypatch, most_dense):
    monkeypatch.setattr(regression, "_MOST_DENSE_UNKNOWNS", most_dense)
    who, t = np.arange(3).repeat(len(TIMES)), np.tile(TIMES, 3)
    y = 5 * np.exp(-np.array([0.1, 0.9, 0.3])[who] * t) + noise(0.05, t.shape)
    model = DECAY | {"parameters": {"k": {"start": 1, "each_series": True}, "y0": 3}}
    result = fit(tmp_path, {"run": who, "t": t, "y": y}, model, {"series": "run"})
    values, errors, _ = in_scipy(lambda x: x[3] * np.exp(-x[who] * t) - y, [0.1, 0.9, 0.3, 5])
    assert list(result["series_parameters"]["k"]) == ["0", "1", "2"]
    assert [*result["series_parameters"]["k"].values()] == pytest.approx(values[:3], rel=1e-4)
    assert [*result["series_standard_errors"]["k"].values()] == pytest.approx(errors[:3], rel=1e-3)
    assert estimates(result)[0] == pytest.approx(values[2:], rel=1e-4)  # The median, and y0.
    assert result["standard_errors"]["y0"] == pytest.approx(errors[3], rel=1e-3)


def test_a_population_has_the_variances_of_a_one_way_analysis(tmp_path):
    """With a constant state and errors in the logarithms, REML has a closed form."""
    groups, size = 12, 4
    logs = 1 + noise(0.3, (groups, 1)) + noise(0.2, (groups, size), seed=1)
    columns = {"id": np.arange(groups).repeat(size), "t": np.tile(range(size), groups)}
    model = {
        "parameters": {"level": {"start": 1, "each_series": "population"}},
        "states": {"y": "level"},
        "derivatives": {"y": 0},
        "errors": "proportional",
    }
    result = fit(tmp_path, columns | {"y": np.exp(logs).ravel()}, model, {"series": "id"})
    within, between = logs.var(1, ddof=1).mean(), size * logs.mean(1).var(ddof=1)
    typical = np.exp(logs.mean())
    assert result["field_parameters"]["level"] == pytest.approx(typical, rel=1e-6)
    assert result["error_deviations"]["y"] == pytest.approx(within**0.5, rel=2e-3)
    spread, error = ((between - within) / size) ** 0.5, (between / logs.size) ** 0.5
    assert result["spreads"]["level"] == pytest.approx(typical * spread, rel=2e-3)
    assert result["standard_errors"]["level"] == pytest.approx(typical * error, rel=2e-3)
    shrunk = logs.mean() + (1 - within / between) * (logs.mean(1) - logs.mean())
    own = list(result["series_parameters"]["level"].values())
    assert own == pytest.approx(np.exp(shrunk), rel=2e-3)


def test_other_starts_find_what_one_cannot(tmp_path):
    t = np.linspace(0, 20, 60)
    columns = {"t": t, "y": np.cos(3 * t) + noise(0.05, t.shape)}
    model = {
        "parameters": {"omega": 1, "y0": 1, "v0": 0},
        "states": {"y": "y0", "v": "v0"},
        "derivatives": {"y": "v", "v": "-omega**2 * y"},
    }
    alone = fit(tmp_path, columns, model, optimizer={"starts": 1})
    assert abs(alone["field_parameters"]["omega"] - 3) > 1
    several = fit(tmp_path, columns, model, optimizer={})
    assert several["field_parameters"]["omega"] == pytest.approx(3, abs=0.01)


def test_a_stiff_reaction_is_found_to_be_so(tmp_path):
    def reaction(t, y, k):
        slow, fast, back = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
        return back - slow, slow - back - fast, fast

    t, truth = np.logspace(-4, 4, 17), (0.04, 3e7, 1e4)
    options = {"method": "LSODA", "t_eval": t, "args": [truth], "rtol": 1e-10, "atol": 1e-15}
    a, b, _ = solve_ivp(reaction, (0, t[-1]), [1, 0, 0], **options).y
    model = {
        "parameters": {"k1": 0.1, "k2": 1e7, "k3": 3e3},
        "definitions": {"fast": "k2 * B^2", "gain": "k1 * A - back", "back": "k3 * B * C"},
        "t0": 0,
        "states": {"A": "1 - B - C", "B": 0, "C": 0},
        "derivatives": {"A": "-gain", "B": "gain - fast", "C": "fast"},
    }
    result = fit(tmp_path, {"t": t, "A": a, "B": b}, model, {"targets": ["A", "B"]})
    assert result["stiff"]
    assert estimates(result)[0] == pytest.approx(truth, rel=1e-5)


def test_growth_from_a_tiny_seed_is_solved_to_the_tolerance(tmp_path):
    y = 1e9 / (1 + (1e12 - 1) * np.exp(-3 * TIMES))
    model = {"parameters": {"r": 2}, "states": {"y": 1e-3}}
    result = fit(tmp_path, {"t": TIMES, "y": y}, model | {"derivatives": {"y": "r*y*(1 - y/1e9)"}})
    assert result["field_parameters"]["r"] == pytest.approx(3, rel=1e-6)


def infused(t, k, rate, lag):
    return rate / k * -np.expm1(-k * (t - lag).clip(0, 3)) * np.exp(-k * (t - lag - 3).clip(0))


def slowed(t, fast, slow, level):
    reached = np.log(5 / level) / fast
    return np.where(t < reached, 5 * np.exp(-fast * t), level * np.exp(-slow * (t - reached)))


SWITCHES = {
    "in time": ("b * (1900 + c < t <= 1903 + c) - a * y", 0, infused, (0.3, 2, 4.2)),
    "in the state": ("-(b + (a - b) * (y > c)) * y", 5, slowed, (0.5, 0.1, 2)),
    "that a state rests on": (
        "-a * (y > c) * (t > 1900)",
        "b",
        lambda t, a, b, c: (b - a * t).clip(c),
        (0.5, 5, 1.1),
    ),
    "within a switch": (
        "a * (y < b + 2 * (t > 1900 + c))",
        0,
        lambda t, a, b, c: (a * t).clip(max=b) + (a * (t - c)).clip(0, 2),
        (0.5, 1.1, 6.2),
    ),
    "at a held input": (
        "a * (y < b * level + c)",
        0,
        lambda t, a, b, c: (a * t).clip(max=b + c) + (a * (t - 6)).clip(0, 2 * b),
        (0.5, 0.8, 0.3),
    ),
}


@pytest.mark.parametrize("case", SWITCHES)
def test_a_switch_has_its_gradient(tmp_path, case):
    derivative, initial, closed_form, truth = SWITCHES[case]
    y = closed_form(TIMES, *truth) + noise(0.02)
    model = {
        "parameters": {name: 1.2 * x for name, x in zip("abc", truth, strict=True)},
        "states": {"y": initial},
        "derivatives": {"y": derivative},
    }
    columns = {"t": 1900 + TIMES, "level": np.where(TIMES < 6, 1, 3), "y": y}
    result = fit(tmp_path, columns, model, {"inputs": ["level"], "interpolation": "hold"})
    assert_as_in_scipy(result, lambda x: closed_form(TIMES, *x) - y, truth)


def test_an_input_drives_a_state_that_is_measured_twice_at_each_time(tmp_path):
    def response(k, gain):  # to the input u = t
        return gain * (t / k + np.expm1(-k * t) / k**2)

    t = TIMES.repeat(2)
    y = response(0.5, 2) + noise(0.1, t.shape)
    model = {"parameters": {"k": 1, "g": 1}, "states": {"y": 0}, "derivatives": {"y": "g*u - k*y"}}
    columns = {"t": t, "u": np.where(t % 3, np.nan, t), "y": y}
    result = fit(tmp_path, columns, model, {"inputs": ["u"]})
    assert_as_in_scipy(result, lambda x: response(*x) - y, [0.5, 2])


@pytest.mark.parametrize(("unit", "days"), [("days", 1), ("hours", 1 / 24), ("years", 365.25)])
def test_with_dates_rates_are_in_the_time_unit(tmp_path, unit, days):
    columns = {"t": [f"{day} Jan 2026" for day in range(3, 13)]}
    columns["y"] = 5 * np.exp(-0.3 * np.arange(2, 12))
    model = DECAY | {"parameters": {"k": days, "y0": 3}, "t0": "2026-01-01"}
    result = fit(tmp_path, columns, model, {"time_unit": unit})
    assert estimates(result)[0] == pytest.approx([0.3 * days, 5], rel=1e-6)


def test_gradient_descent_finds_the_same(tmp_path):
    data, sections = decay(), {"optimizer": {"name": "adam", "lr": 0.1}, "train": {"epochs": 150}}
    result = fit(tmp_path, data, DECAY, **sections)
    assert_as_in_scipy(result, lambda x: x[1] * np.exp(-x[0] * TIMES) - data["y"], [1, 3], rel=1e-3)


def test_a_fit_goes_on_from_the_estimates_of_the_same_names(tmp_path):
    earlier = fit(tmp_path, decay(), DECAY)
    model = DECAY | {"parameters": {"c": 0, "y0": 90, "k": 70}, "derivatives": {"y": "c - k * y"}}
    config = {"data": {"path": str(tmp_path / "data.csv"), "time": "t"}}
    config |= {"model": {"kind": "equations"} | model, "train": {"init_from": str(tmp_path)}}
    steps, _ = run(tmp_path / "next", config | {"optimizer": {"starts": 1}})
    assert steps[0]["loss"] == pytest.approx(earlier["loss"], rel=1e-4)
