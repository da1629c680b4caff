"""The HTTP routes."""

from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, Query, Request, Response, WebSocket
from fastapi.responses import FileResponse, JSONResponse
from pydantic import BaseModel

from haltode import __version__
from haltode.errors import ConfigError
from haltode.service.guard import Guard
from haltode.service.store import Job, State, Store
from haltode.service.stream import stream
from haltode.training.config import Config
from haltode.training.config_files import MOST_BYTES, parse
from haltode.training.records import MODEL_FILE, Checkpoint, checkpoint_file

After = Annotated[int, Query(ge=0, lt=2**63, description="Start after the record with this seq.")]

_EXAMPLE = {"data": {"name": "mnist", "fallback": "mnist_5k"}}
_CONFIG_BODY = {
    "required": True,
    "content": {
        kind: {"schema": {"type": "object"}, "example": _EXAMPLE}
        for kind in ("application/json", "application/yaml")
    },
}


class JobView(BaseModel):
    id: str
    state: State
    error: str | None
    config: dict[str, Any]
    run: dict[str, Any] | None
    attempt: int
    last_seq: int
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


def create_app(
    store: Store, on_submit: Callable[[], None], allowed: Sequence[Path], token: str | None
) -> FastAPI:
    """`allowed` are the folders that a config's paths may point into."""
    app = FastAPI(title="haltode", version=__version__)
    app.add_middleware(Guard, token=token)
    app.exception_handler(ConfigError)(_invalid_config)

    def find(job_id: str) -> Job:
        if job := store.get(job_id):
            return job
        raise HTTPException(404, f"There is no job {job_id!r}. GET /v1/jobs lists them.")

    @app.get("/healthz")
    def health() -> dict[str, str]:
        store.newest(1)
        return {"status": "ok"}

    @app.post(
        "/v1/jobs",
        status_code=202,
        response_model=JobView,
        openapi_extra={"requestBody": _CONFIG_BODY},
    )
    def submit(
        body: Annotated[bytes, Depends(_read_body)],
        idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
    ) -> Job:
        """Queue the experiment in the body, which is JSON or YAML."""
        config = Config.check(parse(body))
        _check_paths(config, allowed)
        job = store.create(config.model_dump(mode="json"), idempotency_key)
        if Config.check(job.config, here=False) != config:
            detail = f"This Idempotency-Key belongs to job {job.id}, which has another config."
            raise HTTPException(409, f"{detail} Use a new key.")
        on_submit()
        return job

    @app.get("/v1/jobs", response_model=list[JobView])
    def jobs(
        limit: Annotated[int, Query(ge=1, le=1000)] = 100, before: str | None = None
    ) -> list[Job]:
        """Jobs, newest first. For the next page, pass the last one's id as `before`."""
        return store.newest(limit, None if before is None else find(before))

    @app.get("/v1/jobs/{job_id}", response_model=JobView)
    def status(job_id: str) -> Job:
        return find(job_id)

    @app.get("/v1/jobs/{job_id}/metrics")
    def metrics(
        job_id: str, after: After = 0, limit: Annotated[int, Query(ge=1, le=10_000)] = 1000
    ) -> Response:
        """A page of the job's records, in order."""
        bodies = store.records(find(job_id).id, after, limit)
        return Response(f"[{','.join(bodies)}]", media_type="application/json")

    @app.websocket("/v1/jobs/{job_id}/stream")
    async def follow(socket: WebSocket, job_id: str, after: After = 0) -> None:
        await stream(socket, store, job_id, after)

    @app.post("/v1/jobs/{job_id}/cancel", response_model=JobView)
    def cancel(job_id: str) -> Job:
        """Stop a queued or running job. A job that has ended is left as it is."""
        store.cancel(job_id)
        return find(job_id)

    @app.post("/v1/jobs/{job_id}/resume", response_model=JobView)
    def resume(job_id: str) -> Job:
        """Queue a cancelled or failed job again, from its last checkpoint."""
        if (job := find(job_id)).state == "succeeded":
            raise HTTPException(409, f"Job {job.id} has succeeded, so there is nothing to resume.")
        _check_paths(Config.check(job.config), allowed)  # The server may allow less than it did.
        store.resume(job.id)
        on_submit()
        return find(job_id)

    @app.get("/v1/jobs/{job_id}/model")
    def model(job_id: str, checkpoint: Checkpoint | None = None) -> FileResponse:
        """The trained model as safetensors; or a checkpoint, which a job has however it ends."""
        job = find(job_id)
        if checkpoint is None and job.state != "succeeded":
            advice = "For its latest weights, add ?checkpoint=last."
            raise HTTPException(409, f"Job {job.id} is {job.state}, so it has no model. {advice}")
        folder = store.folder_with(job, checkpoint) if checkpoint else store.attempt_folder(job)
        name = checkpoint_file(checkpoint) if checkpoint else MODEL_FILE
        if folder is not None and (path := folder / name).is_file():
            return FileResponse(path, media_type="application/octet-stream", filename=path.name)
        if checkpoint is None:
            raise HTTPException(404, f"The model of job {job.id} was removed from the server.")
        when = "its first step" if checkpoint == "last" else "an evaluation on a validation split"
        raise HTTPException(404, f"Job {job.id} has no {checkpoint} checkpoint until {when}.")

    return app


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BYTES:
            raise HTTPException(413, f"A config may have at most {MOST_BYTES:,} bytes.")
    return bytes(body)


def _check_paths(config: Config, allowed: Sequence[Path]) -> None:
    def is_allowed(path: Path) -> bool:
        return path.is_absolute() and any(map(path.resolve().is_relative_to, allowed))

    text = "Give an absolute path inside a folder that the server allows with --allow-path."
    if keys := [key for key, path in config.data.paths.items() if not is_allowed(Path(path))]:
        raise ConfigError([(f"data.{key}", text) for key in keys])


def _invalid_config(request: Request, error: ConfigError) -> JSONResponse:
    """In the shape of FastAPI's own validation errors, with the dotted name besides."""

    def sendable(text: str) -> str:
        return text.encode(errors="backslashreplace").decode()

    detail = [
        {
            "loc": ["body", *filter(None, sendable(field).split("."))],
            "field": sendable(field),
            "msg": sendable(text),
            "type": "invalid_config",
        }
        for field, text in error.problems
    ]
    return JSONResponse({"detail": detail}, 422)
