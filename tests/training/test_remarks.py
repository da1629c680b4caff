"""Predicting gives a row for each row, and says what it filled in, could not do, or doubts."""

import csv
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from support.runs import run, write_csv
from torch.testing import assert_close

import haltode
from haltode.cli import main
from haltode.errors import DataError, ModelError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
HEADER = "name,mass,price,site\n"
ROW = "Anna,4000,$5,north\n"


def train(folder, columns, model=None, **data):
    data |= {"path": str(write_csv(folder / "train.csv", columns)), "targets": "y"}
    run(folder, {"data": data, "model": model or {"dim": 4}, "train": {"max_steps": 2}})
    return folder


def birds():
    mass = np.linspace(2700, 6300, 40)
    prices = [f"${i % 7 + 1}" for i in range(40)]
    return {"mass": mass, "price": prices, "site": ["north", "south"] * 20, "y": mass / 7.5}


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    return train(tmp_path_factory.mktemp("strict"), birds())


@pytest.fixture(scope="module")
def filling(tmp_path_factory):
    return train(tmp_path_factory.mktemp("filling"), birds(), missing="mean")


@pytest.fixture(scope="module")
def driven(tmp_path_factory):
    t = np.arange(40) / 4
    columns = {"t": 100 + t, "u": 50 + np.cos(t), "y": 300 + 20 * np.sin(t)}
    model = {"kind": "trajectory", "augment": 0, "time_dependent": True}
    return train(tmp_path_factory.mktemp("driven"), columns, model, time="t", inputs="u")


@pytest.fixture
def file(tmp_path):
    def file(text):
        (tmp_path / "new.csv").write_text(text)
        return tmp_path / "new.csv"

    return file


def test_ordinary_rows_have_an_entry_each_and_no_remark(strict, file, recwarn):
    names = ["Total Recall", "# 101", "mean", "Max"]
    found = haltode.load(strict).predict(file(HEADER + "".join(x + ROW[4:] for x in names)))
    assert (found.rows, found.notes, found.notices) == ([2, 3, 4, 5], [None] * 4, [])
    assert not recwarn


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("Ben,,$5,north", "'mass', the value is missing"),
        ("Ben,4000,$5,nort", "'site', 'nort' was not in the training data. Did you mean 'north'"),
        ("Ben,heavy,$5,north", "'mass', 'heavy' is not a finite number"),
        ("Ben,4000,€5,north", "'€5' is not in $, unlike the training data"),
        ("Source: the lab", "the value is missing"),
    ],
)
def test_a_row_that_cannot_be_predicted_is_empty_with_the_reason(strict, file, row, reason):
    model, last = haltode.load(strict), "Cy,6000,$2,south\n"
    others = model.predict(file(HEADER + ROW + last)).outputs
    with pytest.warns(UserWarning, match="no prediction for 1 row of 3. The first is row 3"):
        found = model.predict(file(f"{HEADER}{ROW}{row}\n{last}"))
    assert found.failed.tolist() == found.outputs.isnan()[:, 0].tolist() == [False, True, False]
    assert reason in found.notes[1]
    assert_close(found.outputs[::2], others)


def test_a_word_in_the_first_row_asks_whether_that_is_data(strict, file):
    model, path = haltode.load(strict), file(f"{HEADER}Blank,<0.1,$5,north\n{ROW}")
    with pytest.raises(DataError, match=r"row 2, column 'mass': '<0.1'.*`skip_rows: \[2\]`"):
        model.predict(path)
    assert model.predict(path, skip_rows=[2]).rows == [3]


@pytest.mark.parametrize("row", ["", ",,,", HEADER[:-1]])
def test_a_row_that_is_left_out_among_the_others_is_a_warning(strict, file, row):
    with pytest.warns(UserWarning, match="Row 3 of"):
        assert haltode.load(strict).predict(file(f"{HEADER}{ROW}{row}\n{ROW}")).rows == [2, 4]


def test_what_is_filled_in_is_named(filling, file):
    with pytest.warns(UserWarning, match="training mean: 'mass' in 2 rows, 'site' in 1 row"):
        found = haltode.load(filling).predict(file(HEADER + "A,,$5,north\nB,,$5,\n"))
    assert found.notes[1] == "Filled in with the training mean: 'mass', 'site'."
    assert not found.failed.any()


@pytest.mark.parametrize("saved_with_its_extent", [True, False])
def test_a_value_in_another_unit_is_far_outside(strict, tmp_path, saved_with_its_extent):
    model = haltode.load(strict)
    if not saved_with_its_extent:
        signature = json.loads(model._metadata["signature"])
        del signature["extent"]
        metadata = model._metadata | {"signature": json.dumps(signature)}
        safetensors.torch.save_file(model.module.state_dict(), tmp_path / "old", metadata)
        model = haltode.load(tmp_path / "old")
    rows = {"mass": [2500, 4.2, 6800, 4.2e6], "price": [3] * 4, "site": ["north"] * 4}
    with pytest.warns(UserWarning, match="'mass' in 2 rows. Row 1 has 4.2 for 'mass'"):
        found = model.predict(rows, skip_failed=True)
    assert [note is not None for note in found.notes] == [False, True, False, True]


def test_a_forecast_has_its_future_rows_and_the_same_remarks(tmp_path, file):
    days = [f"{day} Jan 2025" for day in range(1, 31)]
    columns = {"date": days, "u": np.arange(30) % 3, "y": 300 + np.sin(np.arange(30))}
    model = haltode.load(train(tmp_path, columns, {"kind": "trajectory"}, time="date", inputs="u"))
    text = 'date,u,y\n"Feb 1, 2025",1,0.3\n"Feb 2, 2025",,0.3\n"Feb 3, 2025",1,\n"Feb 4, 2025",1,\n'
    found = model.predict(file(text))
    assert (found.rows, found.failed.any()) == ([2, 3, 4, 5], False)
    assert "Far outside the training data: 'y'" in found.notes[0]
    assert "Filled in from the neighbouring rows: 'u'" in found.notes[1]


def test_the_command_keeps_the_inputs_columns_and_notation(strict, file, capsys):
    path = file(";mass;price;site;y\np;4000,5;5 $;north;1\nq;;5 $;=cmd;2\n")
    assert main(["predict", str(strict), str(path), "--with-inputs"]) == 0
    out, err = capsys.readouterr()
    first, second = csv.DictReader(out.splitlines(), delimiter=";")
    assert list(first)[:7] == ["row", "index", "mass", "price", "site", "y", "predicted_y"]
    expected = haltode.load(strict).predict(path).outputs[0, 0]
    assert (first["mass"], first["note"]) == ("4000,5", "")
    assert first["predicted_y"] == str(expected.item()).replace(".", ",")
    assert (second["index"], second["site"], second["predicted_y"]) == ("q", "'=cmd", "")
    assert "the value is missing" in second["note"]
    assert "no prediction for 1 row" in err
    assert main(["predict", str(strict), str(path), "--skip-rows", "3"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2


def test_json_rows_keep_only_the_keys_that_matter(strict, file):
    rows = [{f"own{i}": 1, "MASS": 4000, "price": 5, "site": "north"} for i in range(3000)]
    found = haltode.load(strict).predict(file(json.dumps(rows)))
    assert (len(found.rows), found.notices) == (3000, [])
    assert len(found._table.columns) <= 33


def test_a_model_is_replaced_only_when_that_is_asked_for(strict, filling, tmp_path):
    haltode.load(strict).save(tmp_path)
    with pytest.raises(ModelError, match=r"exists already.*overwrite=True"):
        haltode.load(filling).save(tmp_path)
    assert haltode.load(tmp_path).config["data"]["missing"] == "error"
    haltode.load(filling).save(tmp_path, overwrite=True)
    assert haltode.load(tmp_path).config["data"]["missing"] == "mean"


def test_the_raw_module_predicts_and_has_the_slopes_of_its_predictions(tmp_path):
    columns = {name: birds()[name] for name in ("mass", "price", "y")}
    model = haltode.load(train(tmp_path, columns, {"kind": "mlp", "activation": "tanh"}))
    raw = torch.tensor([[3000.0, 2], [5000, 6]], requires_grad=True)
    outputs = model.raw_module(raw)
    assert_close(outputs, model.predict(raw).outputs)
    outputs.sum().backward()
    for column, step in enumerate(torch.tensor([[20.0, 0], [0, 0.05]])):
        change = model.predict(raw + step).outputs - model.predict(raw - step).outputs
        slope = change[:, 0].float() / (2 * step.sum())
        assert_close(raw.grad[:, column], slope, rtol=0.01, atol=0)
    assert all(weight.grad is not None for weight in model.module.parameters())


def test_a_trajectorys_raw_module_is_its_field_in_the_datas_units(driven):
    model, t = haltode.load(driven), torch.tensor([101.0, 102, 104], dtype=torch.float64)
    inputs = torch.tensor([[50.5], [49.5], [50.2]], dtype=torch.float64)
    rows = {"t": t, "u": inputs[:, 0], "y": [310, None, None]}
    expected = model.predict(rows, rtol=1e-6).outputs
    drive = haltode.Interpolant(t[None], inputs[None])
    found = haltode.solve(
        model.raw_module, expected[:1], t0=101.0, t1=104.0, t_eval=t, args=drive, rtol=1e-7
    )
    assert (expected[2] - expected[0]).abs() > 0.1
    assert_close(found.ys[0], expected, rtol=0, atol=1e-3)
