"""An accepted job outlives the processes that run it."""

import json
import sqlite3
import subprocess
from contextlib import ExitStack, closing

import pytest
import safetensors.torch
from runs import configure, run, weights
from servers import HALTODE, Server, haltode, have_ended, wait_for
from torch.testing import assert_close

from haltode.errors import ServiceError
from haltode.service.dispatch import SILENCE_SECONDS
from haltode.service.store import Store
from haltode.training.checkpoints import read_last

JOB = ("annuli_2d", "train.epochs=18", "data.test_samples=50")


def comparable(lines):
    records = map(json.loads, lines)
    return [{k: v for k, v in record.items() if k != "samples_per_second"} for record in records]


def catch_at_new_work(server, job_id):
    """Pause the training process once it has added to the stream, so that it cannot finish."""
    before = server.job(job_id)["last_seq"]
    wait_for(lambda: server.job(job_id)["last_seq"] > before)
    (training,) = server.children("attempt")
    training.suspend()
    return training


def test_a_job_and_its_watcher_survive_a_stopped_server_a_killed_one_and_a_killed_worker(tmp_path):
    overrides = [word for override in JOB[1:] for word in ("--set", override)]
    undisturbed = haltode("train", JOB[0], *overrides, "--out", tmp_path, "--json").stdout

    def interrupt(server, how):
        children = server.children()
        assert len(children) == 2
        how()
        wait_for(lambda: have_ended(children))

    with ExitStack() as stack:
        with Server(tmp_path) as server:
            job_id = server.submit(*JOB)
            catch_at_new_work(server, job_id)
            command = [*HALTODE, "watch", job_id, "--json", "--server", server.url]
            watcher = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(watcher.kill)
            first = watcher.stdout.readline()
            interrupt(server, server.process.terminate)

        with Server(tmp_path, port=server.port) as server:
            catch_at_new_work(server, job_id)
            interrupt(server, server.process.kill)

        with Server(tmp_path, port=server.port) as server:
            training, (worker,) = catch_at_new_work(server, job_id), server.children("worker")
            worker.kill()
            training.resume()
            wait_for(lambda: have_ended([worker, training]))
            with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database, database:
                database.execute(  # As if the silence had lasted long enough already.
                    "UPDATE jobs SET heartbeat_at = heartbeat_at - ?", [SILENCE_SECONDS]
                )
            lines = [first, *watcher.stdout]
            assert watcher.wait() == 0
            assert server.job(job_id)["attempt"] >= 4
            got = safetensors.torch.load(server.http.get(f"/v1/jobs/{job_id}/model").content)

    assert comparable(lines) == comparable(undisturbed.splitlines())
    assert_close(got, weights(tmp_path), rtol=0, atol=0)


def test_a_cancelled_job_resumes_and_a_stopped_server_saves_its_step(tmp_path):
    job = ("annuli_2d", "train.epochs=40", "train.eval_every=40", "train.save_every=10000")
    undisturbed = run(tmp_path / "whole", *job)
    with Server(tmp_path) as server:
        job_id = server.submit(*job)
        stored = wait_for(lambda: server.job(job_id)["last_seq"])
    with closing(Store(tmp_path)) as store:
        folder = store.folder_with(store.get(job_id), "last")
    assert stored <= read_last(folder, configure(*job)).progress.step < 440

    with Server(tmp_path) as server:
        catch_at_new_work(server, job_id)
        assert server.http.post(f"/v1/jobs/{job_id}/cancel").json()["state"] == "cancelled"
        assert haltode("resume", job_id, "--server", server.url).returncode == 0
        records = server.follow(job_id)
        assert server.http.post(f"/v1/jobs/{job_id}/resume").status_code == 409
        got = safetensors.torch.load(server.http.get(f"/v1/jobs/{job_id}/model").content)
    assert [r["state"] for r in records if r["type"] == "state"] == ["cancelled", "succeeded"]
    losses = [r["loss"] for r in records if r["type"] == "step"]
    assert losses == [step["loss"] for step in undisturbed.steps]
    assert_close(got, weights(tmp_path / "whole"), rtol=0, atol=0)


def test_jobs_accepted_without_a_worker_or_a_queue_run_later_once_each(tmp_path):
    with Server(tmp_path, "--workers", "0") as server:
        ids = [server.submit("annuli_1d", "train.max_steps=2") for _ in range(2)]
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
