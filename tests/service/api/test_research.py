"""A researcher's loop, through a real server: search, fine-tune and predict."""

import json

import numpy as np
import pytest
from support.runs import configure, run, write_csv
from support.servers import Server, have_ended, wait_for
from support.servers import haltode as command
from torch.testing import assert_close

import haltode
from haltode.errors import ConfigError
from haltode.training.run.context import RunContext
from haltode.training.run.outcome import run_to_the_end

SMALL = {"data.train_samples": 600, "data.test_samples": 50, "data.validation_fraction": 0.1}
FLAGS = [f"{key}={value}" for key, value in SMALL.items()]


@pytest.mark.slow
def test_a_killed_search_ends_with_its_budget_and_outlives_the_job_that_it_started_from(tmp_path):
    folder = tmp_path / "data"
    with Server(folder, "--allow-path", tmp_path / "allowed") as server:
        client = haltode.Client(server.url)
        first = client.submit("annuli_2d", SMALL | {"train.epochs": 1})
        waiting = client.submit("annuli_2d", {"train.device": "cuda", "train.processes": 64})
        for source, words in (
            (f"job:{waiting}", "so it has no model"),
            ("job:../../jobs.sqlite", "no such job"),
            (str(tmp_path / "model.safetensors"), "--allow-path"),
            (str(tmp_path / "allowed" / ".." / "data"), "--allow-path"),
        ):
            with pytest.raises(ConfigError, match=rf"train\.init_from: .*{words}"):
                client.submit("annuli_2d", {"train.init_from": source})
        client.wait(first)
        client.load_model(first).save(tmp_path / "first.safetensors")
        sets = [
            f"--set={flag}" for flag in (*FLAGS, "train.epochs=4", f"train.init_from=job:{first}")
        ]
        search = ["--trials=3", "--range=optimizer.lr=1e-4:0.1:log", "--grid=loss.work_weight=0,1"]
        search += ["--objective=accuracy", "--objective=evaluations", f"--server={server.url}"]
        sweep = command("sweep", "annuli_2d", *sets, *search).stdout.strip()
        client.delete(first)
        assert not (folder / "jobs" / first).exists()
        wait_for(lambda: len(client.jobs(sweep=sweep)) >= 2)
        before, children = client.table(sweep), server.children()
        assert 0 < client.status(sweep)["jobs"]["succeeded"] < 3
        for process in (server.process, *children):
            process.kill()
        wait_for(lambda: have_ended(children))

    with Server(folder) as server:
        client = haltode.Client(server.url)
        ended = client.wait(sweep, timeout=120)
        assert sum(ended["jobs"].values()) == ended["jobs"]["succeeded"] == 3
        jobs, table = client.jobs(sweep=sweep)[::-1], client.table(sweep)
        assert [row["values"] for row in table[: len(before)]] == [row["values"] for row in before]
        assert len({json.dumps(row["values"]) for row in table}) == 3
        for job in jobs:
            steps = [r["step"] for r in client.metrics(job["id"]) if r["type"] == "step"]
            assert steps == list(range(1, 9))
        assert any(row["best"] for row in table)
        assert "best" in command("table", sweep, "--server", server.url).stdout

        # The last trial was made after its source was deleted, and still began from its weights.
        config = jobs[-1]["config"]
        config["train"]["init_from"] = str(tmp_path / "first.safetensors")
        run(tmp_path / "apart", config)
        apart, served = haltode.load(tmp_path / "apart"), client.load_model(jobs[-1]["id"])
        assert_close(served.module.state_dict(), apart.module.state_dict(), rtol=1e-3, atol=1e-4)

        route, body = f"/v1/jobs/{jobs[-1]['id']}/predict", {"inputs": [[0.1, 0.2]]}
        reply = server.http.post(route, json=body, params={"rtol": 1e-7, "t_max": 0.25})
        (row,) = reply.json()["predictions"]
        expected = served.predict(body["inputs"], rtol=1e-7, t_max=0.25)
        assert (row["halt_time"], row["evaluations"]) == (0.25, expected.evaluations.item())
        assert server.http.post(route, json=body, params={"rtol": 0}).status_code == 422


@pytest.mark.slow
def test_two_workers_on_postgres_never_prefer_the_trial_whose_forecasts_fail(tmp_path, postgres):
    # Half of the cups are measured for only a minute, and their error is the smaller for it.
    cup, row = np.divmod(np.arange(240), 20)
    minute = np.where(cup % 2, row / 20, 3.0 * row)
    columns = {"cup": cup, "minute": minute, "y": 20 + (30 + 4 * cup) * np.exp(-minute / 25)}
    data = {"path": str(write_csv(tmp_path / "cups.csv", columns)), "validation_fraction": 0.6}
    config = {
        "data": data | {"time": "minute", "series": "cup"},
        "model": {"kind": "trajectory", "field_hidden": [4], "segment": 2},
        "solver": {"dt_max": 1},
        "train": {"epochs": 2},
    }
    # With 30 steps of at most a minute, no long series is solved to its end.
    body = {"config": config, "grid": {"solver.max_steps": [30, 1000]}}
    flags = ("--workers", "2", "--allow-path", tmp_path)
    with Server(tmp_path / "data", *flags, url=postgres.create()) as server:
        client = haltode.Client(server.url)
        reply = server.http.post("/v1/sweeps", json=body | {"trials": 2, "objectives": "rmse"})
        sweep = reply.json()["id"]
        assert client.wait(sweep, timeout=120)["jobs"]["succeeded"] == 2
        table, jobs = client.table(sweep), client.jobs(sweep=sweep)
    best = {row["values"]["solver.max_steps"]: row["best"] for row in table}
    assert best == {30: False, 1000: True}
    errors = {j["config"]["solver"]["max_steps"]: j["result"]["validation"]["rmse"] for j in jobs}
    assert errors[30] < errors[1000]


@pytest.mark.parametrize(
    ("median", "epochs"), [([-1.1, 1], 2), ([-1.1, 1e6], 4), ([0.1, 1], 4)], ids=str
)
def test_a_trial_stops_only_if_it_trails_the_median_in_every_objective(tmp_path, median, epochs):
    rules = {"objectives": ["accuracy", "evaluations"], "medians": {"2": median}}
    config, context = configure("annuli_2d", *FLAGS, "train.epochs=4"), RunContext(trial=rules)
    for earlier in (None, tmp_path):  # It stays stopped if it is resumed after a crash.
        *_, last, outcome = run_to_the_end(config, tmp_path, earlier, context)
        assert (last["epoch"], "pruned" in last) == (epochs, epochs < 4)
        assert outcome["state"] == "succeeded"


def test_an_objective_that_the_task_lacks_fails_the_trial_at_once(tmp_path):
    context = RunContext(trial={"objectives": ["rmse"], "medians": {}})
    (outcome,) = run_to_the_end(configure("annuli_2d"), tmp_path, context=context)
    assert "has no rmse. Search again with the objective accuracy" in outcome["error"]
