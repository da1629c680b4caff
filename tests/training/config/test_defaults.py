"""The defaults that follow from the kind of model."""

from contextlib import closing
from itertools import islice

import pytest

from haltode.training.config.documents import parse, with_key
from haltode.training.config.schema import Config
from haltode.training.run.outcome import run_to_the_end

SERIES = {"data": {"path": "a.csv", "time": "t"}, "model": {"kind": "trajectory"}}


def checked(keys):
    given = SERIES
    for key, value in keys.items():
        given = with_key(given, key.split("."), value)
    return Config.check(given, here=False)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {"model.augment": 1, "model.segment": 4, "train.max_steps": 3000}),
        ({"data.targets": ["x", "y"]}, {"model.augment": 0}),
        ({"model.field": "my_equation"}, {"model.augment": 0}),
        ({"model.augment": 0, "model.segment": None}, {"model.augment": 0, "model.segment": None}),
        ({"train.epochs": 5000}, {"train.max_steps": None, "train.eval_every": 500}),
        ({"train.epochs": 1, "train.max_steps": 3000}, {"train.eval_every": 1}),
        ({"train.max_steps": None, "train.eval_every": 1}, {"train.epochs": 600}),
        ({"train.patience": 5, "data.validation_fraction": 0.1}, {"train.eval_every": 1}),
        ({"optimizer.schedule": "constant", "optimizer.lr": 1e-3}, {"optimizer.lr": 1e-3}),
    ],
)
def test_a_trajectorys_defaults_yield_to_given_keys_and_are_written_back(keys, expected):
    config = checked(keys)
    for dotted, value in expected.items():
        section, key = dotted.split(".")
        assert config.model_dump()[section][key] == value
    stored = Config.check(config.model_dump(mode="json"), here=False)
    assert Config.check(parse(stored.as_yaml().encode()), here=False) == stored == config


@pytest.mark.parametrize(("calculus", "method"), [("ito", "euler"), ("stratonovich", "heun")])
def test_an_sdes_method_follows_from_its_calculus(calculus, method):
    solver = {"calculus": calculus, "dt": 0.1, "engine": "fused"}
    config = Config.check({"data": {"name": "annuli"}, "model": {"noise": 0.1}, "solver": solver})
    assert (config.solver.method, config.solver.adjoint) == (method, "backprop")
    assert Config.check(parse(config.as_yaml().encode())) == config


def test_a_run_that_began_with_the_general_defaults_resumes_with_them(tmp_path):
    given = {"data": {"name": "cosine"}, "model": {"kind": "trajectory"}, "train": {"epochs": 3}}
    with closing(run_to_the_end(Config.check(given, kind_defaults=False), tmp_path)) as records:
        list(islice(records, 3))
    *_, step, _, outcome = run_to_the_end(Config.check(given), tmp_path, tmp_path)
    assert (outcome["state"], step["step"], step["lr"]) == ("succeeded", 3, 1e-3)
    other = Config.check(given | {"optimizer": {"lr": 0.5}})
    assert "optimizer.lr was 0.001" in next(run_to_the_end(other, tmp_path, tmp_path))["error"]
