"""Requests and websockets to one server, with its refusals as exceptions."""

import json
import os
import re
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import quote

import httpx

from haltode import __version__
from haltode.errors import (
    AccessError,
    ConfigError,
    ConflictError,
    NotFoundError,
    ServiceError,
    UnreachableError,
)
from haltode.hosts import DEFAULT_SERVER, is_loopback

Json = dict[str, Any]

RETRY_SECONDS = 60  # How long to keep retrying an unreachable server while following a job.

_NO_SUCH_JOB = 4404
_TOO_LARGE = "A proxy found the body too large. In nginx, raise client_max_body_size."
_ERRORS: dict[int, type[ServiceError]] = {
    **dict.fromkeys((401, 403), AccessError),
    404: NotFoundError,
    409: ConflictError,
    **dict.fromkeys((502, 503, 504), UnreachableError),
}


def _release(version: str) -> list[int]:
    """A version's first two numbers. Those that share them have the same routes."""
    return [int(number) for number in re.findall(r"\d+", str(version))[:2]]


class Connection:
    def __init__(self, url: str | None, token: str | None) -> None:
        url = url or os.environ.get("HALTODE_SERVER") or DEFAULT_SERVER
        scheme, _, rest = (url if "://" in url else f"http://{url}").partition("://")
        self.url = f"{scheme.lower()}://{rest.rstrip('/')}"
        token = (os.environ.get("HALTODE_TOKEN", "") if token is None else token).strip()
        if not (token.isascii() and token.isprintable()):
            raise AccessError("The token must be one line of ASCII. Check HALTODE_TOKEN.")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._release_checked = False
        try:
            # A proxy from the environment could not reach this machine's own loopback.
            self._use_proxy = not is_loopback(httpx.URL(self.url).host)
        except httpx.InvalidURL as error:
            raise ServiceError(f"The server {url} is not a URL ({error}).") from None

    @cached_property
    def _verify(self) -> Any:
        """Load certificates only for HTTPS or a proxy, since that takes longer than a request."""
        return (self.url.startswith("https") or self._use_proxy) and httpx.create_ssl_context()

    def request(self, method: str, *path: str, **options: Any) -> httpx.Response:
        if not self._release_checked:
            self._refuse_an_older_server()
            self._release_checked = True
        return self._send(method, *path, **options)

    def _refuse_an_older_server(self) -> None:
        """It would leave out fields that we read, and silently ignore options that we send."""
        try:
            theirs = self._send("GET", "version").json()["version"]
        except NotFoundError as error:
            if str(error) != "Not Found":  # A proxy or another program gave this answer.
                raise
            theirs = None
        except (ValueError, LookupError, TypeError):
            raise ServiceError(f"{self.url} answered 200. Is it a haltode server?") from None
        if theirs is None or _release(theirs) < _release(__version__):
            raise ServiceError(
                f"The server at {self.url} has an older haltode than this one, {__version__}, so "
                "nothing was sent. Upgrade the server, or install its release here: "
                f"{self.url}/openapi.json names it."
            )

    def _send(self, method: str, *path: str, **options: Any) -> httpx.Response:
        options = {"timeout": 30} | options
        options["headers"] = self._headers | options.get("headers", {})
        options["params"] = {k: x for k, x in options.get("params", {}).items() if x is not None}
        options |= {"verify": self._verify, "trust_env": self._use_proxy}
        try:
            response = httpx.request(method, self.address(*path), **options)
        except httpx.HTTPError as error:
            raise UnreachableError(
                f"Cannot reach a server at {self.url} ({error}). Start one with `haltode serve`, "
                "or name another with --server or HALTODE_SERVER."
            ) from None
        if response.is_success and "html" not in response.headers.get("content-type", ""):
            return response
        try:
            detail = response.json()["detail"]
            problems = [(p["field"], p["msg"]) for p in detail] if isinstance(detail, list) else []
        except (ValueError, LookupError, TypeError):
            advice = _TOO_LARGE if response.status_code == 413 else "Is it a haltode server?"
            detail = f"{self.url} answered {response.status_code}. {advice}"
            problems = []
        if problems:
            raise ConfigError(problems)
        raise _ERRORS.get(response.status_code, ServiceError)(str(detail))

    def address(self, *path: str) -> str:
        for part in path:
            if not isinstance(part, str) or not part.strip(".") or "/" in part:
                raise NotFoundError(f"{part!r} is not an id. `haltode jobs` lists them.")
        return "/".join(
            [self.url, "v1", *(quote(part, safe="", errors="replace") for part in path)]
        )

    def stream(self, job_id: str, after: int) -> Iterator[Json]:
        from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
        from websockets.sync.client import connect

        address, lost_at = "ws" + self.address("jobs", job_id, "stream").removeprefix("http"), None
        while True:
            try:
                with connect(
                    f"{address}?after={after}",
                    additional_headers=self._headers,
                    proxy=True if self._use_proxy else None,
                    ssl=self._verify if self.url.startswith("https") else None,
                    close_timeout=1,
                ) as socket:
                    lost_at = None
                    for message in socket:
                        record = json.loads(message)
                        after = record["seq"]
                        yield record
                    if socket.close_code == 1000:
                        return
            except (OSError, WebSocketException) as error:
                closed = error.rcvd if isinstance(error, ConnectionClosed) else None
                if closed and closed.code == _NO_SUCH_JOB:
                    raise NotFoundError(f"Job {job_id} was deleted.") from None
                if isinstance(error, InvalidStatus) and error.response.status_code == 404:
                    raise ServiceError(
                        f"{self.url} does not take websockets. A proxy must pass on the Upgrade "
                        "and Connection headers. The job is kept."
                    ) from None
                lost_at = lost_at or time.monotonic()
                if time.monotonic() - lost_at > RETRY_SECONDS:
                    raise UnreachableError(
                        f"Lost the server at {self.url} ({error}). The job is kept: run "
                        f"`haltode watch {job_id}` when the server is back."
                    ) from None
            time.sleep(0.5)
