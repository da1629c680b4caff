"""A run's checkpoints: the best weights, and the last state, from which it resumes exactly."""

import json
import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from haltode.errors import TrainingError
from haltode.training.artifacts import model_file
from haltode.training.artifacts.history import Journal, read_records
from haltode.training.config.schema import Config
from haltode.training.config.sections import READING_KEYS
from haltode.training.data.splits import Dataset
from haltode.training.files import write_atomically
from haltode.training.records import MODEL_FILE, Record, checkpoint_file
from haltode.training.run.health import Health

_LONGEST_UNSAVED_SECONDS = 60


@dataclass
class Progress:
    """All that a run carries from step to step, besides the weights and the optimiser.

    The order of the data and every random draw follow from the seed and the step.
    """

    step: int = 0  # how many updates the weights have had
    # This affects the rounding of sums.
    threads: int = field(default_factory=torch.get_num_threads)
    engine: str | None = None  # the one that `auto` chose
    health: Health = field(default_factory=Health)
    work_loss: float = 0.0  # as it was last measured
    best_step: int = 0
    # A score is [failed rows, monitored metric], and lower is better. `to_beat` is the score that
    # resets patience, which includes `train.min_delta`.
    best: list[float] = field(default_factory=lambda: [math.inf, math.inf])
    to_beat: list[float] = field(default_factory=lambda: [math.inf, math.inf])
    stale: int = 0  # evaluations since `to_beat` was last beaten
    pruned: bool = False  # A search has given up on this run.

    @classmethod
    def from_json(cls, text: str) -> Self:
        saved = json.loads(text)
        health = Health(**saved.pop("health", {}))
        if saved.pop("warned_of_t_max", False):  # Stored before there was `health`.
            health.standing.append("t_max")
        return cls(health=health, **saved)


class ResumePoint(NamedTuple):
    file: model_file.Contents
    progress: Progress
    records: list[Record]

    def config_for(self, given: Config) -> Config:
        """The config that the run had, with the name and the way of reading that are given now."""
        config = self.file.config.model_copy(update={"name": given.name})
        return config.with_keys("data", **given.data.model_dump(include=READING_KEYS))


def read_last(folder: Path, config: Config) -> ResumePoint:
    file = model_file.read(path := folder / checkpoint_file("last"))
    if "progress" not in file.metadata:
        raise TrainingError(f"{path} has only weights, so the run cannot resume from it.")
    if config.train.device == "auto":  # A shipped config may have named a device when this began.
        config = config.with_keys("train", device=file.config.train.device)
    if changed := _changes(file.config, config):
        given = config.model_dump(exclude_unset=True)  # It may have begun with other defaults.
        if _changes(file.config, Config.check(given, here=False, kind_defaults=False)):
            raise TrainingError(f"A run resumes with the config that it had: {', '.join(changed)}.")
    records = read_records(folder, int(file.metadata["records"]))
    return ResumePoint(file, Progress.from_json(file.metadata["progress"]), records)


def _changes(old: Config, new: Config) -> list[str]:
    """The way of reading may change, since `restore` checks that it gives the same data."""
    before, now = (config.model_dump(exclude={"name"}) for config in (old, new))
    return [
        f"{section}.{key} was {before[section][key]!r}"
        for section, keys in now.items()
        for key, value in keys.items()
        if value != before[section][key] and key not in READING_KEYS
    ]


class HasState(Protocol):
    def state(self) -> dict[str, Tensor]:
        """Its live tensors, under the names that checkpoints store."""


class Checkpoints:
    """Writes checkpoints as whole model files, and only of weights that have given a finite loss.

    They go in the folder of the `journal`. Ranks other than 0 have none, and write nothing.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: HasState,
        config: Config,
        data: Dataset,
        data_seed: int,
        journal: Journal | None,
    ) -> None:
        self.progress = Progress()
        self._model, self._optimizer, self._settings = model, optimizer, config.train
        self._data, self._journal = data, journal
        self._description = model_file.describe(config, data, data_seed)
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._best: dict[str, Tensor] = {}

    @property
    def stops_early(self) -> bool:
        return self.progress.pruned or self.progress.stale >= (self._settings.patience or math.inf)

    def describe_last(self) -> str:
        if self._saved_step is None:
            return ""
        return f"The weights after step {self._saved_step} are kept in {checkpoint_file('last')}."

    @torch.no_grad()
    def restore(self, resume_point: ResumePoint) -> None:
        file, now = resume_point.file, self._data.describe()
        before = json.loads(file.metadata["data"])
        counts = [key for key in now if key.endswith("_samples")]
        # An older checkpoint has neither, and the same data may be written in another notation.
        kept = {"notation": file.signature.notation, "extent": file.signature.extent}
        signature = self._data.signature.model_copy(update=kept)
        if file.signature != signature or any(before[k] != now[k] for k in counts):
            raise TrainingError(
                f"The data ({now['source']}) is not what the run began with, so it cannot resume. "
                "Put the data back, or train again."
            )
        self.progress = resume_point.progress
        self._model.load_state_dict(file.weights)
        for name, tensor in self._optimizer.state().items():
            tensor.copy_(file.training[name])
        if self.progress.best_step:
            self._keep_best({name: file.training[f"best.{name}"] for name in file.weights})
        if self.progress.threads != torch.get_num_threads():
            torch.set_num_threads(self.progress.threads)
        self.save_last()

    def is_due(self) -> bool:
        return (
            self._saved_step is None
            or self.progress.step - self._saved_step >= self._settings.save_every
            or time.monotonic() - self._saved_at > _LONGEST_UNSAVED_SECONDS
        )

    def save_last(self) -> None:
        """The file includes the best weights, so that no crash can leave the two out of step."""
        if self._journal is None:
            return
        training = self._optimizer.state() | {f"best.{name}": x for name, x in self._best.items()}
        more = {"progress": json.dumps(asdict(self.progress)), "records": str(self._journal.sync())}
        self._write(checkpoint_file("last"), best=False, metadata=more, training=training)
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()

    def update_best(self, validation: Record) -> bool:
        """If this is the best validation so far, save these weights and return True."""
        progress, monitor = self.progress, self._settings.monitor
        value = validation[monitor]
        value = math.inf if value is None else -value if monitor == "accuracy" else value
        # A mean over fewer rows cannot be compared, so the fewest failures come first.
        score = [validation.get("failed_rows", 0), value]
        progress.stale += 1
        if score < progress.to_beat:
            progress.stale, progress.to_beat = 0, [score[0], value - self._settings.min_delta]
        if best := score < progress.best:
            progress.best, progress.best_step = score, progress.step
            self._keep_best({name: x.clone() for name, x in self._model.state_dict().items()})
        return best

    def finish(self) -> None:
        """Write the model: the best weights if there is a validation split, or else the last."""
        self._write(MODEL_FILE, best=bool(self._best))

    def weights_to_save(self) -> dict[str, Tensor]:
        return self._best or self._model.state_dict()

    def load_best(self) -> int:
        """Give the model the weights that `finish` saves, and return their step."""
        if self._best:
            self._model.load_state_dict(self._best)
        return self.progress.best_step if self._best else self.progress.step

    def _keep_best(self, weights: dict[str, Tensor]) -> None:
        self._best = weights
        self._write(checkpoint_file("best"), best=True)

    def _write(
        self,
        name: str,
        best: bool,
        metadata: dict[str, str] | None = None,
        training: dict[str, Tensor] | None = None,
    ) -> None:
        if self._journal is None:
            return
        weights = self._best if best else self._model.state_dict()
        step = self.progress.best_step if best else self.progress.step
        metadata = self._description | {"step": str(step)} | (metadata or {})
        content = model_file.encode(weights, metadata, training or {})
        write_atomically(self._journal.folder / name, content)
