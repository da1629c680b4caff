"""The command line's connection to a server."""

import json
import os
import time
import uuid
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import httpx
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from haltode.errors import ConfigError, ServiceError
from haltode.hosts import is_loopback

Json = dict[str, Any]

_RECONNECT_SECONDS = 60


class Client:
    def __init__(self, url: str) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        token = os.environ.get("HALTODE_TOKEN")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            # A proxy from the environment could not reach this machine's own loopback.
            self._use_proxy = not is_loopback(httpx.URL(self.url).host)
        except httpx.InvalidURL as error:
            raise ServiceError(f"--server {url} is not a URL ({error}).") from None

    def submit(self, config: Json) -> Json:
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        try:
            return self._request("POST", "", headers, json=config).json()
        except _Unreachable:
            # The job may have been accepted and the reply lost. The key makes asking again safe.
            return self._request("POST", "", headers, json=config).json()

    def job(self, job_id: str) -> Json:
        return self._request("GET", _path(job_id)).json()

    def jobs(self, limit: int) -> list[Json]:
        return self._request("GET", "", params={"limit": limit}).json()

    def cancel(self, job_id: str) -> Json:
        return self._request("POST", _path(job_id, "cancel")).json()

    def resume(self, job_id: str) -> Json:
        return self._request("POST", _path(job_id, "resume")).json()

    def model(self, job_id: str) -> bytes:
        return self._request("GET", _path(job_id, "model")).content

    def model_url(self, job_id: str) -> str:
        return f"{self.url}/v1/jobs{_path(job_id, 'model')}"

    def stream(self, job_id: str) -> Iterator[Json]:
        """Every record of the job, once and in order, across dropped connections and restarts."""
        self.job(job_id)
        address = f"ws{self.url.removeprefix('http')}/v1/jobs{_path(job_id, 'stream')}"
        after, lost_at = 0, None
        while True:
            try:
                with connect(
                    f"{address}?after={after}",
                    additional_headers=self._headers,
                    proxy=True if self._use_proxy else None,
                ) as socket:
                    lost_at = None
                    for message in socket:
                        record = json.loads(message)
                        after = record["seq"]
                        yield record
                    if socket.close_code == 1000:
                        return
            except (OSError, WebSocketException) as error:
                lost_at = lost_at or time.monotonic()
                if time.monotonic() - lost_at > _RECONNECT_SECONDS:
                    raise ServiceError(
                        f"Lost the server at {self.url} ({error}). The job is kept: run "
                        f"`haltode watch {job_id}` when the server is back."
                    ) from None
            time.sleep(0.5)

    def _request(
        self, method: str, path: str, headers: dict[str, str] | None = None, **options: Any
    ) -> httpx.Response:
        try:
            response = httpx.request(
                method,
                f"{self.url}/v1/jobs{path}",
                headers=self._headers | (headers or {}),
                timeout=30,
                trust_env=self._use_proxy,
                **options,
            )
        except httpx.HTTPError as error:
            raise _Unreachable(
                f"Cannot reach a server at {self.url} ({error}). Start one with `haltode serve`, "
                "or pass --server."
            ) from None
        if response.is_success:
            return response
        try:
            detail = response.json()["detail"]
        except (ValueError, LookupError, TypeError):
            detail = f"{self.url} answered {response.status_code}. Is it a haltode server?"
        if isinstance(detail, list):
            raise ConfigError([(p.get("field", p["loc"][-1]), p["msg"]) for p in detail])
        raise ServiceError(str(detail))


class _Unreachable(ServiceError):
    pass


def _path(job_id: str, *rest: str) -> str:
    if not job_id.strip("."):
        raise ServiceError(f"{job_id!r} is not a job id. `haltode jobs` lists them.")
    return "/".join(["", quote(job_id, safe=""), *rest])
