"""Users' data files on the server. A file's id comes from its content, so it can never change."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from haltode.service.store.database import DATABASE_ERRORS, Database
from haltode.service.store.jobs import ACTIVE
from haltode.service.store.sweeps import search_that_names
from haltode.training.config.documents import UPLOAD
from haltode.training.files import keep_as
from haltode.training.records import ID


@dataclass(frozen=True)
class Upload:
    number: int
    id: str
    name: str | None
    bytes: int
    sha256: str
    created_at: float

    @property
    def path(self) -> str:
        return UPLOAD + self.id


def uploads_folder(database: Database) -> Path:
    return database.folder / "datasets"


class Uploads:
    """A file comes or goes only in a transaction that has locked its row, so the two agree."""

    def __init__(self, database: Database) -> None:
        self._database, self._table = database, database.tables["uploads"]
        self.folder = uploads_folder(database)

    def get(self, upload_id: str) -> Upload | None:
        if not ID.fullmatch(upload_id):
            return None
        rows = self._database.rows(self._table.select().filter_by(id=upload_id))
        return Upload(**rows[0]) if rows else None

    def newest(self, limit: int, before: int | None) -> list[Upload]:
        return [Upload(**row) for row in self._database.page(self._table, limit, before)]

    def add(self, path: Path, name: str | None) -> Upload:
        """Move a file into the folder. The same content again is the same upload, newly named."""
        with path.open("r+b") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            os.fsync(file.fileno())  # It is slow, and Postgres ends a transaction that idles.
            row = {"id": digest[:16], "name": name, "bytes": file.tell(), "sha256": digest}
            insert = (postgresql if self._database.shared else sqlite).insert(self._table)
            insert = insert.values(created_at=self._database.now, **row)
            renamed = {"name": sa.func.coalesce(insert.excluded.name, self._table.c.name)}
            upsert = insert.on_conflict_do_update(index_elements=["id"], set_=renamed)
            kept = self.folder / digest[:16]
            try:
                with self._database.engine.begin() as connection:
                    stored = connection.execute(upsert.returning(self._table)).one()
                    keep_as(file, kept)
            except DATABASE_ERRORS:
                # The file may have taken the room that its row needed. This insert is rolled back.
                with suppress(*DATABASE_ERRORS), self._database.engine.connect() as connection:
                    if connection.scalar(insert.on_conflict_do_nothing().returning(self._table)):
                        kept.unlink(missing_ok=True)
                raise
        return Upload(**stored._asdict())

    def _used_by(self, upload: Upload, connection: sa.Connection) -> str | None:
        """The queued or running job that names it, or the search that will."""
        if search := connection.scalar(search_that_names(self._database, upload.path)):
            return f"Sweep {search}"
        c = self._database.tables["jobs"].c
        text = sa.cast(c.config, sa.Text)
        names_it = sa.or_(*(text.contains(f'{k}": "{upload.path}"') for k in ("path", "init_from")))
        job = connection.scalar(sa.select(c.id).where(c.state.in_(ACTIVE), names_it).limit(1))
        return job and f"Job {job}"

    def delete(self, upload: Upload) -> str | None:
        """Delete it, or else return what needs it, as in "Job ID"."""

        def attempt() -> str | None:
            with self._database.engine.connect() as connection:
                # This comes first, since it waits for any job that holds the upload to be stored.
                if not connection.execute(self._table.delete().filter_by(id=upload.id)).rowcount:
                    return None
                if (user := self._used_by(upload, connection)) is None:
                    (self.folder / upload.id).unlink(missing_ok=True)
                    connection.commit()
                return user

        return self._database.reserve.spend_on(attempt)
