"""The store amid a full disk, a rival request, and databases that were not made for it."""

import os
import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from threading import Barrier
from unittest import mock

import httpx
import psycopg
import pytest
from support.postgres import free_port
from support.runs import configure
from support.servers import HALTODE, Server, descendants, have_ended, opened, stand_in, wait_for

from haltode.errors import ConfigError, ServiceError
from haltode.service.store.database import DATABASE_ERRORS
from haltode.service.store.jobs import new_job
from haltode.service.store.reserve import is_disk_full
from haltode.service.store.uploads import Uploads
from haltode.service.workers.dispatch import Dispatcher
from haltode.training.config.limits import Limits
from haltode.training.scratch import remove_abandoned, scratch_folder


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    yield tmp_path
    subprocess.run(["umount", "-l", tmp_path], check=True)


def fill(disk):
    with (disk / "filler").open("ab", buffering=0) as filler, suppress(OSError):
        while filler.write(bytes(4096)):
            pass


def test_a_job_is_cancelled_and_deleted_on_a_full_disk(small_disk):
    with opened(small_disk) as store:
        reserve, job = store.database.reserve, stand_in(store)
        reserve.refill()
        assert not reserve.is_all_that_is_left()
        fill(small_disk)
        assert reserve.is_all_that_is_left()
        with pytest.raises(DATABASE_ERRORS, check=is_disk_full):
            stand_in(store)

        store.cancel(id=job.id)
        assert store.get(job.id).state == "cancelled"
        fill(small_disk)  # Another program takes what was freed.
        store.delete(id=job.id)
        fill(small_disk)
        store.purge()
        assert store.database.rows(store.database.tables["jobs"].select()) == []


@pytest.mark.slow
def test_a_server_starts_on_a_full_disk_even_after_a_kill_and_its_jobs_wait(small_disk):
    with opened(small_disk) as store:
        store.database.reserve.refill()
        running = stand_in(store).id
        queued = store.create(new_job(configure("annuli_1d", "train.max_steps=1"), Limits())).id

    def health():
        assert killed.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/healthz", trust_env=False).json()
        return None

    fill(small_disk)
    command = [*HALTODE, "serve", "--data-dir", small_disk, "--port", str(port := free_port())]
    with open("/dev/full", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as killed:
        try:
            assert wait_for(health) == {"status": "disk full"}
        finally:
            family = descendants(killed.pid)
            for process in (killed, *family):
                process.kill()
    wait_for(lambda: have_ended(family))

    fill(small_disk)
    with Server(small_disk) as server:
        wait_for(lambda: "no job starts" in server.log())
        fill(small_disk)
        assert server.http.post(f"/v1/jobs/{running}/cancel").json()["state"] == "cancelled"
        assert server.http.delete(f"/v1/jobs/{running}").status_code == 204
        (job,) = server.http.get("/v1/jobs").json()
        assert (job["id"], "disk, which is full" in job["waiting_for"]) == (queued, True)
        (small_disk / "filler").unlink()
        assert server.follow(queued)[-1]["state"] == "succeeded"
        assert "Traceback" not in server.log()


def test_a_full_disk_without_a_reserve_is_called_that(small_disk):
    with opened(small_disk) as store:
        job = stand_in(store)
    fill(small_disk)
    with pytest.raises(ServiceError, match=r"is full.*Free a megabyte"), opened(small_disk):
        pass
    filler = small_disk / "filler"
    os.truncate(filler, filler.stat().st_size - 1_000_000)
    with opened(small_disk) as store, closing(Dispatcher(store)):
        store.cancel(id=job.id)
        store.delete(id=job.id)
        assert store.get(job.id) is None


def test_what_was_abandoned_is_removed_when_no_temporary_folder_has_room(tmp_path, monkeypatch):
    (abandoned := tmp_path / "haltode-abandoned").mkdir()
    (abandoned / "in-use").touch()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.gettempdir", mock.Mock(side_effect=FileNotFoundError))
    remove_abandoned()
    assert not abandoned.exists()


def add(uploads, content):
    with scratch_folder(uploads.folder) as folder:
        (folder / "body").write_bytes(content)
        return uploads.add(folder / "body", None)


def test_an_upload_whose_row_finds_no_room_leaves_no_file(small_disk):
    with opened(small_disk) as store:
        uploads = Uploads(store.database)
        first = add(uploads, b"x,y\n1,2\n")
        (small_disk / "body").write_bytes(b"x,y\n3,4\n")
        fill(small_disk)
        with pytest.raises(DATABASE_ERRORS, check=is_disk_full):
            uploads.add(small_disk / "body", None)
        assert [path.name for path in uploads.folder.iterdir()] == [first.id]


def test_the_list_agrees_with_the_disk_after_an_upload_meets_its_deletion(tmp_path, database_url):
    with opened(tmp_path, database_url) as store, ThreadPoolExecutor(3) as pool:
        uploads = Uploads(store.database)
        for _ in range(40):
            upload = add(uploads, content := b"x,y\n1,2\n")
            again = pool.submit(add, uploads, content)
            assert list(pool.map(uploads.delete, [upload] * 2)) == [None] * 2
            assert again.result().id == upload.id
            listed = [upload.id for upload in uploads.newest(9, None)]
            assert listed == [path.name for path in uploads.folder.iterdir()]


def test_an_upload_is_never_deleted_under_a_job_that_is_being_queued(tmp_path, database_url):
    with opened(tmp_path, database_url) as store, ThreadPoolExecutor(1) as pool:
        uploads, start = Uploads(store.database), Barrier(2)

        def delete(upload):
            start.wait()
            return uploads.delete(upload) is None

        for number in range(25):
            upload = add(uploads, b"x,y\n%d,1\n" % number)
            row = new_job(configure("annuli_1d"), Limits())
            row["config"]["data"]["path"] = upload.path
            deleted, queued = pool.submit(delete, upload), False
            start.wait()
            with suppress(ConfigError):
                queued = bool(store.create(row))
            assert queued != deleted.result()
            assert queued == bool(store.get(row["id"])) == (uploads.folder / upload.id).exists()


def test_an_old_sqlite_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(ServiceError, match=r"needs 3\.35"), opened(tmp_path):
        pass


def test_another_programs_database_is_called_that(tmp_path, postgres):
    with psycopg.connect(url := postgres.create()) as other:
        other.execute("CREATE TABLE alembic_version AS SELECT 'ae1027' AS version_num")
    with pytest.raises(ServiceError, match="Another program"), opened(tmp_path, url):
        pass


def test_a_database_without_an_encoding_keeps_text(tmp_path, postgres):
    with psycopg.connect(url := postgres.create(), autocommit=True) as admin:
        admin.execute("CREATE DATABASE plain ENCODING 'SQL_ASCII' TEMPLATE template0")
    with opened(tmp_path, url.rpartition("/")[0] + "/plain") as store:
        store.finish(job := stand_in(store, "name=Größe"), "failed", "λ is too large")
        stored = store.get(job.id)
    assert (stored.config["name"], stored.error) == ("Größe", "λ is too large")
