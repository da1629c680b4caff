"""Users' own fields, losses and datasets, which a config can name but never bring."""

import json
import sys

import numpy as np
import pytest
from support.runs import configure, failure, run
from support.servers import Server
from support.servers import haltode as command
from torch import nn

import haltode
from haltode.errors import ConfigError, PluginError
from haltode.registry import use_plugins

PLUGIN = """
import torch
from torch import nn

import haltode

haltode.register("field", "narrow", lambda dim, width: nn.Sequential(
    nn.Linear(dim, width), nn.Tanh(), nn.Linear(width, dim)))
haltode.register("halting", "gate", lambda dim: nn.Sequential(nn.Linear(dim, 1), nn.Sigmoid()))

@haltode.register("dataset", "signs")
def signs(rows):
    x = torch.randn(rows, 2)
    return x, ["plus" if value > 0 else "minus" for value in x[:, 0]]

@haltode.register("loss", "counted")
def counted(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets), {"rows": len(targets), "odd": torch.nan}
"""
CONFIG = {
    "data": {"name": "signs", "options": {"rows": 50}},
    "model": {"field": "narrow", "field_options": {"width": 3}, "halting": "gate", "dim": 4},
    "loss": {"task": "counted"},
}


@pytest.fixture
def lab(tmp_path):
    (tmp_path / "lab.py").write_text(PLUGIN)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


@pytest.mark.slow
def test_a_server_runs_the_plugins_that_its_operator_named(lab):
    with Server(lab / "data", "--plugin", str(lab / "lab.py")) as server:
        submitted = command("submit", lab / "config.json", "--server", server.url)
        step, _, outcome = server.follow(job_id := submitted.stdout.strip())
        assert (step["stats"], step["engine"]) == ({"rows": 40, "odd": None}, "fused")
        assert outcome["state"] == "succeeded"
        (lab / "model").write_bytes(server.http.get(f"/v1/jobs/{job_id}/model").content)
        refusal = server.http.post("/v1/jobs", json=CONFIG | {"loss": {"task": "countd"}})
        assert "Did you mean 'counted'" in refusal.json()["detail"][0]["msg"]
    with pytest.raises(PluginError, match=r"Unknown field 'narrow'.*--plugin"):
        haltode.load(lab / "model")
    np.save(lab / "x.npy", np.ones((2, 2)))
    result = command("predict", "model", "x.npy", "--plugin", "lab", cwd=lab)
    assert result.stdout.startswith("row,label,probability_minus,probability_plus,halt_time")


def test_an_entry_point_is_imported_only_when_a_run_needs_it(tmp_path, monkeypatch):
    (info := tmp_path / "kit-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: kit\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[haltode.losses]\nL1-Kit = kit:loss\nbroken = kit:no\n")
    (tmp_path / "kit.py").write_text(
        "open(__file__ + '.ran', 'w').close()\n"
        "def loss(outputs, targets): return outputs.abs().mean(), {'kit': 1}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert configure("annuli_1d", "loss.task=l1_kit").loss.task == "l1_kit"
    assert not (tmp_path / "kit.py.ran").exists()
    (step,), _ = run(tmp_path, "annuli_1d", "loss.task=l1_kit", "train.max_steps=1")
    assert step["stats"] == {"kit": 1}
    assert "cannot be loaded from kit:no" in failure(tmp_path, "annuli_1d", "loss.task=broken")


@pytest.mark.parametrize("name", ["trap", "trap:field", "trap.field", "./trap.py"])
@pytest.mark.parametrize("key", ["model.field", "model.halting", "loss.task", "data.name"])
def test_a_config_imports_nothing(tmp_path, monkeypatch, key, name):
    (tmp_path / "trap.py").write_text("open(__file__ + '.ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=key):
        configure("annuli_1d", f"{key}={name}")
    assert not (tmp_path / "trap.py.ran").exists()


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("nowhere", "No module named 'nowhere'"),
        ("nowhere.py", "is not a file"),
        ("raises", "ZeroDivisionError"),
        ("json.py", "name of an installed module"),
    ],
)
def test_a_plugin_that_cannot_be_imported_says_why(tmp_path, monkeypatch, module, words):
    (tmp_path / "raises.py").write_text("1 / 0")
    (tmp_path / "json.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HALTODE_PLUGINS", "")  # So that both are put back afterwards.
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(PluginError, match=words):
        use_plugins([module])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("feild", "a", nn.Tanh), "Did you mean 'field'"),
        (("field", "a.b", nn.Tanh), "letters, digits"),
        (("loss", "MSE", nn.MSELoss), "is built in"),
        (("field", "a", nn.Tanh()), "register a class or a function"),
        (("field", "taken", nn.ReLU), "Tanh already"),
    ],
)
def test_a_bad_registration_is_refused(arguments, words):
    haltode.register("field", "taken", nn.Tanh)
    with pytest.raises((ValueError, TypeError), match=words):
        haltode.register(*arguments)


@pytest.mark.parametrize("named", [False, True])
def test_a_dataset_may_bring_its_own_test_set(tmp_path, named):
    @haltode.register("dataset", "halves")
    def halves(seed):
        parts = ((np.ones((rows, 3)), np.arange(rows) + seed / 100) for rows in (8, 5))
        return tuple({"x": x, "y": y} if named else (x, y) for x, y in parts)

    (step,), _ = run(tmp_path, {"data": {"name": "halves"}})
    data = step["run"]["data"]
    assert (data["task"], data["train_samples"], data["test_samples"]) == ("regression", 8, 5)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"data": {"name": "three"}}, "returned 3. It must return (inputs, targets)"),
        ({"data": {"name": "three", "options": {"cont": 1}}}, "The options are: count."),
        ({"data": {"name": "annuli"}, "model": {"field": "three"}}, "made 3, not an nn.Module"),
    ],
)
def test_a_plugin_that_gives_the_wrong_thing_is_named(tmp_path, config, words):
    for kind in ("dataset", "field"):
        haltode.register(kind, "three", lambda count=3: count)
    assert words in failure(tmp_path, config)
