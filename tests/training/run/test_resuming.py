"""A run that goes on from its checkpoint is the run that was never disturbed."""

import json
import os
import threading
import warnings
from contextlib import closing

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support.runs import SMALL, configure, flowers, run, weights, write_csv
from support.servers import haltode as command
from torch.testing import assert_close

import haltode
from haltode.cli import main
from haltode.solvers.fused import native
from haltode.solvers.fused.tracing import session
from haltode.training.run import checkpoints
from haltode.training.run.context import RunContext
from haltode.training.run.outcome import run_to_the_end

BRIEF = ("data.train_samples=50", "data.test_samples=20", "train.batch_size=8", "train.epochs=3")
VALIDATED = ("data.validation_fraction=0.2", "optimizer.schedule=cosine", "model.t_max=0.3")
CASES = {
    "validated": ("annuli_2d", *BRIEF, *VALIDATED, "optimizer.lr=0.3", "optimizer.name=adamw"),
    "stops early": ("annuli_2d", *BRIEF, *VALIDATED, "train.patience=1", "train.min_delta=9"),
    "noisy": ("annuli_sde", *BRIEF, "solver.dt=0.5", "train.accumulate=2"),
    "drawing": ("annuli_2d", *BRIEF, "loss.task=drawing", "train.eval_every=2"),
    "series": (
        *("oscillator", "train.epochs=3", "train.batch_size=10", "solver.rtol=0.01"),
        *("optimizer.name=sgd", "optimizer.momentum=0.9"),
    ),
    "least squares": ("dosing", "data.train_samples=4", "optimizer.starts=2", "solver.rtol=1e-6"),
    "equations with a net": (
        *("missing_term", "train.epochs=3", "train.eval_every=2", "model.field_hidden=[2]"),
        "solver.rtol=1e-3",
    ),
}


@haltode.register("loss", "drawing")
def drawing(outputs, targets):
    return F.cross_entropy(outputs + torch.randn_like(outputs), targets) * np.random.rand()


def comparable(records):
    return [{k: v for k, v in r.items() if k not in ("samples_per_second", "seq")} for r in records]


def journal(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def abandon(config, out, count, earlier=None):
    """As a crash would, after so many records."""
    with closing(run_to_the_end(config, out, earlier)) as records:
        for _ in range(count):
            next(records)


@pytest.mark.parametrize("case", CASES)
def test_a_run_resumed_again_and_again_has_the_same_records_and_weights(tmp_path, case):
    config = configure(*CASES[case], "train.save_every=2")
    expected, earlier = comparable(run_to_the_end(config, tmp_path / "whole")), None
    assert expected[-1]["state"] == "succeeded"
    for count in (*range(1, len(expected), 3), len(expected) - 1):
        abandon(config, tmp_path / str(count), count, earlier)
        with ((earlier := tmp_path / str(count)) / "metrics.jsonl").open("a") as file:
            file.write('{"seq": half a li')
    assert comparable(run_to_the_end(config, earlier, earlier)) == expected
    assert comparable(journal(earlier)) == expected
    for name in (path.relative_to(earlier) for path in earlier.rglob("*.safetensors")):
        assert_close(weights(earlier / name), weights(tmp_path / "whole" / name), rtol=0, atol=0)


@pytest.mark.parametrize("why", ["paused", "slow"])
def test_a_pause_or_a_long_wait_saves_before_the_count_is_due(tmp_path, monkeypatch, why):
    config, pause = configure("annuli_2d", "train.max_steps=6"), threading.Event()
    with closing(run_to_the_end(config, tmp_path, context=RunContext(pause))) as records:
        before = [next(records) for _ in range(3)]
        if why == "paused":
            pause.set()
            assert list(records) == []
        else:
            monkeypatch.setattr(checkpoints, "_LONGEST_UNSAVED_SECONDS", 0)
            next(records)
    resume_point = checkpoints.read_last(tmp_path, config)
    assert (resume_point.progress.step, resume_point.records) == (3, before)


@pytest.mark.slow
def test_the_command_resumes_with_the_threads_that_the_run_had(tmp_path):
    changes = [*SMALL, "train.max_steps=4", "train.save_every=2"]
    arguments = ["train", "ait_mnist", *(f"--set={change}" for change in changes), "--out"]
    threads = torch.get_num_threads()
    abandon(configure("ait_mnist", *changes), tmp_path / "cut", 3)
    kept = journal(tmp_path / "cut")[:2]
    other = os.environ | {"OMP_NUM_THREADS": "2" if threads == 1 else "1"}
    assert command(*arguments, tmp_path / "cut", "--resume", env=other).returncode == 0
    run(tmp_path, "ait_mnist", *changes)
    assert journal(tmp_path / "cut")[:2] == kept  # Their speeds too, so they were not run again.
    assert_close(weights(tmp_path / "cut"), weights(tmp_path), rtol=0, atol=0)


def test_a_run_keeps_the_engine_that_auto_chose(tmp_path, monkeypatch):
    config = configure("annuli_2d", *BRIEF, "train.max_steps=4")
    abandon(config, tmp_path / "fused", 2)
    with monkeypatch.context() as without_kernel, warnings.catch_warnings(action="ignore"):
        without_kernel.setattr(native, "kernel", lambda dtype: None)
        abandon(config, tmp_path / "batched", 2)
        *_, outcome = run_to_the_end(config, tmp_path / "refused", tmp_path / "fused")
    assert "began on the fused engine" in outcome["error"]
    records = run_to_the_end(config, tmp_path / "resumed", tmp_path / "batched")
    assert [record["engine"] for record in records if record["type"] == "step"] == ["batched"] * 4


def test_a_run_goes_on_when_auto_no_longer_takes_its_model_to_fused(tmp_path, monkeypatch):
    config = configure("annuli_2d", *BRIEF, "train.max_steps=4")
    abandon(config, tmp_path / "cut", 2)
    assert checkpoints.read_last(tmp_path / "cut", config).progress.engine == "fused"
    monkeypatch.setattr("haltode.solvers.fused.tracing.budget.MOST_WORK", 10)
    session._histories.of.clear()  # As in a new process, no program is built already.
    *records, outcome = run_to_the_end(config, tmp_path / "resumed", tmp_path / "cut")
    last = [record for record in records if record["type"] == "step"][-1]
    assert (last["step"], last["engine"], outcome["state"]) == (4, "batched", "succeeded")


def test_auto_resumes_on_the_device_that_the_run_named(tmp_path, monkeypatch):
    abandon(configure("ait_mnist", *SMALL, "train.max_steps=3"), tmp_path, 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    config = configure("ait_mnist", *SMALL, "train.max_steps=3", "train.device=auto")
    *_, outcome = run_to_the_end(config, tmp_path, tmp_path)
    assert outcome["state"] == "succeeded"
    assert haltode.load(tmp_path).config["train"]["device"] == "cpu"


def test_the_same_data_resumes_however_it_is_written_and_keeps_its_counter(tmp_path):
    columns = {"No.": range(150)} | flowers()
    path = write_csv(tmp_path / "table.csv", columns)
    data = {"path": str(path), "targets": "species"}
    listed = {"data": data | {"features": list(columns)[:-1]}, "train": {"epochs": 3}}
    run(tmp_path / "whole", listed)
    abandon(configure(listed), out := tmp_path / "out", 3)
    # As a checkpoint of 0.1.0, in which a counter was a feature by default.
    with safetensors.safe_open(last := out / "checkpoints/last.safetensors", "pt") as saved:
        metadata = saved.metadata()
    config, signature = json.loads(metadata["config"]), json.loads(metadata["signature"])
    config["data"]["features"] = []
    del config["data"]["skip_rows"], signature["extent"]
    metadata |= {"config": json.dumps(config), "signature": json.dumps(signature)}
    safetensors.torch.save_file(safetensors.torch.load(last.read_bytes()), last, metadata)

    path.write_text("# " + path.read_text().replace("length", "Length") + "Source: our garden\n")
    again = configure({"data": data | {"skip_rows": [152]}, "train": {"epochs": 3}})
    *_, outcome = run_to_the_end(again, out, out)
    assert outcome == {"type": "state", "state": "succeeded"}
    assert_close(weights(out), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_a_run_that_cannot_resume_says_why_and_loses_nothing(tmp_path, capsys):
    path, out = write_csv(tmp_path / "table.csv", flowers()), tmp_path / "out"
    config = {"data": {"path": str(path), "targets": "species"}, "train": {"epochs": 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def refusal(*more):
        assert main(["train", str(tmp_path / "config.json"), "--resume", *more]) == 1
        return capsys.readouterr().err

    assert "needs the --out" in refusal()
    assert "no checkpoint" in refusal("--out", str(out))
    abandon(configure(config), out, 3)
    assert "optimizer.lr was 0.001" in refusal("--out", str(out), "--set", "optimizer.lr=1")
    write_csv(path, flowers(151))
    assert "not what the run began with" in refusal("--out", str(out))
    write_csv(path, flowers())
    (out / "metrics.jsonl").rename(out / "moved")
    assert "does not have the 2 records" in refusal("--out", str(out))
    (out / "moved").rename(out / "metrics.jsonl")
    assert main(["train", str(tmp_path / "config.json"), "--resume", "--out", str(out)]) == 0
