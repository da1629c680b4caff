"""What the server says of a file before any job reads it."""

import io

import numpy as np
import pandas as pd
import pytest
from support.runs import cooling, flowers, write_csv
from support.servers import Server

from haltode.training.config.documents import parse

MESSY = """Survey of 2026
Patient ID;Who;When;1e3;Weight;Site;Typo;Outcome
""" + "".join(
    f"{n};person {n};{13 + n % 9}.02.2026;{n % 4};{'NA' if n == 1 else f'{60 + n},5'};"
    f"{'AB'[n % 2]};{'3.o' if n == 7 else n % 3};{['well', 'ill'][n % 2]}\n"
    for n in range(30)
)


@pytest.fixture(scope="module")
def allowed(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="module")
def server(tmp_path_factory, allowed):
    with Server(tmp_path_factory.mktemp("inspecting"), "--allow-path", allowed) as server:
        yield server


def upload(server, content, name="bad.csv"):
    made = server.http.post("/v1/datasets", content=content, params={"name": name}).json()
    return f"/v1/datasets/{made['id']}", made["path"]


def problems(reply):
    assert reply.status_code == 422, reply.text
    return {problem["field"]: problem["msg"] for problem in reply.json()["detail"]}


def test_a_preview_has_each_columns_type_its_cells_as_read_and_what_was_left_out(server):
    route, _ = upload(server, MESSY.encode("utf-16"))
    seen = server.http.get(f"{route}/preview").json()
    columns = {column["name"]: column for column in seen["columns"]}
    types = ["number", "text", "time", "number", "number", "text", "number", "text"]
    assert (seen["rows"], [column["type"] for column in columns.values()]) == (30, types)
    assert (columns["Weight"]["first"][:3], columns["Weight"]["missing"]) == (
        ["60.5", "", "62.5"],
        1,
    )
    assert "bad.csv, row 10, column 'Typo'" in columns["Typo"]["problem"]
    assert any("day first" in notice for notice in seen["notices"])
    assert len(seen["notices"]) == 2  # The other is of the title.


def test_a_workbook_is_previewed_like_its_csv(server):
    frame = pd.DataFrame({"age": [34, 29, 51], "married": [*"NYN"], "mass": [60.5, None, 71.125]})
    frame.to_excel(book := io.BytesIO(), index=False)
    routes = [upload(server, x)[0] for x in (book.getvalue(), frame.to_csv(index=False))]
    one, other = (server.http.get(f"{route}/preview").json() for route in routes)
    assert one == other
    assert (one["rows"], [column["name"] for column in one["columns"]]) == (3, list(frame))


@pytest.mark.slow
def test_a_first_config_leaves_out_what_cannot_be_used_and_trains(server):
    route, path = upload(server, MESSY.encode("utf-16"))
    text = server.http.get(
        f"{route}/config", params={"targets": "Outcome", "ignore": "1e3"}
    ).json()["text"]
    ignored = ["1e3", "Patient ID", "Who", "When", "Typo"]
    data = {"path": path, "targets": ["Outcome"], "ignore": ignored, "missing": "mean"}
    assert parse(text.encode())["data"] == data
    job = server.http.post("/v1/jobs", content=text).json()
    *_, evaluation, outcome = server.follow(job["id"])
    assert (job["name"], outcome["state"], evaluation["accuracy"]) == ("bad.csv", "succeeded", 1)
    assert server.http.get(f"/v1/jobs/{job['id']}/config").json()["text"] == text
    assert (
        "'3.o'" in problems(server.http.get(f"{route}/config", params={"targets": "Typo"}))["data"]
    )


def test_a_heading_of_two_lines_is_shown_as_a_config_can_name_it(server):
    route, _ = upload(server, b'x,"mass\n(kg)"\n1,1.5\n2,2.5\n3,3.5\n')
    name = server.http.get(f"{route}/preview").json()["columns"][1]["name"]
    assert "[mass (kg)]" in server.http.get(f"{route}/config", params={"targets": name}).text


def test_what_is_ambiguous_is_said_and_can_be_settled(server):
    route, _ = upload(server, b"when;x\n01.02.2026;1,250\n02.03.2026;2,500\n")
    when, x = server.http.get(f"{route}/preview").json()["columns"]
    assert "day_first" in when["problem"]
    assert "data.decimal" in x["problem"]
    settled = {"decimal": "comma", "time_format": "day_first"}
    when, x = server.http.get(f"{route}/preview", params=settled).json()["columns"]
    assert (when["problem"], x["first"]) == (None, ["1.25", "2.5"])


def test_arrays_are_shown_by_their_shape_and_a_damaged_file_by_its_name(server):
    np.savez(archive := io.BytesIO(), x=np.zeros((4, 8, 8)), y=[0, 1, 0, 1])
    route, _ = upload(server, archive.getvalue())
    x, y = server.http.get(f"{route}/preview").json()["columns"]
    assert (x["type"], x["first"], y["first"]) == ("array", ["8 × 8"] * 4, ["0", "1", "0", "1"])
    route, _ = upload(server, archive.getvalue()[:200], "cut.npz")
    assert "cut.npz is damaged" in problems(server.http.get(f"{route}/preview"))["data"]


def test_a_wrong_column_is_refused_on_its_line_and_nothing_is_queued(server, tmp_path):
    _, path = upload(server, write_csv(tmp_path / "a", flowers()).read_bytes(), "flowers.csv")
    config = f"data:\n  path: {path}\n  targets: speceis\n  ignore: [SITE, hight]\n"
    before = server.http.get("/v1/jobs").json()
    for route in ("/v1/configs/check", "/v1/jobs"):
        found = problems(reply := server.http.post(route, content=config))
        assert "flowers.csv lacks. Did you mean 'species'?" in found["data.targets"]
        assert "'hight'" in found["data.ignore"]
        assert [problem["line"] for problem in reply.json()["detail"]] == [3, 4]
    sweep = {"config": {"data": {"path": path}}, "grid": {"data.targets": ["width", "depth"]}}
    assert "'depth'" in problems(server.http.post("/v1/sweeps", json=sweep))["grid.data.targets"]
    _, other = upload(server, b"length,width\n1,2\n3,4\n", "test.csv")
    data = {"path": path, "test_path": other, "targets": "species", "ignore": "site"}
    assert list(problems(server.http.post("/v1/jobs", json={"data": data}))) == ["data.targets"]
    assert server.http.get("/v1/jobs").json() == before


def test_a_file_in_an_allowed_folder_is_checked_as_it_is_now(server, allowed):
    data = {"path": str(allowed / "cups.csv"), "time": "time", "series": "cup", "targets": "kelvin"}
    config = {"data": data, "model": {"kind": "trajectory"}}
    assert server.http.post("/v1/configs/check", json=config).is_success  # It may be there in time.
    write_csv(allowed / "cups.csv", cooling())
    assert "data.targets" in problems(server.http.post("/v1/configs/check", json=config))
    write_csv(allowed / "cups.csv", cooling() | {"kelvin": range(200)})
    assert server.http.post("/v1/configs/check", json=config).is_success


@pytest.mark.slow
def test_a_jobs_error_names_the_file_as_its_owner_does(server):
    _, path = upload(server, MESSY.encode("utf-16"))
    config = {"data": {"path": path, "targets": "Outcome", "features": "Typo"}}
    (outcome,) = server.follow(server.http.post("/v1/jobs", json=config).json()["id"])
    assert outcome["error"].startswith("bad.csv, row 10, column 'Typo'")
