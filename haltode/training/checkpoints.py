"""The last and the best weights of a run, and when the best has stood for too long."""

import math
from pathlib import Path

from torch import nn

from haltode.training import model_file
from haltode.training.config import Config
from haltode.training.data.splits import Dataset
from haltode.training.files import write_atomically
from haltode.training.records import MODEL_FILE, Record, checkpoint_file


class Checkpoints:
    """Each is a whole model file, written only once its weights have given a finite loss."""

    def __init__(self, model: nn.Module, config: Config, data: Dataset, out: Path) -> None:
        self._model, self._settings, self._out = model, config.train, out
        self._description = model_file.describe(config, data)
        self._last_step: int | None = None
        self._final = b""
        self._best = self._to_beat = (math.inf, math.inf)
        self._stale = 0

    @property
    def out_of_patience(self) -> bool:
        return self._stale >= (self._settings.patience or math.inf)

    def describe_last(self) -> str:
        if self._last_step is None:
            return ""
        return f"The weights after step {self._last_step} are kept in {checkpoint_file('last')}."

    def save_if_due(self, step: int) -> None:
        """`step` is how many updates the weights have had."""
        if self._last_step is None or step - self._last_step >= self._settings.save_every:
            self._save_last(step)

    def evaluated(self, step: int, validation: Record | None) -> bool:
        """Save the weights, and return whether they are the best on the validation split so far."""
        content = self._save_last(step)
        if validation is None:
            self._final = content
            return False
        monitor = self._settings.monitor
        value = validation[monitor]
        value = math.inf if value is None else -value if monitor == "accuracy" else value
        # A mean over fewer rows cannot be compared, so the fewest failures come first.
        score = validation.get("failed_rows", 0), value
        self._stale += 1
        if score < self._to_beat:
            self._stale, self._to_beat = 0, (score[0], value - self._settings.min_delta)
        if best := score < self._best:
            self._best, self._final = score, content
            write_atomically(self._out / checkpoint_file("best"), content)
        return best

    def finish(self) -> None:
        """The run's model is the best if there is a validation split, and otherwise the last."""
        write_atomically(self._out / MODEL_FILE, self._final)

    def _save_last(self, step: int) -> bytes:
        content = model_file.encode(self._model, self._description, step)
        write_atomically(self._out / checkpoint_file("last"), content)
        self._last_step = step
        return content
