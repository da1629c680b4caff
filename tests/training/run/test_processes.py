"""Data-parallel training: several processes give what one gives at the same global batch."""

import os
import signal
import subprocess
from contextlib import closing

import psutil
import pytest
from support import FAULTS
from support.runs import SMALL, configure, failure, run, weights
from support.servers import ENDLESS, HALTODE, Server, have_ended, wait_for
from torch.testing import assert_close

from haltode.training.run.outcome import run_to_the_end

TWO = "train.processes=2"
# The last batch has 3 rows, so one process has no share of it.
UNEVEN = ("data.train_samples=67", "data.test_samples=1500", "train.batch_size=16")
UNEVEN += ("train.drop_last=false", "train.epochs=2", "optimizer.clip_norm=0.5")


def other_ranks_of(process):
    return [
        c for c in process.children(recursive=True) if "haltode.training.run.ranks" in c.cmdline()
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        ("annuli_2d", *UNEVEN),
        ("ait_mnist", *SMALL, "train.max_steps=4", "optimizer.name=sgd", "optimizer.lr=0.1"),
        ("twist", *UNEVEN, "loss.work_weight=0.1", "solver.rtol=1e-6", "solver.atol=1e-6"),
        ("oscillator", "train.epochs=3", "train.batch_size=10", "train.accumulate=2"),
    ],
    ids=lambda job: job[0],
)
def test_two_processes_match_one(tmp_path, job):
    one, two = run(tmp_path / "one", *job), run(tmp_path / "two", *job, TWO)
    for alone, shared in zip(
        [*one.steps, *one.evaluations], [*two.steps, *two.evaluations], strict=True
    ):
        for key in ("loss", "halt_time_mean", "gradient_norm", "accuracy", "rmse", "samples"):
            assert shared.get(key, 0) == pytest.approx(alone.get(key, 0), rel=1e-3)
        for key, levels in alone.get("by_difficulty", {}).items():
            assert shared["by_difficulty"][key] == pytest.approx(levels, rel=0.02)
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=1e-4, atol=1e-5)
    assert other_ranks_of(psutil.Process()) == []


@pytest.mark.needs_cuda(devices=2)
def test_two_cuda_processes_match_one(tmp_path):
    job = ("annuli_2d", *UNEVEN, "train.device=cuda")
    run(tmp_path / "one", *job), run(tmp_path / "two", *job, TWO)
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=1e-3, atol=1e-4)


def test_an_error_in_another_rank_fails_the_run_with_its_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("HALTODE_PLUGINS", str(FAULTS))
    job = ("annuli_2d", TWO, "train.batch_size=15", "loss.task=unlucky", "loss.options.rows=7")
    assert "step 1. ValueError('not 7 rows')" in failure(tmp_path, *job)


@pytest.mark.slow
def test_a_job_that_loses_a_rank_goes_on_to_the_same_weights(tmp_path):
    job = ("annuli_2d", TWO, "train.epochs=6", "data.test_samples=50")
    run(tmp_path, *job)
    with Server(tmp_path) as server:
        server.wait_for_news(job_id := server.submit(*job))
        (other,) = other_ranks_of(psutil.Process(server.process.pid))
        assert {c.laddr.ip for c in other.net_connections()} <= {"127.0.0.1", "::1"}
        other.kill()
        assert server.follow(job_id)[-1]["state"] == "succeeded"
        assert server.job(job_id)["attempt"] == 2
        assert_close(server.weights(job_id), weights(tmp_path), rtol=0, atol=0)


@pytest.mark.slow
def test_ctrl_c_saves_the_step_in_hand_and_leaves_no_process(tmp_path):
    changes = (TWO, ENDLESS, "train.save_every=100000", "train.eval_every=100000")
    command = [*HALTODE, "train", "annuli_2d", "--json", "--out", tmp_path]
    command += [f"--set={change}" for change in changes]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with psutil.Popen(command, text=True, start_new_session=True, **pipes) as training:
        lines = [training.stdout.readline() for _ in range(5)]
        others = other_ranks_of(training)
        os.killpg(training.pid, signal.SIGINT)  # As a terminal does.
        lines += training.stdout
        said = training.stderr.read()
    assert (training.returncode, "Traceback" in said) == (130, False)
    assert f"--out {tmp_path} --resume" in said
    wait_for(lambda: have_ended(others))
    config = configure("annuli_2d", *changes)
    with closing(run_to_the_end(config, tmp_path, tmp_path)) as records:
        repeated = [next(records)["samples_per_second"] for _ in lines]
        assert next(records)["step"] == len(lines) + 1
    assert all(repr(speed) in line for speed, line in zip(repeated, lines, strict=True))
