"""Visiting the dashboard of a server that has a token, in a real browser."""

import os
from contextlib import contextmanager

from playwright.sync_api import expect

from support.servers import Server, wait_for

TOKEN = "open sesame/+="

expect.set_options(timeout=60_000)


def guarded(folder, *flags, **options):
    # Jobs share the cores with a browser, and threads that wait for each other would crawl.
    environment = os.environ | {"HALTODE_TOKEN": TOKEN, "OMP_NUM_THREADS": "1"}
    return Server(folder, *flags, env=environment, **options)


@contextmanager
def visit(browser, server, route="", url=None, **options):
    """Logged in. No script may fail or open a dialog, nor any address be foreign or secret."""
    url = url or server.url
    with browser.new_context(ignore_https_errors=True, **options) as context:
        page, faults, addresses = context.new_page(), [], []
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on(
            "console", lambda said: "Content Security" in said.text and faults.append(said.text)
        )
        page.on("dialog", lambda box: box.accept() if box.type == "confirm" else faults.append(box))
        for event in ("request", "websocket"):
            page.on(event, lambda request: addresses.append(request.url))
        page.goto(f"{url}/#/{route}")
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        yield page
        assert page.locator("main script, main img, svg a").count() == 0
    assert faults == []
    assert [a for a in addresses if url.partition("//")[2] not in a and a[:5] != "data:"] == []
    assert [a for a in addresses if "sesame" in a or TOKEN.encode().hex() in a] == []


def until(page, condition):
    """Wait for a condition in Python, while the browser's events go on being handled."""
    wait_for(lambda: page.evaluate("0") or condition())


def card(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title))


def traces(page, title, until="data.length"):
    """What a chart has been given to draw, once that meets a condition in JavaScript."""
    plot = card(page, title).locator(".js-plotly-plot")
    wait = f"""async plot => {{
        for (let tries = 0; tries < 1200; tries++) {{
            const {{ data }} = plot;
            if ({until}) return data;
            await new Promise(wake => setTimeout(wake, 50));
        }}
        throw JSON.stringify(plot.data).slice(0, 999);
    }}"""
    return plot.evaluate(wait)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def downloaded(page, name):
    with page.expect_download() as arrival:
        press(page, name)
    return arrival.value.path()
