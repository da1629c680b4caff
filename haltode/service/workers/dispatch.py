"""Handing attempts to workers through DBOS queues, and noticing those that were dropped.

Each attempt is a workflow of its own. Resuming one workflow instead would revive cancelled work,
and could run two copies at once. There is a queue for each kind of worker, and a job is put in one
only when it is nearly its turn, since workers come and go while it waits.
"""

import time
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, WorkflowStatus

from haltode.service.logs import log
from haltode.service.store.database import STALL_SECONDS
from haltode.service.store.jobs import SILENCE_SECONDS, Store
from haltode.service.store.workers import WorkerRegistry, kind_for

APPLICATION, WORKFLOW = "haltode", "attempt"
# DBOS's default is a hash of the code, with which an upgrade would strand queued jobs.
APPLICATION_VERSION = "1"
SERIALIZER = DBOSPortableJSONSerializer()  # The default is pickle.

_AHEAD = 2  # A queue holds this many attempts more than it has workers.
_KEPT = timedelta(hours=1)  # How long a workflow is remembered after its end.
_UNBROKEN_SECONDS = SILENCE_SECONDS / 2  # The longest gap between rounds that is not an outage.


def queue_name(gpus: int) -> str:
    return f"gpus-{gpus}"


class _QueuedAttempt(NamedTuple):
    job: str
    number: int
    queue: str

    @property
    def workflow_id(self) -> str:
        return f"{self.job}:{self.number}:{self.queue}"


class Dispatcher:
    def __init__(self, store: Store) -> None:
        database = store.database
        self._store, self._registry = store, WorkerRegistry(database)
        try:
            with database.migration_lock():
                database.reserve.spend_on(lambda: DBOS.migrate(database.queue_url))
        except (OSError, sa.exc.DBAPIError) as error:
            raise database.cannot_open(error) from None
        self._client = DBOSClient(
            system_database_url=database.queue_url,
            serializer=SERIALIZER,
            application_name=APPLICATION,
            system_database_pool_size=2,
            sys_db_idle_transaction_timeout_sec=STALL_SECONDS,
            retry_connection_errors=False,
        )
        self.is_backed_up = False  # Every queue is full, so a new job is in no hurry.
        self._connected_since = self._last_round = time.monotonic()
        c = database.tables["jobs"].c
        self._queued = (
            sa.select(c.number, c.id, c.attempt).where(c.state == "queued").order_by(c.number)
        )
        self._needs = sa.select(c.device, c.processes).where(c.state == "queued").distinct()

    def close(self) -> None:
        self._client.destroy()

    def reconcile(self) -> None:
        """Make the queues agree with the store. Safe to call at any time, from any host."""
        workers = self._registry.alive()
        # No worker can send a heartbeat during a database outage, so restart the clock after one.
        if (now := time.monotonic()) - self._last_round > _UNBROKEN_SECONDS:
            self._connected_since = now
        self._last_round = now
        if now - self._connected_since > SILENCE_SECONDS:
            for job_id in self._store.requeue_silent():
                log.warning("A job's worker fell silent", job=job_id)

        due = self._due(slots := Counter(worker.gpus for worker in workers))
        self.is_backed_up = bool(due) and len(due) == len(workers) + _AHEAD * len(slots)
        for workflow in self._workflows(workflow_ids=list(due)) if due else ():
            attempt = due.pop(workflow.workflow_id)
            taken = workflow.status == "PENDING" and workflow.executor_id in {w.id for w in workers}
            if workflow.status != "ENQUEUED" and not taken:
                # A worker took the attempt, and went away before it began.
                self._store.requeue(attempt.job, attempt.number, "queued")
        for workflow_id, attempt in due.items():
            self._client.enqueue(
                {
                    "workflow_name": WORKFLOW,
                    "queue_name": attempt.queue,
                    "workflow_id": workflow_id,  # A second enqueue of the same id is ignored.
                    "app_version": APPLICATION_VERSION,
                },
                attempt.job,
                attempt.number,
            )

    def tidy(self) -> None:
        """Cancel the workflows of attempts that are over, and forget old ones and dead workers."""
        self._registry.forget_dead()
        alive = {worker.id for worker in self._registry.alive()}
        for workflow in self._workflows(status=["ENQUEUED", "PENDING"]):
            job_id, number, *_ = workflow.workflow_id.split(":")
            job = self._store.get(job_id)
            wanted = job is not None and (job.state, job.attempt) == ("queued", int(number))
            is_running = workflow.status == "PENDING" and workflow.executor_id in alive
            if not wanted and not is_running:
                self._client.cancel_workflow(workflow.workflow_id)
        long_ago = (datetime.now(UTC) - _KEPT).isoformat()
        if old := self._workflows(completed_before=long_ago, limit=500):
            self._client.delete_workflows([workflow.workflow_id for workflow in old])

    def _due(self, slots: Counter[int]) -> dict[str, _QueuedAttempt]:
        """The oldest waiting attempts for each kind of worker, by the ids of their workflows."""
        database = self._store.database
        waiting: dict[int, list[dict[str, Any]]] = defaultdict(list)
        for needs in database.rows(self._needs) if slots else ():
            if (kind := kind_for(**needs, kinds=slots)) is not None:
                query = self._queued.filter_by(**needs).limit(slots[kind] + _AHEAD)
                waiting[kind] += database.rows(query)
        attempts = (
            _QueuedAttempt(job["id"], job["attempt"], queue_name(kind))
            for kind, jobs in waiting.items()
            for job in sorted(jobs, key=lambda job: job["number"])[: slots[kind] + _AHEAD]
        )
        return {attempt.workflow_id: attempt for attempt in attempts}

    def _workflows(self, **which: Any) -> list[WorkflowStatus]:
        return self._client.list_workflows(load_input=False, load_output=False, **which)
