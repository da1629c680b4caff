"""The settings of a run that come from whoever starts it, and not from the config."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from haltode.training.config.limits import Limits
from haltode.training.trials import TrialRules


@dataclass(frozen=True)
class RunContext:
    pause: threading.Event = field(default_factory=threading.Event)  # Set it to save and stop.
    device: str | None = None  # in place of train.device
    uploads: Path | None = None  # the folder of the files that a config names as upload:ID
    upload_names: dict[str, str] = field(default_factory=dict)  # what messages call them
    starts: Path | None = None  # the folder of the models that a config names as job:ID
    trial: TrialRules | None = None  # if the run is part of a search
    limits: Limits | None = None
    supervised: bool = False  # A server will retry the run, so a lost rank is raised, not reported.

    @property
    def allowed_folders(self) -> Sequence[str] | None:
        """The folders that the config's paths may lead into, or None for any."""
        return None if self.limits is None else self.limits.folders
