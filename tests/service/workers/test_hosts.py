"""Several servers and workers on one Postgres, some of which die, freeze or lose it."""

import json
import queue
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from datetime import timedelta

import psycopg
import pytest
from support.postgres import Postgres, find_postgres
from support.runs import configure, run, weights
from support.servers import (
    ENDLESS,
    Server,
    Workers,
    have_ended,
    opened,
    require,
    stand_in,
    wait_for,
)
from torch.testing import assert_close

from haltode import children
from haltode.errors import ServiceError
from haltode.service.store.jobs import new_job
from haltode.service.store.workers import WorkerRegistry
from haltode.service.workers import dispatch, slots
from haltode.service.workers.supervision import TrainingProcess
from haltode.training.config.limits import Limits

JOB = ("annuli_2d", "train.epochs=36", "data.test_samples=50", "train.eval_every=9")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    records = run(folder := tmp_path_factory.mktemp("whole"), *JOB)
    return [step["loss"] for step in records.steps], weights(folder)


def assert_undisturbed(server, job_id, records, undisturbed):
    assert [r["loss"] for r in records if r["type"] == "step"] == undisturbed[0]
    assert_close(server.weights(job_id), undisturbed[1], rtol=0, atol=0)


@pytest.mark.slow
def test_a_host_that_only_looked_dead_cannot_touch_its_successors_work(
    tmp_path, postgres, undisturbed
):
    url = postgres.create()
    with ExitStack() as stack:
        starts = [
            lambda: Server(tmp_path, "--workers", "0", url=url),
            lambda: Server(tmp_path, "--workers", "0", url=url),
            lambda: Workers(tmp_path, url=url),
        ]
        with ThreadPoolExecutor() as pool:  # All at once, on the empty database.
            first, second, sleeper = map(stack.enter_context, pool.map(lambda f: f(), starts))
        first.wait_for_news(job_id := first.submit(*JOB))
        frozen, (training,) = sleeper.children(), sleeper.children("attempt")
        for process in (sleeper.process, *frozen):
            process.send_signal(signal.SIGSTOP)

        def thaw():
            for process in (sleeper.process, *frozen):
                if process is sleeper.process or process.is_running():
                    process.send_signal(signal.SIGCONT)

        stack.callback(thaw)
        first.process.kill()
        worker = second.job(job_id)["worker"]
        stack.enter_context(Workers(tmp_path, url=url))
        second.wait_for_news(job_id)
        wait_for(lambda: second.job(job_id)["worker"] != worker)
        second.wait_for_news(job_id)
        thaw()
        wait_for(lambda: have_ended([training]))
        assert_undisturbed(second, job_id, second.follow(job_id), undisturbed)
        assert second.job(job_id)["attempt"] == 2
        wait_for(lambda: len(second.http.get("/v1/workers").json()) == 2)  # It is back at work.


@pytest.mark.slow
def test_a_host_that_freezes_within_a_statement_loses_its_locks(tmp_path, postgres):
    # As in the middle of a report, whose records go in a pipeline. Postgres calls that active.
    url, lock = postgres.create(), "UPDATE jobs SET step = 7 WHERE id = %s RETURNING id"
    with (
        opened(tmp_path, url) as store,
        Server(tmp_path, "--workers", "0", url=url) as server,
        closing(store.database.engine.raw_connection()) as ours,
        psycopg.connect(url) as operator,
    ):
        held, other, frozen = stand_in(store).id, stand_in(store).id, ours.driver_connection
        ours.detach()
        with operator.pipeline():
            operator.execute(lock, [other]).fetchall()
            with suppress(psycopg.OperationalError), frozen.pipeline():
                frozen.execute(lock, [held]).fetchall()
                job = server.http.post(f"/v1/jobs/{held}/cancel").json()
        operator.commit()
        assert (job["state"], job["step"], frozen.broken) == ("cancelled", 0, True)
        assert server.job(other)["step"] == 7  # A session that is not haltode's is left alone.


@pytest.mark.slow
def test_a_crash_of_the_database_costs_neither_a_job_its_attempt_nor_a_client_its_stream(
    tmp_path, undisturbed
):
    require(find_postgres(), "Postgres")
    with Postgres() as postgres, Server(tmp_path, url=(url := postgres.create())) as server:
        with server.socket(job_id := server.submit(*JOB), max_queue=None) as socket:
            records = [json.loads(socket.recv())]
            postgres.stop()
            for route in ("/healthz", f"/v1/jobs/{job_id}"):
                assert server.http.get(route).status_code == 503
            assert "haltode_database_up 0.0" in server.http.get("/metrics").text
            # Until the worker has been unheard for longer than a dead one would be allowed.
            wait_for(lambda: server.log().count("Cannot write to the database") >= 2)
            postgres.start()
            records += map(json.loads, socket)
        assert [record["seq"] for record in records] == list(range(1, len(records) + 1))
        assert_undisturbed(server, job_id, records, undisturbed)
        with opened(tmp_path, url) as store:
            assert (store.get(job_id).attempt, store.get(job_id).crashes) == (1, 0)
        assert server.follow(server.submit("annuli_1d", "train.max_steps=1"))[-1]["seq"] == 3
        assert postgres.password not in server.log()
        assert all("event" in json.loads(line) for line in server.log().splitlines())


@pytest.mark.slow
def test_training_stands_still_without_a_lease(tmp_path):
    (tmp_path / "config.json").write_text(configure("annuli_1d", ENDLESS).model_dump_json())
    with closing(TrainingProcess()) as trainer:
        children.send(
            trainer.process, [[str(tmp_path), None, None, None], {}, "cpu", None, None, 0]
        )
        assert trainer.records.get(timeout=90)["step"] == 1
        with pytest.raises(queue.Empty):
            trainer.records.get(timeout=1)
        children.send(trainer.process, time.monotonic() + 90)
        assert trainer.records.get(timeout=90)["step"] == 2


def test_the_queue_keeps_nothing_of_jobs_that_are_over(tmp_path, database_url, monkeypatch):
    monkeypatch.setattr(dispatch, "_KEPT", timedelta(seconds=-5))
    with opened(tmp_path, database_url) as store, closing(dispatch.Dispatcher(store)) as dispatcher:
        WorkerRegistry(store.database).heartbeat("idle", 0)
        ids = [store.create(new_job(configure("annuli_1d"), Limits())).id for _ in range(5)]
        dispatcher.reconcile()
        store.cancel(id=ids[0])
        dispatcher.tidy()
        dispatcher.reconcile()
        assert {w.workflow_id.partition(":")[0] for w in dispatcher._workflows()} == set(ids[1:4])


def test_each_worker_gets_its_own_gpus_or_a_share_of_the_threads(monkeypatch):
    monkeypatch.setattr(slots, "visible_gpus", lambda: dict.fromkeys(["2", "5", "7"]))
    monkeypatch.setattr(slots, "cpu_count", lambda: 12)
    monkeypatch.setattr(slots.os, "cpu_count", lambda: 12)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def plan(*arguments):
        return [(slot.gpus, *slot.environment.values()) for slot in slots.plan(*arguments)]

    assert plan(None) == [(1, "2", "4"), (1, "5", "4"), (1, "7", "4")]
    assert plan(2, "auto", 2) == [(2, "2,5", "6"), (0, "", "6")]
    assert plan(None, "cpu") == [(0, "")]
    assert plan(0, "cuda") == []
    with pytest.raises(ServiceError, match="takes 4 GPUs, and torch can use 3"):
        plan(4, "cuda")


def test_a_lone_worker_keeps_to_its_containers_quota(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(slots.os, "cpu_count", lambda: 64)
    monkeypatch.setattr(slots, "cpu_count", lambda: 3)
    assert slots.plan(1, "cpu")[0].environment["OMP_NUM_THREADS"] == "3"
