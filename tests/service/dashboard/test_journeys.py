"""From a user's own file to its predictions, in a real browser, on each kind of deployment."""

import csv
import math
import re
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from support.equations import ORAL, bateman, in_scipy, subjects
from support.pages import TOKEN, card, downloaded, guarded, press, traces, visit
from support.proxies import nginx
from support.runs import configure, cooling, flowers, write_csv

import haltode
from haltode.training.config.documents import dump
from haltode.training.data.datasets import load_dataset

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>, %{y}"
DROP = """(zone, [name, text]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([text], name));
    zone.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


@pytest.fixture
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("journeys")
    url = request.getfixturevalue("postgres").create() if "postgres" in request.param else None
    with guarded(folder / "data", url=url) as server, ExitStack() as stack:
        server.client, server.front = haltode.Client(server.url, token=TOKEN), server.url
        if "nginx" in request.param:
            server.front = stack.enter_context(nginx(server, folder)) + "/haltode"
        yield server


def assign(page, **roles):
    for name, role in roles.items():
        page.get_by_label(f"Role of {name}", exact=True).select_option(label=role)


def train(page, server, button="Train"):
    """The job's page is left while it trains, since drawing it live costs more than training."""
    press(page, button)
    page.wait_for_url("**/jobs/*")
    job = page.url.rpartition("/")[2]
    page.get_by_role("link", name="Data", exact=True).click()
    ended = server.client.wait(job, timeout=300)
    page.go_back()
    expect(page.locator(".state")).to_have_text("succeeded")
    return ended


def predict(page, file):
    page.get_by_label("Drop a file here to predict").set_input_files(file)
    with downloaded(page, "Download predictions").open() as saved:
        return list(csv.DictReader(saved))


@pytest.mark.parametrize("server", ["postgres behind nginx"], indirect=True)
def test_a_table_goes_from_its_file_to_predictions_and_its_job_is_found(browser, server, tmp_path):
    columns = {"id": range(150)} | flowers()
    columns["species"] = [MARKUP if name == "setosa" else name for name in columns["species"]]
    as_saved = "Our garden\n" + "".join(
        ";".join(str(cell).replace(".", ",") for cell in row) + "\n"
        for row in [columns, *zip(*columns.values(), strict=True)]
    )
    with visit(browser, server, "data", server.front) as page:
        page.locator(".drop").evaluate(DROP, ["Gärten <b>.csv", as_saved])
        expect(page.locator("h1")).to_have_text("Gärten <b>.csv")
        expect(page.locator(".column div:first-of-type")).to_have_text(
            ["number"] * 3 + ["text"] * 2
        )
        first = [
            "0",
            f"{columns['length'][0]:g}",
            f"{columns['width'][0]:g}",
            columns["site"][0],
            MARKUP,
        ]
        expect(page.locator("tbody tr").first.locator("td")).to_have_text(first)
        expect(page.locator(".note:visible")).to_have_count(1)  # It tells of the title.
        assign(page, species="Target", site="Leave out")
        expect(page.locator("pre")).to_contain_text("ignore: [site, id]")

        page.get_by_role("link", name="Edit it first").click()
        editor = page.get_by_label("Config", exact=True)
        editor.fill(editor.input_value().replace("species", "speceis"))
        expect(page.locator(".line.wrong")).to_contain_text("Did you mean 'species'?")
        page.go_back()
        expect(page.get_by_label("Role of species")).to_have_value("targets")
        job = train(page, server)
        assert job["result"]["accuracy"] == 1
        expect(page.get_by_text(f"30 test samples at step {job['step']}").first).to_be_visible()
        (matrix,) = traces(page, "Confusion matrix", "data[0].z.every((row, i) => row[i] === 1)")
        assert matrix["text"] == [["10", "", ""], ["", "10", ""], ["", "", "10"]]
        expect(card(page, "Confusion matrix").locator(".ytick text").first).to_contain_text(MARKUP)

        lacking = write_csv(tmp_path / "lacking.csv", {"length": [7000, 5000]})
        page.get_by_label("Drop a file here to predict").set_input_files(lacking)
        expect(page.locator(".note.bad:visible")).to_contain_text("'width'")
        new = write_csv(tmp_path / "new.csv", {"WIDTH": [0.05, 0.05], "Length": [7000, 5000]})
        assert [row["label"] for row in predict(page, new)] == ["virginica", MARKUP]
        expect(page.locator(".predictions td:nth-child(2)")).to_have_text(["virginica", MARKUP])

        page.get_by_role("link", name="Data", exact=True).click()
        page.get_by_role("link", name="Gärten <b>.csv").click()
        assign(page, length="Target")
        expect(page.locator("pre")).to_contain_text("targets: [length]")
        page.get_by_role("link", name="Edit it first").click()
        expect(editor).to_have_value(re.compile("epochs: 300"))
        editor.fill(editor.input_value().replace("epochs: 300", "epochs: 40"))
        regression = train(page, server, "Submit")
        dots, _ = traces(page, "Predicted against true length")
        assert np.corrcoef(dots["x"], dots["y"])[0, 1] > 0.9

        server.client.cancel(server.client.submit("annuli_1d", {"train.epochs": 10**6}))
        page.get_by_role("link", name="Jobs", exact=True).click()
        page.get_by_label("Search").fill("GÄRTEN")
        press(page, "Result")
        ids, best_first = page.locator("td.name code"), [job["id"][:6], regression["id"][:6]]
        expect(ids).to_have_text(best_first)
        press(page, "Result")
        page.locator("td a").first.click()
        page.go_back()
        page.reload()
        expect(ids).to_have_text(best_first[::-1])
        page.get_by_label("Accuracy").fill("99.5")
        expect(ids).to_have_text(best_first[:1])
        page.get_by_label("From").fill("2999-01-01")
        expect(page.get_by_text("There are no such jobs.")).to_be_visible()


@pytest.mark.parametrize("server", ["sqlite"], indirect=True)
def test_a_time_series_goes_from_its_file_to_forecasts(browser, server, tmp_path):
    with visit(browser, server, "data", server.front) as page:
        page.get_by_label("Drop a CSV").set_input_files(write_csv(tmp_path / "tea.csv", cooling()))
        page.get_by_label("Kind of data").select_option("series")
        assign(page, time="Time", celsius="Target")
        expect(page.locator(".note.bad:visible")).to_contain_text(re.compile("tea.csv.*same time"))
        expect(page.locator(".note.bad:visible")).to_contain_text("the role “Series”")
        assign(page, cup="Series")
        job = train(page, server)
        expect(page.get_by_text(f"2 test series at step {job['step']}")).to_be_visible()
        expect(card(page, "Forecasts of celsius")).to_contain_text("% of its spread")
        drawn = traces(page, "Forecasts of celsius")
        names = ["given", "measured", "baseline", "forecast"]
        assert [trace["name"] for trace in drawn] == names * 2
        assert drawn[1]["x"][-1].startswith("2026-03-01T09:5")
        assert drawn[3]["y"][-1] == pytest.approx(drawn[1]["y"][-1], abs=2)

        minutes = np.array([0, 5, 10, 30, 50])
        times = [f"2026-03-01 09:{minute:02}" for minute in minutes]
        celsius = 20 + 45 * np.exp(-minutes / 25)
        new = write_csv(tmp_path / "new.csv", {"time": times, "celsius": [*celsius[:3], "", ""]})
        forecast = [float(row["predicted_celsius"]) for row in predict(page, new)]
        assert forecast == pytest.approx(celsius, abs=2)


@pytest.mark.parametrize("server", ["sqlite"], indirect=True)
def test_equations_are_written_on_screen_and_fitted(browser, server, tmp_path):
    data = subjects(14)
    columns = data | {"Subject": [MARKUP[:6] + str(number) for number in data["Subject"]]}
    values, errors, _ = in_scipy(
        lambda x: bateman(data["t"], data["Dose"], *x) - data["conc"], [0.1, 1, 0.05]
    )
    with visit(browser, server, "data", server.front) as page:
        page.get_by_label("Drop a CSV").set_input_files(write_csv(tmp_path / "drug.csv", columns))
        page.get_by_label("Kind of data").select_option("equations")
        assign(page, t="Time", Subject="Series", conc="Target")
        page.get_by_role("link", name="Write the equations").click()
        editor = page.get_by_label("Config", exact=True)
        expect(editor).to_have_value(re.compile("may use: t, Dose"))
        start = editor.input_value().partition("model:")[0]
        text = start + dump({"model": {"kind": "equations"} | ORAL})
        editor.fill(text.replace("gut: Dose", "gut: Dosis"))
        expect(page.locator(".line.wrong")).to_contain_text(re.compile("gut: .*mean 'Dose'"))
        editor.fill(text)
        train(page, server, "Submit")

        cells = page.locator(".estimates tbody tr").nth(1).locator("td").all_inner_texts()
        assert cells[0] == "ka"
        assert list(map(float, cells[1:3])) == pytest.approx([values[1], errors[1]], rel=2e-3)
        low, high = map(float, cells[3].split(" to "))
        assert (high - low) / errors[1] == pytest.approx(2 * 1.98, rel=0.02)
        expect(page.locator(".estimates")).to_contain_text(re.compile("fit as well.*Correlation"))
        curve, measured, *others = traces(page, "Fit of conc")
        assert (measured["y"], len(others)) == (pytest.approx(data["conc"][:9], rel=1e-5), 22)
        assert curve["y"] == pytest.approx(bateman(np.array(curve["x"]), 3, *values), rel=1e-3)
        expect(card(page, "Fit of conc")).to_contain_text(f"{MARKUP[:6]}12")
        gut = traces(page, "Hidden state gut")[0]
        assert gut["y"] == pytest.approx(3 * np.exp(-values[1] * np.array(gut["x"])), abs=1e-3)
        residuals = traces(page, "Residuals of conc")[0]["y"]
        expected = (data["conc"] - bateman(data["t"], 3, *values))[:9]
        assert residuals == pytest.approx(expected, abs=1e-3)
        press(page, "Later series")
        traces(page, "Fit of conc", "data.length === 4")

        (row,) = predict(page, write_csv(tmp_path / "new.csv", {"Dose": [4], "t": [2]}))
        assert float(row["conc"]) == pytest.approx(bateman(2, 4, *values), rel=1e-3)
        assert float(row["gut"]) == pytest.approx(4 * np.exp(-2 * values[1]), rel=1e-3)

        page.get_by_role("link", name="Edit a copy").click()
        expect(editor).to_have_value(re.compile("- ke \\* blood"))
        with_net = editor.input_value().replace("- ke * blood", "- blood * (ke + net(blood))")
        editor.fill(with_net + "train: {epochs: 20, eval_every: 20}\n")
        train(page, server, "Submit")
        expect(page.locator(".note.prominent").last).to_contain_text("The data cannot tell ke")
        learned, _ = traces(page, "Learned net(blood) in derivatives.blood")
        assert len(set(learned["y"])) == 40


@pytest.mark.parametrize("server", ["sqlite"], indirect=True)
def test_addition_halts_after_a_third_of_the_work_and_its_page_shows_how(browser, server):
    job = server.client.wait(server.client.submit("addition"), timeout=600)
    result, model = job["result"], server.client.load_model(job["id"])
    assert result["exact_match"] >= 0.99

    # With three times that work for every sum, the same field gets fewer sums right.
    test, fixed = load_dataset(configure("addition")).test, model.module
    steps = math.ceil(3 * result["evaluations_mean"]) - 1
    field, options = haltode.as_field(fixed.block.field), {"method": "euler", "dt": 1.0}
    with torch.no_grad():
        sol = haltode.solve(field, fixed.encode(test.inputs), t1=steps, engine="fused", **options)
        exact = ((fixed.read(sol.y) > 0) == test.targets).flatten(1).all(1).float().mean()
    assert sol.stats.evaluations.min() >= 3 * result["evaluations_mean"]
    assert exact < result["exact_match"] - 1e-6

    # Twice as long as any that it was tested on: 2⁴⁰ − 1 + 1 carries through forty places.
    a, b = ([list(map(int, f"{x:064b}"))] for x in (2**40 - 1, 1))
    signed = {"Authorization": f"Bearer {TOKEN}"}
    reply = server.http.post(f"/v1/jobs/{job['id']}/predict", json={"a": a, "b": b}, headers=signed)
    (row,) = reply.json()["predictions"]
    assert [i for i in range(64) if row[f"probability_sum_{i}"] > 0.5] == [63 - 40]

    with visit(browser, server, f"jobs/{job['id']}") as page:
        expect(page.locator(".evaluation")).to_contain_text(re.compile(r"Exact match(99|100)\."))
        (line,) = traces(page, "Field evaluations against difficulty")
        assert line["y"][-1] > 2 * line["y"][0]
        layers = page.locator(".working").last.locator(".places")
        expect(layers.first).to_be_visible()
        a, b, first, *_, last, true = (int(x, 2) for x in layers.all_text_contents())
        assert (a + b) % 2**32 == true == last != first
        assert layers.nth(2).locator(".wrong").count() == (first ^ true).bit_count()
