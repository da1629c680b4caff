"""Fitted equations predict: for new times, doses and series, with their hidden states."""

import csv
import io
import json

import numpy as np
import pytest
import torch
from support.equations import DECAY, ORAL, TIMES, bateman, decay, fit, noise, subjects
from support.runs import write_csv

import haltode
from haltode.cli import main


@pytest.fixture(scope="module")
def oral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oral")
    result = fit(folder, subjects(), ORAL, {"series": "Subject", "targets": ["conc"]})
    return folder, result["field_parameters"].values()


def test_a_new_subject_needs_no_measurement_and_has_its_hidden_states(oral, tmp_path, capsys):
    folder, (ke, ka, clearance) = oral
    t, dose = np.array([7.0, 0.5, 2.0]), np.array([4.0, 5.0, 4.0])
    new = write_csv(tmp_path / "new.csv", {"subject": ["x", "y", "x"], "dose": dose, "t": t})
    assert main(["predict", str(folder), str(new)]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert list(rows[0]) == ["row", "Subject", "t", "conc", "gut", "blood"]
    conc, gut = (np.array([float(row[name]) for row in rows]) for name in ("conc", "gut"))
    assert conc == pytest.approx(bateman(t, dose, ke, ka, clearance), rel=1e-7)
    assert gut == pytest.approx(dose * np.exp(-ka * t), abs=1e-8)


def test_a_series_that_cannot_be_solved_is_empty_and_says_why(oral):
    model = haltode.load(oral[0])
    columns = {"Subject": [*"aabbc"], "Dose": [4, 4, 4, 5, 4], "t": [1, 2, 1, 2, -1]}
    with pytest.warns(UserWarning, match="no prediction for 3 rows"):
        prediction = model.predict(columns)
    assert prediction.failed.tolist() == [False, False, True, True, True]
    assert prediction.states["gut"].isnan().tolist() == prediction.failed.tolist()
    assert "as a constant" in prediction.notes[2]
    assert "before model.t0" in prediction.notes[4]
    with pytest.raises(haltode.HaltodeError, match="'Dose'"):
        model.predict({"t": [1, 2]})


def test_the_field_can_be_solved_by_hand_and_at_another_tolerance(oral):
    folder, (ke, ka, _) = oral
    model, y0 = haltode.load(folder), torch.tensor([[4.0, 0.0]], dtype=torch.float64)
    faster = {"ka": torch.tensor([2 * ka], dtype=torch.float64)}
    sol = haltode.solve(model.raw_module, y0, t1=3.0, args=faster, rtol=1e-8)
    assert sol.y[0, 1].item() == pytest.approx(bateman(3, 4, ke, 2 * ka, ke), rel=1e-5)
    loose, tight = (model.predict({"Dose": [4], "t": [9]}, rtol=x) for x in (1e-3, 1e-9))
    assert loose.evaluations < tight.evaluations / 3


def test_later_rows_go_on_from_the_start_of_training(tmp_path):
    columns = {
        "t": [f"2026-01-{day:02}" for day in range(1, 11)],
        "y": np.exp(-0.3 * np.arange(10)),
    }
    fit(tmp_path, columns, DECAY, {"time_unit": "days"})
    with pytest.warns(UserWarning, match="solved from its first time in training"):
        prediction = haltode.load(tmp_path).predict({"t": ["2026-01-13", "2026-01-15"]})
    assert prediction.outputs[:, 0].tolist() == pytest.approx(np.exp([-3.6, -4.2]), rel=1e-5)


def test_own_parameters_are_those_of_training_or_are_fitted_or_are_typical(tmp_path):
    rates, who, t = np.array([0.1, 0.2, 0.3, 0.5]), np.arange(4).repeat(25), np.tile(TIMES, 4)
    columns = {"id": who, "t": t, "y": 5 * np.exp(-rates[who] * t) + noise(1e-3, t.shape)}
    model = DECAY | {"parameters": {"k": {"start": 1, "each_series": True}, "y0": 3}, "t0": 0}
    fit(tmp_path, columns, model, {"series": "id"})
    new = {"id": ["3", "new", "new", "blank"], "t": [2, 1, 2, 2], "y": [None, 5 / np.e, None, None]}
    with pytest.warns(UserWarning, match="The series") as notices:
        prediction = haltode.load(tmp_path).predict(new)
    assert len(notices) == 3
    expected = np.array([0.5, 1, 1, 0.25])
    assert prediction.parameters["k"].numpy() == pytest.approx(expected, rel=5e-3)
    assert prediction.outputs[:, 0].numpy() == pytest.approx(5 * np.exp(-expected * new["t"]), 0.01)

    result = fit(tmp_path, columns, model, {"series": "id", "test_fraction": 0.25})
    assert result["rmse"] < 2e-3  # Its first rows tell the held-out series' own rate.
    assert result["baseline"]["name"] == "the last value"


def test_the_end_of_a_series_is_forecast_with_its_earlier_doses(tmp_path):
    dose = np.where(TIMES % 5 == 0, 2, np.nan)
    y = (np.tri(25) * np.nan_to_num(dose) * np.exp(0.3 * (TIMES - TIMES[:, None]))).sum(1)
    model = DECAY | {"parameters": {"k": 1}, "states": {"y": 0}, "doses": {"y": "dose"}}
    held = {"test_fraction": 0.12, "validation_fraction": 0.2}
    result = fit(tmp_path, {"t": TIMES, "dose": dose, "y": y}, model, held)
    assert max(result["rmse"], result["validation"]["rmse"]) < 1e-6
    assert result["baseline"]["name"] == "the last cycle"
    (series,) = json.loads((tmp_path / "fit.json").read_text())["equations"]["series"]
    assert series["measured"]["times"] + series["held_out"]["times"] == TIMES.tolist()
    assert len(series["held_out"]["times"]) == 7
    at_a_dose = np.array(series["fit"]["values"][0])[np.array(series["fit"]["times"]) == 5]
    assert at_a_dose == pytest.approx([2 * np.exp(-1.5), 2 + 2 * np.exp(-1.5)], rel=1e-5)


def test_the_end_of_a_series_goes_on_from_it_after_a_long_gap(tmp_path):
    t = np.append(TIMES[:8], [11, 12])
    result = fit(tmp_path, {"t": t, "y": 5 * np.exp(-0.3 * t)}, DECAY, {"test_fraction": 0.2})
    assert result["rmse"] < 1e-6


def test_a_data_file_gets_equations_to_start_from(tmp_path, capsys):
    path = write_csv(tmp_path / "decay.csv", decay())
    settings = ["--set=data.time=t", "--set=model.kind=equations", "--set=optimizer.starts=2"]
    assert main(["train", str(path), "--out", str(tmp_path), *settings]) == 0
    assert "Fitted 'k': 0.30" in capsys.readouterr().out
