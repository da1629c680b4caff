"""A process that answers the server's questions, and so keeps torch and users' files out of it.

This is not a process pool of loky's or of the standard library's. Their processes outlive a server
that is killed, start trackers that have its secrets, and cannot be stopped for one task's excess.
"""

import json
import os
import select
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from typing import Any

import psutil
from anyio import CapacityLimiter, to_thread

from haltode import children
from haltode.training.config.limits import Limits

_IDLE_SECONDS = 600  # After this long without a request, the process exits to free its memory.
_WATCH_MILLISECONDS = 20
_PATIENCE = 2  # times `request_seconds`, for a process that gets little of the CPU


class TooMuchWork(Exception):
    """The request passed a limit, or the process crashed on it."""


class TooBusy(Exception):
    """The process got too little of the CPU to answer. The request is not at fault."""


class _Lost(TooMuchWork):
    """The process ended or grew too large, which earlier requests may have caused."""


class Responder:
    """Serves one request at a time, and starts the process at the first.

    Args:
        work: What messages call a request, as in "Reading the file".
        advice: How to ask for less.
    """

    def __init__(self, module: str, limits: Limits, work: str, advice: str) -> None:
        self._module, self._limits = f"haltode.service.workers.{module}", limits
        self._work, self._advice = work, advice
        self._turn, self._lock = CapacityLimiter(1), threading.Lock()
        self._child: children.Child | None = None

    def close(self) -> None:
        if child := self._child:
            self._child = None
            children.end(child)

    async def ask_in_turn(self, request: dict[str, Any]) -> dict[str, Any]:
        """Like `ask`, but a request that has to wait holds no thread meanwhile."""
        return await to_thread.run_sync(self.ask, request, limiter=self._turn)

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        """Return the process's reply, or raise `TooMuchWork` or `TooBusy`."""
        with self._lock:
            if self._child is not None:
                with suppress(_Lost):
                    return self._exchange(self._child, request)
            self._child = children.spawn(
                self._module,
                stdout=subprocess.PIPE,
                env=children.without_secrets(),
                process_group=0,
            )
            return self._exchange(self._child, request)

    def _exchange(self, child: children.Child, request: dict[str, Any]) -> dict[str, Any]:
        assert child.stdout is not None
        assert child.stdin is not None
        os.set_blocking(child.stdin.fileno(), True)  # A long list of columns would fill the pipe.
        try:
            children.send(child, request)
            with suppress(psutil.NoSuchProcess):
                self._watch_until_reply(psutil.Process(child.pid), child.stdout.fileno())
            if not (line := child.stdout.readline()).endswith(b"\n"):
                raise _Lost(f"{self._work} ran out of memory or crashed. {self._advice}.")
        except BaseException:
            self.close()
            raise
        return json.loads(line)

    def _watch_until_reply(self, process: psutil.Process, pipe: int) -> None:
        limits, work = self._limits, self._work
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        asked_at, cpu_before = time.monotonic(), _cpu_seconds(process)
        while not poller.poll(_WATCH_MILLISECONDS):
            if process.memory_info().rss > limits.request_memory:
                what = f"{work} takes too many bytes of memory"
                raise _Lost(limits.refusal("request_memory", what, self._advice))
            waited, worked = time.monotonic() - asked_at, _cpu_seconds(process) - cpu_before
            # The clock alone runs on while other programs have the CPU, and the CPU's time alone
            # runs fast with many threads.
            if min(waited, worked) > limits.request_seconds:
                what = f"{work} takes too many seconds"
                raise TooMuchWork(limits.refusal("request_seconds", what, self._advice))
            if waited > _PATIENCE * limits.request_seconds:
                raise TooBusy(
                    f"{work} got only {worked:.1f} seconds of the CPU in {waited:.0f}, so the "
                    "server's machine or its disk is too busy. Try again later."
                )


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def serve(answer: Callable[..., dict[str, Any]]) -> None:
    """The other end: reply to each request, whose entries are the arguments of `answer`.

    Somebody is waiting for the reply, so unlike a job this keeps the server's share of the CPU.
    """
    messages = children.when_parent_leaves(lambda: os._exit(0))
    pipe = children.pipe_to_parent()
    children.be_killed_first()
    with suppress(Empty):
        while True:
            print(json.dumps(answer(**messages.get(timeout=_IDLE_SECONDS))), file=pipe)
