"""A job as it is stored, and where its files are."""

import shutil
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from haltode.training.config import Config
from haltode.training.limits import Limits
from haltode.training.records import Record, State

ACTIVE, RESUMABLE = ("queued", "running"), ("cancelled", "failed")


@dataclass(frozen=True)
class Job:
    number: int  # the order of submission
    id: str
    idempotency_key: str | None
    config: dict[str, Any]
    limits: dict[str, int] | None  # those of the server that accepted it
    device: str  # auto, cpu, cuda or mps; from its first step on, the one that it began on
    processes: int
    sweep: str | None
    point: int | None  # its place in that sweep's grid
    state: State
    error: str | None
    run: dict[str, Any] | None  # the data, device and length of the run, once it has begun
    step: int  # the latest that is stored
    result: Record | None  # the evaluation of the weights that are to be its model
    attempt: int
    worker: str | None  # of the latest attempt
    crashes: int
    stuck: int  # how many of those came since its latest new record
    reported: int  # how many of the training loop's records are stored
    last_seq: int
    created_at: float
    started_at: float | None
    heartbeat_at: float | None
    finished_at: float | None


def new_id() -> str:
    return uuid.uuid4().hex[:16]


def new_job(config: Config, limits: Limits) -> dict[str, Any]:
    """The row of a job that waits for its first attempt."""
    device = config.train.device.partition(":")[0]
    return {
        "id": new_id(),
        "config": config.model_dump(mode="json"),
        "limits": asdict(limits),
        "device": "cpu" if (device, config.solver.engine) == ("auto", "fused") else device,
        "processes": config.train.processes,
        "state": "queued",
        "attempt": 1,
        **dict.fromkeys(("crashes", "reported", "last_seq"), 0),
    }


class Folders:
    """Each attempt has its own, so one that only looked dead cannot write over its successor."""

    def __init__(self, root: Path) -> None:
        self._root = root / "jobs"

    def of(self, job: Job, attempt: int | None = None) -> Path:
        return self._root / job.id / f"attempt-{attempt or job.attempt}"

    def latest_with(self, job: Job, name: str) -> Path | None:
        """That of the latest attempt which has written a file of this name."""
        folders = (self.of(job, attempt) for attempt in range(job.attempt, 0, -1))
        return next((f for f in folders if (f / name).is_file()), None)

    def remove_older_than(self, kept: Path) -> None:
        for folder in kept.parent.glob("attempt-*"):
            if _attempt(folder) < _attempt(kept):
                shutil.rmtree(folder, ignore_errors=True)

    def remove(self, job_id: str) -> bool:
        """False if something is still there."""
        shutil.rmtree(self._root / job_id, ignore_errors=True)
        return not (self._root / job_id).exists()


def _attempt(folder: Path) -> float:
    number = folder.name.removeprefix("attempt-")
    return int(number) if number.isdecimal() else float("inf")  # Someone's copy, such as a backup.
