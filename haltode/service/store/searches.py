"""Making a search's trials, one at a time, as workers come free."""

import json
import statistics
from collections import defaultdict
from typing import Any

import sqlalchemy as sa

from haltode.errors import ConfigError
from haltode.service.grid import config_at
from haltode.service.search import Curve, Point, Search, Trial, medians, next_point
from haltode.service.store.database import Database
from haltode.service.store.holds import upload_names
from haltode.service.store.jobs import ACTIVE, new_job
from haltode.service.store.listing import job_name, name_in_sweep
from haltode.service.store.sweeps import Sweep
from haltode.service.store.workers import WorkerRegistry
from haltode.training.config.limits import Limits
from haltode.training.config.schema import Config
from haltode.training.trials import TrialRules, costs


class Searches:
    def __init__(self, database: Database) -> None:
        self._database, self._workers = database, WorkerRegistry(database)
        self._sweeps, self._trials, self._jobs, self._records = (
            database.tables[name] for name in ("sweeps", "trials", "jobs", "records")
        )
        self._open = self._sweeps.select().where(
            self._sweeps.c.trials_left > 0, ~self._sweeps.c.paused
        )

    def advance(self) -> bool:
        """Give a trial to each search that has fewer jobs under way than there are workers.

        Safe to call at any time, from any host. Returns whether it queued anything.
        """
        c, queued = self._jobs.c, False
        for sweep in (Sweep(**row) for row in self._database.rows(self._open)):
            under_way = sa.select(c.id).where(c.sweep == sweep.id, c.state.in_(ACTIVE))
            if len(self._database.rows(under_way)) < max(1, len(self._workers.alive())):
                queued |= self.add_trial(sweep)
        return queued

    def add_trial(self, sweep: Sweep) -> bool:
        """Queue the next trial, unless the search has moved on since `sweep` was read."""
        search, limits = Search.model_validate(sweep.search), Limits(**sweep.limits or {})

        def config(point: Point) -> Config:
            return config_at(search.config, point, here=False, kind_defaults=search.kind_defaults)

        def is_valid(point: Point) -> bool:
            try:
                return not limits.problems(config(point))
            except ConfigError:  # Values that are each valid may not go together.
                return False

        trials, curves = self._history(sweep, search)
        point = next_point(search, sweep.grid, trials, sweep.seeds[0], is_valid)
        chosen, number = config(point), search.trials - sweep.trials_left
        rules = TrialRules(
            objectives=[*search.objectives], medians=medians(curves, chosen.train.epochs)
        )
        own = {"sweep": sweep.id, "point": number, "trial": rules}
        name = job_name(
            chosen, upload_names(self._database, chosen.data.paths.values()), sweep.name
        )
        jobs = [
            new_job(chosen.with_keys("train", seed=seed), limits, name_in_sweep(name, point, seed))
            | own
            for seed in sweep.seeds
        ]
        # The count, the trial and its jobs change together, and only from the count that was read.
        # So neither a crash nor a second host can lose a trial or make one twice.
        update = self._sweeps.update().filter_by(
            id=sweep.id, trials_left=sweep.trials_left, paused=False
        )
        with self._database.engine.begin() as connection:
            if not connection.execute(update.values(trials_left=sweep.trials_left - 1)).rowcount:
                return False
            connection.execute(
                self._trials.insert().values(sweep=sweep.id, number=number, point=point)
            )
            connection.execute(self._jobs.insert().values(created_at=self._database.now), jobs)
        return True

    def _history(self, sweep: Sweep, search: Search) -> tuple[list[Trial], list[Curve]]:
        """The trials so far; and if poor trials are to stop, the curves of those that succeeded."""
        c, trials, curves = self._jobs.c, list[Trial](), list[Curve]()
        query = self._trials.select().filter_by(sweep=sweep.id).order_by(self._trials.c.number)
        rows, jobs = self._database.rows(query), defaultdict(list)
        query = sa.select(c.id, c.point, c.state, c.result).filter_by(sweep=sweep.id)
        for job in self._database.rows(query):
            jobs[job["point"]].append(job)
        for row in rows:
            own = jobs[row["number"]]
            done = [job for job in own if job["state"] == "succeeded"]
            found = (costs(search.objectives, job["result"]["validation"]) for job in done)
            scores, means = list(filter(None, found)), None
            if len(scores) == len(sweep.seeds):  # A mean over its luckier seeds would flatter it.
                means = [statistics.mean(x) for x in zip(*scores, strict=True)]
            ended = not any(job["state"] in ACTIVE for job in own)
            trials.append(Trial(row["point"], ended, means))
            if search.prune and ended and done:
                curves += row["curves"] or self._keep_curves(row, done, search)
        return trials, curves

    def _keep_curves(
        self, trial: dict[str, Any], jobs: list[dict[str, Any]], search: Search
    ) -> list[Curve]:
        """Finding the evaluations among a job's records is slow, so it is done once."""
        record, curves = self._records.c, []
        for job in jobs:
            query = sa.select(record.body).where(
                record.job_id == job["id"], record.body.contains('"type": "eval"')
            )
            found = (json.loads(row["body"]) for row in self._database.rows(query))
            scored = ((r["epoch"], costs(search.objectives, r["validation"])) for r in found)
            curves.append({str(epoch): own for epoch, own in scored if own})
        update = self._trials.update().filter_by(sweep=trial["sweep"], number=trial["number"])
        self._database.change(update.values(curves=curves))
        return curves
