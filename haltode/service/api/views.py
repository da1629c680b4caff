"""The bodies of requests and replies, as the OpenAPI schema describes them."""

from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import Query
from pydantic import BaseModel, Field

from haltode.training.config.schema import json_schema
from haltode.training.config.values import RowNumber
from haltode.training.records import State


class JobView(BaseModel):
    id: str
    name: str = Field(description="That of its config, or else of its sweep or its data.")
    state: State
    error: str | None
    waiting_for: str | None = Field(description="What a queued job needs before it can start.")
    config: dict[str, Any]
    run: dict[str, Any] | None
    step: int = Field(description="The latest so far, of `run.total_steps`.")
    result: dict[str, Any] | None = Field(description="The evaluation of its model so far.")
    sweep: str | None
    attempt: int
    worker: str | None
    last_seq: int
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class SearchView(BaseModel):
    trials: int
    ranges: dict[str, dict[str, Any]] = Field(description="Each has `low`, `high` and `log`.")
    objectives: list[str]
    prune: bool


class SweepView(BaseModel):
    id: str
    name: str | None
    state: State
    jobs: dict[State, int]
    grid: dict[str, list[Any]]
    seeds: list[int]
    search: SearchView | None = Field(description="If it is a search, whose choices are `grid`.")
    created_at: datetime


class Spread(BaseModel):
    mean: float
    std: float | None = Field(description="The sample standard deviation, of two jobs or more.")
    min: float
    max: float
    count: int


class SweepRow(BaseModel):
    values: dict[str, Any]
    jobs: dict[State, int]
    job_ids: list[str] = Field(description="In the order of the seeds.")
    metrics: dict[str, Spread]
    stopped_early: int = Field(
        description="How many of its jobs succeeded early, and not by converging."
    )
    best: bool | None = Field(
        None, description="Of a search's trial: whether no other beats it on the validation split."
    )


class DatasetView(BaseModel):
    id: str
    path: str = Field(description="What to put in data.path or data.test_path.")
    name: str | None
    bytes: int
    sha256: str
    created_at: datetime


class WorkerView(BaseModel):
    id: str
    host: str
    gpus: int
    heartbeat_at: datetime


class Predictions(BaseModel):
    predictions: list[dict[str, Any]]
    notices: list[str] = Field(description="What was left out, filled in or not predicted.")
    first_forecast: int | None = Field(
        default=None,
        description="Of time series, the index at which the rows without a measurement begin.",
    )


SkipRows = Annotated[
    tuple[RowNumber, ...],
    Query(max_length=1000, description="Rows to leave out, numbered as in messages."),
]


class ShippedConfig(BaseModel):
    name: str
    text: str


class ConfigText(BaseModel):
    text: str = Field(description="YAML.")
    notices: list[str] = Field(default=[], description="What is assumed or left out of its data.")


class Checked(BaseModel):
    kind: Literal["job", "sweep"]
    jobs: int


class Problem(BaseModel):
    loc: list[str]
    field: str
    line: int | None = Field(description="Of the body, counted from 1.")
    msg: str
    type: str


class Refusal(BaseModel):
    detail: str | list[Problem]


REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Refusal, "description": "Refused. `detail` has the cause and the way out."},
    503: {"model": Refusal, "description": "The database is away. Try again."},
    507: {"model": Refusal, "description": "The disk is full."},
}
ALSO_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}

CONFIG_SCHEMA = json_schema()
CONFIG_EXAMPLE = {
    "name": "example",
    "data": {"name": "annuli", "dim": 2},
    "model": {"stem": "none", "field_hidden": [32]},
    "train": {"epochs": 2},
}
SWEEP_EXAMPLE = {
    "name": "ponder",
    "config": CONFIG_EXAMPLE,
    "grid": {"loss.ponder_weight": [0.001, 0.1]},
    "seeds": [0, 1],
}


def _body(content: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": content}}


def document_body(schema: dict[str, Any], example: dict[str, Any]) -> dict[str, Any]:
    kinds = ("application/json", "application/yaml")
    return _body({kind: {"schema": schema, "example": example} for kind in kinds})


def file_body(csv: str, json: dict[str, Any] | None = None) -> dict[str, Any]:
    """Describe a request whose body is a file, with an example in CSV and perhaps in JSON."""
    binary = {"type": "string", "format": "binary"}
    form = {"type": "object", "properties": {"file": binary}, "required": ["file"]}
    rows = {"type": "object", "properties": {"inputs": {"type": ["array", "object"]}}}
    return _body(
        ({"application/json": {"schema": rows, "example": json}} if json else {})
        | {
            "text/csv": {"schema": {"type": "string"}, "example": csv},
            "application/octet-stream": {"schema": binary},
            "multipart/form-data": {"schema": form},
        }
    )
