"""`haltode.Client`, from a script and from a notebook."""

import os
import time
from itertools import islice
from unittest import mock

import httpx
import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from support.postgres import free_port
from support.runs import flowers, write_csv
from support.servers import Server, opened, report, stand_in

from haltode import Client, HaltodeError, errors
from haltode.cli import main
from haltode.client import api, connection

STRANDED = {"train.device": "cuda", "train.processes": 64}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("client")


@pytest.fixture(scope="module")
def client(folder):
    with Server(
        folder, "--allow-path", folder, env=os.environ | {"HALTODE_TOKEN": "sesame"}
    ) as server:
        yield Client(server.url, token="sesame")


def test_a_job_from_a_mapping_streams_resumes_by_seq_and_gives_its_model(
    client, folder, monkeypatch
):
    monkeypatch.chdir(folder)
    table = write_csv(folder / "flowers.csv", flowers()).relative_to(folder)
    overrides = {"train.epochs": np.int64(30), "optimizer.lr": np.float32(0.05)}
    job = client.submit({"data": {"path": table, "targets": ("species",)}}, overrides)
    first = list(islice(client.stream(job), 5))
    records = [*first, *client.stream(job, after=first[-1]["seq"])]
    monkeypatch.setattr(api, "_RECORD_PAGE", 7)
    assert client.metrics(job) == records
    assert client.metrics(job, after=50) == records[50:]
    assert client.wait(job)["result"]["accuracy"] == records[-2]["accuracy"]
    for checkpoint in (None, "last"):
        labels = client.load_model(job, checkpoint).predict(table).labels
        assert np.mean(np.array(labels) == flowers()["species"]) > 0.9


def test_a_sweep_takes_any_iterables_and_lists_in_pages(client, monkeypatch):
    grid = {"optimizer.lr": np.array([0.1, 0.2]), "model.augment": range(2)}
    sweep = client.sweep("annuli_1d", grid, seeds=(n for n in (5, 6)), overrides=STRANDED)
    monkeypatch.setattr(api, "_JOB_PAGE", 3)
    assert len({job["id"] for job in client.jobs(None, sweep=sweep)}) == 8
    assert len(client.jobs(7, sweep=sweep)) == 7
    assert client.table(sweep)[-1]["values"] == {"optimizer.lr": 0.2, "model.augment": 1}
    client.cancel(sweep)
    assert client.wait(sweep, check=False)["seeds"] == [5, 6]
    with pytest.raises(errors.JobError, match="8 cancelled"):
        client.wait(sweep)


def test_each_kind_of_failure_has_its_own_exception(client, folder):
    def raises(kind, call, *arguments):
        with pytest.raises(kind) as caught:
            call(*arguments)
        assert isinstance(caught.value, HaltodeError | TimeoutError)
        return caught.value

    problems = raises(errors.ConfigError, client.submit, "annuli_1d", {"train.epocs": 1}).problems
    assert [field for field, _ in problems] == ["train.epocs"]
    raises(errors.ConfigError, client.submit, {"data": object()})
    raises(errors.ConfigError, client.submit, "no_such_config")
    raises(errors.DataError, client.upload, folder / "absent.csv")
    raises(errors.AccessError, Client(client.url, token="wrong").jobs)
    raises(errors.UnreachableError, Client(f"127.0.0.1:{free_port()}").jobs)
    for wrong in ("0123456789abcdef", "../workers", "", {"id": "x"}):
        raises(errors.NotFoundError, client.stream, wrong)
        raises(errors.NotFoundError, client.delete, wrong)
    job, start = client.submit("annuli_1d", STRANDED), time.monotonic()
    raises(TimeoutError, client.wait, job, 0.3)
    assert time.monotonic() - start >= 0.3
    raises(errors.ConflictError, client.load_model, job)
    raises(errors.ConflictError, client.delete, job)
    with opened(folder) as store:
        store.finish(failed := stand_in(store), "failed", "It diverged.")
    assert raises(errors.JobError, client.wait, failed.id).status["error"] == "It diverged."
    assert "sesame" not in repr(client)


def test_a_refusal_in_another_programs_form_is_not_taken_for_a_bad_config(monkeypatch):
    refusal = httpx.Response(422, json={"detail": [{"loc": ["query", "x"], "msg": "Required"}]})
    monkeypatch.setattr(httpx, "request", lambda *_, **__: refusal)
    with pytest.raises(errors.ServiceError, match=r"answered 422\. Is it a haltode server"):
        Client().jobs()


@pytest.mark.parametrize("command", ["jobs --sort name", "submit annuli_1d", "delete 01234567"])
def test_a_server_from_before_the_route_of_versions_is_sent_nothing(monkeypatch, capsys, command):
    request = mock.Mock(return_value=httpx.Response(404, json={"detail": "Not Found"}))
    monkeypatch.setattr(httpx, "request", request)
    assert main(command.split()) == 1
    assert "has an older haltode" in capsys.readouterr().err
    assert [call.args[0] for call in request.call_args_list] == ["GET"]


def test_a_server_may_be_newer_than_its_client_but_not_older(client, monkeypatch):
    major, minor = connection._release(connection.__version__)
    for ours in (f"{major}.{minor}.99", "0.0.1"):
        monkeypatch.setattr(connection, "__version__", ours)
        assert Client(client.url, token="sesame").jobs(search="no such name") == []
    monkeypatch.setattr(connection, "__version__", f"{major}.{minor + 10}.0")
    with pytest.raises(errors.ServiceError, match=r"older haltode.*Upgrade the server"):
        Client(client.url, token="sesame").jobs()


def test_a_url_may_have_its_scheme_in_capitals(client, folder):
    with opened(folder) as store:
        job = stand_in(store)
    shouted = Client(client.url.upper(), token="sesame")
    shouted.cancel(job.id)
    assert list(shouted.stream(job.id))[-1]["state"] == "cancelled"


def test_a_stream_says_when_its_job_was_deleted_under_it(client, folder):
    with opened(folder) as store:
        report(store, job := stand_in(store), 0, [{"type": "step", "step": 1}])
        records = client.stream(job.id)
        next(records)
        jobs = store.database.tables["jobs"]
        store.database.change(jobs.delete().filter_by(id=job.id))
    with pytest.raises(errors.NotFoundError, match="was deleted"):
        next(records)


def test_it_works_inside_a_notebooks_event_loop(client, folder, monkeypatch):
    with opened(folder) as store:
        report(store, job := stand_in(store), 0, [{"type": "step", "step": 1}])
    cell = f"""import asyncio, sys, haltode
asyncio.get_running_loop()
client = haltode.Client({client.url!r}, token="sesame")
records = client.stream({job.id!r})
next(records), client.cancel({job.id!r})
[record["state"] for record in records], "torch" in sys.modules"""
    monkeypatch.setenv("IPYTHONDIR", str(folder / "ipython"))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    (output,) = NotebookClient(notebook, timeout=120).execute().cells[0].outputs
    assert output.data["text/plain"] == "(['cancelled'], False)"
