"""Submitting jobs, following them, and ending them."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response, WebSocket

from haltode.service.jobs import Job, State, new_job
from haltode.service.roster import waiting_for
from haltode.service.routes.bodies import Document
from haltode.service.routes.service import Before, Id, Key, PageSize, Service, TheService
from haltode.service.routes.views import CONFIG_EXAMPLE, JobView, document_body, schema_of
from haltode.training.config import Config
from haltode.training.documents import parse

After = Annotated[int, Query(ge=0, lt=2**62, description="Start after the record with this seq.")]

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])


def _views(service: Service, jobs: Sequence[Job]) -> list[JobView]:
    workers = service.roster.lately_alive() if any(job.state == "queued" for job in jobs) else []
    return [
        JobView(
            **vars(job),
            waiting_for=waiting_for(job.device, job.processes, workers)
            if job.state == "queued"
            else None,
        )
        for job in jobs
    ]


@router.post("", status_code=202, openapi_extra=document_body(schema_of(Config), CONFIG_EXAMPLE))
def submit(service: TheService, body: Document, idempotency_key: Key = None) -> JobView:
    """Queue the experiment in the body, which is JSON or YAML."""
    service.admit(config := Config.check(parse(body)))
    job = service.store.create(row := new_job(config, service.limits), idempotency_key)
    if job.id != row["id"] and Config.check(job.config, here=False) != config:
        detail = f"This Idempotency-Key belongs to job {job.id}, which has another config."
        raise HTTPException(409, f"{detail} Use a new key.")
    service.on_submit()
    return _views(service, [job])[0]


@router.get("")
def list_jobs(
    service: TheService,
    limit: PageSize = 100,
    before: Before = None,
    state: State | None = None,
    sweep: str | None = None,
) -> list[JobView]:
    """Jobs, newest first."""
    last = None if before is None else service.job(before)
    sweep = None if sweep is None else service.sweep(sweep).id
    return _views(service, service.store.newest(limit, last, state=state, sweep=sweep))


@router.get("/{job_id}")
def status(service: TheService, job_id: Id) -> JobView:
    return _views(service, [service.job(job_id)])[0]


@router.get("/{job_id}/metrics", response_model=list[dict[str, object]])
def metrics(
    service: TheService,
    job_id: Id,
    after: After = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> Response:
    """A page of the job's records, in order. The websocket at `/stream` follows them."""
    bodies = service.store.records(service.job(job_id).id, after, limit)
    return Response(f"[{','.join(bodies)}]", media_type="application/json")


@router.websocket("/{job_id}/stream")
async def follow(service: TheService, socket: WebSocket, job_id: str, after: After = 0) -> None:
    await service.streams.serve(socket, job_id, after)


@router.post("/{job_id}/cancel")
def cancel(service: TheService, job_id: Id) -> JobView:
    """Stop a queued or running job. A job that has ended is left as it is."""
    service.store.cancel(id=service.job(job_id).id)
    return status(service, job_id)


@router.post("/{job_id}/resume")
def resume(service: TheService, job_id: Id) -> JobView:
    """Queue a cancelled or failed job again, from its last checkpoint."""
    if (job := service.job(job_id)).state == "succeeded":
        raise HTTPException(409, f"Job {job.id} has succeeded, so there is nothing to resume.")
    service.admit(Config.check(job.config))  # The server may allow less than it did, or more.
    service.store.resume(service.limits, id=job.id)
    service.on_submit()
    return status(service, job_id)


@router.delete("/{job_id}", status_code=204)
def delete(service: TheService, job_id: Id) -> None:
    """Remove a job that has ended, with its records, checkpoints and model."""
    service.store.delete(id=service.job(job_id).id)
    if (job := service.store.get(job_id)) is not None:
        raise HTTPException(409, f"Job {job.id} has not ended. Cancel it first.")
    service.store.purge()
