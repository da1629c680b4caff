"""Fitting fields to time series."""

from datetime import datetime, timedelta

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import torch
from support.runs import dataset, run, weights, write_csv
from torch import nn
from torch.testing import assert_close

import haltode
from haltode.errors import DataError
from haltode.training.data import generated_series

FIT = {"kind": "trajectory"}


@pytest.mark.slow
def test_the_kind_alone_forecasts_cos_3t(tmp_path):
    *_, last = evaluations = run(tmp_path, {"data": {"name": "cosine"}, "model": FIT}).evaluations
    assert last["rmse"] < 0.05  # Over five periods, of a signal whose own is 0.71.
    assert (len(evaluations), "warnings" in last) == (10, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        ["oscillator", "train.eval_every=1000"],
        [
            {
                "data": {"name": "cosine"},
                "model": FIT | {"field": "oscillator"},
                "train": {"eval_every": 1000},
            }
        ],
    ],
    ids=["shipped", "defaults"],
)
def test_multiple_shooting_finds_the_frequency_of_cos_3t(tmp_path, config):
    (evaluation,) = run(tmp_path, *config).evaluations
    assert evaluation["field_parameters"]["omega"] == pytest.approx(3, abs=1e-4)
    # From the saved model alone: the velocity is not given, and has to follow from three rows.
    t = np.array([0, 0.2, 0.4, 1, 3, 5])
    y = 2 * np.sin(3 * t)
    forecast = haltode.load(tmp_path).predict({"t": t, "y": np.where(t < 0.5, y, np.nan)})
    np.testing.assert_allclose(forecast.outputs[:, 0], y, atol=2e-3)


def test_dates_are_counted_in_the_time_unit(tmp_path):
    days = np.arange(12)
    dates = [f"2026-01-{day + 1:02}" for day in days]
    found = []
    for name, t, keys in (("days", days, {}), ("dates", dates, {"time_unit": "days"})):
        path = write_csv(tmp_path / f"{name}.csv", {"t": t, "y": np.cos(days / 2)})
        data = {"path": str(path), "time": "t", **keys}
        config = {"data": data, "model": FIT | {"field": "oscillator"}, "train": {"epochs": 3}}
        (*_, last) = run(tmp_path / name, config).evaluations
        predicted = haltode.load(tmp_path / name).predict(path).outputs
        found.append([last["field_parameters"]["omega"], last["rmse"], *predicted[:, 0].tolist()])
    assert found[1] == pytest.approx(found[0], rel=1e-5)


@haltode.register("field", "tank")
class Tank(nn.Module):
    def __init__(self):
        super().__init__()
        self.leak, self.gain = nn.Parameter(torch.tensor(0.1)), nn.Parameter(torch.tensor(1.0))

    def forward(self, level, inflow):
        return self.gain * inflow - self.leak * level


def tanks(runs, rows=13):
    """level' = 2 inflow − 0.5 level, where the inflow holds from row to row."""
    random = np.random.default_rng(runs)
    t, inflow = random.uniform(0.2, 1, (runs, rows)).cumsum(1), random.uniform(10, 30, (runs, rows))
    level = [random.uniform(0, 100, runs)]
    for i in range(rows - 1):
        rest = 4 * inflow[:, i]
        level.append(rest + (level[-1] - rest) * np.exp(-0.5 * (t[:, i + 1] - t[:, i])))
    columns = {"tank": np.arange(runs).repeat(rows), "t": t + 1e9, "inflow": inflow}
    return {name: x.reshape(-1) for name, x in (columns | {"level": np.stack(level, 1)}).items()}


def tank_config(tmp_path, **train):
    columns = tanks(10)
    columns["level"][::4] = np.nan
    columns = {name: x[::-1] for name, x in columns.items()}
    keys = {"time": "t", "series": "tank", "inputs": "inflow", "interpolation": "hold"}
    return {
        "data": {"path": str(write_csv(tmp_path / "tanks.csv", columns)), "targets": "level"}
        | keys,
        "model": FIT | {"field": "tank", "segment": 2, "start_rows": 2},
        "solver": {"method": "rk4", "dt": 1},
        "optimizer": {"lr": 0.1, "betas": [0.8, 0.9], "schedule": "cosine"},
        "train": {"eval_every": 1000} | train,
    }


def test_an_equation_is_fitted_in_the_datas_units_through_inputs_and_gaps(tmp_path):
    (evaluation,) = run(tmp_path, tank_config(tmp_path, epochs=200)).evaluations
    assert evaluation["field_parameters"] == pytest.approx({"leak": 0.5, "gain": 2}, rel=5e-3)
    assert evaluation["rmse"] < 0.1
    new, order = tanks(3), np.random.default_rng(0).permutation(39)
    given = new | {"level": np.where(np.arange(39) % 13, np.nan, new["level"])}
    forecast = haltode.load(tmp_path).predict({n: x[order] for n, x in given.items()}, batch_size=2)
    np.testing.assert_allclose(forecast.outputs[:, 0], new["level"][order], atol=0.2)


def test_accumulating_segments_equals_the_large_batch(tmp_path):
    def train(**keys):
        config = tank_config(tmp_path, max_steps=2, epochs=2, **keys)
        steps, _ = run(tmp_path, config | {"optimizer": {"name": "sgd", "lr": 0.01}})
        return [step["loss"] for step in steps], weights(tmp_path)

    assert_close(train(batch_size=20, accumulate=3), train(batch_size=60), rtol=1e-5, atol=1e-6)


def test_a_network_learns_a_spiral_and_forecasts_it_on_the_fused_engine(tmp_path):
    t = np.random.default_rng(0).uniform(0, 4000, 200)
    x, y = np.exp(-t / 8000) * [np.cos(t / 150), np.sin(t / 150)]
    path = write_csv(tmp_path / "spiral.csv", {"t": t, "x": 500 + 100 * x, "y": 100 * y})
    config = {
        "data": {"path": str(path), "time": "t", "targets": ["x", "y"]},
        "model": FIT | {"segment": 8, "field_hidden": [32], "activation": "silu"},
        "optimizer": {"lr": 0.02},
        "train": {"epochs": 400, "eval_every": 400},
    }
    steps, (evaluation,) = run(tmp_path, config)
    assert steps[0]["engine"] == "fused"
    assert evaluation["rmse"] < 3  # Of a signal whose own is 45.


def test_segments_cover_each_measurement_once_and_link_within_a_series(tmp_path):
    columns = {
        "s": [*"aaaaaabbb"],
        "t": [0, 1, 2, 3, 4, 5, 0, 1, 2],
        "y": [1, 2, "", 4, 5, 6, 7, 8, 9],
    }
    keys = {"time": "t", "series": "s", "test_fraction": 0, "normalize": False}
    data = dataset(write_csv(tmp_path / "s.csv", columns), FIT | {"segment": 2}, **keys)
    targets = data.train.targets
    assert sorted(targets[targets.isfinite()].tolist()) == [1, 2, 4, 5, 6, 7, 8, 9]
    starts = data.starts[:, 0, 0].tolist()
    following = {starts[i]: starts[j] if j >= 0 else None for i, j in data.train.links.tolist()}
    assert following == {1: 3, 3: 5, 5: None, 7: None}


@pytest.mark.parametrize("form", ["%Y-%m-%dT%H:%MZ", "%d.%m.%Y %H:%M", "%-m/%-d/%Y %-H:%M:%S"])
def test_one_series_is_split_in_time_and_dates_are_seconds(tmp_path, form):
    dates = [(datetime(2026, 1, 30) + timedelta(hours=7 * i)).strftime(form) for i in range(20)]
    path = write_csv(tmp_path / "s.csv", {"when": dates, "y": np.arange(20) + 0.5})
    data = dataset(path, FIT, time="when", validation_fraction=0.25, normalize=False)
    ends = [split.inputs[[0, -1], 0] / 25_200 for split in (data.train, data.validation, data.test)]
    assert [end.tolist() for end in ends] == [[0, 11], [2, 15], [6, 19]]
    # A forecast is given the ten rows before it, and is scored on all of its own.
    (batch,) = data.test.parts(1)
    assert batch.known[0, :, 0].tolist() == [row + 0.5 for row in range(6, 16)]
    assert batch.targets[0, :, 0].nan_to_num().tolist() == [0] * 10 + [16.5, 17.5, 18.5, 19.5]


@pytest.mark.parametrize(("first", "given"), [(20, [18, 19]), (0, [100, 101]), (50, [100, 101])])
def test_a_test_files_series_starts_from_the_training_file_only_if_it_continues_it(
    tmp_path, first, given
):
    path = write_csv(tmp_path / "a.csv", {"t": range(20), "y": range(20)})
    later = write_csv(tmp_path / "b.csv", {"t": range(first, first + 6), "y": range(100, 106)})
    data = dataset(path, FIT | {"start_rows": 2}, time="t", test_path=str(later), normalize=False)
    (batch,) = data.test.parts(1)
    assert batch.known[0, :, 0].tolist() == given


def dated_runs(days_apart):
    """Ten runs of 41 hourly rows, each of which decays from a start of its own."""
    run, hour = np.divmod(np.arange(410), 41)
    hours = (24 * days_apart * run + hour).round().astype("timedelta64[h]")
    return {"batch": run, "when": np.datetime64("2026-03-01T00:00") + hours} | {
        "y": (5 + run) * np.exp(-hour / 15)
    }


@pytest.mark.parametrize(
    ("days_apart", "columns", "question"),
    [
        (7, ["batch", "when", "y"], "Are the 10 values of 'batch' separate runs?"),
        (41 / 24, ["batch", "when", "y"], "Are the 10 values of 'batch' separate runs?"),
        (7, ["when", "y"], "with 9 long pauses. Are these separate runs?"),
    ],
)
def test_dated_runs_that_make_one_series_are_asked_about(tmp_path, days_apart, columns, question):
    path = write_csv(tmp_path / "runs.csv", {key: dated_runs(days_apart)[key] for key in columns})
    (notice,) = dataset(path, FIT, time="when").notices
    assert notice.startswith("The data is 1 series of 410 rows")
    assert question in notice


def test_nothing_is_asked_of_named_runs_or_of_one_series_with_a_column_of_years(tmp_path):
    path = write_csv(tmp_path / "runs.csv", dated_runs(7))
    assert not dataset(path, FIT, time="when", series="batch").notices
    month = np.arange(120)
    columns = {"year": month // 12, "t": month, "y": np.sin(month / 2) + 9 * (month == 50)}
    assert not dataset(write_csv(tmp_path / "one.csv", columns), FIT, time="t").notices


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"t": [0, 1, 1, 0, 1]}, "row 4, column 't': row 3 has the same time"),
        ({"t": [0, "", 2, 0, 1]}, "row 3, column 't': the time is missing"),
        ({"t": ["01/02/2026"] * 5}, "row 2, column 't'.*its day or its month first"),
        ({"t": ["2026-01-01"] * 4 + ["soon"]}, "row 6, column 't'.*not a number or a date"),
        ({"s": [*"aaaab"], "t": range(5)}, "row 6.*has one row"),
        ({"s": ["a", "", "", "b", ""]}, "row 3, column 's': the series is not named"),
        ({"y": [1, 2, 3, "", "NA"]}, "row 5, column 'y': this series has no measured state"),
        ({"u": [1, 2, 3, "", ""]}, "row 5, column 'u': this series has no value"),
    ],
    ids=lambda x: x[:40] if isinstance(x, str) else "",
)
def test_a_bad_series_is_named(tmp_path, changes, words):
    columns = {"s": [*"aaabb"], "t": [0, 1, 2, 0, 1], "u": range(5), "y": range(5)} | changes
    with pytest.raises(DataError, match=words):
        dataset(write_csv(tmp_path / "s.csv", columns), FIT, time="t", series="s", inputs="u")


def test_a_target_cannot_drive_itself(tmp_path):
    path = write_csv(tmp_path / "s.csv", {"t": range(5), "y": range(5)})
    with pytest.raises(DataError, match=r"is in data\.inputs and is a target"):
        dataset(path, FIT, time="t", inputs="Y")


def test_the_generated_pendulum_follows_its_equation():
    (table,) = generated_series.pendulum(seed=0)
    t, torque, *seen = (table.columns[n][:41] for n in ("t", "torque", "angle", "velocity"))

    def residuals(start):
        def slope(time, y):
            return [y[1], np.interp(time, t, torque) - np.sin(y[0]) - 0.3 * y[1]]

        path = scipy.integrate.solve_ivp(slope, (0, t[-1]), start, t_eval=t, rtol=1e-6).y
        return (path - seen)[np.isfinite(seen)]

    fit = scipy.optimize.least_squares(residuals, np.nan_to_num(seen)[:, 0], diff_step=1e-3)
    assert fit.fun.std() == pytest.approx(0.02, rel=0.3)
