"""A user's own file through the server: uploading, training, predicting and deleting."""

import csv
import gzip
import hashlib
import io
import json
import os
import socket
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from support.runs import flowers, run, weights, write_csv
from support.servers import Server, descendants, haltode, have_ended, responders, wait_for
from torch.testing import assert_close

from haltode import load

CONFIG = {"model": {"dim": 8}, "optimizer": {"lr": 0.05}, "train": {"epochs": 30, "device": "cpu"}}
MOST = 100_000


def config(path, **more):
    return CONFIG | {"data": {"path": str(path), "targets": "species"}} | more


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("uploads")


@pytest.fixture(scope="module")
def server(folder):
    (folder / "tmp").mkdir()
    limits = (f"--limit=upload={MOST}", f"--limit=predict={MOST}")
    with Server(folder, *limits, env=os.environ | {"TMPDIR": str(folder / "tmp")}) as server:
        yield server


@pytest.fixture(scope="module")
def table(folder):
    return write_csv(folder / "flowers.csv", flowers())


@pytest.fixture(scope="module")
def trained(server, table):
    path = haltode("upload", table, "--server", server.url).stdout.strip()
    job_id = server.http.post("/v1/jobs", json=config(path)).json()["id"]
    assert server.follow(job_id)[0]["run"]["data"]["source"] == path
    return job_id


def test_an_upload_trains_and_predicts_as_the_file_does_here(server, table, trained, tmp_path):
    run(tmp_path, config(table))
    assert_close(server.weights(trained), weights(tmp_path), rtol=0, atol=0)
    route, expected = f"/v1/jobs/{trained}/predict", load(tmp_path).predict(table)
    columns = {name: values.tolist() for name, values in flowers().items() if name != "species"}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    saved_by_excel = table.read_text().replace(",", ";").replace(".", ",").encode("utf-16")
    for body in (
        {"json": {"inputs": rows}},
        {"json": {"inputs": columns}},
        {"json": rows},
        {"content": table.read_bytes()},
        {"content": saved_by_excel},
        {"files": {"file": gzip.compress(table.read_bytes())}},
    ):
        found = server.http.post(route, **body).json()["predictions"]
        assert [row["label"] for row in found] == expected.labels
        assert [row["halt_time"] for row in found] == pytest.approx(expected.halt_time.tolist())
    text = server.http.post(route, params={"format": "csv"}, json=rows).text
    assert [row["label"] for row in csv.DictReader(io.StringIO(text))] == expected.labels
    assert np.mean(np.array(expected.labels) == flowers()["species"]) > 0.9


def test_json_and_csv_both_say_what_was_not_predicted_or_lies_far_outside(server, trained):
    route = f"/v1/jobs/{trained}/predict"
    body = 'id;length;width;site\nMax;5000;0,05;north\nb;5000;0,05;"é\r\nX: 1"\nc;5;0,05;north\n'
    reply = server.http.post(route, content=body).json()
    first, second, third = reply["predictions"]
    assert (first["note"], second["label"], third["row"]) == (None, None, 4)
    assert "was not in the training data" in second["note"]
    assert third["note"] == "Far outside the training data: 'length'."
    as_csv = server.http.post(route, content=body, params={"format": "csv", "with_inputs": True})
    assert json.loads(as_csv.headers["Haltode-Notices"]) == reply["notices"] != []
    rows = list(csv.DictReader(io.StringIO(as_csv.text), delimiter=";"))
    assert [(row["id"], row["note"] or None) for row in rows] == [
        ("Max", None),
        ("b", second["note"]),
        ("c", third["note"]),
    ]
    skipped = server.http.post(route, content=body, params={"skip_rows": [3, 4]}).json()
    assert [row["row"] for row in skipped["predictions"]] == [2]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "empty"),
        (b"length,site\n1,north\n", "width"),
        (b"length,width,site\n1,wide,north\n", "'wide'"),
        (b'{"inputs": [', "not valid JSON"),
        (b'{"inputs": []}', "no rows"),
        (b'[{"length": NaN, "width": 1, "site": "north"}]', "length"),
    ],
)
def test_bad_inputs_are_explained(server, trained, body, words):
    reply = server.http.post(f"/v1/jobs/{trained}/predict", content=body)
    assert reply.status_code == 422
    assert words in reply.json()["detail"][0]["msg"]
    assert "/tmp" not in reply.text


@pytest.mark.slow
def test_predicting_outlives_its_process(server, table, trained):
    route = f"/v1/jobs/{trained}/predict?checkpoint=last"
    before = server.http.post(route, content=table.read_bytes()).json()
    processes = responders(server.process.pid)
    assert processes
    for process in processes:
        process.kill()
    assert server.http.post(route, content=table.read_bytes()).json() == before


def test_the_same_content_is_one_upload_whose_name_is_only_text(server, folder):
    content = b"x,y\n1,2\n"
    made = server.http.post("/v1/datasets", files={"file": ("../<b>.csv", content)})
    assert (made.status_code, made.json()["name"]) == (201, "../<b>.csv")
    assert made.json()["sha256"] == hashlib.sha256(content).hexdigest()
    assert server.http.post("/v1/datasets", content=content).json() == made.json()
    assert (folder / "datasets" / made.json()["id"]).read_bytes() == content
    renamed = server.http.post("/v1/datasets?name=new.csv", content=content).json()
    assert renamed == made.json() | {"name": "new.csv"}
    assert server.http.get("/v1/datasets?limit=1").json() == [renamed]


def test_too_much_is_refused_however_it_is_packed_or_sent(server, folder, trained):
    np.savez_compressed(archive := io.BytesIO(), x=np.zeros(MOST))
    parquet.write_table(pa.table({"x": np.zeros(MOST)}), columns := io.BytesIO())
    before = sorted((folder / "datasets").iterdir())
    for route, limit in (("/v1/datasets", "upload"), (f"/v1/jobs/{trained}/predict", "predict")):
        for body in (
            {"content": bytes(MOST + 1)},
            {"content": iter([bytes(MOST), b"1"])},  # With no length announced.
            {"files": {"file": bytes(MOST + 1)}},
            {"content": gzip.compress(bytes(MOST + 1))},
            {"content": archive.getvalue()},
            {"content": gzip.compress(archive.getvalue())},
            {"content": columns.getvalue()},
        ):
            reply = server.http.post(route, **body)
            assert (reply.status_code, f"--limit {limit}=N" in reply.text) == (413, True)
    assert sorted((folder / "datasets").iterdir()) == before


@pytest.mark.slow
def test_what_a_killed_server_was_receiving_is_removed_and_nothing_else(server, folder, trained):
    def bodies():
        return {*folder.glob("tmp/*/inputs"), *folder.glob("datasets/*/body")}

    @contextmanager
    def half_sent(to):
        before = bodies()
        with ExitStack() as stack:
            for route in (f"/v1/jobs/{trained}/predict", "/v1/datasets"):
                sender = stack.enter_context(socket.create_connection(("127.0.0.1", to.port)))
                head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n"
                sender.sendall(f"{head}x,y\n".encode())
            wait_for(lambda: len(bodies() - before) == 2)
            yield bodies() - before

    another = partial(
        Server, folder, "--workers=0", env=os.environ | {"TMPDIR": str(folder / "tmp")}
    )
    with half_sent(server) as in_use:
        with another() as doomed, half_sent(doomed) as abandoned:
            doomed.http.post("/v1/datasets", content=gzip.compress(b"x,y\n5,6\n"))
            assert responders(doomed.process.pid)
            processes = descendants(doomed.process.pid)
            doomed.process.kill()
            wait_for(lambda: have_ended(processes))
        with another():
            wait_for(lambda: not any(path.parent.exists() for path in abandoned))
        assert bodies() == in_use
    wait_for(lambda: not bodies())


def test_a_config_can_name_only_an_upload_that_is_there(server):
    for path in ("upload:0123456789abcdef", "upload:../jobs.sqlite", "upload:"):
        (problem,) = server.http.post("/v1/jobs", json=config(path)).json()["detail"]
        assert (problem["field"], "no such upload" in problem["msg"]) == ("data.path", True)


@pytest.mark.slow
def test_deleting_waits_for_what_is_in_use_and_then_removes_the_files(server, folder, tmp_path):
    table = write_csv(tmp_path / "more.csv", flowers(30))
    upload = server.http.post("/v1/datasets", content=table.read_bytes()).json()
    endless = config(upload["path"], train={"epochs": 10**6})
    server.wait_for_news(job_id := server.http.post("/v1/jobs", json=endless).json()["id"])
    job, dataset = f"/v1/jobs/{job_id}", f"/v1/datasets/{upload['id']}"
    assert [server.http.delete(route).status_code for route in (job, dataset)] == [409, 409]
    assert server.http.post(f"{job}/predict", content=table.read_bytes()).status_code == 409
    (training,) = server.children("attempt")
    server.http.post(f"{job}/cancel")
    assert haltode("delete", upload["path"], "--server", server.url).returncode == 0
    assert "no such upload" in server.http.post(f"{job}/resume").text
    assert server.http.delete(job).status_code == 204
    assert [server.http.get(route).status_code for route in (job, dataset)] == [404, 404]
    wait_for(lambda: have_ended([training]))
    wait_for(lambda: not (folder / "jobs" / job_id).exists())
    assert not (folder / "datasets" / upload["id"]).exists()
