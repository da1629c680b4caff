"""Known equations with a net for the term that is missing."""

import json

import numpy as np
import pytest
from support.equations import TIMES, decay, fit, noise
from support.runs import run

from haltode.cli import main

BRIEF = {"optimizer": {"lr": 0.03}, "train": {"epochs": 60, "eval_every": 60}}


def learned(folder):
    return json.loads((folder / "fit.json").read_text())["equations"]["nets"]


@pytest.mark.slow
def test_the_missing_term_is_recovered_and_beats_a_plain_neural_ode(tmp_path):
    result = run(tmp_path / "net", "missing_term").evaluations[-1]
    (net,) = learned(tmp_path / "net")
    prey = np.array(net["axes"][0])
    assert net["values"][0] == pytest.approx(3 * prey / (150 + prey), abs=0.05)
    for name, truth in {"conversion": 0.5, "death": 0.5, "prey0": 300, "predators0": 20}.items():
        error = result["standard_errors"][name]
        assert abs(result["field_parameters"][name] - truth) < 3 * error < 0.06 * truth
    assert "warnings" not in result
    plain = run(tmp_path / "plain", "missing_term", "model.kind=trajectory").evaluations[-1]
    assert result["baseline"]["rmse"] == pytest.approx(plain["baseline"]["rmse"])  # The same rows.
    assert result["rmse"] < plain["rmse"] / 5


def test_a_net_suits_any_units_and_is_drawn(tmp_path, capsys):
    t, y = 1e3 * TIMES, 1e-6 * (1 / (1 + 9 * np.exp(-0.5 * TIMES)) + noise(0.005))
    model = {
        "states": {"y": 1e-7, "total": 0},
        "derivatives": {"y": "y * net(y)", "total": "net(y, t)"},
    }
    result = fit(tmp_path, {"t": t, "y": y}, model, **BRIEF)
    assert result["rmse"] < 2e-8
    first, second = learned(tmp_path)
    assert first["values"][0] == pytest.approx(
        5e-4 * (1 - 1e6 * np.array(first["axes"][0])), abs=4e-5
    )
    assert (second["name"], np.shape(second["values"])) == (
        "net(y, t) in derivatives.total",
        (40, 40),
    )
    assert main(["plot", str(tmp_path), "--out", str(tmp_path), "--format", "svg"]) == 0
    names = ["curves", "fits", "hidden-states", "learned-functions", "residuals"]
    assert capsys.readouterr().out.split() == [str(tmp_path / f"{name}.svg") for name in names]


def test_training_begins_where_the_known_terms_alone_blow_up(tmp_path):
    columns = {"t": TIMES, "y": 1 / (1 + np.exp(-TIMES))}
    model = {"states": {"y": 0.5}, "derivatives": {"y": "2 * y**2 + y * net(y)"}}
    result = fit(tmp_path, columns, model, train={"epochs": 200, "eval_every": 200})
    assert result["rmse"] < 1e-3


def test_a_parameter_whose_work_a_net_can_do_is_in_doubt(tmp_path):
    model = {"parameters": {"k": 0.2}, "states": {"y": 5}}
    result = fit(
        tmp_path, decay(), model | {"derivatives": {"y": "net(y) - k*y - net(y)"}}, **BRIEF
    )
    assert "cannot tell k from what a net learns" in result["warnings"]["unidentifiable"]
    assert "Each net(y) is a net of its own" in result["notice"]
