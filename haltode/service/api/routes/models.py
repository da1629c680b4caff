"""A job's model: downloading it, and predicting with it."""

import json
import os
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

from anyio import to_thread
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse

from haltode.errors import ConfigError
from haltode.service.api.bodies import receive_file
from haltode.service.api.dependencies import Id, Service, ServiceDep
from haltode.service.api.views import ALSO_CSV, Predictions, SkipRows, file_body
from haltode.service.workers.responder import TooMuchWork
from haltode.training.records import MODEL_FILE, Checkpoint, checkpoint_file
from haltode.training.scratch import scratch_folder

_BINARY = "application/octet-stream"
_LONGEST_NOTICE, _LONGEST_HEADER = 400, 3000

router = APIRouter(prefix="/v1/jobs", tags=["models"])


def _model_file(service: Service, job_id: str, checkpoint: Checkpoint | None) -> Path:
    job, folders = service.job(job_id), service.store.folders
    if checkpoint is None and job.state != "succeeded":
        advice = "For its latest weights, add ?checkpoint=last."
        raise HTTPException(409, f"Job {job.id} is {job.state}, so it has no model. {advice}")
    if checkpoint is None:
        if (path := folders.of(job) / MODEL_FILE).is_file():
            return path
        raise HTTPException(404, f"The model of job {job.id} was removed from the server.")
    if folder := folders.latest_with(job, name := checkpoint_file(checkpoint)):
        return folder / name
    when = "its first step" if checkpoint == "last" else "an evaluation on a validation split"
    raise HTTPException(404, f"Job {job.id} has no {checkpoint} checkpoint until {when}.")


def _send(file: BinaryIO, kind: str, headers: dict[str, str]) -> StreamingResponse:
    """Stream from an open file, since training may replace the checkpoint at that path."""

    def chunks() -> Iterator[bytes]:
        with file:
            while chunk := file.read(1 << 20):
                yield chunk

    size = {"Content-Length": str(os.fstat(file.fileno()).st_size)}
    return StreamingResponse(chunks(), headers=headers | size, media_type=kind)


def _as_header(notices: list[str]) -> dict[str, str]:
    """JSON keeps a user's text to one line of ASCII. Proxies refuse long headers."""
    kept = [textwrap.shorten(notice, _LONGEST_NOTICE) for notice in notices]
    while len(text := json.dumps(kept).replace("\x7f", "")) > _LONGEST_HEADER:
        kept[-2:] = ["There are more notices. The JSON reply has them all."]
    return {"Haltode-Notices": text} if notices else {}


@router.get(
    "/{job_id}/model", response_class=StreamingResponse, responses={200: {"content": {_BINARY: {}}}}
)
def model(service: ServiceDep, job_id: Id, checkpoint: Checkpoint | None = None) -> Response:
    """The trained model as safetensors; or a checkpoint, which a job has however it ends."""
    path = _model_file(service, job_id, checkpoint)
    name = {"Content-Disposition": f'attachment; filename="{path.name}"'}
    return _send(path.open("rb"), _BINARY, name)


@router.post(
    "/{job_id}/predict",
    response_model=Predictions,
    responses=ALSO_CSV,
    openapi_extra=file_body("x,y\n0.1,0.2\n1.0,-0.8\n", {"inputs": [[0.1, 0.2], [1.0, -0.8]]}),
)
async def predict(
    service: ServiceDep,
    request: Request,
    job_id: Id,
    checkpoint: Checkpoint | None = None,
    format: Literal["json", "csv"] = "json",
    seed: Annotated[int, Query(ge=0, lt=2**32, description="Of an SDE's noise.")] = 0,
    skip_failed: Annotated[
        bool, Query(description="Leave a row empty if its solve fails.")
    ] = False,
    decimal: Literal["point", "comma"] | None = None,
    skip_rows: SkipRows = (),
    with_inputs: Annotated[
        bool, Query(description="Also give the input's columns, and keep its separator.")
    ] = False,
    rtol: Annotated[
        float | None, Query(gt=0, allow_inf_nan=False, description="In place of the model's.")
    ] = None,
    t_max: Annotated[
        float | None, Query(gt=0, allow_inf_nan=False, description="In place of the model's.")
    ] = None,
) -> Response:
    """A prediction and a halting time for each row of the body, which is JSON or a data file.

    A CSV reply has its notices in the header `Haltode-Notices`, as a JSON list.
    """
    path = await to_thread.run_sync(_model_file, service, job_id, checkpoint)
    with scratch_folder() as folder:
        inputs, out = folder / "inputs", folder / "out"
        await receive_file(request, inputs, service, "predict")
        task = {"model": str(path), "inputs": str(inputs), "out": str(out), "csv": format == "csv"}
        task |= {"seed": seed, "skip_failed": skip_failed, "decimal": decimal}
        task |= {"rtol": rtol, "t_max": t_max}
        task |= {"skip_rows": list(skip_rows), "with_inputs": with_inputs}
        try:
            reply = await service.predictor.ask_in_turn(task)
        except TooMuchWork as error:
            raise ConfigError([("inputs", str(error))]) from None
        if "error" not in reply and format == "csv":
            return _send(out.open("rb"), "text/csv", _as_header(reply["notices"]))
        if "error" not in reply:
            return _send(out.open("rb"), "application/json", {})
    if reply["field"] is None:
        raise HTTPException(409, f"This server cannot load the model. {reply['error']}")
    raise ConfigError([(reply["field"], reply["error"])])
