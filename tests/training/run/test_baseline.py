"""The naive answer beside each evaluation, and the warning for a run that does not beat it."""

from contextlib import closing

import numpy as np
import pytest
from support.runs import configure, dataset, run, write_csv

from haltode.cli import display
from haltode.training.run.baseline import baseline, shortfall
from haltode.training.run.outcome import run_to_the_end

RANDOM = np.random.default_rng(0)


def job(tmp_path, train, test, **data):
    paths = {
        key: str(write_csv(tmp_path / f"{key}.csv", {"x": range(len(own["y"]))} | own))
        for key, own in (("path", train), ("test_path", test))
    }
    return {"data": paths | data, "model": {"kind": "mlp"}}


@pytest.mark.parametrize(
    ("train", "test", "keys", "expected"),
    [
        ({"y": "abbb"}, {"y": "aaab"}, {}, {"accuracy": 1 / 4}),
        ({"y": [0.5, 1.5, 4]}, {"y": [-1, 6]}, {}, {"rmse": 12.5**0.5, "mae": 3.5}),
        (
            {"y": [1, 1, 0], "z": [0, 0, 1]},
            {"y": [1, 0], "z": [0, 0]},
            {"targets": ["y", "z"], "task": "multilabel"},
            {"accuracy": 3 / 4, "exact_match": 1 / 2},
        ),
        (
            {"y": [0.1, 0.2, 0.9], "z": [0.9, 0.8, 0.1]},
            {"y": [0.6, 0.7, 0.4], "z": [0.4, 0.3, 0.6]},
            {"targets": ["y", "z"], "task": "distribution"},
            {"accuracy": 1 / 3},
        ),
    ],
    ids=["classes", "quantities", "multilabel", "distribution"],
)
def test_the_naive_answer_comes_from_the_training_split(tmp_path, train, test, keys, expected):
    (evaluation,) = run(tmp_path, job(tmp_path, train, test, **keys)).evaluations
    del evaluation["baseline"]["name"]
    assert evaluation["baseline"] == pytest.approx(expected)


def test_a_tie_is_warned_of_at_the_end_and_a_gain_is_not(tmp_path, capsys):
    labels = {"y": "a" * 30 + "b" * 10}
    config = job(tmp_path, labels, labels, validation_fraction=0.2)
    config |= {"optimizer": {"lr": 0.1}, "train": {"epochs": 20}}
    assert not any("warnings" in record for record in run(tmp_path, config).evaluations)

    config |= job(tmp_path, *[labels | {"x": [1] * 40}] * 2, validation_fraction=0.2)
    *earlier, last = run(tmp_path, config).evaluations
    assert last["validation"]["baseline"] == {"name": "the commonest class", "accuracy": 0.75}
    assert not any("warnings" in record for record in earlier)
    assert "is 75.00%, against 75.00%" in last["warnings"]["baseline"]
    assert display.follow([*earlier, last, {"type": "state", "state": "succeeded"}], as_json=False)
    shown = capsys.readouterr()
    assert "Baseline accuracy: 75.00%, for the commonest class" in shown.out
    assert shown.err.count(last["warnings"]["baseline"]) == 1


def test_the_warning_judges_the_saved_weights_also_after_resuming(tmp_path):
    noise = [{"x": RANDOM.normal(size=30), "y": RANDOM.normal(size=30) + y} for y in (0, 0.1)]
    noise[1]["x"] *= 100
    keys = {"optimizer": {"lr": 0.1}, "train": {"epochs": 20}}
    config = configure(job(tmp_path, *noise, validation_fraction=0.3) | keys)
    with closing(run_to_the_end(config, tmp_path)) as records:
        *_, best = (r for _, r in zip(range(38), records, strict=False) if r.get("best"))
    *_, last, _ = run_to_the_end(config, tmp_path / "resumed", tmp_path)
    assert not last["best"]
    assert f"RMSE is {best['rmse']:.4g}," in last["warnings"]["baseline"]


def series_baseline(tmp_path, columns, **keys):
    path = write_csv(tmp_path / "series.csv", columns)
    data = dataset(path, {"kind": "trajectory", "start_rows": 20}, time="t", **keys)
    return baseline(data.train, data.test, data.signature), data.signature


def test_a_forecast_that_fails_has_not_beaten_it(tmp_path):
    base, signature = series_baseline(tmp_path, {"t": range(20), "y": range(20)})
    for figures in ({"failed_rows": 5}, {"failed_rows": 4, "rmse": 0.0}):
        warning = shortfall({"baseline": base, "samples": 5} | figures, signature)
        assert f"failed for {figures['failed_rows']} of the 5 test series" in warning


@pytest.mark.parametrize("period", [7, 12])
def test_a_seasonal_series_has_its_last_cycle_and_a_drift_its_last_value(tmp_path, period):
    month = np.arange(145)
    noise = np.random.default_rng(0).normal(size=145)
    y = (100 + 2 * month) * (1 + 0.2 * np.sin(2 * np.pi * month / period)) + noise
    base, _ = series_baseline(tmp_path, {"t": 1949 + month / 12, "y": y})
    errors = y[116:] - np.resize(y[116 - period : 116], 29)
    assert base.pop("name") == "the last cycle"
    assert base == pytest.approx({"rmse": np.mean(errors**2) ** 0.5, "mae": abs(errors).mean()})

    base, _ = series_baseline(tmp_path, {"t": month, "y": month})
    assert (base["name"], base["mae"]) == ("the last value", pytest.approx(15))
