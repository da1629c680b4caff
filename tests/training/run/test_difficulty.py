"""Halting time and work against a column of difficulties."""

import numpy as np
import pytest
import scipy.stats
from matplotlib.figure import Figure
from support.runs import failure, flowers, run, write_csv

import haltode
from haltode.figures import panels
from haltode.training.artifacts.exports import as_csv
from haltode.training.artifacts.history import read_history


def config(tmp_path, columns, **data):
    path = str(write_csv(tmp_path / "flowers.csv", columns))
    keys = {"path": path, "targets": "species", "test_fraction": 0, "difficulty": "Level"}
    return {"data": keys | data, "model": {"dim": 4}, "solver": {"rtol": 1e-6, "atol": 1e-7}}


@pytest.mark.parametrize("distinct", [3, 150])
def test_the_correlations_are_scipys_and_the_column_is_no_feature(tmp_path, distinct):
    columns = flowers()
    level = (columns["length"].argsort().argsort() * distinct // 150).astype(float)
    level[:5] = np.nan
    (evaluation,) = run(tmp_path, config(tmp_path, columns | {"level": level})).evaluations
    model = haltode.load(tmp_path)
    assert model.features == ["length", "width", "site"]
    found = model.predict(columns)
    for name in ("halt_time", "evaluations"):
        expected = scipy.stats.spearmanr(level[5:], getattr(found, name)[5:]).statistic
        assert evaluation[f"{name}_correlation"] == pytest.approx(expected, abs=1e-6)
    levels = evaluation["by_difficulty"]
    assert (len(levels["samples"]), sum(levels["samples"])) == (min(distinct, 16), 145)
    easiest = np.argsort(level)[: levels["samples"][0]]
    assert levels["halt_time_mean"][0] == pytest.approx(
        found.halt_time[easiest].mean().item(), rel=1e-5
    )

    history = read_history(tmp_path)
    (panel,) = (p for p in panels.of_runs([history]) if p.name == "against-difficulty")
    panel.draw(figure := Figure())
    drawn = [axes.lines[0].get_ydata().tolist() for axes in figure.axes]
    assert drawn == [levels["halt_time_mean"], levels["evaluations_mean"]]
    assert "halt_time_correlation" in (head := next(as_csv(lambda: history.records)))
    assert "by_difficulty" not in head


def test_a_constant_has_no_correlation_and_a_listed_column_stays_a_feature(tmp_path):
    job = config(tmp_path, flowers() | {"level": np.arange(150)}, features=["width", "level"])
    (evaluation,) = run(tmp_path, job | {"model": {"kind": "residual"}}).evaluations
    assert evaluation["evaluations_correlation"] is None
    assert haltode.load(tmp_path).features == ["width", "level"]


def test_a_wrong_column_is_explained(tmp_path):
    assert "data.difficulty names the column 'Level'" in failure(
        tmp_path, config(tmp_path, flowers())
    )
    job = config(tmp_path, flowers(), difficulty="site")
    assert "Write the levels as numbers" in failure(tmp_path, job)
