"""A server's folder, as each version of its formats left it, opens whole and goes on working."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from support import STORED
from support.servers import Server, opened

from haltode.cli import main
from haltode.service.store.listing import JobQuery
from haltode.service.store.searches import Searches
from haltode.service.store.sweeps import Sweeps
from haltode.training.config.limits import Limits


@pytest.mark.slow
def test_the_first_schema_opens_whole_and_its_waiting_job_runs(tmp_path):
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.executescript((STORED / "jobs-v1.sql").read_text())
        before = database.execute("SELECT id, state, error, config FROM jobs").fetchall()
        bodies = database.execute("SELECT job_id, body FROM records ORDER BY seq").fetchall()
    (done, *_), (diverged, *_), (waiting, *_) = before
    with Server(tmp_path) as server:
        assert server.follow(waiting)[-1]["state"] == "succeeded"
        for job_id, state, error, config in before[:2]:
            job = server.job(job_id)
            assert (job["state"], job["error"], job["config"]) == (state, error, json.loads(config))
            assert server.follow(job_id) == [json.loads(b) for own, b in bodies if own == job_id]
        *_, evaluation, _ = server.follow(done)
        assert {"seq": evaluation["seq"], **server.job(done)["result"]} == evaluation
        assert server.job(done)["step"] == evaluation["step"]
        assert server.job(diverged)["result"] is None
        best = {"min_accuracy": evaluation["accuracy"], "search": server.job(done)["name"].upper()}
        assert done in [job["id"] for job in server.http.get("/v1/jobs", params=best).json()]


@pytest.mark.slow
def test_the_second_schema_has_its_sweep_upload_and_model_and_its_cancelled_job_resumes(tmp_path):
    # Two jobs with one config: the sweep's succeeded, and the other was cancelled in step 3.
    shutil.copytree(STORED / "service-v2", tmp_path, dirs_exist_ok=True)
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.executescript((tmp_path / "jobs.sql").read_text())
        (done, sweep), (cancelled, _) = database.execute(
            "SELECT id, sweep FROM jobs ORDER BY number"
        )
        bodies = database.execute("SELECT body FROM records WHERE job_id = ? ORDER BY seq", [done])
        records = [json.loads(body) for (body,) in bodies]
    run = tmp_path / "jobs" / done / "attempt-1"
    inputs, predictions = json.loads((tmp_path / "predictions.json").read_text()).values()

    with Server(tmp_path) as server:
        assert server.http.post(f"/v1/jobs/{cancelled}/resume").is_success
        assert server.follow(done) == records
        assert [upload["name"] for upload in server.http.get("/v1/datasets").json()] == [
            "flowers.csv"
        ]
        assert server.job(cancelled)["name"] == server.job(cancelled)["config"]["name"]
        (point,) = server.http.get(f"/v1/sweeps/{sweep}/table").json()
        assert point["values"] == {"optimizer.lr": 0.05}
        assert point["metrics"]["loss"]["mean"] == records[-2]["loss"]
        classes = json.loads((run / "halting.json").read_text())["classes"]
        assert server.http.get(f"/v1/jobs/{done}/halting").json()["classes"] == classes

        *resumed, outcome = server.follow(cancelled)
        assert outcome["state"] == "succeeded"
        losses = [record["loss"] for record in resumed if record["type"] != "state"]
        assert losses == pytest.approx([record["loss"] for record in records[:-1]], rel=1e-4)
        for job_id in (done, cancelled):
            reply = server.http.post(f"/v1/jobs/{job_id}/predict", json={"inputs": inputs}).json()
            for row, expected in zip(reply["predictions"], predictions, strict=True):
                for key, x in expected.items():
                    assert row[key] == (pytest.approx(x, rel=1e-4) if type(x) is float else x)
    assert main(["export", str(run), "--out", str(tmp_path / "metrics.csv")]) == 0
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == len(records)


@pytest.mark.parametrize("dump", ["jobs-v3.sql", "jobs-v4.sql"])
def test_a_later_schema_has_its_cancelled_search_which_can_go_on(tmp_path, dump):
    # Of three trials, one succeeded, one was cancelled, and one was not made yet.
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.executescript((STORED / dump).read_text())
        points = [json.loads(p) for (p,) in database.execute("SELECT point FROM trials")]
    with opened(tmp_path) as store:
        sweeps = Sweeps(store.database)
        (sweep,) = sweeps.newest(9, None)
        assert sweeps.counts([sweep])[sweep.id]["cancelled"] == 2
        sweeps.unpause(sweep, Limits())
        assert Searches(store.database).advance()
        table = sweeps.table(sweep)
        assert store.find(JobQuery(search="seed", sort="result"), 1)[0].state == "succeeded"
    assert [row["values"] for row in table[:2]] == points
    assert [(row["best"], row["jobs"]["queued"]) for row in table] == [(1, 0), (0, 0), (0, 1)]
