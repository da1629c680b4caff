"""Opening the job database, SQLite or Postgres, and bringing its schema up to date."""

import json
import sqlite3
import uuid
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from filelock import FileLock

from haltode.errors import ServiceError
from haltode.service.store.reserve import Reserve, is_disk_full
from haltode.training.files import write_atomically

URL_VARIABLE = "HALTODE_DATABASE_URL"
DATABASE_ERRORS = (
    sa.exc.OperationalError,
    sa.exc.InterfaceError,
    sa.exc.InternalError,
    sa.exc.TimeoutError,
)

_FILE, _MARKER, _MARKER_VERSION = "jobs.sqlite", "installation.json", 1
_MIGRATION_LOCK = int.from_bytes(b"haltode")
# With these, a host that is cut off finds out in seconds, and not after TCP's 15 minutes.
_TCP_TIMEOUTS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
}
# A host that freezes inside a transaction must not keep its locks against the others. Postgres ends
# a session that is idle for this long, but has no timeout for one that stalls within a statement.
STALL_SECONDS = 5
_END_STALLED = sa.text(f"""
    SELECT pid, pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND application_name = 'haltode'
      AND state = 'active' AND wait_event_type = 'Client' AND backend_xid IS NOT NULL
      AND query_start < clock_timestamp() - interval '{STALL_SECONDS}s'
""")


class Database:
    """The job database, with the folder that holds the files of its jobs.

    Attributes:
        now: The database's clock in SQL, as seconds since 1970. Hosts' own clocks may disagree.
        queue_url: Where the job engine keeps its tables.
        reserve: Room in the folder for the writes that end and delete jobs.
    """

    def __init__(self, folder: Path, url: str | None = None) -> None:
        self.folder, self.shared = folder.resolve(), bool(url)
        self.reserve = Reserve(self.folder)
        self.now: sa.ColumnElement[float]
        self._direct: sa.Engine
        if url:
            address = _postgres_address(url)
            self.engine = sa.create_engine(
                address, pool_pre_ping=True, pool_size=3, pool_timeout=10
            )
            sa.event.listen(self.engine, "connect", _configure_postgres)
            self.now = sa.literal_column("date_part('epoch', clock_timestamp())")
            self._name = f"the database {address.set(drivername='postgresql', query={})}"
            queue = address
            self._direct = self.engine.execution_options(isolation_level="AUTOCOMMIT")
        else:
            if sqlite3.sqlite_version_info < (3, 35):  # It has no RETURNING.
                raise ServiceError(
                    f"This Python has SQLite {sqlite3.sqlite_version}, and haltode needs 3.35. Use "
                    "a Python from conda-forge or python.org, or Postgres with --database."
                )
            address = sa.URL.create("sqlite", database=str(self.folder / _FILE))
            self.engine = sa.create_engine(address, connect_args={"timeout": 30})
            sa.event.listen(self.engine, "connect", _configure_sqlite)
            self.now = sa.literal_column("((julianday('now') - 2440587.5) * 86400)")
            self._name = str(self.folder / _FILE)
            queue = address.set(database=str(self.folder / "queue.sqlite"))
            self._direct = self.engine
        self.queue_url = queue.render_as_string(hide_password=False)
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.engine.dispose()

    def for_one_statement(self) -> AbstractContextManager[sa.Connection]:
        """A connection that on Postgres autocommits, saving the round trips of BEGIN and COMMIT."""
        return self._direct.begin()

    def rows(self, query: sa.Executable) -> list[dict[str, Any]]:
        with self.for_one_statement() as connection:
            return [row._asdict() for row in connection.execute(query)]

    def change(self, statement: sa.Executable) -> int:
        """Run a statement in its own transaction, and return how many rows it changed."""
        with self.for_one_statement() as connection:
            return connection.execute(statement).rowcount

    def free(self, statement: sa.Executable) -> int:
        """Like `change`, for a statement that helps to make room. It works on a full disk."""
        return self.reserve.spend_on(lambda: self.change(statement))

    def page(self, table: sa.Table, limit: int, before: int | None) -> list[dict[str, Any]]:
        """Rows of a table, newest first, and only those whose `number` is below `before`."""
        number = table.c.number
        query = table.select().where(sa.true() if before is None else number < before)
        return self.rows(query.order_by(number.desc()).limit(limit))

    def end_stalled(self) -> int:
        """End our sessions that hold locks while their host is stalled. Returns how many."""
        return len(self.rows(_END_STALLED)) if self.shared else 0

    def migration_lock(self) -> FileLock:
        """A lock is needed because servers and workers may all start at once on an empty folder."""
        return FileLock(self.folder / "migration.lock")

    def _open(self) -> None:
        paired_with_postgres = (self.folder / _MARKER).exists()
        if paired_with_postgres and not self.shared and not (self.folder / _FILE).exists():
            raise ServiceError(
                f"The jobs of {self.folder} are in Postgres. Pass --database or set {URL_VARIABLE}."
            )
        try:
            self.reserve.spend_on(self._migrate)
        except CommandError:
            text = f"A newer haltode wrote {self._name}. Upgrade to open it."
            raise ServiceError(text) from None
        except (OSError, sa.exc.DBAPIError) as error:
            raise self.cannot_open(error) from None

    def cannot_open(self, error: Exception) -> ServiceError:
        """What to tell the operator about an error of the disk or the database at the start."""
        if is_disk_full(error):
            place = self.folder if isinstance(error, OSError) else self._name
            return ServiceError(
                f"The disk of {place} is full, and there is no reserve left to start from. Free a "
                "megabyte there and start again; jobs can then be deleted. Nothing is lost."
            )
        if isinstance(error, OSError):
            text = f"Cannot use {self.folder}: {error.strerror}. Choose another --data-dir."
            return ServiceError(text)
        advice = "Check --database" if self.shared else "Choose another --data-dir"
        return ServiceError(f"Cannot open {self._name}: {cause_of(error)}. {advice}.")

    def _migrate(self) -> None:
        config, schema = Config(), sa.MetaData()
        config.set_main_option("script_location", "haltode.service.store:migrations")
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.migration_lock(), self.engine.begin() as connection:
            # SQLite's driver would not start a transaction for schema changes by itself.
            lock = f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
            connection.exec_driver_sql(lock if self.shared else "BEGIN IMMEDIATE")
            if self.shared:
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            self._refuse_that_of_another_program(connection)
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
            schema.reflect(connection)
            self.tables = schema.tables
            if self.shared:
                self._pair_with_folder(connection)

    def _refuse_that_of_another_program(self, connection: sa.Connection) -> None:
        tables = set(sa.inspect(connection).get_table_names())
        if "alembic_version" in tables and not tables >= {"jobs", "records"}:
            raise ServiceError(
                f"Another program keeps its tables in {self._name}. Give haltode one of its own."
            )

    def _pair_with_folder(self, connection: sa.Connection) -> None:
        """Refuse a folder that is not this database's: no other host would find its checkpoints."""
        table, marker = self.tables["installation"], self.folder / _MARKER
        try:
            found = json.loads(marker.read_bytes())["id"]
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            found = None
        if (expected := connection.scalar(sa.select(table.c.id))) is None:
            expected = found = found or uuid.uuid4().hex
            write_atomically(marker, _marker(found).encode())
            connection.execute(table.insert().values(id=found))
        if found != expected:
            raise ServiceError(
                f"{self.folder} is not the folder that goes with {self._name}. Every server and "
                "worker needs the same one: mount it, and name it with --data-dir. If it is lost, "
                f"write {_marker(expected)} to {_MARKER} in a new one."
            )


def _marker(installation: str) -> str:
    return json.dumps({"version": _MARKER_VERSION, "id": installation})


def cause_of(error: BaseException) -> str:
    """The first line of the driver's error, without the statement and its values."""
    return str(getattr(error, "orig", None) or error).strip().partition("\n")[0].rstrip(".")


def _postgres_address(url: str) -> sa.URL:
    try:
        address = sa.make_url(url.strip())
    except (sa.exc.ArgumentError, ValueError):
        address = None
    # No message repeats the URL. An @ in the host is part of a password that was not escaped.
    if (
        address is None
        or address.get_backend_name() not in ("postgres", "postgresql")
        or not address.database
        or "@" in f"{address.host}{address.database}"
    ):
        raise ServiceError(
            "--database must look like postgresql://USER@HOST:5432/NAME. Give the password in "
            "PGPASSWORD, or percent-encode it. For SQLite, leave --database out."
        )
    # In a database whose encoding is SQL_ASCII, the driver would otherwise give text as bytes.
    query = _TCP_TIMEOUTS | {"client_encoding": "utf8"} | dict(address.query)
    return address.set(drivername="postgresql+psycopg", query=query)


def _configure_sqlite(connection: Any, _: object) -> None:
    # WAL lets streams read while a worker writes. FULL makes an accepted job survive power loss.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _configure_postgres(connection: Any, _: object) -> None:
    connection.execute(f"SET idle_in_transaction_session_timeout = '{STALL_SECONDS}s'")
    connection.execute("SET application_name = 'haltode'")
    connection.commit()


@sa.event.listens_for(sa.Engine, "do_connect")
def _prepare_nothing(dialect: sa.Dialect, _: object, __: object, options: dict[str, Any]) -> None:
    """PgBouncer would run a prepared statement in another session. This covers DBOS's engines."""
    if dialect.driver == "psycopg":
        options["prepare_threshold"] = None
