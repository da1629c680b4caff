"""Reading a request's body, but no more of it than its limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.types import Message

from haltode.errors import ConfigError
from haltode.service.api.dependencies import Service
from haltode.service.workers.measuring import is_packed
from haltode.service.workers.responder import TooMuchWork
from haltode.training.config.documents import MOST_BYTES, lines_of, parse

_CHUNK, _FORM_BYTES = 1 << 20, 1 << 14
_MOST_LOCATED = 100


def _within(request: Request, most: int, refusal: HTTPException) -> Request:
    if int(request.headers.get("content-length", 0)) > most:
        raise refusal
    size = 0

    async def receive() -> Message:
        nonlocal size
        message = await request.receive()
        if (size := size + len(message.get("body", b""))) > most:
            raise refusal
        return message

    return Request(request.scope, receive)


async def _document(request: Request) -> bytes:
    refusal = HTTPException(413, f"A config may have at most {MOST_BYTES:,} bytes.")
    return await _within(request, MOST_BYTES, refusal).body()


Document = Annotated[bytes, Depends(_document)]


@contextmanager
def parsed(body: bytes) -> Iterator[Any]:
    """Parse the body, and add line numbers to any `ConfigError` that the block raises."""
    given = parse(body)
    try:
        yield given
    except ConfigError as error:
        error.lines = lines_of(body, [field for field, _ in error.problems[:_MOST_LOCATED]])
        raise


async def receive_file(request: Request, path: Path, service: Service, limit: str) -> str | None:
    """Write the body, or the one file of a form, to `path`. Returns its name in the form."""
    most = getattr(service.limits, limit)
    what = "The file has too many bytes, packed or unpacked"
    refusal = HTTPException(413, service.limits.refusal(limit, what, "Send less"))
    with path.open("w+b") as file:
        name = await _write_body(request, file, most, refusal)
        size, packed = file.tell(), is_packed(file)
    if not size:
        text = "The body is empty. Send a file, as with curl --data-binary @FILE or -F file=@FILE."
        raise ConfigError([("", text)])
    if packed and size <= most:
        try:
            size = (await service.measurer.ask_in_turn({"path": str(path), "most": most}))["bytes"]
        except TooMuchWork as error:
            raise HTTPException(413, str(error)) from None
    if size > most:
        raise refusal
    return name


async def _write_body(
    request: Request, file: BinaryIO, most: int, refusal: HTTPException
) -> str | None:
    name = None
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        async with _within(request, most + _FORM_BYTES, refusal).form(max_files=1) as form:
            parts = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
            for part in parts:
                name = part.filename
                while chunk := await part.read(_CHUNK):
                    await run_in_threadpool(file.write, chunk)
    else:
        async for chunk in _within(request, most, refusal).stream():
            await run_in_threadpool(file.write, chunk)
    return name
