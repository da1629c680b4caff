"""What the routes share: the stores, look-ups by id, and the check that admits a config."""

import os
from collections.abc import Callable
from typing import Annotated, TypeVar

from fastapi import Depends, Header, HTTPException, Query
from fastapi import Path as InPath
from fastapi.requests import HTTPConnection

from haltode.errors import ConfigError
from haltode.service.api.inspector import Inspector
from haltode.service.api.stream import Streams
from haltode.service.store.holds import NO_SUCH_UPLOAD
from haltode.service.store.jobs import Job, Store
from haltode.service.store.searches import Searches
from haltode.service.store.starts import Starts
from haltode.service.store.sweeps import Sweep, Sweeps
from haltode.service.store.uploads import Upload, Uploads
from haltode.service.store.workers import WorkerRegistry
from haltode.service.workers.responder import Responder
from haltode.training import allowed
from haltode.training.config.documents import JOB, UPLOAD
from haltode.training.config.limits import Limits
from haltode.training.config.schema import Config
from haltode.training.records import MODEL_FILE

Thing = TypeVar("Thing")

_INIT_FROM = "train.init_from"


class Service:
    """The server's state."""

    def __init__(self, store: Store, on_submit: Callable[[], None], limits: Limits) -> None:
        self.store, self.on_submit, self.limits = store, on_submit, limits
        self.workers = WorkerRegistry(store.database)
        self.sweeps, self.uploads = Sweeps(store.database), Uploads(store.database)
        self.searches, self._starts = Searches(store.database), Starts(store.database)
        self.streams, self.inspector = Streams(store), Inspector(store.database, limits)
        self.measurer = Responder("measuring", limits, "Unpacking the file", "Send less")
        advice = "Send fewer rows, use `haltode predict` on the downloaded model"
        self.predictor = Responder("predicting", limits, "Predicting", advice)

    def close(self) -> None:
        for part in (self.inspector, self.measurer, self.predictor):
            part.close()

    def job(self, job_id: str) -> Job:
        return _found(self.store.get(job_id), "job", job_id)

    def sweep(self, sweep_id: str) -> Sweep:
        return _found(self.sweeps.get(sweep_id), "sweep", sweep_id)

    def upload(self, upload_id: str) -> Upload:
        return _found(self.uploads.get(upload_id.removeprefix(UPLOAD)), "dataset", upload_id)

    def admit(self, config: Config, again: bool = False) -> None:
        """Raises `ConfigError` if it is too large, reads what it may not, or has a wrong column.

        Args:
            again: It was accepted before, so its columns have been checked.
        """
        paths = [(f"data.{key}", self._why_not(path)) for key, path in config.data.paths.items()]
        if source := config.train.init_from:
            paths.append((_INIT_FROM, self._why_no_start(source)))
        if problems := [(key, text) for key, text in paths if text] + self.limits.problems(config):
            raise ConfigError(problems)
        if config.data.name == "file" and not again:
            self.inspector.check_columns(config)

    def accept(self, config: Config) -> None:
        """Admit a config that is about to be queued, and keep the model that it starts from."""
        self.admit(config)
        if (source := config.train.init_from or "").startswith(JOB):
            job = self.store.get(job_id := source.removeprefix(JOB))
            model = None if job is None else self.store.folders.of(job) / MODEL_FILE
            if not self._starts.keep(job_id, model):
                raise ConfigError([(_INIT_FROM, "That job's model is gone. Name another.")])

    def _why_no_start(self, name: str) -> str | None:
        if not name.startswith(JOB):
            problem = self._why_not(name)
            if not problem and os.path.isdir(name):  # The file in there could be a link.
                return self._why_not(os.path.join(name, MODEL_FILE))
            if problem == allowed.ADVICE:
                job_id = name if self.store.get(name) else "ID"
                return (
                    f"To start from a job's model, write {JOB}{job_id}. Or from a file: {problem}"
                )
            return problem
        if self._starts.has(name.removeprefix(JOB)):
            return None
        if (job := self.store.get(name.removeprefix(JOB))) is None:
            return "There is no such job. GET /v1/jobs lists them."
        if job.state != "succeeded":
            return f"Job {job.id} is {job.state}, so it has no model. Name one that has succeeded."
        return None

    def _why_not(self, name: str) -> str | None:
        if name.startswith(UPLOAD):
            known = self.uploads.get(name.removeprefix(UPLOAD))
            return None if known else NO_SUCH_UPLOAD
        if self.uploads.get(name):
            return f"This is the id of an upload. Write {UPLOAD}{name}."
        return None if allowed.is_inside(name, self.limits.folders or ()) else allowed.ADVICE


def _found(thing: Thing | None, kind: str, name: str) -> Thing:
    if thing is None:
        raise HTTPException(404, f"There is no {kind} {name!r}. GET /v1/{kind}s lists them.")
    return thing


async def _service(connection: HTTPConnection) -> Service:
    return connection.app.state.service


ServiceDep = Annotated[Service, Depends(_service)]
Id = Annotated[str, InPath(description="As the reply to its POST gave it.")]
PageSize = Annotated[int, Query(ge=1, le=1000)]
Before = Annotated[str | None, Query(description="For the next page, the id of the last one.")]
Key = Annotated[
    str | None,
    Header(min_length=1, max_length=255, description="Posting again with it makes nothing new."),
]
