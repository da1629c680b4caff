"""Written equations through a real server: refused at their line, or fitted and used."""

import numpy as np
import pytest
from support.equations import bateman, in_scipy, subjects
from support.runs import cooling, write_csv
from support.servers import Server

from haltode.training.config.documents import parse

pytestmark = pytest.mark.slow

ORAL = """\
data: {path: "%s", time: t, series: Subject, targets: [conc]}
model:
  kind: equations
  parameters: {ke: 0.1, ka: 1, Cl: {start: 0.05, min: 0}}
  t0: 0
  states:
    gut: Dose
    blood: 0
  derivatives:
    gut: -ka * gut
    blood: ka * gut - ke * blood
  observe: {conc: blood * ke / Cl}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("equations")) as server:
        yield server


def upload(server, folder, columns):
    content = write_csv(folder / "data.csv", columns).read_bytes()
    return server.http.post("/v1/datasets", content=content).json()


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("gut: Dose", "gut: Dosis", 7, "Unknown name 'Dosis'. Did you mean 'Dose'?"),
        ("    gut: -ka * gut\n", "", 7, "gut has no derivative"),
        ("ka: 1,", "ka: 1, V: 1,", 4, "V is not used"),
        ("-ka * gut", "open(gut)", 10, "Unknown function 'open'"),
        ("-ka * gut", "ka + " * 100_000 + "1", 10, "may have 2,000"),
        ("t0: 0", "t0: 2026-01-01", 5, "a number"),
    ],
    ids=lambda x: str(x)[:12],
)
def test_a_slip_is_refused_at_its_line_before_it_is_queued(server, tmp_path, old, new, line, words):
    text = (ORAL % upload(server, tmp_path, subjects())["path"]).replace(old, new)
    before = server.http.get("/v1/jobs").json()
    reply = server.http.post("/v1/jobs", content=text)
    (problem,) = reply.json()["detail"]
    assert (reply.status_code, problem["line"]) == (422, line)
    assert words in problem["msg"]
    assert len(server.http.get("/v1/jobs").json()) == len(before)


def test_a_fit_is_streamed_and_then_predicts(server, tmp_path):
    data = subjects()
    text = ORAL % upload(server, tmp_path, data)["path"]
    job = server.http.post("/v1/jobs", content=text).json()["id"]
    *steps, result, end = server.follow(job)
    assert (end["state"], steps[-1]["step"]) == ("succeeded", result["step"])
    values, errors, _ = in_scipy(
        lambda x: bateman(data["t"], data["Dose"], *x) - data["conc"], [0.1, 1, 0.05]
    )
    assert list(result["field_parameters"].values()) == pytest.approx(values, rel=1e-4)
    assert list(result["standard_errors"].values()) == pytest.approx(errors, rel=1e-3)
    assert server.job(job)["result"]["standard_errors"] == result["standard_errors"]
    assert "standard_errors.ka" in server.http.get(f"/v1/jobs/{job}/metrics.csv").text

    reply = server.http.post(f"/v1/jobs/{job}/predict", content="Dose;t\n4;2,5\n").json()
    (row,) = reply["predictions"]
    assert row["conc"] == pytest.approx(bateman(2.5, 4, *values), rel=1e-3)
    assert row["gut"] == pytest.approx(4 * np.exp(-2.5 * values[1]), rel=1e-3)


def test_an_upload_gets_equations_to_rewrite_once_its_dates_have_a_unit(server, tmp_path):
    made = upload(server, tmp_path, cooling() | {"Volume (l) #: x": [0.2] * 200})
    keys = {"equations": True, "time": "time", "series": "cup", "targets": "celsius"}
    route = f"/v1/datasets/{made['id']}/config"
    (problem,) = server.http.get(route, params=keys).json()["detail"]
    assert "`data.time_unit: days`" in problem["msg"]
    text = server.http.get(route, params=keys | {"time_unit": "minutes"}).json()["text"]
    assert "may use: t, Volume_l_x\n" in text
    assert parse(text.encode())["model"]["derivatives"] == {"celsius": "-k * celsius"}
    assert server.http.post("/v1/configs/check", content=text).json()["kind"] == "job"
