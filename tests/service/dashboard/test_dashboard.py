"""The dashboard in a real browser, against a real server that has a token."""

import csv
import re

import pytest
import safetensors.numpy
from playwright.sync_api import expect
from support.pages import TOKEN, card, downloaded, guarded, press, traces, visit
from support.releases import restore, warned_job
from support.servers import opened, report, stand_in

import haltode

pytestmark = pytest.mark.slow

NAME = '<script>alert(1)</script><img src=x onerror=alert(2)><a href="//x">%{y}</a>'
CURVES = ["Total loss", "Task loss", "Ponder loss", "Accuracy", "Mean halting time", "Solver steps"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with guarded(folder := tmp_path_factory.mktemp("dashboard")) as server:
        server.folder = folder
        server.client = haltode.Client(server.url, token=TOKEN)
        yield server


def steps(first, last):
    figures = ("loss", "task_loss", "ponder_loss", "halt_time_mean", "solver_steps_mean")
    return [
        {"type": "step", "step": n} | dict.fromkeys(figures, 1 / n) for n in range(first, last + 1)
    ]


def test_a_job_goes_from_the_editor_through_cancel_and_resume_to_its_model(browser, server):
    with visit(browser, server, "new") as page:
        page.get_by_label("Shipped config").select_option("annuli_2d")
        editor = page.get_by_label("Config", exact=True)
        good = editor.input_value().replace("name: annuli_2d", f"name: '{NAME}'")
        good = good.replace("epochs: 100", "epochs: 20")
        editor.fill(good.replace("tsit5", "tsit").replace("batch_size", "bach_size"))
        press(page, "Submit")
        lines = [r"method: tsit +Unknown value 'tsit'", r"bach_size: 256 +Unknown key"]
        expect(page.locator(".line.wrong")).to_have_text(list(map(re.compile, lines)))
        editor.fill(good.replace("[64, 64]", "[64, 64]]"))
        expect(page.locator(".line.wrong")).to_contain_text("field_hidden")
        editor.fill(good)
        ahead = server.client.submit(
            "annuli_1d", {"train.epochs": 10**6}
        )  # So it cannot end first.
        press(page, "Submit")

        press(page, "Cancel")
        expect(page.locator("h1")).to_have_text(NAME)
        expect(page.locator(".state")).to_have_text("cancelled")
        press(page, "Resume")
        server.client.cancel(ahead)
        expect(page.locator(".state")).to_have_text("succeeded")
        job = server.client.status(page.url.rpartition("/")[2])
        evaluations = [r for r in server.client.metrics(job["id"]) if r["type"] == "eval"]
        *_, tested = traces(page, "Accuracy", "data.at(-1).x.at(-1) === 220")
        assert tested["y"] == [record["accuracy"] for record in evaluations]
        expect(page.locator("section:visible h3")).to_contain_text(
            [*CURVES, "over training", "by class", "map"]
        )
        expect(card(page, "by class")).to_contain_text("at step 220")
        assert len(traces(page, "Halting map")) == 1 + 2 * 3
        assert "head.weight" in safetensors.numpy.load(
            downloaded(page, "Download model").read_bytes()
        )
        with downloaded(page, "Download CSV").open() as file:
            assert sum(row["type"] == "step" for row in csv.DictReader(file)) == 220

        page.get_by_role("link", name="Edit a copy").click()
        expect(page.get_by_text("One job, valid.")).to_be_visible()
        page.get_by_role("link", name="Jobs", exact=True).click()
        page.get_by_role("link", name=NAME).first.click()
        press(page, "Delete")
        expect(page.get_by_role("heading", name="Sweeps")).to_be_visible()
        assert job["id"] not in [other["id"] for other in server.client.jobs()]


def test_a_sweep_shows_accuracy_against_compute_and_its_runs_overlay(browser, server):
    with visit(
        browser, server, "new", viewport={"width": 375, "height": 700}, color_scheme="dark"
    ) as page:
        editor = page.get_by_label("Config", exact=True)
        editor.fill(f"name: '{NAME}'\ndata: {{name: mnist_5k}}\ntrain: {{max_steps: 3}}")
        press(page, "Make it a sweep")
        expect(page.get_by_text("A sweep of 9 jobs, valid.")).to_be_visible()
        editor.fill(editor.input_value().replace("0.01, 0.1", "-1").replace("seeds: 3", "seeds: 1"))
        expect(page.locator(".line.wrong")).to_contain_text("loss.ponder_weight")
        editor.fill(editor.input_value().replace("-1", "9"))
        press(page, "Submit")
        expect(page.locator(".state")).to_have_text(["succeeded"] * 3)
        table = server.client.table(page.url.rpartition("/")[2])
        *drawn, _baseline = traces(page, "The mean over seeds", "data.length === 3")
        figures = [
            [row["metrics"][key]["mean"] for key in ("evaluations_mean", "accuracy")]
            for row in table
        ]
        assert [trace["x"] + trace["y"] for trace in drawn] == figures

        for box in page.get_by_role("checkbox").all():
            box.check()
        press(page, "Overlay")
        expect(page.locator("th")).to_contain_text(["Job", "State", "loss.ponder_weight"])
        expect(page.locator("td:not(.name) code")).to_have_text(["9", "0.001"])
        traces(page, "Ponder loss", "data.length === 4")
        plot = card(page, "Ponder loss").locator(".js-plotly-plot")
        plot.evaluate("plot => Plotly.Fx.hover(plot, {xval: 2})")
        expect(plot.locator(".hoverlayer")).to_contain_text(NAME[:20])

        page.locator("td a").first.click()
        expect(page.locator(".images canvas")).to_have_count(16)
        assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_the_curves_have_no_gap_after_the_server_is_killed_mid_stream(browser, tmp_path):
    with opened(tmp_path) as store, guarded(tmp_path, "--workers", "0") as server:
        report(store, job := stand_in(store), 0, steps(1, 50))
        with visit(browser, server, f"jobs/{job.id}") as page:
            traces(page, "Total loss", "data[0].x.length === 50")
            report(store, job, 50, steps(51, 100))  # These come over the websocket.
            traces(page, "Total loss", "data[0].x.length === 100")
            server.process.kill()
            expect(page.get_by_role("status")).to_be_visible()
            report(store, job, 100, steps(101, 200))
            with page.expect_websocket(), guarded(tmp_path, "--workers", "0", port=server.port):
                traces(page, "Total loss", "data[0].x.length >= 200")
                report(store, job, 200, steps(201, 250))
                (line,) = traces(page, "Total loss", "data[0].x.length >= 250")
                assert line["x"] == list(range(1, 251))
                expect(page.get_by_role("status")).to_be_hidden()

                # 100,000 records are drawn as a few hundred points, which keep a single spike.
                many = steps(251, 100_000)
                many[70_000]["loss"] = 7
                page.get_by_role("link", name="Jobs", exact=True).click()
                report(store, job, 250, many)
                page.go_back()
                _, high, mean = traces(page, "Total loss", "data[0].x.at(-1) === 100000")
                assert (max(high["y"]), len(mean["x"])) == (7, 300)
                zoom = "{'xaxis.range[0]': 501, 'xaxis.range[1]': 600}"
                card(page, "Total loss").locator(".js-plotly-plot").evaluate(
                    f"plot => void Plotly.relayout(plot, {zoom})"
                )
                (line,) = traces(page, "Solver steps", "data.length === 1")
                assert line["x"] == list(range(500, 601))


def test_a_wrong_token_is_asked_for_again_and_shows_nothing(browser, server):
    with browser.new_page() as page:
        page.goto(server.url)
        page.get_by_label("Token").fill("wrong")
        press(page, "Continue")
        expect(page.get_by_text("That token is not the server's.")).to_be_visible()
        opens = """protocols => new Promise(done => Object.assign(
            new WebSocket(`ws://${location.host}/v1/jobs/x/stream`, protocols),
            {onopen: () => done(true), onerror: () => done(false)}))"""
        for token, expected in (("wrong", False), (TOKEN, True)):
            assert page.evaluate(opens, ["haltode", f"bearer.{token.encode().hex()}"]) == expected
    assert server.http.get("/static/..%2Fguard.py").status_code == 404


def test_a_search_marks_its_best_trial_whose_page_has_work_against_difficulty(browser, server):
    brief = {"train.max_steps": 2, "data.train_samples": 300, "data.test_samples": 300}
    ranges = {"optimizer.lr": {"low": 1e-3, "high": 0.1}}
    sweep = server.client.sweep("twist", overrides=brief, trials=1, ranges=ranges)
    with visit(browser, server, f"sweeps/{sweep}") as page:
        expect(page.locator("td strong")).to_have_text("best")
        page.locator("td a").first.click()
        result = server.client.jobs(sweep=sweep)[0]["result"]
        for title, key in (("Halting time", "halt_time"), ("Field evaluations", "evaluations")):
            (line,) = traces(page, f"{title} against difficulty")
            assert line["y"] == result["by_difficulty"][f"{key}_mean"]
        expect(card(page, "time against")).to_contain_text(f"{result['halt_time_correlation']:.2f}")

        with opened(server.folder) as store:
            first, second = steps(1, 2)
            first["warnings"] = {"t_max": "Too late.", "blow_up": "Too large."}
            report(store, job := stand_in(store), 0, [first])
            page.goto(f"{server.url}/#/jobs/{job.id}")
            notes = page.locator("p.note", has_text="At step")
            expect(notes).to_have_count(2)
            report(store, job, 1, [second | {"warnings": {"t_max": None}}])
            expect(notes).to_have_text(["At step 1: Too large."])
            store.cancel(id=job.id)


@pytest.mark.parametrize("stored", ["service-0.1.0-256b35a", "service-0.1.0-c5388f5"])
def test_a_warning_that_a_release_stored_is_shown(browser, tmp_path, stored):
    job = warned_job(restore(stored, tmp_path), "cancelled")
    with (
        guarded(tmp_path, "--workers", "0") as server,
        visit(browser, server, f"jobs/{job}") as page,
    ):
        note = page.locator("p.note", has_text="At step")
        expect(note).to_contain_text("At step 1: 100% of the samples ran to t_max")


def test_a_fit_shows_its_parameters_its_failures_and_what_it_was_judged_on(browser, server):
    job = server.client.submit("oscillator", {"train.epochs": 2})
    with visit(browser, server, f"jobs/{job}") as page:
        expect(page.locator(".state")).to_have_text("succeeded")
        done = server.client.status(job)
        omega = done["result"]["field_parameters"]["omega"]
        expect(page.locator(".evaluation")).to_contain_text(f"Fitted omega{omega:.4g}")
        traces(page, "Continuity loss")
        traces(page, "Solver steps")
        expect(card(page, "Ponder loss")).to_have_count(0)

        with opened(server.folder) as store:
            judged = {"split": "train", "failed_rows": 2, "samples": 8, "stopped_early": True}
            records = [steps(1, 1)[0] | {"run": done["run"]}, done["result"] | judged]
            report(store, other := stand_in(store), 0, records)
            page.goto(f"{server.url}/#/jobs/{other.id}")
            notes = page.locator("p.note")
            expect(notes).to_contain_text(["2 of 8 forecasts failed", "stopped early"])
            assert traces(page, "Total loss", "data.length === 2")[1]["name"] == "training set"
            store.cancel(id=other.id)
