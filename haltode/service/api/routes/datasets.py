"""Uploading the files that configs train on, and seeing how they are read."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool

from haltode.service.api.bodies import receive_file
from haltode.service.api.dependencies import Before, Id, PageSize, ServiceDep
from haltode.service.api.inspector import Question
from haltode.service.api.views import ConfigText, DatasetView, SkipRows, file_body
from haltode.service.store.uploads import Upload
from haltode.training.config.sections import DataConfig, TimeFormat, TimeUnit
from haltode.training.config.values import Word
from haltode.training.data.preview import Preview
from haltode.training.data.signature import Mark
from haltode.training.scratch import scratch_folder

_LONGEST_NAME = 200
_EXAMPLE = (
    "x,y,side\n0.1,0.2,in\n-0.2,0.1,in\n0.3,-0.1,in\n1.0,-0.8,out\n-1.1,0.4,out\n0.2,1.3,out\n"
)

Columns = Annotated[tuple[Word, ...], Query(description="May be repeated.")]

router = APIRouter(prefix="/v1/datasets", tags=["datasets"])


def _view(upload: Upload) -> DatasetView:
    return DatasetView(**vars(upload), path=upload.path)


@router.post("", status_code=201, openapi_extra=file_body(_EXAMPLE))
async def upload(
    service: ServiceDep,
    request: Request,
    name: Annotated[str | None, Query(max_length=_LONGEST_NAME, description="For people.")] = None,
) -> DatasetView:
    """Keep a data file, which is the body or the one file of a form.

    Content that is here already keeps its id, and takes the new name if there is one.
    """
    with scratch_folder(service.uploads.folder) as folder:
        filename = await receive_file(request, file := folder / "body", service, "upload")
        label = "".join(filter(str.isprintable, name or filename or ""))[:_LONGEST_NAME]
        return _view(await run_in_threadpool(service.uploads.add, file, label or None))


@router.get("")
def list_datasets(
    service: ServiceDep, limit: PageSize = 100, before: Before = None
) -> list[DatasetView]:
    """Uploads, newest first."""
    last = None if before is None else service.upload(before).number
    return list(map(_view, service.uploads.newest(limit, last)))


@router.get("/{dataset_id}")
def dataset(service: ServiceDep, dataset_id: Id) -> DatasetView:
    """One upload."""
    return _view(service.upload(dataset_id))


@router.get("/{dataset_id}/preview")
async def preview(
    service: ServiceDep,
    dataset_id: Id,
    decimal: Mark | None = None,
    time_format: TimeFormat = "auto",
    skip_rows: SkipRows = (),
) -> Preview:
    """How an upload is read. The parameters are the `data` keys of the same names."""
    path = (await run_in_threadpool(service.upload, dataset_id)).path
    data = DataConfig(
        name="file", path=path, decimal=decimal, time_format=time_format, skip_rows=[*skip_rows]
    )
    return Preview(**await service.inspector.ask("preview", data))


@router.get("/{dataset_id}/config")
async def first_config(
    service: ServiceDep,
    dataset_id: Id,
    targets: Columns = (),
    ignore: Columns = (),
    time: Word | None = None,
    series: Word | None = None,
    inputs: Columns = (),
    decimal: Mark | None = None,
    time_format: TimeFormat = "auto",
    time_unit: TimeUnit | None = None,
    skip_rows: SkipRows = (),
    equations: Annotated[
        bool, Query(description="Give equations to rewrite, with a guide.")
    ] = False,
    doses: Annotated[Word | None, Query(description="For those, a column of doses.")] = None,
) -> ConfigText:
    """A short config for an upload, whose data has been seen to load. It has these `data` keys."""
    data = DataConfig(
        name="file",
        path=(await run_in_threadpool(service.upload, dataset_id)).path,
        targets=[*targets],
        ignore=[*ignore],
        time=time,
        series=series,
        inputs=[*inputs],
        decimal=decimal,
        time_format=time_format,
        time_unit=time_unit,
        skip_rows=[*skip_rows],
    )
    question: Question = "first_equations" if equations else "first_config"
    return ConfigText(**await service.inspector.ask(question, data, doses=doses))


@router.delete("/{dataset_id}", status_code=204)
def delete_dataset(service: ServiceDep, dataset_id: Id) -> None:
    """Remove an upload. Models that were trained on it go on predicting."""
    if user := service.uploads.delete(service.upload(dataset_id)):
        raise HTTPException(409, f"{user} needs this dataset. Cancel it, or wait for its end.")
