"""An accepted job outlives the processes that run it."""

import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import ExitStack, closing, suppress

import pytest
from support.runs import configure, weights
from support.servers import ENDLESS, HALTODE, Server, haltode, have_ended, opened, wait_for
from torch.testing import assert_close

from haltode.training.run.checkpoints import read_last

pytestmark = pytest.mark.slow

JOB = ("annuli_2d", "train.epochs=20", "data.test_samples=50")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The job's lines and its weights, from `haltode train`."""
    folder = tmp_path_factory.mktemp("whole")
    overrides = [f"--set={override}" for override in JOB[1:]]
    lines = haltode("train", JOB[0], *overrides, "--out", folder, "--json").stdout.splitlines()
    return lines, weights(folder)


def losses(records):
    return [record["loss"] for record in records if record["type"] == "step"]


def assert_undisturbed(server, job_id, undisturbed):
    lines, expected = undisturbed
    assert losses(server.follow(job_id)) == losses(map(json.loads, lines))
    assert_close(server.weights(job_id), expected, rtol=0, atol=0)


def comparable(lines):
    records = map(json.loads, lines)
    return [{k: v for k, v in record.items() if k != "samples_per_second"} for record in records]


def catch_at_new_work(server, job_id):
    """Pause the training process once it has added to the stream, so that it cannot finish."""
    server.wait_for_news(job_id)
    (training,) = server.children("attempt")
    training.suspend()
    return training


def test_a_job_and_its_watcher_survive_a_stopped_server_a_killed_one_and_a_killed_worker(
    tmp_path, undisturbed
):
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
            wait_for(lambda: have_ended([worker, training]))
            lines = [first, *watcher.stdout]
            assert watcher.wait() == 0
            assert server.job(job_id)["attempt"] >= 4
            assert_undisturbed(server, job_id, undisturbed)

    assert comparable(lines) == comparable(undisturbed[0])
    assert len(list(tmp_path.glob("jobs/*/attempt-*"))) == 1


def test_a_cancelled_job_resumes_to_the_same_weights(tmp_path, undisturbed):
    with Server(tmp_path) as server:
        catch_at_new_work(server, job_id := server.submit(*JOB))
        assert server.http.post(f"/v1/jobs/{job_id}/cancel").json()["state"] == "cancelled"
        assert haltode("resume", job_id, "--server", server.url).returncode == 0
        states = [record["state"] for record in server.follow(job_id) if "state" in record]
        assert states == ["cancelled", "succeeded"]
        assert server.http.post(f"/v1/jobs/{job_id}/resume").status_code == 409
        assert_undisturbed(server, job_id, undisturbed)


def test_jobs_accepted_without_a_worker_or_a_queue_run_later_once_each(tmp_path):
    with Server(tmp_path, "--workers", "0") as server:
        ids = [server.submit("annuli_1d", "train.max_steps=2") for _ in range(2)]
    (tmp_path / "queue.sqlite").unlink()
    with Server(tmp_path, "--workers", "2") as server:
        for job_id in ids:
            assert [r["type"] for r in server.follow(job_id)] == ["step", "step", "eval", "state"]
            assert server.job(job_id)["attempt"] == 1


def test_sigterm_to_a_training_process_or_its_server_saves_the_step_and_is_no_crash(tmp_path):
    job = ("annuli_2d", ENDLESS, "train.eval_every=100000", "train.save_every=100000")

    def saved_step(attempt):
        folder = store.folders.of(store.get(job_id), attempt)
        return read_last(folder, configure(*job)).progress.step

    with opened(tmp_path) as store:
        with Server(tmp_path) as server:
            server.wait_for_news(job_id := server.submit(*job))
            step, (training,) = server.job(job_id)["step"], server.children("attempt")
            training.terminate()
            wait_for(lambda: server.job(job_id)["attempt"] == 2)
            assert saved_step(1) >= step
            server.wait_for_news(job_id)
            step = server.job(job_id)["step"]
        assert saved_step(2) >= step
        assert store.get(job_id).crashes == 0


def test_a_full_disk_fails_a_job_with_the_cause_and_loses_nothing(tmp_path, undisturbed):
    mount = ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", disk := tmp_path / "disk"]
    disk.mkdir()
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    with ExitStack() as stack:
        stack.callback(subprocess.run, ["umount", "-l", disk])
        server = stack.enter_context(Server(disk))
        training = catch_at_new_work(server, job_id := server.submit(*JOB))
        with (disk / "filler").open("wb", buffering=0) as filler, suppress(OSError):
            while filler.write(bytes(4096)):
                pass
        training.resume()
        refused = server.http.post("/v1/datasets", content=bytes(1 << 20))
        assert (refused.status_code, "disk is full" in refused.text) == (507, True)
        config, accepted = configure("annuli_1d", "train.max_steps=1").model_dump(), [job_id]
        while (reply := server.http.post("/v1/jobs", json=config)).status_code == 202:
            accepted.append(reply.json()["id"])  # There was still room in the database's own log.
            server.http.post(f"/v1/jobs/{accepted[-1]}/cancel")
        assert reply.status_code == 507
        wait_for(lambda: have_ended([training]))

        (disk / "filler").unlink()
        assert "The disk is full" in server.follow(job_id)[-1]["error"]
        assert [job["id"] for job in server.http.get("/v1/jobs?limit=1000").json()] == accepted[
            ::-1
        ]
        server.http.post(f"/v1/jobs/{job_id}/resume")
        assert_undisturbed(server, job_id, undisturbed)
        with closing(sqlite3.connect(disk / "jobs.sqlite")) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_job_that_passes_the_limit_on_memory_fails_and_says_so(tmp_path):
    with Server(tmp_path, "--limit", "memory=50,000,000") as server:
        config = configure("annuli_2d", ENDLESS).model_dump()
        sweep = server.http.post("/v1/sweeps", json={"config": config}).json()["id"]
        (job,) = server.http.get("/v1/jobs").json()
        assert "may have 50,000,000. Lower" in server.follow(job["id"])[-1]["error"]
        server.http.delete(f"/v1/jobs/{job['id']}")
        assert server.http.get(f"/v1/sweeps/{sweep}").json()["state"] == "cancelled"


def test_a_token_that_no_client_could_send_is_refused(tmp_path):
    environment = os.environ | {"HALTODE_TOKEN": "sésame"}
    result = haltode("serve", "--port", 0, "--data-dir", tmp_path, env=environment)
    assert (result.returncode, "one line of ASCII" in result.stderr) == (1, True)
