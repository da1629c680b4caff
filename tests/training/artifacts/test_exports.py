"""A run's records as CSV, and in TensorBoard and MLflow."""

import csv
import io
import json

import numpy as np
import pytest
from support.runs import POINTS, run

from haltode.cli import main
from haltode.training.artifacts.history import read_history


@pytest.fixture(scope="module")
def points(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("run"), *POINTS)
    return folder


def metric_of(folder, kind, *keys):
    records = [r for r in read_history(folder).records if r["type"] == kind]
    return [(r["step"], r[keys[0]][keys[1]] if keys[1:] else r[keys[0]]) for r in records]


def test_the_csv_has_every_step_and_evaluation_and_overwrites_nothing(points, tmp_path, capsys):
    assert main(["export", str(points)]) == 0
    rows = list(csv.DictReader(io.StringIO(text := capsys.readouterr().out)))
    for kind, column in (("step", "loss"), ("eval", "validation.accuracy")):
        found = [(int(row["step"]), float(row[column])) for row in rows if row["type"] == kind]
        assert found == metric_of(points, kind, *column.split("."))
    command = ["export", str(points), "--out", str(tmp_path / "all.csv")]
    assert (main(command), main(command), (tmp_path / "all.csv").read_text()) == (0, 1, text)


def test_tensorboard_reads_the_export(points, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert main(["export", str(points), "--to", "tensorboard", "--out", str(tmp_path)]) == 0
    events = EventAccumulator(str(tmp_path)).Reload()
    for tag, *where in (
        ("train/loss", "step", "loss"),
        ("validation/loss", "eval", "validation", "loss"),
    ):
        assert np.allclose(
            [(e.step, e.value) for e in events.Scalars(tag)], metric_of(points, *where)
        )


@pytest.mark.slow
def test_mlflow_reads_the_export(points, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    assert main(["export", str(points), "--to", "mlflow", "--out", uri, "--json"]) == 0
    client, run_id = MlflowClient(uri), json.loads(capsys.readouterr().out)["mlflow_run"]
    history = sorted((m.step, m.value) for m in client.get_metric_history(run_id, "eval/accuracy"))
    assert history == metric_of(points, "eval", "accuracy")
    stored = client.get_run(run_id)
    assert (stored.info.status, stored.data.params["optimizer.lr"]) == ("FINISHED", "0.02")
