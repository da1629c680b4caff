"""What a search asks of a run that is one of its trials: the objectives, and when to give up."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

ObjectiveName = Literal["accuracy", "evaluations", "rmse", "mae", "task_loss"]


class TrialRules(TypedDict):
    objectives: list[str]
    medians: dict[str, list[float]]  # the `costs` of earlier trials, by the epoch's number


def is_comparable(metric: str, evaluation: Mapping[str, Any]) -> bool:
    """A failed row counts against the accuracy. It is left out of an error, and may save work."""
    return metric == "accuracy" or not evaluation.get("failed_rows")


def costs(objectives: Sequence[str], evaluation: Mapping[str, Any]) -> list[float] | None:
    """The objectives as numbers to lower, or None if one is lacking or cannot be compared."""
    found = []
    for name in objectives:
        value = evaluation.get("evaluations_mean" if name == "evaluations" else name)
        if value is None or not is_comparable(name, evaluation):
            return None
        found.append(-value if name == "accuracy" else value)
    return found


def dominates(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether the costs in `one` are nowhere higher than the others, and somewhere lower."""
    return all(a <= b for a, b in zip(one, other, strict=True)) and list(one) != list(other)


def is_poor(rules: TrialRules, epoch: int, validation: Mapping[str, Any]) -> bool:
    """The median stopping rule. With two objectives, a trial that leads in either one goes on."""
    median, own = rules["medians"].get(str(epoch)), costs(rules["objectives"], validation)
    return median is not None and own is not None and dominates(median, own)
