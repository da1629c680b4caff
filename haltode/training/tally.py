"""Adding up figures over the parts of a batch, and over the processes that share it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, stack

from haltode.errors import HaltodeError, SolveError, TrainingError
from haltode.training.group import Group

Sums = dict[str, list[float]]  # a total, and how many things it is the total of


class Tally:
    """Means are read in one copy, because on a GPU each copy waits."""

    def __init__(self) -> None:
        self.rows: Counter[str] = Counter()
        self.times: list[float] = []  # each row's halting time, if they are wanted
        self._entries: list[tuple[str, Tensor, float, int]] = []
        self._pooled: list[Sums] = []

    def add(self, name: str, values: Tensor) -> None:
        self._entries.append((name, values.detach().sum(), 1, values.numel()))

    def add_mean(self, name: str, mean: Tensor, count: int = 1) -> None:
        self._entries.append((name, mean.detach(), count, count))

    def read(self) -> dict[str, float]:
        sums: Sums = defaultdict(lambda: [0.0, 0.0])
        for part in (*self._pooled, self._sums()):
            for name, (total, count) in part.items():
                sums[name][0] += total
                sums[name][1] += count
        return {name: total / count for name, (total, count) in sums.items() if count}

    @contextmanager
    def pooled(self, group: Group) -> Iterator[None]:
        """After the block, every process has what all of them added, or the error of any."""
        if group.size == 1:
            yield
            return
        try:
            yield
        except Exception as error:
            text = error.summary if isinstance(error, HaltodeError) else repr(error)
            group.gather({"error": text, "of_solve": isinstance(error, SolveError)})
            raise
        parts = group.gather({"sums": self._sums(), "rows": self.rows, "times": self.times})
        for part in parts:
            if "error" in part:
                raise (SolveError if part["of_solve"] else TrainingError)(part["error"])
        self._entries, self._pooled = [], [part["sums"] for part in parts]
        self.times = [time for part in parts for time in part["times"]]
        self.rows = sum((Counter(part["rows"]) for part in parts), Counter())

    def _sums(self) -> Sums:
        if not self._entries:
            return {}
        like = self._entries[0][1].float()
        values = stack([entry[1].to(like) for entry in self._entries]).tolist()
        sums: Sums = defaultdict(lambda: [0.0, 0.0])
        for (name, _, weight, count), value in zip(self._entries, values, strict=True):
            sums[name][0] += weight * value
            sums[name][1] += count
        return sums
