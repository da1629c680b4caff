"""Limits, secrets, slow clients, and what an operator sees."""

import json
import os
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import FAULTS
from support.runs import configure, run, weights
from support.servers import Server, opened, report, stand_in, wait_for
from torch.testing import assert_close

from haltode.service.store.jobs import new_job
from haltode.training.config.documents import shipped
from haltode.training.config.limits import Limits
from haltode.training.config.schema import Config

pytestmark = pytest.mark.slow

TOKEN = "open-sesame"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("safety")


@pytest.fixture(scope="module")
def server(folder):
    flags = ("--plugin", FAULTS, "--log-level", "debug")
    with Server(folder, *flags, env=os.environ | {"HALTODE_TOKEN": TOKEN}) as server:
        server.http.headers.update(BEARER)
        yield server


def error_of(server, **sections):
    config = {"data": {"name": "annuli"}} | sections
    job_id = server.http.post("/v1/jobs", json=config).json()["id"]
    return wait_for(lambda: server.job(job_id)["error"])


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def doubling(template):
    lines = (f"    a{n}: &a{n} {template.format(f'*a{n - 1}')}" for n in range(1, 17))
    return "data:\n  name: annuli\n  options:\n    a0: &a0 {a: 1, b: 2}\n" + "\n".join(lines)


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ("model: {field_hidden: [16384, 16384]}", "model", "--limit parameters=N"),
        ("train: {batch_size: 262145}", "train.batch_size", "train.accumulate"),
        ("train: {epochs: 100000001}", "train.epochs", "--limit steps=N"),
        ("name: " + "[" * 33 + "]" * 33, "", "nested more than 32"),
        ("name: &a [*a]", "", "inside what it stands for"),
        ("a: &a x\nb: [" + "*a," * 33 + "]", "", "32 aliases"),
        ("a: &a " + "x" * 100_000 + "\nb: [" + "*a," * 20 + "]", "", "aliases written out"),
        (doubling("[{0}, {0}]"), None, "aliases written out"),
        (doubling("{{<<: [{0}, {0}]}}"), None, "aliases written out"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_too_much_is_refused_with_the_limit(server, body, field, words):
    body = body if field is None else f"data: {{name: annuli}}\n{body}"
    (problem,) = server.http.post("/v1/jobs", content=body).json()["detail"]
    assert (problem["field"], words in problem["msg"]) == (field or "", True), problem


def test_the_limits_are_above_every_shipped_config():
    assert [name for name in shipped() if Limits().problems(configure(name))] == []


def test_what_only_the_data_reveals_is_refused_as_the_job_starts(server):
    wide = {"dim": 16384, "field_hidden": [16384]}
    assert "--limit parameters=N" in error_of(server, model=wide)


def test_a_job_that_never_finishes_a_step_fails_and_frees_its_worker(server, folder):
    given = {"data": {"name": "annuli"}, "loss": {"task": "hanging"}}
    with opened(folder) as store:
        job = store.create(new_job(Config.check(given, here=False), Limits(step_seconds=1)))
    assert "--limit step_seconds=N" in wait_for(lambda: server.job(job.id)["error"])
    assert server.job(job.id)["attempt"] == 1
    # Only a worker can find this fault.
    assert "--limit steps=N" in error_of(server, train={"epochs": 10**8})


def test_a_failed_fine_tune_is_submitted_again_after_its_source_was_deleted(server, folder):
    with opened(folder) as store:
        source = stand_in(store)
        run(store.folders.of(source), "annuli_2d", "train.max_steps=1", "train.seed=7")
        kept = weights(store.folders.of(source))
        store.finish(source, "succeeded")
        start = f"train.init_from=job:{source.id}"
        first = server.submit("annuli_2d", start, "train.device=cuda", "train.processes=64")
        store.finish(store.claim(first, 1, "stand-in"), "failed", "It diverged.")
    assert server.http.delete(f"/v1/jobs/{source.id}").status_code == 204
    again = server.submit("annuli_2d", start, "train.max_steps=1", "optimizer.lr=1e-12")
    wait_for(lambda: server.job(again)["finished_at"])
    assert_close(server.weights(again), kept)


def test_a_job_that_runs_out_of_memory_says_so(server):
    assert "out of memory. Lower train.batch_size" in error_of(server, loss={"task": "greedy"})


def test_the_log_is_json_that_names_the_job_and_never_has_the_token(server):
    assert "a null \\0 and half a pair \\ud800" in error_of(server, loss={"task": "telling"})
    server.http.get(f"/v1/jobs?token={TOKEN}", headers={"Authorization": f"Bearer {TOKEN}x"})
    job = server.http.get("/v1/jobs?limit=1").json()[0]["id"]
    with server.socket(job, f"0&token={TOKEN}", additional_headers=BEARER) as stream:
        assert json.loads(stream.recv())["state"] == "failed"
    wait_for(lambda: any(job in line and "Job ended" in line for line in server.log().splitlines()))
    lines = list(map(json.loads, server.log().splitlines()))
    assert all({"timestamp", "level", "event"} <= set(line) for line in lines)
    assert "HALTODE_CACHE" in "".join(
        line.get("text", "") for line in lines if line.get("job") == job
    )
    assert any(line.get("status") == 401 for line in lines)
    assert TOKEN not in server.log()


def test_prometheus_counts_jobs_workers_and_requests_by_route(server):
    assert server.http.get("/metrics", headers={"Authorization": ""}).status_code == 401
    before = scrape(server)
    job_id = server.submit("annuli_1d", "train.device=cuda", "train.processes=64")
    server.job(job_id)
    after = scrape(server)
    for key in (
        ("haltode_jobs", "queued"),
        ("haltode_http_request_seconds_count", "POST", "/v1/jobs", "202"),
        ("haltode_http_request_seconds_count", "GET", "/v1/jobs/{job_id}", "200"),
    ):
        assert after[key] == before.get(key, 0) + 1
    assert 0 < after["haltode_oldest_queued_seconds",] < 60
    wait_for(lambda: sum(scrape(server)["haltode_workers", d] for d in ("cpu", "cuda")) >= 1)


def test_a_client_that_stops_reading_holds_up_nobody_and_misses_nothing(server, folder):
    count, padding = 20_000, "x" * 4000  # 80 MB, which no socket's buffer holds.
    with opened(folder) as store:
        job = stand_in(store)
        narrow = socket.create_connection(("127.0.0.1", server.port))
        options = {"additional_headers": BEARER, "max_queue": 1}
        with server.socket(job.id, sock=narrow, **options) as slow:
            memory = scrape(server)["process_resident_memory_bytes",]
            for done in range(0, count, 1000):
                records = [{"type": "step", "step": done + n, "x": padding} for n in range(1000)]
                report(store, job, done, records)
            store.finish(job, "succeeded")
            with server.socket(job.id, additional_headers=BEARER) as quick:
                assert sum(1 for _ in quick) == count + 1
            now = scrape(server)
            assert now["haltode_stream_clients",] == 1
            assert now["process_resident_memory_bytes",] - memory < count * len(padding) / 2
            assert [json.loads(message)["seq"] for message in slow] == list(range(1, count + 2))
    wait_for(lambda: scrape(server)["haltode_stream_clients",] == 0)
