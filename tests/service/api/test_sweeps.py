"""Sweeps, through a real server."""

import csv
import io
import json

import numpy as np
import pytest
from support.runs import run
from support.servers import ENDLESS, Server, haltode

from haltode.training.config.documents import read

pytestmark = pytest.mark.slow

BRIEF = ("train.max_steps=2", "data.test_samples=100")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(folder := tmp_path_factory.mktemp("sweeps"), "--limit", "sweep=12") as server:
        server.folder = folder
        yield server


def post(server, key=None, **body):
    body = {"config": read("annuli_1d", BRIEF)} | body
    return server.http.post(
        "/v1/sweeps", json=body, headers={"Idempotency-Key": key} if key else {}
    )


def test_the_table_has_the_mean_and_spread_of_runs_that_were_made_apart(server, tmp_path):
    grid = {"Optimizer.LR": [0.05, 1e30], "name": ['=1+1,"a"']}
    reply = post(server, "once", name="rates", grid=grid, seeds=[3, 4])
    assert (reply.status_code, reply.json()["jobs"]["queued"] > 2) == (202, True)
    sweep_id = reply.json()["id"]
    assert post(server, "once", name="rates", grid=grid, seeds=[3, 4]).json()["id"] == sweep_id
    assert post(server, "once", name="rates", grid=grid, seeds=[3, 5]).status_code == 409

    watched = haltode("watch", sweep_id, "--server", server.url)
    assert watched.returncode == 1
    assert "2 succeeded, 2 failed" in watched.stderr
    good, diverged = server.http.get(f"/v1/sweeps/{sweep_id}/table").json()
    assert good["values"] == {"optimizer.lr": 0.05, "name": '=1+1,"a"'}
    assert (diverged["metrics"], diverged["jobs"]["failed"]) == ({}, 2)
    apart = [
        run(tmp_path / str(seed), "annuli_1d", *BRIEF, "optimizer.lr=0.05", f"train.seed={seed}")
        for seed in (3, 4)
    ]
    losses = [records.evaluations[-1]["loss"] for records in apart]
    expected = [np.mean(losses), np.std(losses, ddof=1), min(losses), max(losses), 2]
    assert list(good["metrics"]["loss"].values()) == pytest.approx(expected, rel=1e-4)
    assert f"{expected[0]:.4g} ± {expected[1]:.2g}" in watched.stdout

    text = haltode("table", sweep_id, "--csv", "--server", server.url).stdout
    first, second = csv.DictReader(io.StringIO(text))
    assert (first["name"], first["succeeded"], second["loss_mean"]) == ('\'=1+1,"a"', "2", "")
    assert float(first["loss_std"]) == good["metrics"]["loss"]["std"]


def test_one_request_cancels_resumes_or_deletes_them_all(server, monkeypatch):
    monkeypatch.setenv("HALTODE_SERVER", server.url)
    flags = ("--set", ENDLESS, "--grid", "model.field_hidden=[4],[8, 8]", "--seeds", "3", "--json")
    sweep = json.loads(haltode("sweep", "annuli_1d", *flags).stdout)
    assert (sweep["grid"], sweep["seeds"]) == ({"model.field_hidden": [[4], [8, 8]]}, [0, 1, 2])
    route, other = (
        f"/v1/sweeps/{sweep['id']}",
        server.submit("annuli_1d", "train.device=cuda", "train.processes=64"),
    )
    jobs = [job["id"] for job in server.http.get("/v1/jobs", params={"sweep": sweep["id"]}).json()]
    server.wait_for_news(jobs[-1])
    assert server.http.delete(route).status_code == 409
    assert server.http.post(f"{route}/cancel").json()["jobs"]["cancelled"] == len(jobs) == 6
    assert [server.follow(job)[-1]["state"] for job in jobs] == ["cancelled"] * 6
    assert server.http.post(f"{route}/resume").json()["jobs"]["cancelled"] == 0
    assert "is cancelled" in haltode("cancel", sweep["id"]).stdout

    assert haltode("delete", sweep["id"]).returncode == 0
    for gone in (route, *(f"/v1/jobs/{job}" for job in jobs)):
        assert server.http.get(gone).status_code == 404
    assert not (server.folder / "jobs" / jobs[-1]).exists()
    assert "a CUDA worker with 64 GPUs, and none" in server.job(other)["waiting_for"]
    assert "waiting for a CUDA worker" in haltode("jobs", "--state", "queued").stdout


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"grid": {"optimizer.lr": [0.1, -1]}}, "grid.optimizer.lr", "-1"),
        ({"grid": {"optimizer.lrr": [0.1]}}, "grid.optimizer.lrr", "Did you mean 'lr'"),
        ({"grid": {"optimizer": {"lr": [0.1]}}}, "grid.optimizer", "dotted key a list"),
        ({"grid": {"optimizer.lr": []}}, "grid.optimizer.lr", "a list of values"),
        ({"grid": {"optimizer.lr": [0.1, "0.10"]}}, "grid", "repeats"),
        ({"grid": {"train.seed": [1, 2]}}, "grid.train.seed", "`seeds`"),
        ({"grid": {"data.name": ["annuli", "file"]}}, "config.data.path", "data.name = 'file'"),
        ({"grid": {"data": [{"path": "/etc/hostname"}]}}, "grid.data", "--allow-path"),
        (
            {"grid": {"train.epochs": [1, 2]}, "seeds": 7},
            "grid",
            "14 jobs, and this server allows 12",
        ),
        ({"seeds": [1, 1]}, "seeds", "twice"),
        ({"seeds": 0}, "seeds", "how many"),
        ({"seed": 2}, "seed", "Did you mean 'seeds'"),
        ({"config": "annuli_1d"}, "config", "dictionary"),
    ],
)
def test_a_bad_sweep_names_its_field_and_queues_nothing(server, body, field, words):
    before = len(server.http.get("/v1/jobs").json())
    reply = post(server, **body)
    assert reply.status_code == 422
    assert reply.json()["detail"][0]["field"] == field
    assert words in reply.json()["detail"][0]["msg"]
    assert len(server.http.get("/v1/jobs").json()) == before
