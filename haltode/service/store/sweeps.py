"""Stored sweeps, and their tables of mean and spread over seeds."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, get_args

import sqlalchemy as sa

from haltode.service.grid import SweepGrid, SweepPlan, points
from haltode.service.store.database import Database
from haltode.service.store.holds import hold, upload_names, uploads_in
from haltode.service.store.jobs import DELETED, new_id, new_job
from haltode.service.store.listing import job_name, name_in_sweep
from haltode.training.config.limits import Limits
from haltode.training.records import ID, OutputColumn, Record, State
from haltode.training.trials import costs, dominates, is_comparable

_METRICS = (
    *("accuracy", "exact_match", "rmse", "mae", "loss", "task_loss"),
    *("halt_time_mean", "halted_fraction", "solver_steps_mean", "evaluations_mean"),
    *("halt_time_correlation", "evaluations_correlation"),
)


@dataclass(frozen=True)
class Sweep:
    number: int
    id: str
    idempotency_key: str | None
    fingerprint: str
    name: str | None
    grid: SweepGrid
    seeds: list[int]
    created_at: float
    search: dict[str, Any] | None  # a `Search`, if it is one. The rest is for that
    limits: dict[str, Any] | None  # those of the server that accepted it
    trials_left: int  # those that have no jobs yet
    paused: bool  # It was cancelled, and makes no trials until it is resumed.


class Sweeps:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._table, self._jobs = database.tables["sweeps"], database.tables["jobs"]

    def get(self, sweep_id: str) -> Sweep | None:
        return self._find(id=sweep_id) if ID.fullmatch(sweep_id) else None

    def newest(self, limit: int, before: int | None) -> list[Sweep]:
        return [Sweep(**row) for row in self._database.page(self._table, limit, before)]

    def create(self, plan: SweepPlan, limits: Limits, idempotency_key: str | None) -> Sweep:
        """Queue all of its jobs or none, or return the sweep that already has this key."""
        sweep_id, now = new_id(), self._database.now
        files = upload_names(self._database, (config.data.path or "" for config in plan.configs))
        values, jobs = list(points({} if plan.search else plan.grid)), list[dict[str, Any]]()
        for point, config in plan.jobs():
            name = name_in_sweep(
                job_name(config, files, plan.name), values[point], config.train.seed
            )
            jobs.append(new_job(config, limits, name) | {"sweep": sweep_id, "point": point})
        row = {"id": sweep_id, "idempotency_key": idempotency_key, "fingerprint": plan.fingerprint}
        insert = self._table.insert().returning(self._table)
        insert = insert.values(
            name=plan.name, grid=plan.grid, seeds=plan.seeds, created_at=now, **row
        )
        if search := plan.search:
            stored = search.model_dump(mode="json")
            insert = insert.values(search=stored, limits=asdict(limits), trials_left=search.trials)
        try:
            with self._database.engine.begin() as connection:
                sweep = Sweep(**connection.execute(insert).one()._asdict())
                if jobs:
                    queue = self._jobs.insert().values(created_at=sweep.created_at)
                    connection.execute(queue, jobs)
                hold(self._database, connection, uploads_in(job["config"] for job in jobs))
        except sa.exc.IntegrityError:
            if idempotency_key is None:
                raise
            return self._find(idempotency_key=idempotency_key) or self.create(
                plan, limits, idempotency_key
            )
        return sweep

    def pause(self, sweep: Sweep) -> None:
        self._database.free(self._table.update().filter_by(id=sweep.id).values(paused=True))

    def unpause(self, sweep: Sweep, limits: Limits) -> None:
        update = self._table.update().filter_by(id=sweep.id)
        self._database.change(update.values(paused=False, limits=asdict(limits)))

    def delete_if_empty(self, sweep: Sweep) -> bool:
        c, own = self._jobs.c, self._table.c
        has_jobs = sa.exists().where(c.sweep == sweep.id, c.state != DELETED)
        in_use = has_jobs | ((own.trials_left > 0) & ~own.paused)
        self._database.free(self._table.delete().where(self._table.c.id == sweep.id, ~in_use))
        return self.get(sweep.id) is None

    def counts(self, sweeps: Sequence[Sweep]) -> dict[str, dict[State, int]]:
        """How many of each one's jobs are in each state, counting a search's jobs to come."""
        c, counts = self._jobs.c, {sweep.id: dict.fromkeys(get_args(State), 0) for sweep in sweeps}
        query = sa.select(c.sweep, c.state, sa.func.count().label("jobs")).group_by(
            c.sweep, c.state
        )
        for row in self._database.rows(query.where(c.sweep.in_(counts), c.state != DELETED)):
            counts[row["sweep"]][row["state"]] = row["jobs"]
        for sweep in sweeps:
            made = sum(counts[sweep.id].values())
            if sweep.search:  # It may have made a trial since it was read.
                planned = sweep.search["trials"] * len(sweep.seeds)
                to_come = min(sweep.trials_left * len(sweep.seeds), planned - made)
                counts[sweep.id]["cancelled" if sweep.paused else "queued"] += to_come
        return counts

    def table(self, sweep: Sweep) -> list[Record]:
        """A row for each point or trial, with the metrics of its jobs that succeeded."""
        c = self._jobs.c
        query = sa.select(c.id, c.point, c.state, c.result, c.step, c.run)
        query = query.where(c.sweep == sweep.id, c.state != DELETED)
        ids: dict[int, list[str]] = defaultdict(list)
        stopped_early: Counter[int] = Counter()
        states: dict[int, Counter[str]] = defaultdict(Counter)
        results: dict[int, list[Record]] = defaultdict(list)
        for job in self._database.rows(query.order_by(c.number)):
            ids[job["point"]].append(job["id"])
            states[job["point"]][job["state"]] += 1
            if job["state"] == "succeeded":
                is_early = job["step"] < job["run"]["total_steps"]
                stopped_early[job["point"]] += is_early and not job["result"].get("converged")
                results[job["point"]].append(job["result"])
        rows = [
            {
                "values": values,
                "jobs": {state: states[point][state] for state in get_args(State)},
                "job_ids": ids[point],
                "metrics": _metrics(results[point]),
                "stopped_early": stopped_early[point],
            }
            for point, values in enumerate(self._points(sweep))
        ]
        return (
            _with_best(rows, sweep.search["objectives"], len(sweep.seeds)) if sweep.search else rows
        )

    def _points(self, sweep: Sweep) -> list[dict[str, Any]]:
        if not sweep.search:
            return list(points(sweep.grid))
        trials = self._database.tables["trials"]
        query = sa.select(trials.c.point).filter_by(sweep=sweep.id).order_by(trials.c.number)
        return [row["point"] for row in self._database.rows(query)]

    def _find(self, **equal: str) -> Sweep | None:
        rows = self._database.rows(self._table.select().filter_by(**equal))
        return Sweep(**rows[0]) if rows else None


def search_that_names(database: Database, name: str) -> sa.Executable:
    """Selects the id of a search whose trials to come may name this upload or job."""
    c = database.tables["sweeps"].c
    names_it = (sa.cast(column, sa.Text).contains(f'"{name}"') for column in (c.search, c.grid))
    return sa.select(c.id).where(c.trials_left > 0, sa.or_(*names_it)).limit(1)


def _with_best(rows: list[Record], objectives: list[str], seeds: int) -> list[Record]:
    """Mark the trials that no other beats on the validation split: the Pareto front."""

    def scored(row: Record) -> list[float] | None:
        means = {
            name.removeprefix("validation_"): figure["mean"]
            for name, figure in row["metrics"].items()
            if name.startswith("validation_")
        }
        return costs(objectives, means) if row["jobs"]["succeeded"] == seeds else None

    scores = list(map(scored, rows))
    return [
        row | {"best": own is not None and not any(dominates(x, own) for x in scores if x)}
        for row, own in zip(rows, scores, strict=True)
    ]


def _metrics(results: list[Record]) -> dict[str, Record]:
    validations = [result.get("validation", {}) for result in results]
    return _of_split(results) | {f"validation_{k}": x for k, x in _of_split(validations).items()}


def _of_split(evaluations: list[Record]) -> dict[str, Record]:
    """The spread of each metric over seeds, but for those that a seed's failed rows spoil."""
    found: dict[str, list[float]] = defaultdict(list)
    worst = max(evaluations, key=lambda x: x.get("failed_rows", 0), default={})
    for evaluation in evaluations:
        named = {name: evaluation.get(name) for name in _METRICS}
        named |= {f"metrics.{name}": x for name, x in evaluation.get("metrics", {}).items()}
        named = {k: x for k, x in named.items() if is_comparable(k, worst)}
        baseline = evaluation.get("baseline", {})
        named |= {f"baseline_{name}": baseline.get(name) for name in ("accuracy", "rmse")}
        if worst.get("failed_rows"):
            named["failed_rows"] = evaluation.get("failed_rows", 0)
        for name, value in named.items():
            if value is not None:
                found[name].append(value)
    return {name: _spread(values) for name, values in found.items()}


def _spread(values: list[float]) -> Record:
    return {
        "mean": statistics.mean(values),
        "std": statistics.stdev(values) if len(values) > 1 else None,
        "min": min(values),
        "max": max(values),
        "count": len(values),
    }


def as_columns(table: list[Record]) -> list[OutputColumn]:
    def cell(value: Any) -> object:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value

    names = dict.fromkeys(name for row in table for name in row["metrics"])
    first = table[0] if table else {"values": {}}
    marks = ("stopped_early", "best") if "best" in first else ()
    return [
        *((key, [cell(row["values"][key]) for row in table]) for key in first["values"]),
        ("jobs", [sum(row["jobs"].values()) for row in table]),
        ("succeeded", [row["jobs"]["succeeded"] for row in table]),
        *((mark, [row[mark] for row in table]) for mark in marks),
        *(
            (f"{name}_{part}", [row["metrics"].get(name, {}).get(part) for row in table])
            for name in names
            for part in ("mean", "std", "min", "max")
        ),
    ]
