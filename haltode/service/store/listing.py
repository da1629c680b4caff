"""Finding jobs: what each is called, how results rank, and the query for a page of a search."""

import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from haltode.service.grid import describe_point
from haltode.service.search import Point
from haltode.training.config.schema import Config
from haltode.training.records import JobOrder, Record, State

_LONGEST_FOLDED = 500  # Postgres limits the size of an entry of an index.
_STATE_ORDER = ("running", "queued", "succeeded", "failed", "cancelled")


def job_name(config: Config, upload_names: Mapping[str, str], sweep: str | None = None) -> str:
    """The config's name, or else that of its sweep, its file or its dataset."""
    path = config.data.path if config.data.name == "file" else None
    file = path and upload_names.get(path, path.split("/")[-1])
    return config.name or sweep or file or config.data.name


def name_in_sweep(name: str, point: Point, seed: int) -> str:
    return f"{name} ({describe_point(point)}, seed {seed})" if point else f"{name} (seed {seed})"


def folded(name: str) -> str:
    """A name as it is compared. SQLite by itself ignores the case of only the letters of ASCII."""
    return unicodedata.normalize("NFKC", name).casefold()[:_LONGEST_FOLDED]


def rank(result: Record) -> float | None:
    """Lower is better: an accuracy lies in [−2, −1], and an RMSE is itself.

    An RMSE that leaves out failed rows cannot be compared with the others, so it has no rank.
    """
    if result.get("accuracy") is not None:
        return -1 - result["accuracy"]
    return None if result.get("failed_rows") else result.get("rmse")


@dataclass(frozen=True)
class JobQuery:
    """Which jobs to list, and in what order. `GET /v1/jobs` describes each field."""

    search: str = ""
    state: State | None = None
    sweep: str | None = None
    since: float | None = None
    until: float | None = None
    min_accuracy: float | None = None
    max_rmse: float | None = None
    sort: JobOrder = "time"
    reverse: bool = False

    def page(
        self, jobs: sa.Table, sweep_names: Mapping[str, str], limit: int | None, after: int | None
    ) -> sa.Select[Any]:
        """Select the jobs that follow the one whose `number` is `after`.

        Args:
            sweep_names: Each sweep's folded name, by its id. A search finds its jobs by that too.
        """
        keys, conditions = self._keys(jobs), list(self._conditions(jobs, sweep_names))
        if after is not None:
            last = jobs.alias()
            its_keys = sa.select(*self._keys(last)).where(last.c.number == after)
            conditions.append(
                sa.tuple_(*keys).op("<" if self.reverse else ">")(its_keys.scalar_subquery())
            )
        order = [key.desc() if self.reverse else key for key in keys]
        # The inner query reads only an index, and the outer one only the rows of the page.
        numbers = sa.select(jobs.c.number).where(*conditions).order_by(*order).limit(limit)
        return jobs.select().where(jobs.c.number.in_(numbers.correlate(None))).order_by(*order)

    def _keys(self, jobs: sa.FromClause) -> list[sa.ColumnElement[Any]]:
        """What to sort by, ascending. Ties go to the newest, so each job has its own place."""
        c = jobs.c
        unranked_last = c.rank.is_not(None) if self.reverse else c.rank.is_(None)
        keys: dict[JobOrder, list[sa.ColumnElement[Any]]] = {
            "time": [],
            "name": [c.folded_name],
            "state": [sa.case({state: i for i, state in enumerate(_STATE_ORDER)}, value=c.state)],
            "result": [unranked_last, sa.func.coalesce(c.rank, 0)],
        }
        return [*keys[self.sort], -c.number]

    def _conditions(
        self, jobs: sa.Table, sweep_names: Mapping[str, str]
    ) -> Iterator[sa.ColumnElement[bool]]:
        c = jobs.c
        yield c.state.in_([self.state] if self.state else _STATE_ORDER)
        for word in folded(self.search).split():
            matches = [c.folded_name.contains(word, autoescape=True)]
            if sweeps := [sweep for sweep, name in sweep_names.items() if word in name]:
                # The ids go in the statement's text, which has no limit on their number.
                listed: sa.BindParameter[list[str]] = sa.bindparam(
                    None, sweeps, expanding=True, literal_execute=True
                )
                matches.append(c.sweep.in_(listed))
            if len(word) >= 6:  # A shorter one, such as a seed, would begin many ids by chance.
                matches.append(c.id.startswith(word, autoescape=True))
            yield sa.or_(*matches)
        if self.sweep is not None:
            yield c.sweep == self.sweep
        if self.since is not None:
            yield c.created_at >= self.since
        if self.until is not None:
            yield c.created_at < self.until
        if self.min_accuracy is not None:
            yield c.rank <= -1 - self.min_accuracy
        if self.max_rmse is not None:
            yield c.rank.between(0, self.max_rmse)
