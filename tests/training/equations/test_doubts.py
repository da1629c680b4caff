"""What a fit says when it cannot be trusted, or when its data cannot be used."""

import numpy as np
import pytest
from support.equations import DECAY, TIMES, config_of, decay, fit, in_scipy
from support.runs import failure


def changed(derivative, **parameters):
    return DECAY | {"parameters": parameters | {"y0": 3}, "derivatives": {"y": derivative}}


@pytest.mark.parametrize("derivative", ["-a * b * y", "-(a + b) * y"])
def test_two_that_act_as_one_cannot_be_told_apart(tmp_path, derivative):
    data = decay()
    result = fit(tmp_path, data, changed(derivative, a=1, b=2))
    assert result["warnings"].keys() == {"unidentifiable"}
    assert "cannot tell a and b apart" in result["warnings"]["unidentifiable"]
    _, (_, error), _ = in_scipy(lambda x: x[1] * np.exp(-x[0] * TIMES) - data["y"], [1, 3])
    assert result["standard_errors"] == {"a": None, "b": None, "y0": pytest.approx(error, rel=1e-3)}
    assert (result["correlations"]["a"]["b"], "other_fits" in result) == (None, False)


def test_one_that_changes_nothing_measured_is_named(tmp_path):
    model = changed("-k * y", k=1, q=1)
    model |= {"states": {"y": "y0", "z": 1}, "derivatives": {"y": "-k * y", "z": "-q * z"}}
    result = fit(tmp_path, decay(), model)
    assert "say next to nothing of q." in result["warnings"]["unidentifiable"]


def test_a_series_with_too_few_measurements_for_its_own_parameters_is_named(tmp_path):
    data = decay() | {"id": ["long"] * 24 + ["short"]}
    own = {name: {"start": x, "each_series": True} for name, x in DECAY["parameters"].items()}
    result = fit(tmp_path, data, DECAY | {"parameters": own, "t0": 0}, {"series": "id"})
    assert (
        "cannot tell k and y0 apart in the series 'short'." in result["warnings"]["unidentifiable"]
    )
    assert result["series_standard_errors"]["k"]["long"] < 0.01


@pytest.mark.parametrize(("key", "bound", "start"), [("max", 0.2, 0.1), ("min", 0.4, 0.4)])
def test_one_at_a_bound_is_held_there(tmp_path, key, bound, start):
    data = decay()
    result = fit(tmp_path, data, changed("-k * y", k={"start": start, key: bound}))
    assert result["warnings"].keys() == {"at_bound"}
    assert f"k is at its {key} of {bound}." in result["warnings"]["at_bound"]
    (value,), (error,), _ = in_scipy(lambda x: x[0] * np.exp(-bound * TIMES) - data["y"], [3])
    error *= (24 / 23) ** 0.5  # Finding k took a degree of freedom too.
    assert result["field_parameters"] == {"k": bound, "y0": pytest.approx(value, rel=1e-5)}
    assert result["standard_errors"] == {"k": None, "y0": pytest.approx(error, rel=1e-3)}


def test_one_that_starts_on_its_bound_leaves_it_and_one_may_change_its_sign(tmp_path):
    for derivative, k, truth in (("-k * y", {"start": 0, "min": 0}, 0.3), ("k * y", 0.1, -0.3)):
        result = fit(tmp_path, decay(), changed(derivative, k=k), optimizer={"starts": 1})
        assert result["field_parameters"]["k"] == pytest.approx(truth, rel=0.03)
        assert "warnings" not in result


@pytest.mark.parametrize("name", ["least_squares", "adam"])
def test_a_run_that_is_cut_short_did_not_converge(tmp_path, name):
    sections = {"optimizer": {"name": name, "starts": 1}, "train": {"epochs": 1}}
    result = fit(tmp_path, decay(), changed("-k * y", k=40), **sections)
    assert "Raise train.epochs" in result["warnings"]["not_converged"]


def test_as_many_unknowns_as_measurements_have_no_errors(tmp_path):
    result = fit(tmp_path, {"t": [1, 2], "y": [3, 2]}, DECAY | {"t0": 0})
    assert result["field_parameters"] == pytest.approx({"k": np.log(1.5), "y0": 4.5})
    assert result["standard_errors"] == {"k": None, "y0": None}
    assert "no more measurements than unknowns" in result["warnings"]["unidentifiable"]


def test_a_start_that_blows_up_gives_way_to_another(tmp_path):
    model = {"parameters": {"k": 0.2}, "states": {"y": 1}, "derivatives": {"y": "k * y**2"}}
    result = fit(tmp_path, {"t": TIMES, "y": 1 / (1 - 0.04 * TIMES)}, model, optimizer={})
    assert result["field_parameters"]["k"] == pytest.approx(0.04)
    assert "at which the solution blows up at t = 5." in result["notice"]


@pytest.mark.parametrize(
    ("columns", "model", "data", "words"),
    [
        ({}, {"derivatives": {"y": "k * log(-y)"}}, {}, "not finite at t = 0"),
        ({}, {"observe": {"y": "log(-y)"}}, {}, "what is observed"),
        ({}, {"derivatives": {"y": "(k + 9) * ((y < 1) - (y > 1))"}}, {}, "goes on flipping"),
        ({}, {"derivatives": {"y": "-k * y * w"}}, {}, "model.derivatives.y: Unknown name 'w'"),
        ({"w": TIMES}, {"derivatives": {"y": "-k * y * w"}}, {}, "row 3, column 'w': the eq"),
        ({"w": TIMES * np.nan}, {"derivatives": {"y": "-k * y * w"}}, {}, "has no value"),
        ({"y": TIMES}, {"errors": "proportional"}, {}, "row 2, column 'y': proportional errors"),
        ({}, {"t0": 1}, {}, "row 2, column 't': this series begins before model.t0"),
        ({}, {"t0": "2026-01-01"}, {}, "model.t0: Write it as the times in 't' are: a number"),
        ({"t": [f"2026-01-{x:02}" for x in range(1, 26)]}, {}, {}, "`data.time_unit: days`"),
        (
            {"t": [f"2026-01-{x:02}" for x in range(1, 26)]},
            {"t0": "01.02.2025"},
            {"time_unit": "days"},
            "a date, such as 2026-01-31",
        ),
    ],
)
def test_what_cannot_be_fitted_fails_with_its_cause(tmp_path, columns, model, data, words):
    config = config_of(tmp_path, decay() | columns, DECAY | model, data, optimizer={"starts": 2})
    assert words in failure(tmp_path, config)


def test_a_dose_in_every_row_gets_a_question(tmp_path):
    result = fit(tmp_path, decay() | {"d": 0 * TIMES + 1}, DECAY | {"doses": {"y": "d"}})
    assert "Row 2 has a dose and a measurement" in result["notice"]
    assert "make it an initial value" in result["notice"]
