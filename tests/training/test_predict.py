"""Predicting from a saved model alone."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from support import STORED
from support.runs import SMALL, configure, flowers, run, write_csv
from support.servers import haltode as command
from torch.testing import assert_close

import haltode
from haltode.cli import main
from haltode.errors import DataError, HaltodeError
from haltode.training.data.datasets import load_dataset


def train(folder, columns, **keys):
    path = write_csv(folder / "train.csv", columns)
    data = {"path": str(path), "targets": list(columns)[-1]} | keys.pop("data", {})
    short = {
        "optimizer": {"lr": 0.02, "schedule": "cosine"},
        "train": {"epochs": 40, "eval_every": 40},
    }
    records = run(folder, {"data": data, "model": {"dim": 8}} | short | keys)
    path.unlink()
    return records.evaluations[-1]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("flowers"), flowers())
    return folder


def test_the_module_predicts_the_same_from_standardised_inputs(classifier):
    model, new = haltode.load(classifier), flowers(12)
    outputs = model.module(model.standardise(new), 0).outputs
    assert_close(outputs, model.predict(new).outputs)
    assert [model.classes[i] for i in outputs.argmax(1)] == list(new["species"])


def test_columns_are_found_by_name_in_whatever_holds_them(classifier, tmp_path, device):
    model, new = haltode.load(classifier, device), flowers(12)
    assert (model.features, model.classes[0]) == (["length", "width", "site"], "setosa")
    expected = model.predict(new)
    assert expected.labels == list(new["species"])
    assert torch.equal(expected.halted, expected.halt_time < 2.5)
    assert (expected.evaluations > 0).all()
    assert len(expected.halt_time[expected.halted].unique()) == expected.halted.sum() > 1
    assert_close(expected.probabilities.sum(1), torch.ones(12))
    frame = pd.DataFrame(new)[["site", "width", "length"]].rename(columns=str.title)
    frame.to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    frame.to_parquet(tmp_path / "new.parquet")
    frame.iloc[:, ::-1].to_csv(tmp_path / "bare.csv", header=False, index=False)
    for inputs in (frame, frame.to_records(), *tmp_path.iterdir()):
        got = model.predict(inputs, batch_size=5)
        assert_close(got.halt_time, expected.halt_time)
        assert_close(got.outputs, expected.outputs, rtol=1e-5, atol=1e-5)  # The batches differ.


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"length": [1], "site": ["north"]}, "names the column 'width', which the input lacks"),
        ({"length": [1], "width": [1], "site": ["nort"]}, "row 0, column 'site'.*mean 'north'"),
        ({"length": [1], "width": [None], "site": ["north"]}, "row 0, column 'width'"),
        ({"length": [1, 1], "width": [1], "site": ["north"]}, "one entry for each row"),
        (np.ones((2, 4)), "name the columns"),
        ([], "has no rows"),
        (None, "must have real numbers"),
    ],
    ids=lambda x: x[:30] if isinstance(x, str) else "",
)
def test_inputs_that_do_not_fit_say_why(classifier, inputs, words):
    with pytest.raises(DataError, match=words):
        haltode.load(classifier).predict(inputs)


def test_quantities_come_back_in_their_units_with_the_reported_error(tmp_path):
    x = np.linspace(-1, 1, 100)
    columns = {"x": 1e9 + x, "gappy": np.where(x > 0.8, np.nan, x), "y": 1e9 + 10 * x}
    evaluation = train(tmp_path, columns, data={"test_fraction": 0, "missing": "mean"})
    predicted = haltode.load(tmp_path).predict(np.column_stack([columns["x"], columns["gappy"]]))
    errors = predicted.outputs[:, 0].numpy() - columns["y"]
    assert (evaluation["split"], predicted.labels) == ("train", None)
    assert evaluation["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert evaluation["mae"] == pytest.approx(abs(errors).mean(), rel=1e-3)
    assert evaluation["rmse"] < 1


def test_images_reproduce_the_reported_accuracy_and_halting_time(tmp_path):
    _, (evaluation,) = run(tmp_path, "ait_mnist", *SMALL, "train.max_steps=12")
    test, model = load_dataset(configure("ait_mnist", *SMALL)).test, haltode.load(tmp_path)
    for images in (test.inputs, test.inputs[:, 0].numpy(), test.inputs.flatten(1).float()):
        predicted = model.predict(images)
        assert np.mean(predicted.labels == test.targets.numpy()) == evaluation["accuracy"] > 0.3
        assert predicted.halt_time.mean() == pytest.approx(evaluation["halt_time_mean"], rel=1e-5)
    with pytest.raises(DataError, match="a row for each sample"):
        model.predict(test.inputs[0, 0])


def test_a_row_that_fails_is_named_or_left_empty(tmp_path):
    run(tmp_path, "annuli_2d", "train.max_steps=1")
    model, points = haltode.load(tmp_path), [[0.1, 0.2], [1e300, 0], [1, 1]]
    with pytest.raises(haltode.SolveError, match=r"first for row 1 \(NONFINITE.*skip_failed"):
        model.predict(points)
    predicted = model.predict(points, skip_failed=True)
    assert (predicted.failed.tolist(), predicted.labels[1]) == ([False, True, False], None)
    assert_close(predicted.outputs[::2], model.predict(points[::2]).outputs)


def test_the_seed_fixes_an_sdes_predictions(tmp_path):
    run(tmp_path, "annuli_sde", "train.max_steps=1", "data.test_samples=5")
    model = haltode.load(tmp_path)
    one, again, other = (model.predict([[0.0, 1.0]], seed=seed).outputs for seed in (1, 1, 2))
    assert one == again != other


def test_the_command_prints_a_table_in_which_labels_stay_text(tmp_path, capsys):
    labels = ["=1+1", '"a,b"', "-3"]
    train(tmp_path, flowers() | {"species": labels * 50})
    path = write_csv(tmp_path / "new.csv", flowers(3))
    result = command("predict", tmp_path / "model.safetensors", path)
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [(row["row"], row["label"]) for row in rows] == [
        ("2", "'=1+1"),
        ("3", "a,b"),
        ("4", "-3"),
    ]
    assert list(rows[0])[-3:] == ["halt_time", "halted", "evaluations"]

    arguments = ["predict", str(tmp_path), str(path), "--json", "--out", str(tmp_path / "out")]
    assert (main(arguments), main(arguments)) == (0, 1)
    assert "exists already" in capsys.readouterr().err
    first = json.loads((tmp_path / "out").read_text().splitlines()[0])
    assert (first["label"], first["halt_time"]) == ("=1+1", float(rows[0]["halt_time"]))


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("images", (torch.arange(3 * 784) * 7 % 256).view(3, 28, 28)), ("points", [-1.2, 0.1, 1.3])],
)
def test_a_model_of_format_1_predicts_what_it_did(name, inputs):
    expected = json.loads((STORED / "model-v1.json").read_text())[name]
    model = haltode.load(STORED / f"model-v1-{name}.safetensors")
    # At its own 1e-3 the steps of `points` hang on the CPU's rounding. Its values are SciPy's.
    model.module.block.rtol = model.module.block.atol = 1e-6
    predicted = model.predict(inputs)
    for key, values in expected.items():
        assert_close(getattr(predicted, key), torch.tensor(values), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format": "pt"}, "did not write it"),
        ({"format_version": "99"}, "newer"),
        ({"signature": "{}"}, "is damaged"),
        ({}, "do not fit its model"),
    ],
)
def test_a_foreign_future_or_damaged_model_file_is_refused(classifier, tmp_path, changes, words):
    with safetensors.safe_open(classifier / "model.safetensors", "pt") as file:
        safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "m", file.metadata() | changes)
    with pytest.raises(HaltodeError, match=words):
        haltode.load(tmp_path / "m")
