"""The largest jobs and requests that a server accepts. `haltode train` has no such limits."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from haltode.training.config.schema import Config
    from haltode.training.config.sections import ModelConfig


@dataclass(frozen=True)
class Limits:
    parameters: int = 250_000_000  # of a model
    batch: int = 262_144  # rows that are solved at once
    steps: int = 100_000_000  # of a job
    sweep: int = 1000  # jobs in a sweep
    upload: int = 2 << 30  # bytes of an upload, packed or unpacked
    predict: int = 64 << 20  # bytes of a request to predict, packed or unpacked
    memory: int = 0  # bytes that a job has resident; 0 leaves it to the worker's machine
    step_seconds: int = 3600  # that a job may go without finishing a step or an evaluation
    request_seconds: int = 120  # that the server works on one preview or prediction
    request_memory: int = 4 << 30  # bytes that the process which does so has resident
    folders: Sequence[str] | None = None  # that a config's paths may lead into; None for any

    @classmethod
    def names(cls) -> list[str]:
        """Those that --limit sets. The folders come from --allow-path."""
        return [field.name for field in fields(cls) if field.name != "folders"]

    def refusal(self, name: str, what: str, advice: str) -> str:
        return (
            f"{what}, and this server allows {getattr(self, name):,}. {advice}, or start the "
            f"server with a higher --limit {name}=N."
        )

    def of_parameters(self, count: int) -> str | None:
        what = f"The model has at least {count:,} parameters"
        over = count > self.parameters
        return self.refusal("parameters", what, "Narrow its layers") if over else None

    def of_steps(self, count: int) -> str | None:
        what, advice = f"The run has at least {count:,} steps", "Lower train.epochs"
        return self.refusal("steps", what, advice) if count > self.steps else None

    def problems(self, config: "Config") -> list[tuple[str, str]]:
        """The limits that the config alone exceeds. A run checks again once it has its data."""
        train, what = config.train, f"A batch has {config.train.batch_size:,} rows"
        batch = self.refusal("batch", what, "Lower it and raise train.accumulate")
        found = {
            "model": self.of_parameters(_fewest_parameters(config.model)),
            "train.batch_size": batch if train.batch_size > self.batch else None,
            "train.epochs": self.of_steps(min(train.epochs, train.max_steps or train.epochs)),
        }
        return [(key, text) for key, text in found.items() if text]


def _fewest_parameters(model: "ModelConfig") -> int:
    """A lower bound on the model's size: the weights between hidden layers, which need no data."""
    stacks: list[tuple[bool, Sequence[int]]] = [
        (model.stem == "conv" and not model.is_registered, model.stem_channels),
        (model.kind == "mlp", model.hidden),
        (model.has_field and model.field in ("mlp", "conv"), model.field_hidden),
        (
            model.has_halting_unit and model.halting in ("auto", "mlp", "conv"),
            model.halting_hidden,
        ),
        (model.noise > 0, model.diffusion_hidden or []),
    ]
    return sum(a * b for used, widths in stacks if used for a, b in pairwise(widths))
