"""Starting from another run's weights."""

import shutil
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from support.runs import configure, failure, flowers, run, weights, write_csv
from torch.testing import assert_close

import haltode
from haltode.training.run.outcome import run_to_the_end

STILL = {"optimizer": {"lr": 1e-20}}


def job(path, source=None, model=None, targets="species", **train):
    return {
        "data": {"path": str(path), "targets": targets},
        "model": {"dim": 4} | (model or {}),
        "train": {"init_from": source and str(source), **train},
    }


@pytest.fixture
def first(tmp_path):
    run(tmp_path / "first", job(write_csv(tmp_path / "all.csv", flowers())))
    return tmp_path / "first"


@pytest.mark.parametrize("targets", ["species", "width"])
def test_on_shifted_data_it_starts_as_the_same_function_of_the_raw_inputs(tmp_path, targets):
    run(tmp_path / "first", job(write_csv(tmp_path / "a.csv", flowers()), targets=targets))
    shifted = flowers(90)
    shifted["length"], shifted["width"] = shifted["length"] + 700, shifted["width"] * 2
    tuned = job(write_csv(tmp_path / "b.csv", shifted), tmp_path / "first", targets=targets)
    tuned["data"]["test_fraction"] = 0
    (evaluation,) = run(tmp_path / "second", tuned | STILL).evaluations
    before, after = (haltode.load(tmp_path / name).predict(shifted) for name in ("first", "second"))
    assert_close(after.outputs, before.outputs)
    assert evaluation["halt_time_mean"] == pytest.approx(before.halt_time.mean().item(), rel=1e-5)
    if targets == "width":
        errors = before.outputs[:, 0].numpy() - shifted["width"]
        assert evaluation["mae"] == pytest.approx(abs(errors).mean(), rel=1e-4)


def test_a_trajectory_keeps_its_field_and_its_units_and_gets_new_segments(tmp_path):
    run(tmp_path / "first", "pendulum", "train.max_steps=1", "data.train_samples=8")
    more = (f"train.init_from={tmp_path / 'first'}", "data.train_samples=3", "optimizer.lr=1e-20")
    run(tmp_path / "second", "pendulum", "train.max_steps=1", *more)
    series = {"t": [0, 1, 2], "torque": [0, 0.1, 0], "angle": [1, 0.5, 0], "velocity": [0, -1, -1]}
    before, after = (haltode.load(tmp_path / name) for name in ("first", "second"))
    assert len(after.module.starts) < len(before.module.starts)
    assert_close(after.predict(series).outputs, before.predict(series).outputs)


def test_it_resumes_exactly_when_the_source_is_gone(tmp_path, first):
    fewer = write_csv(tmp_path / "fewer.csv", flowers(60))
    config = configure(job(fewer, first / "model.safetensors", epochs=4, seed=7))
    list(run_to_the_end(config, tmp_path / "whole"))
    with closing(run_to_the_end(config, cut := tmp_path / "cut")) as records:
        list(islice(records, 4))
    shutil.rmtree(first)
    assert list(run_to_the_end(config, cut, cut))[-1]["state"] == "succeeded"
    assert_close(weights(cut), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_it_keeps_the_split_of_its_source_and_of_its_sources_source(tmp_path):
    # Each row's target is its own, so the baseline's error tells which rows were held out.
    random = np.random.default_rng(0)
    path = write_csv(tmp_path / "noise.csv", {key: random.normal(size=50) for key in "xy"})

    def trained(name, source, seed, /, **data):
        config = job(path, source and tmp_path / source, {"kind": "mlp"}, "y", seed=seed)
        config["data"] |= data
        (step,), (evaluation,) = run(tmp_path / name, config)
        return evaluation["baseline"]["rmse"], step["run"]["data"]["notice"]

    first, _ = trained("first", None, 1)
    assert trained("apart", None, 2)[0] != first
    for error, notice in (trained("second", "first", 2), trained("third", "second", 3)):
        assert error == first
        assert "not split" not in notice
    assert "since data.seed was 1." in trained("own", "third", 3, seed=3)[1]
    assert "test_fraction was 0.2." in trained("more", "first", 1, test_fraction=0.5)[1]
    path.write_text(path.read_text() + "0.5,0.5\n")
    assert "since it has other rows." in trained("grown", "first", 1)[1]


def test_a_fixed_time_model_can_be_given_a_halting_unit(tmp_path):
    path = write_csv(tmp_path / "all.csv", flowers())
    run(tmp_path / "fixed", job(path, model={"kind": "fixed_time"}, seed=1))
    (step,) = run(tmp_path, job(path, tmp_path / "fixed") | STILL).steps
    assert "no halting unit, so that is new" in step["run"]["data"]["notice"]
    before = weights(tmp_path / "fixed")
    assert_close({name: weights(tmp_path)[name] for name in before}, before)


def test_what_does_not_fit_is_named(tmp_path, first):
    path = tmp_path / "all.csv"
    error = failure(tmp_path, job(path, first, {"field_hidden": [5]}))
    assert "block.field.0.weight is (64, 4) there and (5, 4) here" in error
    reordered = write_csv(tmp_path / "other.csv", dict(reversed(flowers().items())))
    assert "another order" in failure(tmp_path, job(reordered, first))
    renamed = write_csv(tmp_path / "other.csv", flowers() | {"site": ["east", "west"] * 75})
    assert "takes 'site' as ['north', 'south']" in failure(tmp_path, job(renamed, first))
    assert "train.init_from: " in failure(tmp_path, job(path, path))
    assert "Submit the config there" in failure(tmp_path, job(path, "job:0123456789abcdef"))
