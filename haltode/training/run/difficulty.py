"""How an evaluation's halting times and work follow the samples' known difficulty."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from haltode.training.data.signature import Numbers
from haltode.training.records import Record

_MOST_LEVELS = 16
_MEANS = {
    "halt_time": "halt_time_mean",
    "evaluations": "evaluations_mean",
    "accuracy": "accuracy",
    "exact_match": "exact_match",
}


def against_difficulty(rows: Mapping[str, Tensor]) -> Record:
    """The rank correlations, and the means at each level, over the rows that have a difficulty."""
    known = rows["difficulty"].isfinite()
    difficulty = rows["difficulty"][known].double().numpy()
    columns = {name: rows[name][known].double().numpy() for name in _MEANS if name in rows}
    record: Record = {
        f"{name}_correlation": spearman(difficulty, columns[name])
        for name in ("halt_time", "evaluations")
    }
    if not len(difficulty):
        return record
    values, levels = np.unique(difficulty, return_inverse=True)
    if len(values) > _MOST_LEVELS:  # Group them by rank, which keeps equal values together.
        groups = _ranks(difficulty) * _MOST_LEVELS // len(difficulty)
        _, levels = np.unique(groups, return_inverse=True)
    counts = np.bincount(levels)
    means = {"difficulty": difficulty} | {_MEANS[name]: x for name, x in columns.items()}
    profile = {name: (np.bincount(levels, x) / counts).tolist() for name, x in means.items()}
    return record | {"by_difficulty": profile | {"samples": counts.tolist()}}


def spearman(a: Numbers, b: Numbers) -> float | None:
    """The correlation of the ranks, or None if either side is constant."""
    if not len(a) or a.min() == a.max() or b.min() == b.max():
        return None
    return float(np.corrcoef(_ranks(a), _ranks(b))[0, 1])


def _ranks(values: Numbers) -> Numbers:
    """Ranks from 0, in which ties share their mean. SciPy's would add a second to a run's start."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts + 1) / 2)[places]
