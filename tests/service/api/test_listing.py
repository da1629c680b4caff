"""Searching and sorting jobs on SQLite and on Postgres, through the client and the command line."""

import json
from datetime import UTC, date, datetime

import pytest
from support.runs import configure
from support.servers import Server, haltode, opened

from haltode import Client
from haltode.errors import ConfigError
from haltode.service.store.jobs import new_job
from haltode.training.config.limits import Limits

JOBS = {  # They are submitted in this order, one a day from 1 March.
    "Straße 100%": ("succeeded", {"accuracy": 0.0}),
    "éclair_a": ("succeeded", {"rmse": 0.0}),
    "Beta": ("failed", None),
    "alpha ÉCLAIR": ("running", {"accuracy": 0.9}),
    "half failed": ("succeeded", {"rmse": 0.1, "failed_rows": 4}),
    "delta": ("cancelled", {"rmse": 2.5}),
    "gamma": ("succeeded", {"accuracy": 0.9}),
}
NAMES = list(JOBS)


def fill(store):
    jobs = store.database.tables["jobs"]
    for day, (name, (state, result)) in enumerate(JOBS.items(), 1):
        row = new_job(configure("annuli_1d"), Limits(), name)
        job = store.claim(store.create(row).id, 1, "test")
        store.report(job, 0, [{"type": "eval", "step": 1} | result] if result else [])
        if state != "running":
            store.finish(job, state)
        times = {"created_at": datetime(2026, 3, day, tzinfo=UTC).timestamp(), "heartbeat_at": 1e11}
        store.database.change(jobs.update().filter_by(id=job.id).values(**times))


def test_every_search_and_order_gives_the_right_jobs_page_by_page(
    tmp_path, database_url, monkeypatch
):
    monkeypatch.setattr("haltode.client.api._JOB_PAGE", 2)
    with opened(tmp_path, database_url) as store:
        fill(store)
    with Server(tmp_path, "--workers", "0", url=database_url) as server:
        client = Client(server.url)

        def found(**query):
            return [NAMES.index(job["name"]) for job in client.jobs(None, **query)]

        assert found() == found(reverse=True)[::-1] == [6, 5, 4, 3, 2, 1, 0]
        assert (
            found(sort="state") == found(sort="state", reverse=True)[::-1] == [3, 6, 4, 1, 0, 2, 5]
        )
        assert [i for i in found(sort="name") if i != 1] == [
            3,
            2,
            5,
            6,
            4,
            0,
        ]  # É is by the locale.
        assert found(sort="result") == [6, 3, 0, 1, 5, 4, 2]
        assert found(sort="result", reverse=True) == [5, 1, 0, 3, 6, 2, 4]
        assert found(search="e\N{COMBINING ACUTE ACCENT}clair") == [3, 1]
        assert found(search="Éclair\tALPHA\0") == [3]
        assert [found(search=text) for text in ("STRASSE", "%", "_", "'; --")] == [
            [0],
            [0],
            [1],
            [],
        ]
        assert found(search=client.jobs(1)[0]["id"][:6]) == [6]
        assert found(since=date(2026, 3, 3), until="2026-03-05T01:00+01:00") == [3, 2]
        assert found(since=datetime(2026, 3, 7)) == [6]
        assert (found(min_accuracy=0.9), found(min_accuracy=0)) == ([6, 3], [6, 3, 0])
        assert (found(max_rmse=0), found(max_rmse=9, state="cancelled")) == ([1], [5])
        with pytest.raises(ConfigError, match="since"):
            found(since="last week")
        flags = ["--sort", "Result", "--reverse", "--search", "a", "--min-accuracy", "0.5"]
        lines = haltode("jobs", "--server", server.url, "--json", *flags).stdout.splitlines()
        assert [json.loads(line)["name"] for line in lines] == ["alpha ÉCLAIR", "gamma"]

        config = {"data": {"name": "annuli"}}
        sweep = client.sweep(config, {"optimizer.lr": [0.1, 0.2]}, 2, name="rates")
        (job,) = client.jobs(search="rates 0.2, 1)")
        assert (job["name"], job["sweep"]) == ("rates (optimizer.lr = 0.2, seed 1)", sweep)

        # These jobs are named after their config, so only their sweep has the words.
        other = client.sweep(config | {"name": "rings"}, seeds=3, name="Größe 50%")
        (row,) = client.table(other)
        for order in ("time", "name", "state", "result"):
            jobs = client.jobs(None, search="GRÖSSE 50%", sort=order, reverse=order != "name")
            assert [job["id"] for job in jobs] == row["job_ids"]
        assert [job["name"] for job in client.jobs(search="größe rings 2)")] == ["rings (seed 2)"]
        assert client.jobs(search="größe rates") == []
