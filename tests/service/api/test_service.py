"""The HTTP interface, against a real server with a real worker."""

import json
import os
import re
from importlib.resources import files

import pytest
import torch
from support import FAULTS
from support.runs import flowers, load, write_csv
from support.servers import ENDLESS, Server, haltode, have_ended, wait_for
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from haltode import load as load_model

STEP_KEYS = {
    *("seq", "type", "step", "epoch", "loss", "task_loss", "ponder_loss", "halt_time_mean"),
    *("halted_fraction", "solver_steps_mean", "engine", "samples_per_second"),
    *("evaluations_mean", "gradient_norm", "lr", "ponder_weight", "accuracy", "state_growth"),
}


@pytest.fixture(scope="module")
def allowed(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="module")
def server(tmp_path_factory, allowed):
    flags = ("--allow-path", allowed, "--plugin", FAULTS)
    with Server(tmp_path_factory.mktemp("a folder?%"), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def main_job(server):
    """The shipped file, posted as YAML and followed live. Only the download is switched off."""
    text = (files("haltode.configs") / "ait_mnist.yaml").read_text()
    response = server.http.post(
        "/v1/jobs",
        content=text.replace("data:\n", "data:\n  download: false\n"),
        headers={"Content-Type": "application/yaml"},
    )
    assert (response.status_code, response.json()["state"]) == (202, "queued")
    return response.json()["id"], server.follow(response.json()["id"])


def test_the_main_job_streams_every_step_and_learns(server, main_job):
    job_id, (*steps, evaluation, outcome) = main_job
    run = steps[0]["run"]
    assert [step["step"] for step in steps] == list(range(1, run["total_steps"] + 1))
    for step in steps:
        assert set(step) - {"run", "warnings", "halt_histogram"} == STEP_KEYS
        assert step["engine"] == "fused"
        assert step["loss"] == pytest.approx(step["task_loss"] + step["ponder_loss"])
        assert step["ponder_loss"] == pytest.approx(0.01 * step["halt_time_mean"])
    assert evaluation["type"] == "eval"
    assert evaluation["accuracy"] > 0.75
    assert outcome == {"seq": len(steps) + 2, "type": "state", "state": "succeeded"}

    job = server.job(job_id)
    assert (job["state"], job["run"], job["last_seq"]) == ("succeeded", run, outcome["seq"])
    assert job["created_at"] <= job["started_at"] <= job["finished_at"]
    assert run["data"]["train_samples"] == 60_000 or "data.fallback" in run["data"]["notice"]


def test_the_stream_and_the_metrics_replay_from_any_point(server, main_job):
    job_id, records = main_job
    for after in (0, 7, len(records), len(records) + 5):
        assert server.follow(job_id, after) == records[after:]
    metrics = f"/v1/jobs/{job_id}/metrics"
    assert server.http.get(metrics).json() == records
    assert server.http.get(metrics, params={"after": 7, "limit": 3}).json() == records[7:10]
    assert server.http.get(metrics, params={"after": -1}).status_code == 422


def test_the_model_downloads(server, main_job, tmp_path):
    (tmp_path / "model").write_bytes(server.http.get(f"/v1/jobs/{main_job[0]}/model").content)
    assert load_model(tmp_path / "model").predict(torch.zeros(2, 28, 28)).outputs.shape == (2, 10)


def test_the_torchdiffeq_experiment_runs_through_the_server(server, main_job):
    short = ("data.download=false", "train.max_steps=3", "data.test_samples=100", "solver.dt=0.1")
    *steps, _, outcome = server.follow(server.submit("ait_mnist_torchdiffeq", *short))
    assert outcome["state"] == "succeeded"
    assert [step["engine"] for step in steps] == ["torchdiffeq"] * 3
    assert steps[0]["run"]["device"] == ("cuda" if torch.cuda.is_available() else "cpu")
    assert [s["loss"] for s in steps] == pytest.approx(
        [s["loss"] for s in main_job[1][:3]], rel=1e-3
    )


def test_cancel_stops_a_running_job_and_a_queued_one(server):
    running, queued = server.submit("annuli_2d", ENDLESS), server.submit("annuli_2d")
    with server.socket(running) as socket:
        assert json.loads(socket.recv())["step"] == 1
        training = server.children("attempt")
        assert len(training) == 1
        assert server.http.get(f"/v1/jobs/{running}/model").status_code == 409
        for job_id in (queued, running, running):
            assert server.http.post(f"/v1/jobs/{job_id}/cancel").json()["state"] == "cancelled"
        last = json.loads(list(socket)[-1])
    wait_for(lambda: have_ended(training))
    assert (last["state"], last["seq"]) == ("cancelled", server.job(running)["last_seq"])
    assert server.follow(queued) == [{"seq": 1, "type": "state", "state": "cancelled"}]


@pytest.mark.slow
def test_a_job_that_keeps_crashing_fails_with_its_last_words_and_the_next_one_runs(server):
    doomed = server.submit("annuli_2d", "loss.task=aborting", "loss.options.after=3")
    *steps, outcome = server.follow(doomed)
    assert [step["step"] for step in steps] == [1, 2, 3]
    assert re.search(r"after 5 crashes.*signal 9.*out of memory.*going down", outcome["error"])
    assert server.job(doomed)["attempt"] == 5

    # The process that waits for the next job is no part of it yet, so its death is no crash.
    (waiting,) = wait_for(lambda: server.children("attempt"))
    waiting.kill()
    wait_for(lambda: have_ended([waiting]))
    following = server.submit("annuli_2d", "train.max_steps=1")
    assert server.follow(following)[-1]["state"] == "succeeded"
    assert server.job(following)["attempt"] == 1


def test_the_commands_submit_watch_list_and_cancel(server, monkeypatch):
    monkeypatch.setenv("HALTODE_SERVER", server.url)
    changes = ("--set", "train.max_steps=3", "--set", "name=[red]<b>%s{} 👩‍🔬")
    job_id = haltode("submit", "annuli_2d", *changes).stdout.strip()
    watched = haltode("watch", job_id)
    assert watched.returncode == 0
    assert "Test accuracy" in watched.stdout
    assert server.http.get(watched.stdout.split()[-1]).status_code == 200
    assert re.search(rf"{job_id}  succeeded .*\[red\]<b>%s{{}}", haltode("jobs").stdout)
    narrow = haltode("jobs", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "\\U0001f469" in narrow.stdout
    assert "had already succeeded" in haltode("cancel", job_id).stderr
    assert "There is no job 'a?b'" in haltode("watch", "a?b").stderr


def test_a_failed_job_says_why(server, allowed):
    job_id = server.submit("ait_mnist", f"data.path={allowed}")
    (outcome,) = server.follow(job_id)
    assert outcome["state"] == "failed"
    assert "lacks train-images" in outcome["error"] == server.job(job_id)["error"]
    assert server.http.post(f"/v1/jobs/{job_id}/cancel").json()["state"] == "failed"


@pytest.mark.slow
def test_a_link_that_is_repointed_while_its_job_is_queued_is_refused(server, allowed, tmp_path):
    (link := allowed / "link.csv").symlink_to(write_csv(allowed / "inside.csv", flowers()))
    ahead = server.submit("annuli_2d", ENDLESS)
    config = {"data": {"path": str(link), "targets": "species"}}
    queued = server.http.post("/v1/jobs", json=config).json()["id"]
    link.unlink()
    link.symlink_to(write_csv(tmp_path / "outside.csv", flowers()))
    server.http.post(f"/v1/jobs/{ahead}/cancel")
    (outcome,) = server.follow(queued)
    assert f"{link} leads outside" in outcome["error"]


@pytest.mark.slow
def test_a_job_that_diverged_still_serves_its_last_checkpoint(server, tmp_path):
    server.follow(job_id := server.submit("annuli_1d", "optimizer.lr=1e30"))
    route = f"/v1/jobs/{job_id}/model"
    assert "?checkpoint=last" in server.http.get(route).json()["detail"]
    assert server.http.get(f"{route}?checkpoint=best").status_code == 404
    (tmp_path / "last").write_bytes(server.http.get(f"{route}?checkpoint=last").content)
    assert load_model(tmp_path / "last").module.head.weight.abs().max() <= 1


def test_an_idempotency_key_makes_one_job(server):
    def post(*overrides):
        config = load("annuli_1d", ["train.max_steps=1", *overrides]).model_dump()
        return server.http.post("/v1/jobs", json=config, headers={"Idempotency-Key": "once"})

    job_id = post().json()["id"]
    assert post().json()["id"] == job_id
    assert post("train.seed=1").status_code == 409
    assert server.http.get("/v1/jobs", params={"limit": 1}).json()[0]["id"] == job_id
    server.http.post(f"/v1/jobs/{job_id}/cancel")


def test_jobs_are_listed_newest_first_in_pages(server):
    ids = [server.submit("annuli_1d") for _ in range(3)]
    for job_id in ids:
        server.http.post(f"/v1/jobs/{job_id}/cancel")
    page = server.http.get("/v1/jobs", params={"limit": 2, "before": ids[2]}).json()
    assert [job["id"] for job in page] == [ids[1], ids[0]]


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ('{"data": {"name": "mnist"}, "solver": {"metod": "rk4"}}', "solver.metod", "'method'"),
        ("data: {name: minst}", "data.name", "Did you mean 'mnist'"),
        ('{"data": {"name": "mnist"}, "optimizer": {"lr": NaN}}', "optimizer.lr", "finite"),
        ('{"data": {"name": "mnist"}, "name": "\\ud800"}', "name", "string"),
        ("data: {name: mnist, path: ALLOWED/..}", "data.path", "--allow-path"),
        (
            "data: {path: ALLOWED/a.csv, test_path: ALLOWED/../b.csv}",
            "data.test_path",
            "--allow-path",
        ),
        ('{"data": {"name": "mnist", "options": {"a": "\\ud800"}}}', "data.options", "text"),
        ("data: [", "", "line 1"),
    ],
)
def test_an_invalid_config_is_a_422_that_names_the_field(server, allowed, body, field, words):
    before = server.http.get("/v1/jobs").json()
    response = server.http.post("/v1/jobs", content=body.replace("ALLOWED", str(allowed)))
    assert response.status_code == 422
    (problem,) = response.json()["detail"]
    assert problem["field"] == ".".join(problem["loc"][1:]) == field
    assert words in problem["msg"]
    assert len(server.http.get("/v1/jobs").json()) == len(before)


def test_an_oversized_config_is_refused(server):
    assert server.http.post("/v1/jobs", content=b"#" * (2**20 + 1)).status_code == 413


def test_an_unknown_job_is_not_found(server):
    for method, tail in (("GET", ""), ("GET", "/metrics"), ("GET", "/model"), ("POST", "/cancel")):
        assert server.http.request(method, f"/v1/jobs/nothing{tail}").status_code == 404
    with server.socket("nothing") as socket, pytest.raises(ConnectionClosedError, match="4404"):
        socket.recv()


def test_a_web_page_from_elsewhere_can_neither_submit_nor_listen(server, main_job):
    for headers in ({"Origin": "http://example.org"}, {"Host": "example.org"}):
        response = server.http.post("/v1/jobs", content="data: {name: mnist_5k}", headers=headers)
        assert response.status_code == 403
    with pytest.raises(InvalidStatus, match="403"):
        server.socket(main_job[0], origin="http://example.org")
    assert server.http.get("/openapi.json", headers={"Origin": server.url}).status_code == 200


@pytest.mark.slow
def test_a_token_guards_rest_and_websocket(tmp_path, monkeypatch):
    refused = haltode("serve", "--host", "0.0.0.0", "--data-dir", tmp_path)
    assert (refused.returncode, "HALTODE_TOKEN" in refused.stderr) == (1, True)

    monkeypatch.setenv("HALTODE_TOKEN", "sesame")
    with Server(tmp_path, "--workers", "0") as server:
        assert server.http.get("/healthz").status_code == 200
        for headers in ({}, {"Authorization": "Bearer sesam"}):
            assert server.http.get("/v1/jobs", headers=headers).status_code == 401
        job_id = haltode("submit", "annuli_1d", "--server", server.url).stdout.strip()
        with pytest.raises(InvalidStatus, match="403"):
            server.socket(job_id)
        assert haltode("cancel", job_id, "--server", server.url).returncode == 0
        assert "was cancelled" in haltode("watch", job_id, "--server", server.url).stderr
