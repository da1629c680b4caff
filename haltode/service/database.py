"""Opening the job database, and bringing its schema up to date."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from filelock import FileLock

from haltode.errors import ServiceError


def sqlite_url(path: Path) -> str:
    return sa.URL.create("sqlite", database=str(path)).render_as_string()


def migration_lock(folder: Path) -> FileLock:
    """Servers and workers may all start at once on an empty folder."""
    return FileLock(folder / "migration.lock")


def open_database(folder: Path) -> sa.Engine:
    path = folder / "jobs.sqlite"
    engine = sa.create_engine(sqlite_url(path), connect_args={"timeout": 30})
    sa.event.listen(engine, "connect", _configure)
    config = Config()
    config.set_main_option("script_location", "haltode.service:migrations")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with migration_lock(folder), engine.begin() as connection:
            # Python's driver would not start a transaction for schema changes by itself.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except CommandError:
        raise ServiceError(f"{path} was written by a newer haltode. Upgrade to open it.") from None
    except (OSError, sa.exc.DatabaseError) as error:
        cause = getattr(error, "orig", error)
        raise ServiceError(f"Cannot open {path}: {cause}. Choose another --data-dir.") from None
    return engine


def _configure(connection: Any, _: object) -> None:
    # WAL lets streams read while a worker writes. FULL makes an accepted job survive power loss.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
