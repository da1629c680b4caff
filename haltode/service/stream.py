"""A job's records over a websocket: replay, follow, close.

It reads from the store at the client's own pace, so a slow client costs no memory and training
never waits for one.
"""

import asyncio
import json
from contextlib import suppress

from fastapi import WebSocket, WebSocketDisconnect
from fastapi.concurrency import run_in_threadpool

from haltode.service.store import ACTIVE, Store

NO_SUCH_JOB = 4404
_PAGE, _POLL_SECONDS = 500, 0.1


async def stream(socket: WebSocket, store: Store, job_id: str, after: int) -> None:
    await socket.accept()
    gone = asyncio.create_task(_until_disconnect(socket))
    try:
        with suppress(WebSocketDisconnect):
            while not gone.done():
                bodies = await run_in_threadpool(store.records, job_id, after, _PAGE)
                for body in bodies:
                    if gone.done():
                        return
                    await socket.send_text(body)
                after += len(bodies)
                if len(bodies) == _PAGE:
                    continue
                # While steps keep coming, one query a round is enough. Each takes from training.
                if not bodies or json.loads(bodies[-1])["type"] == "state":
                    job = await run_in_threadpool(store.get, job_id)
                    if job is None or (job.state not in ACTIVE and after >= job.last_seq):
                        break
                await asyncio.wait([gone], timeout=_POLL_SECONDS)
            if not gone.done():
                await (socket.close() if job else socket.close(NO_SUCH_JOB, "No such job."))
    finally:
        gone.cancel()


async def _until_disconnect(socket: WebSocket) -> None:
    while (await socket.receive())["type"] != "websocket.disconnect":
        pass
