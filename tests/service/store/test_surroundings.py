"""The store amid a full disk, a rival request, and databases that were not made for it."""

import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier

import psycopg
import pytest
from support.runs import configure
from support.servers import opened, stand_in

from haltode.errors import ConfigError, ServiceError
from haltode.service.store.database import DATABASE_ERRORS
from haltode.service.store.jobs import new_job
from haltode.service.store.reserve import is_disk_full
from haltode.service.store.uploads import Uploads
from haltode.training.config.limits import Limits
from haltode.training.scratch import scratch_folder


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
