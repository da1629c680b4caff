"""The HTTP app: its routes, its middleware, and its answers to errors."""

from collections.abc import Iterable
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from haltode import __version__
from haltode.errors import ConfigError
from haltode.service.api.dependencies import Service
from haltode.service.api.guard import Guard
from haltode.service.api.monitoring import Monitor, RequestLogger
from haltode.service.api.routes import configs, dashboard, datasets, jobs, models, sweeps
from haltode.service.api.views import REFUSALS, WorkerView
from haltode.service.logs import log
from haltode.service.store.database import DATABASE_ERRORS, cause_of
from haltode.service.store.reserve import is_disk_full
from haltode.service.workers.responder import TooBusy

_ABOUT = "Train neural ODEs that decide, per sample, how long to integrate."


def create_app(service: Service, token: str | None) -> FastAPI:
    # FastAPI's own pages of docs would load scripts from the internet.
    app = FastAPI(
        title="haltode",
        version=__version__,
        summary=_ABOUT,
        responses=REFUSALS,
        docs_url=None,
        redoc_url=None,
    )
    app.state.service = service
    monitor = Monitor(service.store.database, service.streams)
    app.add_middleware(Guard, token=token)
    app.add_middleware(RequestLogger, monitor=monitor)
    app.add_middleware(_ignoring_a_last_slash)
    app.exception_handler(ConfigError)(_invalid_config)
    app.exception_handler(RequestValidationError)(_invalid_request)
    app.exception_handler(ClientDisconnect)(_cut_short)
    app.exception_handler(TooBusy)(_too_busy)
    for kind in (*DATABASE_ERRORS, OSError):
        app.exception_handler(kind)(_cannot_store)
    for part in (jobs, models, sweeps, datasets, configs, dashboard):
        app.include_router(part.router)

    @app.get("/v1/workers", tags=["operation"])
    def workers() -> list[WorkerView]:
        """The workers that are alive."""
        return [WorkerView(**vars(worker)) for worker in service.workers.alive()]

    @app.get("/v1/version", tags=["operation"])
    async def version() -> dict[str, str]:
        """The server's release of haltode, as `version`."""
        return {"version": __version__}

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", tags=["operation"], openapi_extra={"security": []})
    def health() -> dict[str, str]:
        """200 while the database can be read, with `ok` or `disk full`. It needs no token."""
        service.sweeps.newest(1, None)
        # An error would take the server out of use, and with it the way to delete jobs.
        full = service.store.database.reserve.is_all_that_is_left()
        return {"status": "disk full" if full else "ok"}

    @app.get(
        "/metrics",
        tags=["operation"],
        response_class=Response,
        responses={200: {"content": {"text/plain": {}}}},
    )
    def prometheus_metrics() -> Response:
        """The metrics that Prometheus scrapes."""
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return Response(prometheus.generate_latest(monitor.registry), media_type=kind)

    describe = app.openapi

    def describe_with_token() -> dict[str, Any]:
        schema = describe()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"token": []}, *([] if token else [{}])]}

    app.openapi = describe_with_token  # type: ignore[method-assign]
    return app


def _ignoring_a_last_slash(app: ASGIApp) -> ASGIApp:
    """The router would redirect, to an address that lacks a proxy's prefix."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        if "path" in scope:
            scope["path"] = scope["path"].rstrip("/") or "/"
        await app(scope, receive, send)

    return answer


def _unprocessable(problems: Iterable[tuple[list[str], int | None, str, str]]) -> JSONResponse:
    """A 422 in the format of FastAPI's validation errors, with the dotted key and line added."""

    def sendable(text: str) -> str:
        return text.encode(errors="backslashreplace").decode()

    detail = [
        {
            "loc": list(map(sendable, place)),
            "field": sendable(".".join(place[1:])),
            "line": line,
            "msg": sendable(text),
            "type": kind,
        }
        for place, line, text, kind in problems
    ]
    return JSONResponse({"detail": detail}, 422)


async def _invalid_config(request: Request, error: ConfigError) -> JSONResponse:
    return _unprocessable(
        (["body", *filter(None, field.split("."))], error.lines.get(field), text, "invalid_config")
        for field, text in error.problems
    )


async def _invalid_request(request: Request, error: RequestValidationError) -> JSONResponse:
    return _unprocessable(
        [([*map(str, p["loc"])], None, p["msg"], p["type"]) for p in error.errors()]
    )


async def _cut_short(request: Request, error: ClientDisconnect) -> JSONResponse:
    return JSONResponse({"detail": "The body was cut short. Send it again."}, 400)


async def _too_busy(request: Request, error: TooBusy) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 503)


async def _cannot_store(request: Request, error: Exception) -> JSONResponse:
    cause = cause_of(error)
    log.error("Cannot use the database or the disk", cause=cause)
    if is_disk_full(error):
        detail = "The server's disk is full. Delete jobs or datasets, or add room, and try again."
        return JSONResponse({"detail": detail}, 507)
    what = "its disk" if isinstance(error, OSError) else "its database"
    detail = f"The server cannot use {what} just now; its log says why. Try again shortly."
    return JSONResponse({"detail": detail}, 503, {"Retry-After": "2"})
