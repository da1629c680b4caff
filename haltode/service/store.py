"""The job store, the one source of truth: each job's state, and its stream of records.

A job runs in numbered attempts. Every write names its attempt and the state that it expects, and
does nothing if the job has moved on. So a cancelled or superseded attempt can change nothing, even
if its process lives on.
"""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sa

from haltode.service.database import open_database
from haltode.training.records import Checkpoint, Record, checkpoint_file, encode, state_record

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ACTIVE = ("queued", "running")
MOST_CRASHES = 3


@dataclass(frozen=True)
class Job:
    number: int  # the order of submission
    id: str
    idempotency_key: str | None
    config: dict[str, Any]
    state: State
    error: str | None
    run: dict[str, Any] | None  # the data, device and length of the run, once it has begun
    attempt: int
    crashes: int
    reported: int  # how many of the training loop's records are stored
    last_seq: int
    created_at: float
    started_at: float | None
    heartbeat_at: float | None
    finished_at: float | None


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._engine = open_database(self.folder)
        schema = sa.MetaData()
        schema.reflect(self._engine)
        self._jobs, self._records = schema.tables["jobs"], schema.tables["records"]
        # These run ten times a second beside training, and cost more to build than to run.
        job, record, given = self._jobs.c, self._records.c, sa.bindparam
        self._page = (
            sa.select(record.body)
            .where(record.job_id == given("job"), record.seq > given("after"))
            .order_by(record.seq)
            .limit(given("limit"))
        )
        self._change = self._jobs.update().where(job.id == given("job"))
        self._renew = self._change.where(
            job.attempt == given("in_attempt"), job.state == given("in_state")
        ).returning(job.reported, job.last_seq)
        self._insert = self._records.insert()

    def close(self) -> None:
        self._engine.dispose()

    def attempt_folder(self, job: Job) -> Path:
        return self.folder / "jobs" / job.id / f"attempt-{job.attempt}"

    def folder_with(self, job: Job, checkpoint: Checkpoint) -> Path | None:
        """That of the latest attempt which has saved it."""
        folders = (self.attempt_folder(replace(job, attempt=n)) for n in range(job.attempt, 0, -1))
        return next((f for f in folders if (f / checkpoint_file(checkpoint)).is_file()), None)

    def get(self, job_id: str) -> Job | None:
        return next(iter(self._select(self._jobs.c.id == job_id)), None)

    def newest(self, limit: int, before: Job | None = None) -> list[Job]:
        older = self._jobs.c.number < before.number if before else sa.true()
        return self._select(older, limit, newest_first=True)

    def oldest(self, state: State, limit: int) -> list[Job]:
        return self._select(self._jobs.c.state == state, limit)

    def records(self, job_id: str, after: int, limit: int) -> list[str]:
        """The records that follow `seq` = `after`, as JSON."""
        with self._engine.connect() as connection:
            page = {"job": job_id, "after": after, "limit": limit}
            return list(connection.scalars(self._page, page))

    def create(self, config: dict[str, Any], idempotency_key: str | None = None) -> Job:
        """Queue a job, or return the one that already has this key."""
        insert = self._jobs.insert().values(
            id=uuid.uuid4().hex[:16],
            idempotency_key=idempotency_key,
            config=config,
            state="queued",
            created_at=time.time(),
            attempt=1,
            **dict.fromkeys(("crashes", "reported", "last_seq"), 0),
        )
        try:
            with self._engine.begin() as connection:
                return Job(**connection.execute(insert.returning(self._jobs)).one()._asdict())
        except sa.exc.IntegrityError:
            if idempotency_key is None:
                raise
            return self._select(self._jobs.c.idempotency_key == idempotency_key)[0]

    def claim(self, job_id: str, attempt: int) -> Job | None:
        """Start an attempt, unless the job no longer waits for it."""
        c, now = self._jobs.c, time.time()
        with self._engine.begin() as connection:
            return self._update(
                connection,
                (c.id == job_id) & (c.attempt == attempt) & (c.state == "queued"),
                state="running",
                heartbeat_at=now,
                started_at=sa.func.coalesce(c.started_at, now),
            )

    def report(self, job: Job, earlier: int, records: Sequence[Record]) -> bool:
        """Renew the heartbeat and store records. False means that the attempt must stop.

        The attempt made `earlier` records before these. Those that a previous attempt already
        stored are skipped, so that the stream has each step once.
        """
        fence = {"job": job.id, "in_attempt": job.attempt, "in_state": job.state}
        with self._engine.begin() as connection:
            now = connection.execute(self._renew, fence | {"heartbeat_at": time.time()}).first()
            if now and (new := records[max(0, now.reported - earlier) :]):
                run = {"run": new[0]["run"]} if "run" in new[0] else {}
                reported = now.reported + len(new)
                self._append(connection, job.id, now.last_seq, new, reported=reported, **run)
            return now is not None

    def finish(self, job: Job, state: State, error: str | None = None) -> None:
        self._end(self._unchanged(job), state, error)

    def cancel(self, job_id: str) -> None:
        self._end((self._jobs.c.id == job_id) & self._jobs.c.state.in_(ACTIVE), "cancelled", None)

    def resume(self, job_id: str) -> None:
        """Queue a cancelled or failed job again. Its stream goes on after that state's record."""
        c = self._jobs.c
        ended = (c.id == job_id) & c.state.in_(("cancelled", "failed"))
        fresh = {"attempt": c.attempt + 1, "crashes": 0, "error": None, "finished_at": None}
        with self._engine.begin() as connection:
            self._update(connection, ended, state="queued", **fresh)

    def requeue(self, job: Job, crash: str | None = None) -> None:
        """Give up this attempt and wait for another. Too many crashes fail the job instead."""
        crashes = job.crashes + (crash is not None)
        if crashes >= MOST_CRASHES:
            self.finish(job, "failed", f"Gave up after {crashes} crashes. The last: {crash}")
            return
        with self._engine.begin() as connection:
            fence = self._unchanged(job)
            self._update(
                connection, fence, state="queued", attempt=job.attempt + 1, crashes=crashes
            )

    def _unchanged(self, job: Job) -> sa.ColumnElement[bool]:
        c = self._jobs.c
        return (c.id == job.id) & (c.attempt == job.attempt) & (c.state == job.state)

    def _end(self, fence: sa.ColumnElement[bool], state: State, error: str | None) -> None:
        # One transaction, so whoever sees the final state can also read the final record.
        with self._engine.begin() as connection:
            job = self._update(connection, fence, state=state, error=error, finished_at=time.time())
            if job:
                self._append(connection, job.id, job.last_seq, [state_record(state, error)])

    def _append(
        self,
        connection: sa.Connection,
        job_id: str,
        after: int,
        records: Sequence[Record],
        **values: Any,
    ) -> None:
        rows = [
            {"job_id": job_id, "seq": seq, "body": encode({"seq": seq, **record})}
            for seq, record in enumerate(records, after + 1)
        ]
        connection.execute(self._insert, rows)
        connection.execute(self._change, {"job": job_id, "last_seq": rows[-1]["seq"], **values})

    def _update(
        self, connection: sa.Connection, fence: sa.ColumnElement[bool], **values: Any
    ) -> Job | None:
        """Every transaction begins with an update, which locks the job until it ends."""
        update = self._jobs.update().where(fence).values(**values).returning(self._jobs)
        row = connection.execute(update).one_or_none()
        return None if row is None else Job(**row._asdict())

    def _select(
        self, where: sa.ColumnElement[bool], limit: int = 1, newest_first: bool = False
    ) -> list[Job]:
        number = self._jobs.c.number
        query = self._jobs.select().where(where).order_by(number.desc() if newest_first else number)
        with self._engine.connect() as connection:
            return [Job(**row._asdict()) for row in connection.execute(query.limit(limit))]
