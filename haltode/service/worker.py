"""A worker: takes one attempt at a time from the queue, and supervises the process that trains.

Training has a process to itself so that it can be stopped at once, and so that its crash or its
memory is nobody else's.
"""

import json
import logging
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from queue import SimpleQueue

from dbos import DBOS

from haltode.service import dispatch
from haltode.service.children import send, spawn, when_parent_leaves
from haltode.service.store import Job, Store
from haltode.training.files import write_atomically
from haltode.training.records import Record

_BATCH_SECONDS = 0.1
_HEARTBEAT_SECONDS = 0.5  # Also how soon a cancelled job that reports nothing is noticed.
_PAUSE_SECONDS = 4  # Well within the silence after which a job is taken from its worker.

log = logging.getLogger(__name__)


class _Standby:
    """The process for the next attempt, started early so that no job waits for torch to load."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def prepare(self) -> subprocess.Popen[bytes]:
        if self._child is None or self._child.poll() is not None:
            self.close()
            self._child = spawn("haltode.service.attempt", capture=True)
        return self._child

    def close(self) -> None:
        if self._child is not None:
            with self._child as child:
                child.kill()


def supervise(store: Store, job: Job, standby: _Standby, stopping: threading.Event) -> None:
    folder = store.attempt_folder(job)
    write_atomically(folder / "config.json", json.dumps(job.config).encode())
    inbox: SimpleQueue[Record] = SimpleQueue()
    with standby.prepare() as child:
        reader = threading.Thread(target=_read, args=(child.stdout, inbox), daemon=True)
        reader.start()
        try:
            earlier = store.folder_with(job, "last")
            send(child, [str(folder), earlier and str(earlier)])
            made, reported_at = 0, time.monotonic()
            while not stopping.wait(_BATCH_SECONDS):
                ended = not reader.is_alive()
                records = [inbox.get() for _ in range(inbox.qsize())]
                outcome = records.pop() if records and records[-1]["type"] == "state" else None
                if records or time.monotonic() - reported_at > _HEARTBEAT_SECONDS:
                    if not store.report(job, made, records):
                        return
                    made, reported_at = made + len(records), time.monotonic()
                if outcome:
                    store.finish(job, outcome["state"], outcome.get("error"))
                    return
                if ended:
                    store.requeue(job, crash=_describe_exit(child.wait()))
                    return
            send(child, "pause")
            reader.join(_PAUSE_SECONDS)  # The next attempt reports whatever is still unstored.
            store.requeue(job)
        finally:
            child.kill()
            reader.join()


def _read(pipe: Iterable[bytes], inbox: SimpleQueue[Record]) -> None:
    for line in pipe:
        if line.endswith(b"\n"):  # A killed process may leave half a line.
            inbox.put(json.loads(line))


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the training process exited with status {code}. The server's log has its output."
    hint = " It may have run out of memory: lower train.batch_size." if code == -9 else ""
    return f"the training process ended on signal {-code} ({signal.strsignal(-code)}).{hint}"


def main(folder: Path) -> None:
    stopping, busy = threading.Event(), threading.Lock()
    when_parent_leaves(stopping.set)
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    store, standby = Store(folder), _Standby()
    standby.prepare()

    @DBOS.workflow(name=dispatch.WORKFLOW)
    def attempt(job_id: str, number: int) -> None:
        with busy:
            if stopping.is_set() or not (job := store.claim(job_id, number)):
                return
            try:
                supervise(store, job, standby, stopping)
            except Exception as error:
                log.exception("Job %s could not be supervised", job.id)
                store.requeue(job, crash=f"{error}.")
            if not stopping.is_set():
                standby.prepare()  # Only now: any sooner, it would take a core from the job.

    DBOS(
        config={
            "name": dispatch.APPLICATION,
            "system_database_url": dispatch.queue_url(store.folder),
            "application_version": dispatch.APPLICATION_VERSION,
            "executor_id": uuid.uuid4().hex,  # The default is shared by every process.
            "serializer": dispatch.SERIALIZER,
            "log_level": "WARNING",
        }
    )
    DBOS.launch()
    DBOS.register_queue(dispatch.QUEUE, worker_concurrency=1, polling_interval_sec=0.2)
    stopping.wait()
    with busy:  # The attempt in hand has gone back to the queue.
        standby.close()
    DBOS.destroy()
    store.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
