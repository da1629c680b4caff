"""A data file in place of a config."""

import json

import pytest
from support.runs import cooling, flowers, write_csv

import haltode
from haltode.cli import main
from haltode.training.config.schema import Config


def settings(*overrides):
    return [f"--set={override}" for override in overrides]


def proposed(capsys, path, *overrides):
    assert main(["config", str(path), "--json", *settings(*overrides)]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_table_is_trained_on_with_the_proposed_config(tmp_path, capsys):
    columns = flowers() | {"who": [f"plant {number}" for number in range(150)]}
    columns["width"][3] = float("nan")
    path, keys = write_csv(tmp_path / "plants.CSV", columns), ["data.targets=species"]
    found = proposed(capsys, path, *keys)
    assert (found["data"]["ignore"], found["data"]["missing"]) == (["who"], "mean")
    assert found["train"]["epochs"] == 300

    keys += ["data.missing=drop", "data.ignore=site", "train.epochs=2"]
    assert main(["train", str(path), "--out", str(tmp_path), *settings(*keys)]) == 0
    assert "ignore: [site, who]" in capsys.readouterr().err
    config = haltode.load(tmp_path).config
    assert (config["data"]["missing"], config["train"]["epochs"]) == ("drop", 2)
    assert config["optimizer"]["lr"] == found["optimizer"]["lr"] == 0.003


def test_a_time_series_gets_what_the_kind_alone_gives(tmp_path, capsys):
    path = write_csv(tmp_path / "tea.csv", cooling())
    found = proposed(capsys, path, "data.time=time", "data.series=cup", "data.targets=celsius")
    alone = {"data": found["data"], "model": {"kind": "trajectory"}}
    assert Config.check(found) == Config.check(alone)


@pytest.mark.parametrize(
    ("keys", "words"), [([], "in data.targets"), (["data.target=x"], "data.target: Unknown key")]
)
def test_what_is_lacking_is_named(tmp_path, capsys, keys, words):
    assert main(["train", str(write_csv(tmp_path / "a.csv", flowers())), *settings(*keys)])
    assert words in capsys.readouterr().err
