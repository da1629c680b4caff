"""Submitting jobs, following them, and ending them."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response, WebSocket
from fastapi.responses import StreamingResponse

from haltode.service.api.bodies import Document, parsed
from haltode.service.api.dependencies import Before, Id, Key, PageSize, Service, ServiceDep
from haltode.service.api.views import (
    ALSO_CSV,
    CONFIG_EXAMPLE,
    CONFIG_SCHEMA,
    ConfigText,
    JobView,
    document_body,
)
from haltode.service.store.holds import upload_names
from haltode.service.store.jobs import Job, new_job
from haltode.service.store.listing import JobQuery, job_name
from haltode.service.store.workers import waiting_for
from haltode.training.artifacts.exports import as_csv
from haltode.training.config.documents import JOB
from haltode.training.config.schema import Config
from haltode.training.records import FIT_FILE, HALTING_FILE, JobOrder, Record, State

After = Annotated[int, Query(ge=0, lt=2**62, description="Start after the record with this seq.")]

_CSV_PAGE = 1000
_NO_ROOM = "room on the server's disk, which is full. Delete jobs or datasets, or add room"
_SEARCH = (
    "Words that are all in its name or its sweep's, in any letter case; or 6 or more digits that "
    "begin its id."
)
_SINCE = "Submitted at or after this date or time, which is in UTC unless it has an offset."
_SORT = (
    "First comes the newest, the first in the alphabet, a running one, or the best: the highest "
    "accuracy, and after those the lowest RMSE."
)

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])


def _views(service: Service, jobs: Sequence[Job]) -> list[JobView]:
    any_queued = any(job.state == "queued" for job in jobs)
    workers = service.workers.recently_alive() if any_queued else []
    is_full = any_queued and service.store.database.reserve.is_all_that_is_left()

    def need(job: Job) -> str | None:
        if job.state != "queued":
            return None
        return _NO_ROOM if is_full else waiting_for(job.device, job.processes, workers)

    return [JobView(**vars(job), waiting_for=need(job)) for job in jobs]


@router.post("", status_code=202, openapi_extra=document_body(CONFIG_SCHEMA, CONFIG_EXAMPLE))
def submit(service: ServiceDep, body: Document, idempotency_key: Key = None) -> JobView:
    """Queue the experiment in the body, which is JSON or YAML."""
    with parsed(body) as given:
        service.accept(config := Config.check(given))
    name = job_name(config, upload_names(service.store.database, config.data.paths.values()))
    job = service.store.create(row := new_job(config, service.limits, name), idempotency_key)
    if job.id != row["id"] and Config.check(job.config, here=False) != config:
        detail = f"This Idempotency-Key belongs to job {job.id}, which has another config."
        raise HTTPException(409, f"{detail} Use a new key.")
    service.on_submit()
    return _views(service, [job])[0]


@router.get("")
def list_jobs(
    service: ServiceDep,
    limit: PageSize = 100,
    before: Before = None,
    state: State | None = None,
    sweep: str | None = None,
    search: Annotated[str, Query(max_length=200, description=_SEARCH)] = "",
    since: Annotated[datetime | None, Query(description=_SINCE)] = None,
    until: Annotated[datetime | None, Query(description="Submitted before this.")] = None,
    min_accuracy: Annotated[float | None, Query(ge=0, le=1)] = None,
    max_rmse: Annotated[float | None, Query(ge=0, allow_inf_nan=False)] = None,
    sort: Annotated[JobOrder, Query(description=_SORT)] = "time",
    reverse: Annotated[bool, Query(description="Jobs with no result still come last.")] = False,
) -> list[JobView]:
    """The jobs that meet every condition, by default newest first."""
    query = JobQuery(
        search="".join(filter(str.isprintable, " ".join(search.split()))),
        state=state,
        sweep=None if sweep is None else service.sweep(sweep).id,
        since=_seconds(since),
        until=_seconds(until),
        min_accuracy=min_accuracy,
        max_rmse=max_rmse,
        sort=sort,
        reverse=reverse,
    )
    last = None if before is None else service.job(before)
    return _views(service, service.store.find(query, limit, last))


def _seconds(time: datetime | None) -> float | None:
    return None if time is None else time.replace(tzinfo=time.tzinfo or UTC).timestamp()


@router.get("/{job_id}")
def status(service: ServiceDep, job_id: Id) -> JobView:
    """The job as it is now."""
    return _views(service, [service.job(job_id)])[0]


@router.get("/{job_id}/metrics", response_model=list[dict[str, object]])
def metrics(
    service: ServiceDep,
    job_id: Id,
    after: After = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> Response:
    """A page of the job's records, in order. The websocket at `/stream` follows them."""
    bodies = service.store.records(service.job(job_id).id, after, limit)
    return Response(f"[{','.join(bodies)}]", media_type="application/json")


@router.get("/{job_id}/metrics.csv", response_class=StreamingResponse, responses=ALSO_CSV)
def metrics_csv(service: ServiceDep, job_id: Id) -> Response:
    """All of its steps and evaluations so far, as CSV."""
    job = service.job(job_id)

    def records() -> Iterator[Record]:
        for after in range(0, job.last_seq, _CSV_PAGE):
            size = min(_CSV_PAGE, job.last_seq - after)
            yield from map(json.loads, service.store.records(job.id, after, size))

    name = {"Content-Disposition": f'attachment; filename="metrics-{job.id}.csv"'}
    lines = (text.encode(errors="backslashreplace") for text in as_csv(records))
    return StreamingResponse(lines, headers=name, media_type="text/csv")


@router.get("/{job_id}/halting", response_model=dict[str, object])
def halting(service: ServiceDep, job_id: Id) -> Response:
    """The latest snapshot of when its test samples stop: by class, as images, and as a map."""
    return _snapshot(service, job_id, HALTING_FILE, "A halting model does, after some seconds.")


@router.get("/{job_id}/fit", response_model=dict[str, object])
def fit(service: ServiceDep, job_id: Id) -> Response:
    """The latest snapshot of its test predictions beside the truth."""
    return _snapshot(service, job_id, FIT_FILE, "A job does after some seconds of training.")


def _snapshot(service: Service, job_id: str, name: str, when: str) -> Response:
    if folder := service.store.folders.latest_with(job := service.job(job_id), name):
        return Response((folder / name).read_bytes(), media_type="application/json")
    raise HTTPException(404, f"Job {job.id} has none. {when}")


@router.get("/{job_id}/config")
def job_config(
    service: ServiceDep,
    job_id: Id,
    fine_tune: Annotated[bool, Query(description="Name this job in `train.init_from`.")] = False,
) -> ConfigText:
    """Its config as YAML, without the keys that have their defaults."""
    job = service.job(job_id)
    config = Config.check(job.config, here=False)
    if fine_tune:
        config = config.with_keys("train", init_from=JOB + job.id)
    return ConfigText(text=config.as_yaml())


@router.websocket("/{job_id}/stream")
async def follow(service: ServiceDep, socket: WebSocket, job_id: str, after: After = 0) -> None:
    await service.streams.serve(socket, job_id, after)


@router.post("/{job_id}/cancel")
def cancel(service: ServiceDep, job_id: Id) -> JobView:
    """Stop a queued or running job. A job that has ended is left as it is."""
    service.store.cancel(id=service.job(job_id).id)
    return status(service, job_id)


@router.post("/{job_id}/resume")
def resume(service: ServiceDep, job_id: Id) -> JobView:
    """Queue a cancelled or failed job again, from its last checkpoint."""
    if (job := service.job(job_id)).state == "succeeded":
        raise HTTPException(409, f"Job {job.id} has succeeded, so there is nothing to resume.")
    service.admit(Config.check(job.config), again=True)  # The server's limits may have changed.
    service.store.resume(service.limits, id=job.id)
    service.on_submit()
    return status(service, job_id)


@router.delete("/{job_id}", status_code=204)
def delete(service: ServiceDep, job_id: Id) -> None:
    """Remove a job that has ended, with its records, checkpoints and model."""
    service.store.delete(id=service.job(job_id).id)
    if (job := service.store.get(job_id)) is not None:
        raise HTTPException(409, f"Job {job.id} has not ended. Cancel it first.")
    service.store.purge()
