"""One host's worker pool, and the threads that restart workers and keep the queues current."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from haltode import children
from haltode.service.logs import log, start_logging
from haltode.service.store.database import DATABASE_ERRORS, URL_VARIABLE, Database, cause_of
from haltode.service.store.jobs import Store, new_id
from haltode.service.store.reserve import is_disk_full
from haltode.service.store.searches import Searches
from haltode.service.store.starts import Starts
from haltode.service.store.uploads import uploads_folder
from haltode.service.store.workers import WorkerRegistry
from haltode.service.workers.dispatch import Dispatcher
from haltode.service.workers.slots import Slot
from haltode.service.workers.supervision import PAUSE_SECONDS
from haltode.training import scratch

_ROUND_SECONDS, _STALL_CHECK_SECONDS, _TIDY_SECONDS = 0.5, 2.0, 10.0
_REST_SECONDS = 0.05  # The least time between rounds, however fast jobs are submitted.
_RESTART_SECONDS = 3.0  # The least time between two starts of a worker.


@dataclass(frozen=True)
class HostSettings:
    """The settings that `haltode serve` and `haltode worker` have in common."""

    folder: Path
    database_url: str | None
    slots: Sequence[Slot]
    log_level: str


class _WorkerProcess:
    """A worker's process. It has its own process group, so a Ctrl-C does not reach it directly."""

    def __init__(self, settings: HostSettings, slot: Slot, registry: WorkerRegistry) -> None:
        self.name, self.slot, self.started_at = new_id(), slot, time.monotonic()
        self.reaped = False
        # Register it before it starts, or a job submitted now would be told there is no worker.
        try:
            registry.heartbeat(self.name, slot.gpus)
        except DATABASE_ERRORS as error:
            if not is_disk_full(error):  # The worker waits for room, and then registers itself.
                raise
        self.process = children.spawn(
            "haltode.service.workers.worker",
            str(settings.folder.resolve()),
            self.name,
            str(slot.gpus),
            settings.log_level,
            env=os.environ | slot.environment | {URL_VARIABLE: settings.database_url or ""},
            process_group=0,
        )

    def end(self) -> None:
        """Kill the worker and its children, so that no training process outlives it."""
        assert self.process.stdin is not None
        if not self.process.stdin.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            children.end(self.process)


class WorkerPool:
    def __init__(self, settings: HostSettings, store: Store, dispatcher: Dispatcher) -> None:
        self.store, self._settings, self._dispatcher = store, settings, dispatcher
        self._registry = WorkerRegistry(store.database)
        self._searches, self._starts = Searches(store.database), Starts(store.database)
        self._workers = [_WorkerProcess(settings, slot, self._registry) for slot in settings.slots]
        self._woken, self._closing = threading.Event(), threading.Event()
        self._spawning = threading.Lock()
        for task, seconds, event in (
            (self._dispatch, _ROUND_SECONDS, self._woken),
            (self._search, _ROUND_SECONDS, threading.Event()),
            (self._end_stalled_sessions, _STALL_CHECK_SECONDS, threading.Event()),
            (self._tidy, _TIDY_SECONDS, threading.Event()),
        ):
            threading.Thread(target=self._repeat, args=(task, seconds, event), daemon=True).start()

    def wake(self) -> None:
        if not self._dispatcher.is_backed_up:
            self._woken.set()

    def request_stop(self) -> None:
        """Ask the workers to exit. Each first puts its job back in the queue."""
        with self._spawning:
            self._closing.set()
        for worker in self._workers:
            worker.process.terminate()

    def close(self) -> None:
        self.request_stop()
        deadline = time.monotonic() + PAUSE_SECONDS + 4
        for worker in self._workers:
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(0, deadline - time.monotonic()))
            worker.end()

    def _repeat(self, task: Callable[[], None], seconds: float, woken: threading.Event) -> None:
        while not self._closing.is_set():
            try:
                task()
            except DATABASE_ERRORS as error:
                log.warning("Cannot use the database", cause=cause_of(error))
            except Exception as error:
                if not self._closing.is_set():
                    log.exception("Cannot look after the queue", cause=cause_of(error))
            time.sleep(_REST_SECONDS)
            woken.wait(seconds - _REST_SECONDS)
            woken.clear()

    def _dispatch(self) -> None:
        for place, worker in enumerate(self._workers):
            if (code := worker.process.poll()) is None or self._closing.is_set():
                continue
            if not worker.reaped:  # Requeue its job now, without waiting for a missed heartbeat.
                worker.end()
                how = children.describe_exit(code)
                jobs = self.store.requeue_those_of(worker.name, f"its worker {how}")
                self._registry.remove(worker.name)
                log.warning("A worker ended", worker=worker.name, error=how, jobs=jobs)
                worker.reaped = True
            with self._spawning:
                may_restart = time.monotonic() - worker.started_at > _RESTART_SECONDS
                if may_restart and not self._closing.is_set():
                    self._workers[place] = _WorkerProcess(
                        self._settings, worker.slot, self._registry
                    )
        self._dispatcher.reconcile()

    def _search(self) -> None:
        if self._searches.advance():
            self.wake()

    def _end_stalled_sessions(self) -> None:
        """This has its own thread, since the others may be waiting for the stalled host's locks."""
        if count := self.store.database.end_stalled():
            log.warning("Ended the database sessions of a host that stalled", sessions=count)

    def _tidy(self) -> None:
        scratch.remove_abandoned()
        scratch.remove_abandoned(uploads_folder(self.store.database))
        self._starts.remove_unused()
        self.store.purge()
        self.store.database.reserve.refill()
        self._dispatcher.tidy()


@contextmanager
def running_workers(settings: HostSettings) -> Iterator[WorkerPool]:
    """Run jobs in the background for the length of the block."""
    start_logging(settings.log_level)
    for notice in sorted({notice for slot in settings.slots for notice in slot.notices}):
        log.warning(notice)
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(settings.folder, settings.database_url)))
        dispatcher = stack.enter_context(closing(Dispatcher(store := Store(database))))
        yield stack.enter_context(closing(WorkerPool(settings, store, dispatcher)))
