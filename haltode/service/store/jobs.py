"""The job store, the one source of truth: each job's state, and its stream of records.

A job runs in numbered attempts. Every write names its attempt and the state that it expects, and
does nothing if the job has moved on. So a cancelled or superseded attempt can change nothing, even
if its process lives on.
"""

import shutil
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from haltode.service.store.database import Database
from haltode.service.store.holds import hold, uploads_in
from haltode.service.store.listing import JobQuery, folded, job_name, rank
from haltode.training.config.limits import Limits
from haltode.training.config.schema import Config
from haltode.training.records import ID, Record, State, encode, result_of, state_record
from haltode.training.trials import TrialRules

ACTIVE, RESUMABLE = ("queued", "running"), ("cancelled", "failed")


@dataclass(frozen=True)
class Job:
    number: int  # the order of submission
    id: str
    idempotency_key: str | None
    name: str
    folded_name: str
    config: dict[str, Any]
    limits: dict[str, Any] | None  # those of the server that accepted it
    device: str  # auto, cpu, cuda or mps. After the first step, it is the device that was used.
    processes: int
    sweep: str | None
    point: int | None  # its index in that sweep's grid, or its trial's number
    trial: TrialRules | None  # if that sweep is a search
    state: State
    error: str | None
    run: dict[str, Any] | None  # the data, device and length of the run, once it has begun
    step: int  # the latest step that has a stored record
    result: Record | None  # the evaluation of the weights that its model would have now
    rank: float | None  # of that result
    attempt: int
    worker: str | None  # of the latest attempt
    crashes: int
    stuck: int  # crashes since its latest new record
    reported: int  # how many of the training loop's records are stored
    last_seq: int
    created_at: float
    started_at: float | None
    heartbeat_at: float | None
    finished_at: float | None


def new_id() -> str:
    return uuid.uuid4().hex[:16]


def new_job(config: Config, limits: Limits, name: str | None = None) -> dict[str, Any]:
    """The row of a job that waits for its first attempt."""
    device, name = config.train.device.partition(":")[0], name or job_name(config, {})
    return {
        "id": new_id(),
        "name": name,
        "folded_name": folded(name),
        "config": config.model_dump(mode="json"),
        "limits": asdict(limits),
        "device": "cpu" if (device, config.solver.engine) == ("auto", "fused") else device,
        "processes": config.train.processes,
        "state": "queued",
        "attempt": 1,
        **dict.fromkeys(("crashes", "reported", "last_seq"), 0),
    }


class Folders:
    """Each attempt has its own folder, so one that only looked dead cannot overwrite the next."""

    def __init__(self, root: Path) -> None:
        self._root = root / "jobs"

    def of(self, job: Job, attempt: int | None = None) -> Path:
        return self._root / job.id / f"attempt-{attempt or job.attempt}"

    def latest_with(self, job: Job, name: str) -> Path | None:
        """The folder of the latest attempt that has written a file of this name."""
        folders = (self.of(job, attempt) for attempt in range(job.attempt, 0, -1))
        return next((f for f in folders if (f / name).is_file()), None)

    def remove_older_than(self, kept: Path) -> None:
        for folder in kept.parent.glob("attempt-*"):
            if _attempt(folder) < _attempt(kept):
                shutil.rmtree(folder, ignore_errors=True)

    def remove(self, job_id: str) -> bool:
        """Remove all of a job's folders. Returns False if something is left."""
        shutil.rmtree(self._root / job_id, ignore_errors=True)
        return not (self._root / job_id).exists()


def _attempt(folder: Path) -> float:
    number = folder.name.removeprefix("attempt-")
    return int(number) if number.isdecimal() else float("inf")  # It is a user's own copy.


SILENCE_SECONDS = 10.0  # After this long without a heartbeat, a worker counts as dead.
MOST_STUCK, MOST_CRASHES = 5, 100  # crashes in a row without a new record, and in all

DELETED = "deleted"  # This hidden state lasts until the job's files and records are gone.
_PURGE_ROWS = 5000

Where = sa.ColumnElement[bool]


class Store:
    def __init__(self, database: Database) -> None:
        self.database, self.folders = database, Folders(database.folder)
        self._engine, self._now = database.engine, database.now
        self._jobs, self._records = database.tables["jobs"], database.tables["records"]
        # These statements run many times a second, and cost more to build than to execute.
        job, record, given = self._jobs.c, self._records.c, sa.bindparam
        self._page = (
            sa.select(record.body)
            .where(record.job_id == given("job"), record.seq > given("after"))
            .order_by(record.seq)
            .limit(given("limit"))
        )
        self._one = self._jobs.select().where(job.id == given("job"), job.state != DELETED)
        self._change = self._jobs.update().where(job.id == given("job"))
        self._renew = (
            self._change.where(job.attempt == given("in_attempt"), job.state == "running")
            .values(heartbeat_at=self._now)
            .returning(job.reported, job.last_seq)
        )
        self._create = self._jobs.insert().values(created_at=self._now).returning(self._jobs)
        self._insert = self._records.insert()

    def get(self, job_id: str) -> Job | None:
        if not ID.fullmatch(job_id):
            return None
        with self.database.for_one_statement() as connection:
            row = connection.execute(self._one, {"job": job_id}).first()
        return None if row is None else Job(**row._asdict())

    def find(self, query: JobQuery, limit: int | None, after: Job | None = None) -> list[Job]:
        sweep_names = self._sweep_names() if query.search else {}
        page = query.page(self._jobs, sweep_names, limit, after.number if after else None)
        return [Job(**row) for row in self.database.rows(page)]

    def _sweep_names(self) -> dict[str, str]:
        c = self.database.tables["sweeps"].c
        named = self.database.rows(sa.select(c.id, c.name).where(c.name.is_not(None)))
        return {sweep["id"]: folded(sweep["name"]) for sweep in named}

    def records(self, job_id: str, after: int, limit: int) -> list[str]:
        """The records that follow `seq` = `after`, as JSON."""
        with self.database.for_one_statement() as connection:
            page = {"job": job_id, "after": after, "limit": limit}
            return list(connection.scalars(self._page, page))

    def create(self, row: dict[str, Any], idempotency_key: str | None = None) -> Job:
        """Queue a job, or return the one that already has this key."""
        database, uploads = self.database, uploads_in([row["config"]])
        try:
            with self._engine.begin() if uploads else database.for_one_statement() as connection:
                made = connection.execute(self._create, row | {"idempotency_key": idempotency_key})
                job = Job(**made.one()._asdict())
                hold(database, connection, uploads)
                return job
        except sa.exc.IntegrityError:
            if idempotency_key is None:
                raise
            if earlier := database.rows(
                self._jobs.select().filter_by(idempotency_key=idempotency_key)
            ):
                return Job(**earlier[0])
            return self.create(row, idempotency_key)  # It has just been deleted.

    def claim(self, job_id: str, attempt: int, worker: str) -> Job | None:
        """Start an attempt, unless the job no longer waits for it."""
        c = self._jobs.c
        update = self._jobs.update().where(self._at(job_id, attempt, "queued"))
        update = update.values(
            state="running",
            worker=worker,
            heartbeat_at=self._now,
            started_at=sa.func.coalesce(c.started_at, self._now),
        )
        with self._engine.begin() as connection:
            row = connection.execute(update.returning(self._jobs)).first()
        return None if row is None else Job(**row._asdict())

    def report(self, job: Job, earlier: int, records: Sequence[Record]) -> bool:
        """Renew the heartbeat and store records. False means that the attempt must stop.

        The attempt made `earlier` records before these. Those that are already stored are skipped,
        so that the stream has each step once, and a report whose fate is unknown can be repeated.
        """
        with self._engine.begin() as connection:
            now = connection.execute(
                self._renew, {"job": job.id, "in_attempt": job.attempt}
            ).first()
            if now and (new := records[max(0, now.reported - earlier) :]):
                values = {"reported": now.reported + len(new), "stuck": 0, "step": new[-1]["step"]}
                if run := new[0].get("run"):
                    values |= {"run": run, "device": run["device"].partition(":")[0]}
                if result := result_of(new):
                    values |= {"result": result, "rank": rank(result)}
                self._append(connection, job.id, now.last_seq, new, **values)
            return now is not None

    def finish(self, job: Job, state: State, error: str | None = None) -> bool:
        return self._end_even_if_full(self._at(job.id, job.attempt, "running"), state, error)

    def cancel(self, **equal: str) -> None:
        """Cancel the job with this `id`, or all those of this `sweep`."""
        self._end_even_if_full(self._among(ACTIVE, equal), "cancelled", None)

    def resume(self, limits: Limits, **equal: str) -> None:
        """Queue cancelled or failed jobs again. A stream goes on after that state's record."""
        update = self._jobs.update().where(self._among(RESUMABLE, equal))
        fresh: dict[str, Any] = {"crashes": 0, "stuck": 0, "error": None, "finished_at": None}
        fresh |= {"limits": asdict(limits)}
        update = update.values(state="queued", attempt=self._jobs.c.attempt + 1, **fresh)
        with self._engine.begin() as connection:
            configs = connection.scalars(update.returning(self._jobs.c.config)).all()
            hold(self.database, connection, uploads_in(configs))

    def requeue(self, job_id: str, attempt: int, state: State, crash: str | None = None) -> None:
        """Give up an attempt that is still in this `state`, and wait for another."""
        self._requeue(self._at(job_id, attempt, state), crash)

    def requeue_silent(self) -> list[str]:
        c = self._jobs.c
        silent = (c.state == "running") & (c.heartbeat_at < self._now - SILENCE_SECONDS)
        if not self.database.rows(sa.select(c.id).where(silent).limit(1)):
            return []  # Reading first avoids SQLite's write lock.
        return self._requeue(silent, "its worker stopped responding.")

    def requeue_those_of(self, worker: str, crash: str) -> list[str]:
        return self._requeue(self._among(["running"], {"worker": worker}), crash)

    def delete(self, **equal: str) -> None:
        """Hide the matching jobs that have ended. `purge` then removes what they stored."""
        update = self._jobs.update().where(self._among(("succeeded", *RESUMABLE), equal))
        self.database.free(update.values(state=DELETED, idempotency_key=None))

    def purge(self) -> None:
        """Remove deleted jobs' data in short transactions, so that running jobs can still write."""
        c, record = self._jobs.c, self._records.c
        for job in self.database.rows(sa.select(c.id, c.last_seq).where(c.state == DELETED)):
            if self.folders.remove(job["id"]):
                own = self._records.delete().where(record.job_id == job["id"])
                for seq in range(_PURGE_ROWS, job["last_seq"], _PURGE_ROWS):
                    self.database.free(own.where(record.seq <= seq))
                self.database.free(self._jobs.delete().where(c.id == job["id"]))

    def _at(self, job_id: str, attempt: int, state: State) -> Where:
        return self._among([state], {"id": job_id, "attempt": attempt})

    def _among(self, states: Sequence[str], equal: dict[str, Any]) -> Where:
        c = self._jobs.c
        return sa.and_(c.state.in_(states), *(c[key] == value for key, value in equal.items()))

    def _requeue(self, fence: Where, crash: str | None) -> list[str]:
        """Queue another attempt of each job that matches `fence`, or fail it after many crashes."""
        c, more = self._jobs.c, int(crash is not None)
        update = self._jobs.update().where(fence).returning(c.id, c.crashes, c.stuck)
        update = update.values(
            state="queued", attempt=c.attempt + 1, crashes=c.crashes + more, stuck=c.stuck + more
        )
        with self._engine.begin() as connection:
            jobs = connection.execute(update).all()
            for job in jobs:
                if crash and (job.stuck >= MOST_STUCK or job.crashes >= MOST_CRASHES):
                    error = f"Gave up after {job.crashes} crashes. The last: {crash}"
                    self._end(connection, c.id == job.id, "failed", error, attempt=c.attempt - 1)
        return [job.id for job in jobs]

    def _end_even_if_full(self, fence: Where, state: State, error: str | None) -> bool:
        def end() -> bool:
            with self._engine.begin() as connection:
                return self._end(connection, fence, state, error)

        return self.database.reserve.spend_on(end)

    def _end(
        self, connection: sa.Connection, fence: Where, state: State, error: str | None, **more: Any
    ) -> bool:
        """Set the final state and add its record together, so that no reader sees only one."""
        if error is not None:  # Postgres stores neither a null nor half of a surrogate pair.
            error = error.replace("\0", "\\0").encode(errors="backslashreplace").decode()
        c = self._jobs.c
        update = self._jobs.update().where(fence).returning(c.id, c.last_seq)
        update = update.values(
            state=state, error=error, finished_at=self._now, last_seq=c.last_seq + 1, **more
        )
        jobs = connection.execute(update).all()
        if jobs:
            rows = [_row(job.id, job.last_seq, state_record(state, error)) for job in jobs]
            connection.execute(self._insert, rows)
        return bool(jobs)

    def _append(
        self,
        connection: sa.Connection,
        job_id: str,
        after: int,
        records: Sequence[Record],
        **values: Any,
    ) -> None:
        rows = [_row(job_id, seq, record) for seq, record in enumerate(records, after + 1)]
        connection.execute(self._insert, rows)
        connection.execute(self._change, {"job": job_id, "last_seq": rows[-1]["seq"], **values})


def _row(job_id: str, seq: int, record: Record) -> dict[str, Any]:
    return {"job_id": job_id, "seq": seq, "body": encode({"seq": seq, **record})}
