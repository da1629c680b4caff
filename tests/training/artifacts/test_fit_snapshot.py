"""The fit snapshot that a run writes, against the saved model's predictions, and its figures."""

from collections import Counter

import numpy as np
import pytest
from matplotlib.figure import Figure
from support.runs import cooling, flowers, run, write_csv

import haltode
from haltode.figures import panels
from haltode.training.artifacts.history import read_history


def trained(folder, columns, model=None, **data):
    """The snapshot and the prediction, both of all rows, and the figure as it is drawn."""
    table = write_csv(folder / "table.csv", columns)
    data = {"path": str(table), "test_fraction": 0} | data
    run(folder, {"data": data, "model": model, "optimizer": {"lr": 0.02}, "train": {"epochs": 4}})
    history = read_history(folder)
    panel = panels.of_runs([history])[1]
    panels.save([panel], folder / "fit.png")
    panel.draw(figure := Figure())
    return history.fit, haltode.load(folder).predict(table, skip_failed=True), figure.axes


def test_the_confusion_matrix_counts_each_pair_of_a_label_and_its_prediction(tmp_path):
    fit, prediction, axes = trained(tmp_path, flowers(), targets="species", features="site")
    pairs, matrix = (
        Counter(zip(flowers()["species"], prediction.labels, strict=True)),
        fit["confusion"],
    )
    assert matrix["rows"] == matrix["columns"] == ["setosa", "versicolor", "virginica"]
    assert matrix["counts"] == [[pairs[a, b] for b in matrix["rows"]] for a in matrix["rows"]]
    assert matrix["counts"] != np.transpose(matrix["counts"]).tolist()
    assert [int(text.get_text() or 0) for text in axes[0].texts] == np.ravel(
        matrix["counts"]
    ).tolist()


def test_rare_classes_are_lumped_together_and_none_of_their_rows_is_lost(tmp_path):
    labels = [f"c{n:02}" for n in range(23) for _ in range(2 if n < 3 else 5)]
    fit, *_ = trained(tmp_path, {"x": range(len(labels)), "y": labels})
    assert fit["confusion"]["rows"] == [*(f"c{n:02}" for n in range(3, 23)), "(the others)"]
    assert np.sum(fit["confusion"]["counts"], 1).tolist() == [5] * 20 + [6]


def test_each_label_of_a_multilabel_task_has_its_four_outcomes(tmp_path):
    x = np.linspace(-1, 1, 90)
    columns = {"x": x, "high": x > 0.3, "odd": np.arange(90) % 3 == 0}
    fit, prediction, _ = trained(tmp_path, columns, targets=["high", "odd"])
    for i, name in enumerate(fit["confusion"]["rows"]):
        true, said = columns[name], prediction.probabilities[:, i].numpy() > 0.5
        outcomes = [~true & ~said, ~true & said, true & ~said, true & said]
        assert fit["confusion"]["counts"][i] == np.sum(outcomes, 1).tolist()


def test_a_regression_has_its_points_and_errors_in_the_units_of_the_data(tmp_path):
    fit, prediction, axes = trained(tmp_path, flowers(), targets=["length", "width"])
    for i, target in enumerate(fit["targets"]):
        true, predicted = flowers()[target["name"]], prediction.outputs[:, i].numpy()
        assert sorted(target["true"]) == pytest.approx(sorted(true), rel=1e-6)
        assert sorted(target["predicted"]) == pytest.approx(sorted(predicted), rel=1e-4)
        rmse = np.sqrt(np.mean((predicted - true) ** 2))
        errors = [target["rmse"], target["relative_error"]]
        assert errors == pytest.approx([rmse, rmse / true.std()], rel=1e-4)
        assert axes[i].lines[0].get_ydata().tolist() == target["predicted"]


SERIES = {"time": "time", "series": "cup", "targets": "celsius"}


def test_forecasts_go_from_the_best_series_to_the_worst_over_their_own_measurements(tmp_path):
    columns = {name: np.array(values) for name, values in cooling().items()}
    fit, _, axes = trained(tmp_path, columns, {"kind": "trajectory"}, **SERIES)
    first_halves = np.where(np.arange(200) % 20 < 10, columns["celsius"], np.nan)
    prediction = haltode.load(tmp_path).predict(columns | {"celsius": first_halves})
    errors = (prediction.outputs[:, 0].numpy() - columns["celsius"]).reshape(-1, 20)[:, 10:]
    order = np.argsort(np.square(errors).mean(1))
    assert [fit["series"][i]["name"] for i in (0, -1)] == [f"cup {order[i]}" for i in (0, -1)]
    spread = columns["celsius"].reshape(-1, 20)[:, 10:].std()
    relative = np.sqrt(np.square(errors).mean()) / spread
    assert fit["targets"][0]["relative_error"] == pytest.approx(relative, rel=1e-3)
    assert (fit["dates"], len(axes)) == (True, 6)
    assert axes[0].lines[2].get_ydata().tolist() == fit["series"][0]["baseline"]["values"][0]
    for one in fit["series"]:
        own = columns["cup"] == one["name"]
        seconds = columns["time"][own].astype("datetime64[s]").astype(float)
        assert one["measured"]["times"] == pytest.approx(seconds, abs=1e-3)
        shown = one["given"]["values"][0] + one["measured"]["values"][0][10:]
        assert shown == pytest.approx(columns["celsius"][own], rel=1e-6)
        assert one["baseline"]["values"][0] == pytest.approx([shown[9]] * 10)
        curve = np.interp(seconds, one["forecast"]["times"], one["forecast"]["values"][0])
        assert curve == pytest.approx(prediction.outputs[own, 0], rel=1e-3)


@pytest.mark.parametrize("failing", [1, 2])
def test_a_forecast_that_fails_is_counted_and_shown_without_a_curve(tmp_path, failing):
    train = {"cup": [0] * 20, "time": range(20), "celsius": np.exp(-np.arange(20) / 5)}
    ends = [3, 1e6] if failing == 1 else [1e6, 1e6]  # The longest step cannot get that far.
    test = {
        "cup": list("aaabbb"),
        "time": [0, 1, ends[0], 0, 1, ends[1]],
        "celsius": [1, 0.8, 0.5] * 2,
    }
    data = {"path": str(write_csv(tmp_path / "train.csv", train))} | SERIES
    data["test_path"] = str(write_csv(tmp_path / "test.csv", test))
    solver = {"dt_max": 1, "max_steps": 100}
    config = {"data": data, "model": {"kind": "trajectory"}, "solver": solver}
    run(tmp_path, config | {"train": {"epochs": 1}})
    history = read_history(tmp_path)
    assert history.fit["failed"] == failing
    assert [one["name"] for one in history.fit["series"] if not one["forecast"]] == ["a", "b"][
        -failing:
    ]
    panels.of_runs([history])[1].draw(figure := Figure())
    assert sum(len(axes.texts) for axes in figure.axes) == failing
