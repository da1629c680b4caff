"""A worker takes one attempt at a time from its queue, and has a training process ready."""

import gc
import os
import signal
import threading
from contextlib import closing, suppress
from pathlib import Path

from dbos import DBOS

from haltode.children import when_parent_leaves
from haltode.errors import ServiceError
from haltode.service.logs import log, start_logging
from haltode.service.store.database import (
    DATABASE_ERRORS,
    STALL_SECONDS,
    URL_VARIABLE,
    Database,
    cause_of,
)
from haltode.service.store.jobs import Job, Store
from haltode.service.store.workers import WorkerRegistry
from haltode.service.workers import dispatch
from haltode.service.workers.supervision import Supervisor, TrainingProcess

_REGISTRY_HEARTBEAT_SECONDS, _RETRY_SECONDS = 2.0, 1.0


def _wait_for_room(database: Database, stopping: threading.Event) -> bool:
    """Wait while the disk is full. Returns False if told to stop.

    Otherwise every queued job would fail in turn, and use up the reserve to say so.
    """
    if database.reserve.is_all_that_is_left():
        log.warning("The disk is full, so no job starts. Delete jobs or datasets, or add room")
    while database.reserve.is_all_that_is_left() and not stopping.is_set():
        stopping.wait(_RETRY_SECONDS)
    return not stopping.is_set()


class _AttemptRunner:
    def __init__(self, store: Store, name: str, gpus: int, stopping: threading.Event) -> None:
        self._store, self._name, self._gpus, self._stopping = store, name, gpus, stopping
        self._trainer, self._busy = TrainingProcess(), threading.Lock()

    def close(self) -> None:
        with self._busy:  # Wait until the current attempt is back in the queue.
            self._trainer.close()

    def attempt(self, job_id: str, number: int) -> None:
        with self._busy:
            try:
                ready = _wait_for_room(self._store.database, self._stopping) and self._wait_ready()
                if ready and (job := self._store.claim(job_id, number, self._name)):
                    supervisor = Supervisor(self._store, job, self._trainer, self._stopping)
                    supervisor.run(self._device_for(job))
            except DATABASE_ERRORS as error:  # The dispatcher will find the job dropped.
                log.warning("Left a job", job=job_id, cause=cause_of(error))
            except Exception as error:
                log.exception("A job could not be supervised", job=job_id)
                self._store.requeue(job_id, number, "running", f"{error}.")
            # Start the next process now. Earlier, loading torch would take a core from the job.
            # Later, this worker would hold the next job while another was free to begin it.
            self._wait_ready()

    def _wait_ready(self) -> bool:
        """Wait until a training process has loaded torch. Returns False if told to stop."""
        while not self._stopping.is_set():
            if self._trainer.process.poll() is not None:
                failed = not self._trainer.ready.is_set()
                if failed:
                    log.error("Cannot start training", error=self._trainer.describe_end())
                self._trainer.close()
                if self._stopping.wait(_RETRY_SECONDS * failed):
                    break
                self._trainer = TrainingProcess()
            if self._trainer.ready.wait(0.1):
                return True
        return False

    def _device_for(self, job: Job) -> str:
        """A worker sees only its own GPUs, so the index in a config's `cuda:N` does not apply."""
        if job.device == "auto":
            return "cuda" if self._gpus >= job.processes else "cpu"
        return job.device


def _listen(database: Database, worker: _AttemptRunner, name: str, gpus: int) -> None:
    @DBOS.workflow(name=dispatch.WORKFLOW)
    def attempt(job_id: str, number: int) -> None:
        worker.attempt(job_id, number)

    DBOS(
        config={
            "name": dispatch.APPLICATION,
            "system_database_url": database.queue_url,
            "application_version": dispatch.APPLICATION_VERSION,
            "executor_id": name,  # The default is shared by every process.
            "serializer": dispatch.SERIALIZER,
            "log_level": "WARNING",
            "sys_db_pool_size": 3,
            "sys_db_idle_transaction_timeout_sec": STALL_SECONDS,
            "use_listen_notify": False,
        }
    )
    DBOS.listen_queues([queue := dispatch.queue_name(gpus)])
    DBOS.launch()
    DBOS.register_queue(queue, worker_concurrency=1, polling_interval_sec=0.2)


def _work(folder: Path, name: str, gpus: int) -> None:
    stopping = threading.Event()
    when_parent_leaves(stopping.set)
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    with closing(Database(folder, os.environ.get(URL_VARIABLE))) as database:
        if not _wait_for_room(database, stopping):
            return
        registry = WorkerRegistry(database)
        worker = _AttemptRunner(Store(database), name, gpus, stopping)
        _listen(database, worker, name, gpus)
        gc.freeze()
        log.info("Worker started", worker=name, gpus=gpus)
        while not stopping.is_set():
            with suppress(*DATABASE_ERRORS):  # DBOS logs the outage already.
                registry.heartbeat(name, gpus)
            stopping.wait(_REGISTRY_HEARTBEAT_SECONDS)
        worker.close()
        with suppress(*DATABASE_ERRORS):
            registry.remove(name)


def main(folder: str, name: str, gpus: str, log_level: str) -> None:
    start_logging(log_level)
    try:
        _work(Path(folder), name, int(gpus))
    except (ServiceError, *DATABASE_ERRORS) as error:
        log.error("A worker cannot start", error=cause_of(error))
    except Exception:
        log.exception("A worker failed")
    else:
        # A normal exit would wait for DBOS's threads, which hang if the database is down.
        os._exit(0)
    os._exit(1)
