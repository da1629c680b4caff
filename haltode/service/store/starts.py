"""The models that jobs start from, kept apart so that they outlive the jobs that made them."""

import os
import time
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa

from haltode.service.store.database import Database
from haltode.service.store.jobs import ACTIVE, RESUMABLE
from haltode.service.store.sweeps import search_that_names
from haltode.training.config.documents import JOB
from haltode.training.files import write_atomically
from haltode.training.records import ID

# A model is kept before the job that names it is stored, so a new one may look unused.
GRACE_SECONDS = 120


def starts_folder(database: Database) -> Path:
    return database.folder / "starts"


class Starts:
    def __init__(self, database: Database) -> None:
        self._database, self._folder = database, starts_folder(database)

    def has(self, job_id: str) -> bool:
        return bool(ID.fullmatch(job_id)) and (self._folder / job_id).is_file()

    def keep(self, job_id: str, model: Path | None) -> bool:
        """Keep a job's model, or go on keeping it. Returns False if it is gone."""
        path = self._folder / job_id
        with suppress(FileNotFoundError):
            os.utime(path)
            return True
        if model is None:
            return False
        self._folder.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            try:
                os.link(model, path)
            except OSError:  # The file system has no hard links, or another request was first.
                write_atomically(path, model.read_bytes())
        return path.exists()

    def remove_unused(self) -> None:
        """Remove the models that no job can still need, because each has succeeded or is gone."""
        c = self._database.tables["jobs"].c
        unfinished = sa.select(c.id).where(c.state.in_((*ACTIVE, *RESUMABLE))).limit(1)
        for path in self._folder.glob("*"):
            name = JOB + path.name
            names_it = sa.cast(c.config, sa.Text).contains(f'"init_from": "{name}"')
            # A search turns into jobs, so look at it first or the name could slip between the two.
            if self._database.rows(search_that_names(self._database, name)):
                continue
            if not self._database.rows(unfinished.where(names_it)):
                with suppress(FileNotFoundError):
                    if time.time() - path.stat().st_ctime > GRACE_SECONDS:
                        path.unlink()
