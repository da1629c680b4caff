"""The server behind a real nginx, set up as the manual says, and Postgres behind PgBouncer."""

import os
import tempfile
from pathlib import Path

import httpx
import pytest
import sqlalchemy as sa
from playwright.sync_api import expect
from support.postgres import free_port
from support.proxies import listening, nginx
from support.servers import Server

import haltode
from haltode.errors import ServiceError

pytestmark = pytest.mark.slow

TOKEN, BRIEF = "sesame", {"train.max_steps": 3, "data.test_samples": 50}


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    with (
        Server(folder / "data", env=os.environ | {"HALTODE_TOKEN": TOKEN}) as server,
        nginx(server, folder) as address,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("SSL_CERT_FILE", str(folder / "certificate"))
        yield address


@pytest.fixture
def large_file(tmp_path):
    (path := tmp_path / "large.csv").write_text("x,y\n" + "1,2\n" * 500_000)
    return path


def test_the_client_and_the_page_work_with_tls_and_a_prefix(proxy, browser, large_file):
    client = haltode.Client(f"{proxy}/haltode", token=TOKEN)
    assert client.upload(large_file)
    assert [*client.stream(client.submit("annuli_2d", BRIEF))][-1]["state"] == "succeeded"
    headers = {"Authorization": f"Bearer {TOKEN}"}
    options = {"verify": httpx.create_ssl_context(), "trust_env": False}
    assert len(httpx.get(f"{proxy}/haltode/v1/jobs/", headers=headers, **options).json()) == 1
    assert httpx.head(f"{proxy}/haltode/healthz", **options).status_code == 200

    with browser.new_context(ignore_https_errors=True) as context:
        page = context.new_page()
        page.goto(f"{proxy}/haltode/#/new")
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        with page.expect_websocket() as opened:
            page.get_by_role("button", name="Submit").click()
        opened.value.wait_for_event("framereceived", timeout=90_000)
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator(".state")).to_have_text("cancelled", timeout=60_000)


def test_what_a_proxy_lacks_is_named(proxy, large_file):
    client = haltode.Client(f"{proxy}/plain", token=TOKEN)
    with pytest.raises(ServiceError, match="client_max_body_size"):
        client.upload(large_file)
    with pytest.raises(ServiceError, match="Upgrade and Connection"):
        next(client.stream(client.submit("annuli_2d", BRIEF)))


def test_a_job_runs_through_pgbouncer_in_transaction_mode(postgres, tmp_path):
    url, port = sa.make_url(postgres.create()), free_port()
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "users").write_text(f'"{url.username}" "{url.password}"\n')
        (folder / "settings").write_text(
            f"[databases]\n* = host={url.host} port={url.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\n"
        )
        owner = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        pooled = url.set(port=port).render_as_string(hide_password=False)
        with (
            listening("pgbouncer", port, "-q", "settings", cwd=folder, user=owner),
            Server(tmp_path, url=pooled) as server,
        ):
            job = server.submit("annuli_2d", "train.epochs=3", "data.test_samples=50")
            assert server.follow(job)[-1]["state"] == "succeeded"
            assert "PreparedStatement" not in server.log()
