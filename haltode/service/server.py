"""Running the HTTP server, beside this host's workers."""

import gc
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import uvicorn

from haltode.errors import ServiceError
from haltode.hosts import is_loopback
from haltode.service.api.app import create_app
from haltode.service.api.dependencies import Service
from haltode.service.workers.pool import HostSettings, running_workers
from haltode.training.config.limits import Limits


@contextmanager
def serving(
    host: str, port: int, settings: HostSettings, allowed: Sequence[Path], limits: Limits
) -> Iterator[str]:
    """Serve in the background for the length of the block, which is given the server's URL."""
    token = os.environ.get("HALTODE_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ServiceError("HALTODE_TOKEN must be one line of ASCII, or no client could send it.")
    if not token and not is_loopback(host):
        raise ServiceError(
            f"Listening on {host} would let anyone who can reach it run jobs. Set HALTODE_TOKEN "
            "to a secret, for the server and for its clients."
        )
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        pool = stack.enter_context(running_workers(settings))
        limits = replace(limits, folders=[str(path.resolve()) for path in allowed])
        service = stack.enter_context(closing(Service(pool.store, pool.wake, limits)))
        config = uvicorn.Config(
            create_app(service, token),
            ws="websockets-sansio",
            ws_max_size=4096,  # Clients only listen.
            ws_per_message_deflate=False,  # It would compress each record again for every client.
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise ServiceError("The HTTP server did not start; the cause is logged above.")
                time.sleep(0.01)
            gc.freeze()  # Otherwise a full collection, through every module, would stall requests.
            yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        finally:
            pool.request_stop()
            server.should_exit = True
            thread.join(5)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise ServiceError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --port or --host."
        ) from None
    # Connections inherit this. Without it, a reply made of two writes waits for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
