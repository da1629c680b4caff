"""What the pages keep and say, whatever the visitor or the network does, in a real browser.

The server has no workers. Its jobs get their records from this process, so each is in just the
state that a test needs. Time-outs and polls are hurried with the browser's own clock.
"""

import re
from contextlib import contextmanager
from itertools import combinations

import numpy as np
import pytest
from playwright.sync_api import expect
from support.pages import TOKEN, card, downloaded, guarded, press, traces, until, visit
from support.runs import configure, write_csv
from support.servers import opened, report, stand_in

import haltode
from haltode.service.store.jobs import new_id, new_job
from haltode.training.config.documents import shipped_text
from haltode.training.config.limits import Limits
from haltode.training.run.outcome import run_to_the_end

MARKUP = "<img src=x onerror=alert(1)>"
MINE = "data: {name: annuli}\ntrain:\n  epochs: 100"
RUN = {
    "kind": "halting",
    "device": "cpu",
    "total_steps": 100,
    "parameters": 9,
    "data": {"name": "annuli", "train_samples": 1},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    with opened(folder) as store, guarded(folder, "--workers", "0") as server:
        server.store = store
        server.client = haltode.Client(server.url, token=TOKEN)
        yield server


@pytest.fixture(scope="module")
def tab(browser, server):
    with visit(browser, server) as page:
        page.clock.install()
        yield page


@pytest.fixture
def page(tab):
    """One tab serves every test, since loading the scripts takes longer than most tests do."""
    tab.set_viewport_size({"width": 1280, "height": 720})
    yield tab
    tab.unroute_all(behavior="ignoreErrors")
    go(tab, "nowhere")
    tab.evaluate("sessionStorage.clear()")


def go(page, route):
    """Follow a link, and wait until the earlier page has been taken down."""
    page.evaluate(
        """hash => new Promise(done => {
            addEventListener("hashchange", () => done(), {once: true});
            location.hash = hash;
        })""",
        f"#/{route}",
    )


def hurry(page, seconds=2):
    page.clock.fast_forward(1000 * seconds)


def editor(page):
    return page.get_by_label("Config", exact=True)


def failure(page):
    return page.locator(".note.bad:visible")


def evaluation(step, **figures):
    return {"type": "eval", "step": step, "samples": 3, "failed_rows": 0} | figures


def with_records(store, job, *evaluations, step=100, state="succeeded"):
    first = {"type": "step", "step": 1, "loss": 1, "run": RUN}
    report(store, job, 0, [first, *evaluations, {"type": "step", "step": step, "loss": 0.5}])
    if state != "running":
        store.finish(job, state)
    return job.id


def ended(server, name, *evaluations, **how):
    return with_records(server.store, stand_in(server.store, f"name={name}"), *evaluations, **how)


def trained(server, config):
    """The id of a job that has really been trained, here, and its result."""
    store, config = server.store, configure(config)
    job = store.claim(store.create(new_job(config, Limits())).id, 1, "stand-in")
    report(store, job, 0, [])
    *records, outcome = run_to_the_end(config, store.folders.of(job))
    assert outcome == {"type": "state", "state": "succeeded"}
    report(store, job, 0, records)
    store.finish(job, "succeeded")
    return job.id, server.client.status(job.id)["result"]


@contextmanager
def answering(page, pattern, answer):
    """Let `answer` handle these requests in place of the server. Yields those that it has had."""
    routes = []

    def handle(route):
        routes.append(route)
        answer(route)

    page.route(pattern, handle)
    yield routes
    page.unroute(pattern)


def dropping(page, pattern):
    return answering(page, pattern, lambda route: route.abort())


# The editor


def test_enter_keeps_the_indent_and_a_line_at_the_margin_is_blamed(page):
    go(page, "new")
    editor(page).fill(MINE)
    page.keyboard.type("\nseed: 1\n")
    expect(editor(page)).to_have_value(f"{MINE}\n  seed: 1\n  ")
    editor(page).fill("train:")
    page.keyboard.type("\nseed: 1")
    expect(editor(page)).to_have_value("train:\n  seed: 1")

    editor(page).fill(f"{MINE}\nmax_steps: 5\n  batch_size: 8")
    expect(page.locator(".line.wrong")).to_have_text(re.compile(r"^max_steps: 5 .*[Ii]ndent"))


def test_typing_a_shipped_configs_name_gives_it_and_undo_brings_the_draft_back(page):
    go(page, "new")
    editor(page).fill(MINE)
    page.get_by_label("Shipped config").focus()
    page.keyboard.type("twist")
    expect(editor(page)).to_have_value(shipped_text("twist").decode())
    page.get_by_label("Shipped config").select_option("oscillator")
    editor(page).press("Control+z")
    expect(editor(page)).to_have_value(MINE)

    page.get_by_label("Shipped config").select_option("twist")
    page.reload()
    page.get_by_label("Shipped config").select_option("oscillator")
    press(page, "Undo")
    expect(editor(page)).to_have_value(MINE)


def test_a_double_click_makes_one_sweep(page):
    go(page, "new")
    editor(page).fill(MINE)
    page.get_by_role("button", name="Make it a sweep").dblclick()
    assert editor(page).input_value().count("config:") == 1
    expect(page.get_by_text("A sweep of 9 jobs, valid.")).to_be_visible()


def test_a_draft_outlives_its_source(page, server):
    job = ended(server, "source")
    go(page, f"new/{job}")
    editor(page).fill(MINE)
    go(page, f"jobs/{job}")
    press(page, "Delete")
    expect(page.get_by_role("heading", name="Sweeps")).to_be_visible()
    page.go_back()
    expect(failure(page)).to_have_text(f"There is no job '{job}'. The Jobs page lists them.")
    page.go_back()
    expect(page.get_by_text("has been deleted. Your text is kept.")).to_be_visible()
    expect(editor(page)).to_have_value(MINE)


@pytest.mark.slow
def test_a_job_leads_to_fine_tuning_and_a_bare_id_is_told_its_prefix(page, server, tmp_path):
    source = ended(server, "first")
    (folder := server.store.folders.of(server.store.get(source))).mkdir(parents=True)
    (folder / "model.safetensors").write_bytes(b"No worker will read this.")
    upload = server.client.upload(write_csv(tmp_path / "bare.csv", {"bare": [1]}))
    go(page, f"jobs/{source}")
    page.get_by_role("link", name="Fine-tune").click()
    text = editor(page).input_value()
    for name in (f"job:{source}", upload):
        editor(page).fill(text.replace(f"job:{source}", f"'{name.partition(':')[2]}'"))
        expect(page.locator(".line.wrong")).to_contain_text(f"rite {name}.")
    editor(page).fill(text.replace(f"job:{source}", "model.safetensors"))
    expect(page.locator(".line.wrong")).to_contain_text(re.compile("job:ID.*the Data page"))

    editor(page).fill(text.replace("processes: 64", "processes: 1"))
    press(page, "Submit")
    expect(page.get_by_role("link", name=source[:6])).to_be_visible()
    made = server.client.status(page.url.rpartition("/")[2])
    assert made["config"]["train"]["init_from"] == f"job:{source}"


# A network that fails


def test_the_error_of_a_dropped_request_stays_and_trying_again_makes_one_job(page, server):
    def lose_the_reply(route):
        route.fetch()
        route.abort()

    def stays(button):
        with page.expect_response("**/healthz"):
            press(page, button)
        hurry(page)
        expect(failure(page)).to_contain_text("The server does not answer.")

    go(page, "new")
    editor(page).fill(f"name: dropped\n{MINE}")
    with answering(page, "**/v1/jobs", lose_the_reply):
        stays("Submit")
    press(page, "Submit")
    expect(page.locator(".state")).to_have_text("queued")
    assert len(server.client.jobs(search="dropped")) == 1
    with dropping(page, "**/cancel"):
        stays("Cancel")


def test_a_check_that_gets_a_502_is_not_repeated(page):
    page.route("**/healthz", lambda route: route.fulfill())  # A busy server would seem to be down.
    with answering(page, "**/configs/check", lambda route: route.fulfill(status=502)) as checks:
        with page.expect_response("**/healthz"):
            go(page, "new")
        expect(page.get_by_text("Not checked. The server answered 502.")).to_be_visible()
        hurry(page)
        press(page, "Submit")
        expect(failure(page)).to_contain_text("The server answered 502.")
        assert len(checks) == 2
        expect(page.locator(".problems li")).to_have_count(0)


def test_a_request_that_never_answers_times_out_under_the_banner(page, server):
    job = ended(server, "unanswered", state="running")
    go(page, "?search=unanswered")
    state, banner = page.locator(".jobs .state"), page.get_by_role("status")
    expect(state).to_have_text("running")
    with answering(page, "**/v1/jobs?*", lambda _: None) as held:
        hurry(page)
        until(page, lambda: held)
        server.store.finish(server.store.get(job), "succeeded")
        hurry(page, 10)
        expect(banner).to_contain_text("The server does not answer.")
        hurry(page)
        until(page, lambda: len(held) > 1)
        held[-1].continue_()
    expect(state).to_have_text("succeeded")
    expect(banner).to_be_hidden()

    go(page, "new")
    with answering(page, "**/v1/jobs", lambda _: None) as held:
        press(page, "Submit")
        until(page, lambda: held)
        hurry(page, 30)
        expect(failure(page)).to_contain_text("The server does not answer.")


def test_a_frozen_server_gets_the_banner_and_the_text_is_checked_on_its_return(page):
    with dropping(page, "**/healthz"), answering(page, "**/configs/check", lambda _: None) as held:
        go(page, "new")
        until(page, lambda: held)
        hurry(page, 5)
        expect(page.get_by_role("status")).to_be_visible()
        held[0].abort()
        expect(page.get_by_text("Not checked.")).to_be_visible()
    hurry(page)
    expect(page.get_by_text("One job, valid.")).to_be_visible()
    expect(page.get_by_role("status")).to_be_hidden()


def test_the_curves_go_on_after_their_websocket_falls_silent(page, server):
    job = ended(server, "silent", step=2, state="running")
    mute = """() => {
        const real = WebSocket;
        window.WebSocket = function () {
            window.WebSocket = real;
            window.isMuted = true;
            return {close() {}};
        };
    }"""
    page.evaluate(mute)
    go(page, f"jobs/{job}")
    until(page, lambda: page.evaluate("window.isMuted"))
    report(server.store, server.store.get(job), 2, [{"type": "step", "step": 3, "loss": 0.1}])
    hurry(page, 15)
    traces(page, "Total loss", "data[0].x.length === 3")


@pytest.mark.slow
def test_a_token_is_not_taken_while_the_server_is_down_and_reaches_every_tab(page, server):
    go(page, "new")
    editor(page).fill(MINE)
    with page.context.new_page() as other:
        other.goto(server.url)
        press(other, "Sign out")
        expect(page.get_by_label("Token")).to_be_visible()
        with dropping(other, re.compile("/v1/|healthz")):
            other.get_by_label("Token").fill("wrong")
            press(other, "Continue")
            expect(failure(other)).to_contain_text("The server does not answer.")
            expect(other.get_by_role("status")).to_be_visible()
        other.get_by_label("Token").fill(TOKEN)
        press(other, "Continue")
        expect(editor(page)).to_have_value(MINE)


# The lists


@pytest.mark.slow
def test_back_and_a_reload_return_to_the_same_place_in_the_list(page, server):
    row = new_job(configure("annuli_1d"), Limits(), "crowd")
    ids = [server.store.create(row | {"id": new_id()}).id for _ in range(90)]
    go(page, "?search=crowd")
    page.get_by_label("State").select_option("queued")
    press(page, "Older")
    links, tick = page.locator(".jobs td a"), page.get_by_label(f"Overlay {ids[5]}")
    expect(links).to_have_count(40)
    expect(links.first).to_be_in_viewport()
    tick.check()
    links.nth(-6).click()
    press(page, "Cancel")
    # The second half of a double click must not resume it.
    page.get_by_role("button", name="Resume").dispatch_event("click", {"detail": 2})
    assert server.client.status(ids[5])["state"] == "cancelled"
    server.client.resume(ids[5])
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(tick).to_be_checked()
        expect(tick).to_be_in_viewport()
        assert page.evaluate("scrollY") > 720
        expect(page.get_by_label("State")).to_have_value("queued")
    press(page, "Untick 1")
    expect(tick).not_to_be_checked()


def test_the_refusal_to_delete_an_upload_far_down_the_list_is_in_view(page, server, tmp_path):
    files = (write_csv(tmp_path / f"{number}.csv", {"x": [number]}) for number in range(20))
    first, *_ = map(server.client.upload, files)
    config = configure({"data": {"path": first, "targets": "x"}})
    job = server.store.create(new_job(config, Limits()))
    page.set_viewport_size({"width": 400, "height": 400})
    go(page, "data")
    button = page.locator("tr", has_text=first).get_by_role("button")
    button.click()
    expect(failure(page)).to_contain_text(f"Job {job.id} needs this dataset")
    expect(failure(page)).to_be_in_viewport()
    expect(button).to_be_in_viewport()

    page.get_by_label("Drop a").set_input_files({"name": "a.csv", "mimeType": "", "buffer": b""})
    expect(failure(page).first).to_have_text("The file is empty. Choose another.")


def test_a_bound_takes_in_the_results_that_are_shown_as_it_at_every_width(page, server):
    for figures in ({"accuracy": 2 / 3}, {"accuracy": 0.6666}, {"rmse": 0.12344}, {"rmse": 0.1235}):
        ended(server, "bounded", evaluation(100, **figures))
    go(page, "?search=bounded")
    results = page.locator("td.result")
    page.get_by_label("Accuracy").fill("66.67")
    expect(results).to_have_text(["66.67%"])
    page.get_by_label("Accuracy").fill("")
    page.get_by_label("RMSE").fill("0.1234")
    expect(results).to_have_text(["RMSE 0.1234"])
    for width in (400, 720, 760, 1280):
        page.set_viewport_size({"width": width, "height": 2000})
        expect(results).to_be_in_viewport(ratio=1)
        expect(page.get_by_role("button", name="Result")).to_be_in_viewport(ratio=1)
        assert page.locator(".jobs .table").evaluate("x => x.scrollWidth <= x.clientWidth")


# Results


def test_a_cancelled_jobs_figures_have_the_step_that_they_belong_to(page, server):
    best = evaluation(1, accuracy=0.5, best=True, validation={"accuracy": 0.75})
    later = evaluation(90, accuracy=0.25, best=False, validation={"accuracy": 0.25})
    job = ended(server, "overfitted", best, later, step=94, state="cancelled")
    go(page, "?search=overfitted")
    expect(page.locator("td.result")).to_have_text("50.00% at step 1")
    go(page, f"jobs/{job}")
    result = card(page, "is that of step 1, the best in validation")
    expect(result).to_contain_text("Test accuracy50.00%Validation accuracy75.00%")
    expect(result).not_to_contain_text("94")
    expect(page.get_by_text("Latest step94 / 100")).to_be_visible()
    expect(page.get_by_text("annuli, 1 row", exact=True)).to_be_visible()


def test_an_overlay_tells_its_runs_apart_and_says_which_are_deleted(page, server):
    names = [f"annuli_2d (loss.ponder_weight = {weight}, seed 0)" for weight in (0.01, 0.1)]
    ids = [ended(server, name, evaluation(100, accuracy=0.5)) for name in names]
    page.set_viewport_size({"width": 400, "height": 720})
    go(page, f"compare/{','.join(ids)},{new_id()}")
    states = page.locator(".state")
    expect(states).to_have_text(["succeeded", "succeeded", "deleted"])
    for name in names:
        expect(page.get_by_role("link", name=name)).to_be_in_viewport(ratio=1)
    traces(page, "Total loss", "data.length === 2")

    server.client.delete(ids[0])
    hurry(page)
    expect(states).to_have_text(["deleted", "succeeded", "deleted"])
    expect(page.locator("tbody tr").first).not_to_contain_text("50.00%")
    expect(page.locator("h1")).to_have_text("1 run")
    traces(page, "Total loss", "data.length === 1")


def test_a_search_names_its_objectives_and_its_trials_lead_to_their_jobs(page, server):
    ranges = {
        "optimizer.lr": {"low": 1e-6, "high": 1e-5},
        "loss.work_weight": {"low": 0.1, "high": 1},
    }
    sweep = server.client.sweep(
        "twist",
        overrides={"data.validation_fraction": 0.1},
        name=f"Tuesday {MARKUP}",
        trials=1,
        ranges=ranges,
        objectives=["rmse", "evaluations"],
    )
    (trial,) = server.client.jobs(sweep=sweep)
    figures = {"rmse": 2.0, "loss": 4.0, "evaluations_mean": 20.0}
    validation = evaluation(100, **figures, baseline={"name": "the mean", "rmse": 2.5})
    result = evaluation(100, **figures, validation=validation, baseline={"rmse": 3.0})
    with_records(server.store, server.store.claim(trial["id"], 1, "stand-in"), result)
    go(page, "?search=tuesday")
    expect(page.locator(".jobs td a")).to_have_text([trial["name"]])
    expect(page.locator(".sweeps code").last).to_have_text(re.compile("× 1 seed$"))

    page.get_by_role("link", name="Tuesday").click()
    goals = "1 trial for the lowest RMSE and the fewest field evaluations"
    expect(page.get_by_text(goals)).to_be_visible()
    expect(page.get_by_role("heading", name="Validation RMSE against compute")).to_be_visible()
    point, baseline = traces(page, "The mean over seeds")
    assert (point["y"], baseline["y"]) == ([2], [2.5, 2.5])
    expect(page.locator(".sweep-table")).to_contain_text("Baseline RMSE")
    for width in (400, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        expect(page.get_by_text("best", exact=True)).to_be_in_viewport(ratio=1)
    found = page.locator(".jobs td a")
    values = " ".join(page.locator(".sweep-table td > code").all_inner_texts())
    for shown in (found.inner_text(), values):
        page.get_by_label("Search").fill("nothing")
        expect(found).to_have_count(0)
        page.get_by_label("Search").fill(shown)
        expect(found).to_have_count(1)
    page.locator(".sweep-table a").click()
    expect(page.locator("h1")).to_have_text(trial["name"])


def test_an_mlp_that_learns_nothing_shows_its_baseline_and_no_flat_or_crowded_chart(
    page, server, tmp_path
):
    kinds = np.minimum(np.arange(300) % 50, 24)  # The last of the 25 classes has 52% of the rows.
    labels = [f"{MARKUP} department number {kind} of the north" for kind in kinds]
    columns = {"x": np.arange(300) % 7, "level": np.arange(300) % 3, "label": labels}
    file = write_csv(tmp_path / "many.csv", columns)
    data = {"path": str(file), "targets": "label", "difficulty": "level"}
    job, result = trained(server, {"data": data, "model": {"kind": "mlp"}, "train": {"epochs": 1}})
    go(page, f"jobs/{job}")
    warning = page.get_by_text("The model does not beat the baseline, the commonest class")
    expect(warning).to_be_in_viewport(ratio=1)
    level = result["baseline"]["accuracy"]
    expect(card(page, "Its model")).to_contain_text(f"Baseline, the commonest class{level:.2%}")
    line, *_ = traces(page, "Accuracy")
    assert (line["name"], line["y"]) == ("baseline, test", [level, level])

    traces(page, "Confusion matrix")
    for width in (1280, 400):
        page.set_viewport_size({"width": width, "height": 720})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        ticks = card(page, "Confusion matrix").locator(".xtick text, .ytick text")
        expect(ticks).to_have_count(2 * 21)
        boxes = ticks.evaluate_all("all => all.map(x => x.getBoundingClientRect().toJSON())")
        assert not any(overlap(one, other) for one, other in combinations(boxes, 2))
    assert "by_difficulty" in result
    titles = ["Total loss", "Task loss", "Accuracy", "Confusion matrix"]
    expect(page.locator("section:has(.chart):visible h3")).to_have_text(
        [re.compile(f"^{title}") for title in titles]
    )
    go(page, "?search=many.csv")
    expect(page.locator("td.result")).to_contain_text("does not beat its baseline")


def overlap(one, other):
    across = one["left"] < other["right"] and other["left"] < one["right"]
    return across and one["top"] < other["bottom"] and other["top"] < one["bottom"]


def given(text, name="file.csv"):
    return {"name": name, "mimeType": "text/csv", "buffer": text.encode()}


@pytest.mark.slow
def test_an_uploads_errors_have_buttons_that_settle_them_and_its_roles_stay(page):
    rows = "".join(f"{day:02}.02.2026;1.{day:02}0;{day % 3}\n" for day in range(1, 11))
    go(page, "data")
    page.get_by_label("Drop a CSV").set_input_files(given(f"when;x;y\n{rows}Mean;1.055;1\n"))
    expect(failure(page)).to_contain_text("row 12 ('Mean') seems to sum up")
    press(page, "Rows to leave out: 12")
    expect(page.get_by_text("10 rows, 3 columns")).to_be_visible()
    press(page, "Dates: day first")
    press(page, "Decimal comma, as in 1.234,5")
    expect(page.locator("tbody td").nth(1)).to_have_text("1010")
    expect(failure(page)).to_have_count(0)

    page.get_by_label("Kind of data").select_option("series")
    for name, role in {"when": "Time", "x": "Input", "y": "Target"}.items():
        page.get_by_label(f"Role of {name}").select_option(label=role)
    page.get_by_label("Kind of data").select_option("")
    expect(page.locator("pre")).to_contain_text("ignore: [when]")
    page.get_by_label("Kind of data").select_option("series")
    for key in ("skip_rows: [12]", "inputs: [x]", "time: when", "decimal: comma"):
        expect(page.locator("pre")).to_contain_text(key)
    page.get_by_label("Rows to leave out").fill("12, last")
    page.keyboard.press("Enter")
    expect(failure(page)).to_contain_text('"last" is not the number of a row')


@pytest.mark.slow
def test_predicting_names_its_columns_shows_the_future_and_keeps_its_last_answer(
    page, server, tmp_path
):
    days = np.arange(300)
    path = write_csv(tmp_path / "level.csv", {"day": days, "level": np.sin(days / 5)})
    data = {"path": str(path), "time": "day", "targets": "level"}
    job, _ = trained(
        server, {"data": data, "model": {"kind": "trajectory"}, "train": {"epochs": 1}}
    )
    go(page, f"jobs/{job}")
    expect(page.get_by_text('It needs the columns "day", "level".')).to_be_visible()

    cells = [f"{np.sin(day / 5):.4f}".replace(".", ",") * (day < 300) for day in range(320)]
    cells[7] = "900,5"
    text = "id;day;level\n" + "".join(f"r{day};{day};{x}\n" for day, x in enumerate(cells))
    drop = page.get_by_label("Drop a file here to predict")
    drop.set_input_files(given(text))
    shown = page.get_by_text("296 to 320 of 320 predictions for file.csv")
    expect(shown).to_be_visible()
    expect(page.locator(".predictions .note")).to_contain_text(["Row 9 has 900.5 for 'level'"])
    header, *_, last = downloaded(page, "Download predictions").read_text().splitlines()
    assert header == "row;id;day;level;predicted_level;note"
    assert re.fullmatch(r"321;r319;319;;-?\d+,\d+;", last)

    drop.set_input_files(given("day,level\n0,1\n1,0.9\n2,\nSource: us\n", "noted.csv"))
    expect(failure(page)).to_contain_text("row 5, column 'day'")
    expect(shown).to_be_visible()
    press(page, "Earlier rows")
    expect(page.get_by_text("196 to 295 of 320")).to_be_visible()
    press(page, "Rows to leave out: 5")
    expect(page.get_by_text("3 predictions for noted.csv")).to_be_visible()
