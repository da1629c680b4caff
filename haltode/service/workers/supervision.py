"""Supervising the process that trains, and storing the records that it reports.

Training has a process to itself so that it can be stopped at once, and so that a crash or a
shortage of memory there affects nothing else.
"""

import json
import os
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

import psutil

from haltode import children
from haltode.service.logs import log
from haltode.service.store.database import DATABASE_ERRORS, cause_of
from haltode.service.store.holds import upload_names
from haltode.service.store.jobs import SILENCE_SECONDS, Job, Store
from haltode.service.store.reserve import is_disk_full
from haltode.service.store.starts import starts_folder
from haltode.service.store.uploads import uploads_folder
from haltode.training.config.limits import Limits
from haltode.training.files import write_atomically
from haltode.training.records import Record, checkpoint_file

PAUSE_SECONDS = 8  # How long a job has to save a checkpoint when its worker is stopped.

_BATCH_SECONDS = 0.05
_HEARTBEAT_SECONDS = 0.5  # This is also how soon the cancelling of a quiet job is noticed.
_LEASE_SECONDS = SILENCE_SECONDS - 2
_MOST_RECORDS, _LONGEST_LINE = 2000, 2000
_SHARE_OF_MEMORY = 0.9  # of the machine's, for a job that has no limit of its own

Outcome = TypeVar("Outcome")


class _CannotGoOn(Exception):
    """The job must fail, for a reason that its own process does not see."""


class TrainingProcess:
    """A process for one attempt, started early so that no job waits for torch to load."""

    def __init__(self) -> None:
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        self.process = children.spawn(
            "haltode.service.workers.attempt", env=children.without_secrets(), **pipes
        )
        self.job_id: str | None = None
        self.records: SimpleQueue[Record] = SimpleQueue()
        self.ready, self.ended = threading.Event(), threading.Event()
        self._last_output = ""
        self._listener = threading.Thread(target=self._read_output, daemon=True)
        self._listener.start()
        threading.Thread(target=self._read_records, daemon=True).start()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        assert self.process.stdin is not None
        self.process.stdin.close()

    def memory(self, with_children: bool) -> int:
        """The bytes that it has resident, or 0 once it has ended."""
        with suppress(psutil.NoSuchProcess):
            own = psutil.Process(self.process.pid)
            family = [own, *(own.children() if with_children else ())]
            return sum(process.memory_info().rss for process in family)
        return 0

    def describe_end(self) -> str:
        code = self.process.wait()
        self._listener.join(1)
        said = f" Its last output: {self._last_output}" if self._last_output else ""
        return f"the training process {children.describe_exit(code)}{said}"

    def _read_records(self) -> None:
        assert self.process.stdout is not None
        try:
            with self.process.stdout as pipe:
                if pipe.readline():
                    self.ready.set()
                for line in pipe:
                    if line.endswith(b"\n"):  # A killed process may leave half a line.
                        self.records.put(json.loads(line))
        finally:
            self.ended.set()

    def _read_output(self) -> None:
        assert self.process.stderr is not None
        with self.process.stderr as pipe:
            while line := pipe.readline(_LONGEST_LINE):
                if text := line.decode(errors="replace").rstrip():
                    self._last_output = text
                    log.warning("Training printed", job=self.job_id, text=text)


class Supervisor:
    """Runs one attempt from its claim to its end, and waits out a database that is down."""

    def __init__(
        self, store: Store, job: Job, trainer: TrainingProcess, stopping: threading.Event
    ) -> None:
        self._store, self._job, self._trainer, self._stopping = store, job, trainer, stopping
        self._log = log.bind(job=job.id, attempt=job.attempt)
        self._stored, self._renewed_at = 0, 0.0
        self._limits = Limits(**job.limits or {})
        machine = psutil.virtual_memory().total
        self._most_memory = self._limits.memory or int(_SHARE_OF_MEMORY * machine)

    def run(self, device: str) -> None:
        store, job = self._store, self._job
        self._trainer.job_id = job.id
        self._log.info("Job started", worker=job.worker)
        try:
            ours = self._report([]) and self._train(device)
        except _CannotGoOn as reason:
            self._trainer.close()
            ours = self._finish({"state": "failed", "error": str(reason)})
        finally:
            self._trainer.close()
        if not ours:
            self._log.info("Job stopped, since it was cancelled or given to another worker")
            if store.get(job.id) is None:  # It may have written again after it was deleted.
                store.folders.remove(job.id)

    def _train(self, device: str) -> bool:
        """Start the training, and follow it. Returns False if the job was taken away."""
        folders, job = self._store.folders, self._job
        if earlier := folders.latest_with(job, checkpoint_file("last")):
            folders.remove_older_than(earlier)
        try:
            write_atomically(folders.of(job) / "config.json", json.dumps(job.config).encode())
        except OSError as error:
            raise _CannotGoOn(
                f"Cannot write in --data-dir: {error.strerror}. Put that right, and resume the job."
            ) from None
        database = self._store.database
        paths = (folders.of(job), earlier, uploads_folder(database), starts_folder(database))
        files = (job.config["data"].get(key) or "" for key in ("path", "test_path"))
        names = self._retry(partial(upload_names, database, list(files)))
        lease = self._renewed_at + _LEASE_SECONDS
        places = [path and str(path) for path in paths]
        children.send(self._trainer.process, [places, names, device, job.limits, job.trial, lease])
        return self._follow()

    def _follow(self) -> bool:
        trainer, give_up_at = self._trainer, None
        advanced_at = time.monotonic()
        while True:
            if trainer.records.qsize() < _MOST_RECORDS:
                trainer.ended.wait(_BATCH_SECONDS)
            ended = trainer.ended.is_set() and trainer.records.qsize() <= _MOST_RECORDS
            count = min(trainer.records.qsize(), _MOST_RECORDS)
            records = [trainer.records.get() for _ in range(count)]
            outcome = records.pop() if records and records[-1]["type"] == "state" else None
            if records or time.monotonic() - self._renewed_at > _HEARTBEAT_SECONDS:
                if not self._report(records):
                    return False
                children.send(trainer.process, self._renewed_at + _LEASE_SECONDS)
            if outcome:
                return self._finish(outcome)
            if records:
                advanced_at = time.monotonic()
            elif trainer.records.empty():  # Some may have come while the database was down.
                self._check_time(time.monotonic() - advanced_at)
            self._check_memory()
            if self._stopping.is_set() and give_up_at is None:
                trainer.process.terminate()
                give_up_at = time.monotonic() + PAUSE_SECONDS
            if ended or (give_up_at and time.monotonic() > give_up_at):
                self._requeue()
                return True

    def _check_time(self, seconds: float) -> None:
        if seconds > self._limits.step_seconds:
            what = "The job went too many seconds without finishing a step or an evaluation"
            advice = "Lower train.batch_size or solver.max_steps, look for a hang in your own code"
            raise _CannotGoOn(self._limits.refusal("step_seconds", what, advice))

    def _check_memory(self) -> None:
        most = self._most_memory
        if (used := self._trainer.memory(with_children=self._job.processes > 1)) > most:
            raise _CannotGoOn(
                f"The job took {used:,} bytes of memory, and may have {most:,}. Lower "
                "train.batch_size or solver.max_steps, set solver.checkpoint_every, or start the "
                "server with a higher --limit memory=N."
            )

    def _report(self, records: list[Record]) -> bool:
        def report() -> bool:
            asked_at = time.monotonic()
            try:
                ours = self._store.report(self._job, self._stored, records)
            except DATABASE_ERRORS as error:
                if is_disk_full(error):
                    raise _CannotGoOn("The disk is full. Make room, and resume the job.") from None
                raise
            self._stored, self._renewed_at = self._stored + len(records), asked_at
            return ours

        return self._retry(report)

    def _finish(self, outcome: Record) -> bool:
        store, job, state, error = self._store, self._job, outcome["state"], outcome.get("error")
        if not self._retry(partial(store.finish, job, state, error)):
            return False
        self._log.info("Job ended", state=state, error=error)
        if state == "succeeded":
            store.folders.remove_older_than(store.folders.of(job))
        return True

    def _requeue(self) -> None:
        trainer, job, crash = self._trainer, self._job, None
        if not self._stopping.is_set() and trainer.process.wait() != os.EX_TEMPFAIL:  # It paused.
            crash = trainer.describe_end()
        trainer.close()
        self._retry(partial(self._store.requeue, job.id, job.attempt, "running", crash))
        if crash:
            self._log.warning("Job crashed", error=crash)
        else:
            self._log.info("Job paused")

    def _retry(self, query: Callable[[], Outcome]) -> Outcome:
        """Retry until the query succeeds or the worker stops. The job then resumes later."""
        while True:
            try:
                return query()
            except DATABASE_ERRORS as error:
                self._log.warning("Cannot write to the database", cause=cause_of(error))
                if self._stopping.wait(_HEARTBEAT_SECONDS):
                    self._trainer.process.terminate()
                    self._trainer.ended.wait(PAUSE_SECONDS)
                    raise
