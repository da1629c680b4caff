"""An accepted job outlives the processes that run it."""

import json
import sqlite3
import subprocess
from contextlib import closing

import pytest
import safetensors.torch
import torch
from servers import ENDLESS, HALTODE, Server, haltode, have_ended, wait_for

from haltode.errors import ServiceError
from haltode.service.store import MOST_CRASHES, Store

JOB = ("annuli_2d", "train.epochs=25")


def comparable(records):
    return [{k: v for k, v in record.items() if k != "samples_per_second"} for record in records]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The records and weights of the job under `haltode train`."""
    out = tmp_path_factory.mktemp("undisturbed")
    lines = haltode("train", JOB[0], "--set", JOB[1], "--out", out, "--json").stdout.splitlines()
    return comparable(map(json.loads, lines)), safetensors.torch.load_file(
        out / "model.safetensors"
    )


def assert_undisturbed(server, job_id, records, undisturbed):
    assert comparable(records) == undisturbed[0]
    assert server.job(job_id)["attempt"] > 1
    weights = safetensors.torch.load(server.http.get(f"/v1/jobs/{job_id}/model").content)
    assert all(torch.equal(weights[name], want) for name, want in undisturbed[1].items())


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_a_job_and_its_watcher_survive_a_server_restart(tmp_path, undisturbed, how):
    with Server(tmp_path) as server:
        job_id = server.submit(*JOB)
        command = [*HALTODE, "watch", job_id, "--json", "--server", server.url]
        watcher = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        first = watcher.stdout.readline()
        children = server.children()
        getattr(server.process, how)()
        assert len(children) == 2
        wait_for(lambda: have_ended(children))

    with Server(tmp_path, port=server.port) as server, watcher:
        records = [json.loads(line) for line in [first, *watcher.stdout]]
        assert watcher.wait() == 0
        assert_undisturbed(server, job_id, records, undisturbed)


def test_a_job_survives_its_worker_being_killed(tmp_path, undisturbed):
    with Server(tmp_path) as server:
        job_id = server.submit(*JOB)
        wait_for(lambda: server.job(job_id)["last_seq"])
        (worker,), training = server.children("worker"), server.children("attempt")
        worker.kill()
        wait_for(lambda: have_ended(training))
        assert_undisturbed(server, job_id, server.follow(job_id), undisturbed)


def test_a_job_that_keeps_crashing_fails_and_the_next_one_runs(tmp_path):
    with Server(tmp_path) as server:
        doomed = server.submit("annuli_2d", ENDLESS)
        for _ in range(MOST_CRASHES):
            (training,) = wait_for(lambda: server.children("attempt"))
            training.kill()
            wait_for(lambda: have_ended([training]))  # noqa: B023
        assert "after 3 crashes" in server.follow(doomed)[-1]["error"]
        following = server.submit("annuli_2d", "train.max_steps=1")
        assert server.follow(following)[-1]["state"] == "succeeded"


def test_jobs_accepted_without_a_worker_or_a_queue_run_later_once_each(tmp_path):
    with Server(tmp_path, "--workers", "0") as server:
        ids = [server.submit("annuli_1d", "train.max_steps=2") for _ in range(3)]
    (tmp_path / "queue.sqlite").unlink()
    with Server(tmp_path, "--workers", "2") as server:
        for job_id in ids:
            assert [r["type"] for r in server.follow(job_id)] == ["step", "step", "eval", "state"]
            assert server.job(job_id)["attempt"] == 1


def test_a_superseded_attempt_can_write_nothing(tmp_path):
    with closing(Store(tmp_path)) as store:
        job_id = store.create({}).id
        old = store.claim(job_id, 1)
        assert store.claim(job_id, 1) is None
        assert store.report(old, 0, [{"n": 1}, {"n": 2}])
        store.requeue(old)
        new = store.claim(job_id, 2)

        assert not store.report(old, 2, [{"n": "stale"}])
        store.finish(old, "failed", "stale")
        store.requeue(old)
        assert store.report(new, 0, [{"n": 1}])
        assert store.report(new, 1, [{"n": 2}, {"n": 3}])
        assert store.get(job_id).state == "running"
        records = [json.loads(body) for body in store.records(job_id, 0, 10)]
        assert records == [{"seq": n, "n": n} for n in (1, 2, 3)]


def test_a_database_from_the_future_or_from_elsewhere_is_left_alone(tmp_path):
    Store(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database, database:
        assert database.execute("SELECT * FROM alembic_version").fetchall() == [("1",)]
        database.execute("UPDATE alembic_version SET version_num = '99'")
    with pytest.raises(ServiceError, match="newer haltode"):
        Store(tmp_path)

    other = tmp_path / "other" / "jobs.sqlite"
    other.parent.mkdir()
    other.write_text("notes " * 100)
    with pytest.raises(ServiceError, match="not a database"):
        Store(other.parent)
    assert other.read_text() == "notes " * 100
