"""What a release's server stored is today's to list, stream, plot, predict with and resume."""

import csv
import io
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import STORED
from support.releases import restore, warned_job
from support.servers import Server, opened

import haltode
from haltode.cli import main
from haltode.service.store.migrations.versions import v5_named_warnings
from haltode.training.artifacts.history import read_history

pytestmark = pytest.mark.slow

FOLDERS = sorted(answers.parent.name for answers in STORED.glob("*/answers.json"))
ON_POSTGRES = [name for name in FOLDERS if name.startswith("postgres")]
ON_SQLITE = [name for name in FOLDERS if name not in ON_POSTGRES]
LATE = "100% of the samples ran to t_max = 1.5 without halting"
FIGURES = {
    "warned": {"curves", "halting-over-training", "halting-by-class"},
    "classification": {"confusion-matrix"},
    "regression": {"predicted-against-true"},
    "trajectory": {"forecasts"},
}

# For tests of a run's files alone. A release wrote the same ones beside either database.
of_files = pytest.mark.parametrize("server", ON_SQLITE, indirect=True, scope="module")


@pytest.fixture(scope="module", params=ON_SQLITE + ON_POSTGRES)
def server(request, tmp_path_factory):
    on_postgres = request.param in ON_POSTGRES
    url = request.getfixturevalue("postgres").create() if on_postgres else None
    folder = tmp_path_factory.mktemp("server")
    answers = restore(request.param, folder, url)
    with Server(folder, url=url) as server:
        server.stored, server.answers = STORED / request.param, answers
        server.client = haltode.Client(server.url)
        server.listed = server.client.jobs()  # Before any test resumes one.
        yield server


def run_folder(root, job_id):
    return root / "jobs" / job_id / "attempt-1"


def succeeded(server):
    return [job for job in server.answers["jobs"] if job["state"] == "succeeded"]


def assert_includes(now, then, **tolerance):
    """Every stored value is still there. A later release may add keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_includes(now[key], value, **tolerance)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_includes(*pair, **tolerance)
    elif isinstance(then, float) and tolerance:
        assert now == pytest.approx(then, **tolerance)
    else:
        assert now == then


def assert_warns_in_step_1_until_step_5(records):
    changes = {r["step"]: r["warnings"] for r in records if "t_max" in r.get("warnings", {})}
    assert list(changes) == [1, 5]
    assert changes[1]["t_max"].startswith(LATE)
    assert changes[5] == {"t_max": None}
    assert not any("warning" in record for record in records)


def test_jobs_sweeps_and_uploads_are_listed_as_they_were(server):
    for now, then in zip(server.listed, server.answers["jobs"], strict=True):
        has_ended = then["state"] != "queued"  # Otherwise a worker may have taken it by now.
        assert_includes(now, then if has_ended else {key: then[key] for key in ("id", "config")})
    for kind in ("sweeps", "datasets"):
        assert_includes(server.http.get(f"/v1/{kind}").json(), server.answers[kind])
    for sweep, table in server.answers["tables"].items():
        assert_includes(server.client.table(sweep), table)
    for upload in server.answers["datasets"]:
        assert server.http.get(f"/v1/datasets/{upload['id']}/preview").is_success


def test_records_and_snapshots_are_served_whole(server):
    for job in succeeded(server):
        folder = run_folder(server.stored, job["id"])
        stored = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
        for record in stored:
            record.pop("warning", None)
        streamed = server.follow(job["id"])
        assert_includes(streamed, stored)
        assert server.client.metrics(job["id"]) == streamed == read_history(folder).records
        for file in filter(Path.exists, (folder / "halting.json", folder / "fit.json")):
            reply = server.http.get(f"/v1/jobs/{job['id']}/{file.stem}")
            assert reply.json() == json.loads(file.read_text())


def test_a_stored_warning_is_in_the_stream_the_terminal_and_the_exports(server, capsys):
    job = warned_job(server.answers, "succeeded")
    assert_warns_in_step_1_until_step_5(list(server.client.stream(job)))

    assert main(["watch", job, "--server", server.url]) == 0
    given, withdrawn = capsys.readouterr().err.splitlines()
    assert given.startswith(f"Warning at step 1: {LATE}")
    assert withdrawn.startswith("A warning is withdrawn at step 5")

    tables = [server.http.get(f"/v1/jobs/{job}/metrics.csv").text]
    for target in (job, run_folder(server.stored, job)):
        assert main(["export", str(target), "--server", server.url]) == 0
        tables.append(capsys.readouterr().out)
    for table in tables:
        first, *others = (row["warnings.t_max"] for row in csv.DictReader(io.StringIO(table)))
        assert first.startswith(LATE)
        assert not any(others)


@of_files
def test_models_and_checkpoints_predict_what_they_did(server):
    for job, then in server.answers["predictions"].items():
        for row in then["predictions"]:
            row.pop("evaluations", None)  # A solver may take other steps to the same answer.
        has_best = (run_folder(server.stored, job) / "checkpoints/best.safetensors").exists()
        for query in ({}, {"checkpoint": "best" if has_best else "last"}):
            body = {"inputs": then["inputs"]}
            now = server.http.post(f"/v1/jobs/{job}/predict", params=query, json=body).json()
            assert_includes(now["predictions"], then["predictions"], rel=1e-4, abs=1e-5)


@of_files
def test_runs_are_plotted_from_their_snapshots(server, tmp_path):
    for job in succeeded(server):
        folder, out = run_folder(server.stored, job["id"]), tmp_path / job["id"]
        assert main(["plot", str(folder), "--out", str(out), "--format", "svg"]) == 0
        expected = FIGURES.get(job["config"]["name"], {"curves"})
        if (folder / "fit.json").exists():
            expected = expected | FIGURES[job["run"]["data"]["task"]]
        assert {file.stem for file in out.iterdir()} >= expected


def losses(records):
    return [record["loss"] for record in records if record["type"] != "state"]


def test_a_cancelled_job_resumes_to_the_losses_and_warnings_of_its_twin(server):
    server.client.resume(job := warned_job(server.answers, "cancelled"))
    *records, outcome = server.follow(job)
    assert outcome["state"] == "succeeded"
    twin = server.follow(warned_job(server.answers, "succeeded"))
    assert losses(records) == pytest.approx(losses(twin), rel=1e-4)
    assert_warns_in_step_1_until_step_5(records)


@of_files
def test_a_run_resumes_without_a_server_and_repeats_its_stored_warning(server, tmp_path, capsys):
    stored = run_folder(server.stored, warned_job(server.answers, "cancelled"))
    out = shutil.copytree(stored, tmp_path / "run")
    assert main(["train", str(out / "config.json"), "--out", str(out), "--resume"]) == 0
    assert capsys.readouterr().err.count(f"Warning at step 1: {LATE}") == 1
    records = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    assert_warns_in_step_1_until_step_5(records)
    twin = server.follow(warned_job(server.answers, "succeeded"))
    assert losses(records) == pytest.approx(losses(twin), rel=1e-4)


def test_a_queued_job_starts_from_the_model_that_was_kept_for_it(tmp_path):
    answers = restore("service-0.1.0-c5388f5", tmp_path)
    (queued,) = (job["id"] for job in answers["jobs"] if job["state"] == "queued")
    source = warned_job(answers, "succeeded")
    shutil.rmtree(tmp_path / "jobs" / source)  # The only copy of its model is now in `starts`.
    with Server(tmp_path) as server:
        first, *_, outcome = server.follow(queued)
        assert outcome["state"] == "succeeded"
        assert first["halted_fraction"] > 0.5 > server.follow(source)[0]["halted_fraction"]


def test_a_warning_is_migrated_across_pages_and_a_users_own_key_is_not(tmp_path):
    count = 2 * v5_named_warnings._PAGE + 1
    steps = [
        {"seq": n, "type": "step", "step": n, "halted_fraction": 0} for n in range(1, count + 1)
    ]
    steps[0] |= {"warning": "Late."}
    steps[1] |= {"stats": {"warning": 0.5}}
    steps[-2] |= {"halted_fraction": 0.9}
    steps[-1] |= {"warning": "Late again."}
    job = warned_job(restore("service-0.1.0-256b35a", tmp_path), "cancelled")
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database, database:
        rows = [(job, step["seq"], json.dumps(step)) for step in steps]
        database.executemany("REPLACE INTO records VALUES (?, ?, ?)", rows)
    with opened(tmp_path) as store:
        records = list(map(json.loads, store.records(job, 0, count + 1)))
    changes = {r["step"]: r["warnings"]["t_max"] for r in records if "warnings" in r}
    assert changes == {1: "Late.", count - 1: None, count: "Late again."}
    assert (len(records), records[1]["stats"]) == (count, {"warning": 0.5})
