"""A process that answers the server's questions, and so keeps torch and users' files out of it.

loky starts the process, carries the messages, and ends it when it is idle. This module adds the
limits on one request's memory and time.
"""

import os
import threading
import time
import traceback
from concurrent.futures import BrokenExecutor, Future, wait
from contextlib import suppress
from importlib import import_module
from typing import Any

import psutil
from anyio import CapacityLimiter, to_thread
from loky import ProcessPoolExecutor

from haltode import children
from haltode.imports import lasting_imports
from haltode.service.logs import log
from haltode.training.config.limits import Limits

Message = dict[str, Any]

_IDLE_SECONDS = 600  # After this long without a request, the process exits to free its memory.
_WATCH_SECONDS = 0.02
_PATIENCE = 2  # times `request_seconds`, for a process that gets little of the CPU


class TooMuchWork(Exception):
    """The request passed a limit, or the process crashed on it."""


class TooBusy(Exception):
    """The process got too little of the CPU, or was stopped. The request is not at fault."""


class _Lost(TooMuchWork):
    """The process ended or grew too large, which earlier requests may have caused."""


class Responder:
    """Serves one request at a time, and starts the process at the first.

    Args:
        module: One beside this one. A request's entries are the arguments of its `answer`.
        work: What messages call a request, as in "Reading the file".
        advice: How to ask for less.
    """

    def __init__(self, module: str, limits: Limits, work: str, advice: str) -> None:
        self._module = f"haltode.service.workers.{module}"
        self._limits = limits
        self._work = work
        self._advice = advice
        self._turn = CapacityLimiter(1)
        self._lock = threading.Lock()
        self._executor: ProcessPoolExecutor | None = None
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._end_process()

    async def ask_in_turn(self, request: Message) -> Message:
        """Like `ask`, but a request that has to wait holds no thread meanwhile."""
        return await to_thread.run_sync(self.ask, request, limiter=self._turn)

    def ask(self, request: Message) -> Message:
        """Return the process's reply, or raise `TooMuchWork` or `TooBusy`."""
        with self._lock:
            if self._executor is not None:
                with suppress(_Lost):
                    return self._exchange(self._executor, request)
            if self._closed:
                raise TooBusy("The server is stopping. Try again when it is back.")
            # loky's `get_reusable_executor` is one for the whole program, so previews and
            # predictions would wait for each other.
            self._executor = ProcessPoolExecutor(
                max_workers=1,
                timeout=_IDLE_SECONDS,
                initializer=_prepare,
                initargs=(self._module, os.getpid()),
                env=dict.fromkeys(children.SECRETS, "") | {"PYTHONSAFEPATH": "1"},
            )
            return self._exchange(self._executor, request)

    def _end_process(self) -> None:
        if executor := self._executor:
            self._executor = None
            executor.shutdown(kill_workers=True)

    def _exchange(self, executor: ProcessPoolExecutor, request: Message) -> Message:
        try:
            reply = executor.submit(_call, self._module, request)
            self._watch(executor, reply)
            return reply.result()
        except (BrokenExecutor, RuntimeError) as error:
            log.warning("A request's process failed", work=self._work, error=str(error))
            self._end_process()
            raise _Lost(f"{self._work} ran out of memory or crashed. {self._advice}.") from None
        except (TooMuchWork, TooBusy):
            self._end_process()
            raise

    def _watch(self, executor: ProcessPoolExecutor, reply: Future[Message]) -> None:
        """Wait for the reply, or raise as soon as the request passes a limit."""
        asked_at = time.monotonic()
        cpu_before: dict[int, float] = {}
        while wait([reply], _WATCH_SECONDS).not_done:
            # loky may replace its process at any time, and has no public list of them.
            for pid in list(executor._processes):
                with suppress(psutil.NoSuchProcess):
                    process = psutil.Process(pid)
                    times = process.cpu_times()
                    cpu = times.user + times.system
                    worked = cpu - cpu_before.setdefault(pid, cpu)
                    self._check(process.memory_info().rss, time.monotonic() - asked_at, worked)

    def _check(self, memory: int, waited: float, worked: float) -> None:
        limits, work = self._limits, self._work
        if memory > limits.request_memory:
            what = f"{work} takes too many bytes of memory"
            raise _Lost(limits.refusal("request_memory", what, self._advice))
        # The clock alone runs on while other programs have the CPU, and the CPU's time alone runs
        # fast with many threads.
        if min(waited, worked) > limits.request_seconds:
            what = f"{work} takes too many seconds"
            raise TooMuchWork(limits.refusal("request_seconds", what, self._advice))
        if waited > _PATIENCE * limits.request_seconds:
            raise TooBusy(
                f"{work} got only {worked:.1f} seconds of the CPU in {waited:.0f}, so the "
                "server's machine or its disk is too busy. Try again later."
            )


def _prepare(module: str, server: int) -> None:
    """Set up the new process. Somebody waits for it, so unlike a job's it keeps its priority."""

    def end_with_the_server() -> None:
        while os.getppid() == server:
            time.sleep(0.2)
        os._exit(0)

    threading.Thread(target=end_with_the_server, daemon=True).start()
    os.setpgid(0, 0)  # A Ctrl-C is for the server.
    os.dup2(2, 1)  # What a plugin prints goes to the log.
    children.be_killed_first()
    with lasting_imports():  # During a request, loky would take the memory of torch for a leak.
        import_module(module)


def _call(module: str, request: Message) -> Message:
    try:
        return import_module(module).answer(**request)
    except OSError:
        raise  # The server answers these itself, a full disk among them.
    except Exception:  # It goes as text, since to unpickle it the server might have to load torch.
        raise RuntimeError(traceback.format_exc()) from None
