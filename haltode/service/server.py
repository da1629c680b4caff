"""Running the service: the HTTP server, its workers, and the thread that looks after them."""

import logging
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import uvicorn

from haltode.errors import ServiceError
from haltode.hosts import is_loopback
from haltode.service.app import create_app
from haltode.service.children import spawn
from haltode.service.dispatch import Dispatcher
from haltode.service.store import Store

_ROUND_SECONDS, _GRACE_SECONDS = 1.0, 10

log = logging.getLogger(__name__)


class _Caretaker:
    """Keeps the workers alive, and the queue in step with the store."""

    def __init__(self, store: Store, dispatcher: Dispatcher, workers: int) -> None:
        self._store, self._dispatcher = store, dispatcher
        self._environment = dict(os.environ)
        if workers > 1:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
            share = max(1, (cores or os.cpu_count() or 1) // workers)
            self._environment.setdefault("OMP_NUM_THREADS", str(share))
        self._workers = [self._start_worker() for _ in range(workers)]
        self._woken, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        """A worker that is asked to leave puts its job back in the queue first."""
        self._closing = True
        self.wake()
        self._thread.join()
        for worker in self._workers:
            worker.terminate()
        for worker in self._workers:
            try:
                worker.communicate(timeout=_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                worker.kill()
                worker.wait()

    def _start_worker(self) -> subprocess.Popen[bytes]:
        return spawn("haltode.service.worker", str(self._store.folder), env=self._environment)

    def _run(self) -> None:
        while not self._closing:
            try:
                for i, worker in enumerate(self._workers):
                    if worker.poll() is not None:
                        log.warning("A worker exited with %d; starting another", worker.returncode)
                        worker.communicate()
                        self._workers[i] = self._start_worker()
                self._dispatcher.reconcile()
            except Exception:
                log.exception("Could not dispatch jobs; trying again")
            self._woken.wait(_ROUND_SECONDS)
            self._woken.clear()


@contextmanager
def serving(
    host: str, port: int, folder: Path, workers: int, allowed: Sequence[Path]
) -> Iterator[str]:
    """Serve in the background for the length of the block, which is given the server's URL."""
    token = os.environ.get("HALTODE_TOKEN")
    if not token and not is_loopback(host):
        raise ServiceError(
            f"Listening on {host} would let anyone who can reach it run jobs. Set HALTODE_TOKEN "
            "to a secret, for the server and for its clients."
        )
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        store = stack.enter_context(closing(Store(folder)))
        dispatcher = stack.enter_context(closing(Dispatcher(store)))
        caretaker = stack.enter_context(closing(_Caretaker(store, dispatcher, workers)))
        app = create_app(store, caretaker.wake, [path.resolve() for path in allowed], token)
        server = uvicorn.Server(
            uvicorn.Config(
                app, ws="websockets-sansio", log_level="warning", timeout_graceful_shutdown=2
            )
        )
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise ServiceError("The HTTP server did not start; the cause is logged above.")
                time.sleep(0.01)
            yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ServiceError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --port or --host."
        ) from None
    # Connections inherit this. Without it, a reply made of two writes waits for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
