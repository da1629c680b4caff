"""Handing attempts to workers through a DBOS queue, and noticing those that were dropped.

Each attempt is a workflow of its own. Resuming one workflow instead would revive cancelled work,
and could run two copies at once.
"""

import time
from pathlib import Path

from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer

from haltode.service.database import migration_lock, sqlite_url
from haltode.service.store import Job, Store

APPLICATION, QUEUE, WORKFLOW = "haltode", "jobs", "attempt"
# By default this is a hash of the code, and an upgrade would strand the jobs that are waiting.
APPLICATION_VERSION = "1"
SERIALIZER = DBOSPortableJSONSerializer()  # The default is pickle.

SILENCE_SECONDS = 10.0
_JOBS_IN_A_ROUND = 200


def queue_url(folder: Path) -> str:
    return sqlite_url(folder / "queue.sqlite")


class Dispatcher:
    def __init__(self, store: Store) -> None:
        self._store = store
        url = queue_url(store.folder)
        with migration_lock(store.folder):
            DBOS.migrate(url)
        self._client = DBOSClient(
            system_database_url=url, serializer=SERIALIZER, application_name=APPLICATION
        )

    def close(self) -> None:
        self._client.destroy()

    def reconcile(self) -> None:
        """Make the queue agree with the store. Safe to call at any time, from any server."""
        for job in self._store.oldest("running", _JOBS_IN_A_ROUND):
            if time.time() - (job.heartbeat_at or 0) > SILENCE_SECONDS:
                self._store.requeue(job, crash="its worker stopped responding.")
                self._client.cancel_workflow(_workflow_id(job))

        waiting = {_workflow_id(job): job for job in self._store.oldest("queued", _JOBS_IN_A_ROUND)}
        if not waiting:
            return
        for workflow in self._client.list_workflows(
            workflow_ids=list(waiting), load_input=False, load_output=False
        ):
            job = waiting.pop(workflow.workflow_id)
            taken_at = (workflow.dequeued_at or workflow.updated_at or 0) / 1000
            starting = workflow.status == "PENDING" and time.time() - taken_at < SILENCE_SECONDS
            if workflow.status != "ENQUEUED" and not starting:
                # A worker took the attempt, and went away before it began.
                self._store.requeue(job)
        for workflow_id, job in waiting.items():
            self._client.enqueue(
                {
                    "workflow_name": WORKFLOW,
                    "queue_name": QUEUE,
                    "workflow_id": workflow_id,  # A second enqueue of the same id is ignored.
                    "app_version": APPLICATION_VERSION,
                },
                job.id,
                job.attempt,
            )


def _workflow_id(job: Job) -> str:
    return f"{job.id}:{job.attempt}"
