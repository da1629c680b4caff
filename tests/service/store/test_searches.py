"""A search's choices and its bookkeeping, on real databases, with results that the test reports."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.servers import opened

from haltode.errors import ConfigError
from haltode.service import grid
from haltode.service.search import Trial, next_point
from haltode.service.store import starts
from haltode.service.store.jobs import new_job
from haltode.service.store.listing import JobQuery
from haltode.service.store.searches import Searches
from haltode.service.store.sweeps import Sweeps
from haltode.training.config.limits import Limits
from haltode.training.config.schema import Config

CONFIG = {"data": {"name": "annuli", "validation_fraction": 0.1}, "train": {"epochs": 8}}
RATES = {"optimizer.lr": {"low": 1e-6, "high": 1, "log": True}}


def planned(**body):
    return grid.plan(
        {"config": CONFIG, "trials": 5, "ranges": RATES} | body, Limits(), lambda _: None
    )


def finish(store, job, accuracy, evaluations):
    """The test split ranks the jobs the other way round."""
    validation = {"accuracy": accuracy, "evaluations_mean": evaluations}
    report(store, job, {"accuracy": 1 - accuracy}, validation)


def report(store, job, test, validation):
    """Report eight epochs that each have these figures, and succeed."""
    job = store.claim(job.id, job.attempt, "stand-in")
    records = [{"type": "step", "step": 1, "run": {"device": "cpu", "total_steps": 8}}] + [
        {"type": "eval", "step": n, "epoch": n, "validation": validation} | test
        for n in range(1, 9)
    ]
    assert store.report(job, 0, records)
    assert store.finish(job, "succeeded")


def test_rival_hosts_make_each_trial_once_and_the_front_is_chosen_on_validation(
    tmp_path, database_url
):
    results = [(0.9, 40), (0.7, 10), (0.6, 30), None, (0.9, 50)]
    with opened(tmp_path, database_url) as store, ThreadPoolExecutor(3) as hosts:
        sweeps, searches = Sweeps(store.database), Searches(store.database)
        plan = planned(objectives=["accuracy", "evaluations"])
        sweep_id = sweeps.create(plan, Limits(), None).id
        for number, result in enumerate(results):
            sweep = sweeps.get(sweep_id)
            sweeps.pause(sweep)
            assert not searches.add_trial(sweep)
            assert sweeps.counts([sweeps.get(sweep_id)])[sweep_id]["cancelled"] == 5 - number
            sweeps.unpause(sweep, Limits())
            assert not sweeps.delete_if_empty(sweep)
            assert sum(hosts.map(searches.add_trial, [sweep] * 3)) == 1
            assert not searches.advance()  # The one worker is busy.
            assert sweeps.counts([sweep])[sweep_id]["queued"] == 5 - number
            (job,) = store.find(JobQuery(state="queued"), None)
            medians = {str(epoch): [-0.7, 30] for epoch in range(2, 8)}
            assert job.trial["medians"] == (medians if number >= 3 else {})
            if result:
                finish(store, job, *result)
            else:
                store.finish(store.claim(job.id, 1, "stand-in"), "failed", "It diverged.")
        assert not searches.advance()
        table = sweeps.table(sweeps.get(sweep_id))
        assert [row["best"] for row in table] == [True, True, False, False, False]
        rates = [job.config["optimizer"]["lr"] for job in store.find(JobQuery(reverse=True), None)]
        assert [row["values"]["optimizer.lr"] for row in table] == rates
        store.delete(sweep=sweep_id)
        assert sweeps.delete_if_empty(sweep)
        assert store.database.rows(store.database.tables["trials"].select()) == []


def test_a_trial_has_no_result_if_rows_failed_for_any_of_its_seeds(tmp_path, database_url):
    # For each trial and seed, the RMSE over the rows that were solved, and how many were not.
    results = [[(0.1, 9), (0.1, 9)], [(0.2, 0), (0.1, 9)], [(0.5, 0), (0.7, 0)]]
    with opened(tmp_path, database_url) as store:
        sweeps, searches = Sweeps(store.database), Searches(store.database)
        plan = planned(objectives="rmse", trials=3, seeds=2)
        sweep_id = sweeps.create(plan, Limits(), None).id
        for own in results:
            assert searches.add_trial(sweeps.get(sweep_id))
            queued = store.find(JobQuery(state="queued"), None)
            for job, (rmse, failed) in zip(queued, own, strict=True):
                figures = {"rmse": rmse, "failed_rows": failed, "baseline": {"rmse": 2}}
                report(store, job, figures, figures)
        sweep = sweeps.get(sweep_id)
        table, (trials, _) = sweeps.table(sweep), searches._history(sweep, plan.search)
    assert [row["best"] for row in table] == [False, False, True]
    assert [trial.costs for trial in trials] == [None, None, [pytest.approx(0.6)]]
    means = [{name: x["mean"] for name, x in row["metrics"].items()} for row in table]
    assert [own.get("rmse") for own in means] == [None, None, pytest.approx(0.6)]
    assert [own.get("validation_failed_rows") for own in means] == [9, 4.5, None]
    assert [own["baseline_rmse"] for own in means] == [2, 2, 2]


@pytest.mark.parametrize(("is_old", "segment"), [(False, 4), (True, None)])
def test_a_stored_search_keeps_the_defaults_that_it_began_with(tmp_path, is_old, segment):
    data = {"name": "cosine", "validation_fraction": 0.1}
    plan = planned(config={"data": data, "model": {"kind": "trajectory"}}, objectives="rmse")
    with opened(tmp_path) as store:
        sweep = Sweeps(store.database).create(plan, Limits(), None)
        if is_old:
            del sweep.search["kind_defaults"]
        Searches(store.database).add_trial(sweep)
        assert store.find(JobQuery(), 1)[0].config["model"]["segment"] == segment


def test_later_trials_close_in_on_the_optimum():
    search, trials = planned(trials=30).search, []
    for _ in range(30):
        point = next_point(search, {}, trials, 0, lambda _: True)
        trials.append(Trial(point, True, [abs(math.log10(point["optimizer.lr"]) + 1)]))
    # A random draw is 2.2 decades from 0.1 on average, with a standard error of 0.4 over 15.
    assert sum(trial.costs[0] for trial in trials[15:]) / 15 < 1


def test_no_point_is_invalid_or_tried_twice_and_only_a_count_is_whole():
    ranges = {"model.dim": {"low": 1, "high": 3}}
    plan, trials = planned(ranges=ranges, grid={"model.field_hidden": [[4], [8, 8]]}), []
    for _ in range(4):
        point = next_point(plan.search, plan.grid, trials, 0, lambda p: p["model.dim"] != 2)
        trials.append(Trial(point, False, None))
    found = sorted((t.point["model.dim"], t.point["model.field_hidden"]) for t in trials)
    assert found == [(1, [4]), (1, [8, 8]), (3, [4]), (3, [8, 8])]
    assert planned(ranges={"loss.work_weight": {"low": 0, "high": 1}}).search.whole == []


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"trials": None}, "ranges", "Give its budget"),
        ({"trials": 1001}, "trials", "allows 1,000"),
        ({"ranges": {}}, "ranges", "needs a key"),
        ({"ranges": {"optimizer.lr": [1, 2]}}, "ranges.optimizer.lr", "looks like"),
        ({"ranges": {"optimizer.lr": {"low": 2, "high": 1}}}, "ranges.optimizer.lr", "below"),
        ({"ranges": {"optimizer.lr": {"low": 0, "high": 1}}}, "ranges.optimizer.lr", "greater"),
        ({"ranges": {"name": {"low": 0, "high": 9}}}, "ranges.name", "not a number"),
        ({"ranges": {"train.seed": {"low": 0, "high": 9}}}, "ranges.train.seed", "`seeds`"),
        ({"ranges": {"model.dim": {"low": 1, "high": 4}}}, "trials", "only 4 points"),
        ({"grid": {"optimizer.lr": [0.1]}}, "grid", "the same thing"),
        ({"objectives": ["acuracy"]}, "objectives", "Did you mean 'accuracy'"),
        ({"objectives": ["accuracy", "rmse", "mae"]}, "objectives", "one objective or two"),
        ({"config": {"data": {"name": "annuli"}}}, "config.data.validation_fraction", "never the"),
    ],
)
def test_a_bad_search_names_its_field(body, field, words):
    with pytest.raises(ConfigError) as caught:
        planned(**body)
    assert caught.value.problems[0][0] == field
    assert words in caught.value.problems[0][1]


def test_a_starting_model_is_kept_while_a_job_or_a_search_may_need_it(
    tmp_path, database_url, monkeypatch
):
    (model := tmp_path / "model").write_bytes(b"weights")
    source, config = "0123456789abcdef", CONFIG | {"train": {"init_from": "job:0123456789abcdef"}}
    with opened(tmp_path, database_url) as store:
        kept, sweeps = starts.Starts(store.database), Sweeps(store.database)

        def survives():
            kept.remove_unused()
            return kept.has(source)

        kept.keep(source, model)
        assert survives()
        monkeypatch.setattr(starts, "GRACE_SECONDS", -1)
        job = store.create(new_job(Config.check(config), Limits()))
        store.cancel(id=job.id)
        assert survives()
        sweep = sweeps.create(planned(config=config, trials=1), Limits(), None)
        store.delete(id=job.id)
        assert survives()
        Searches(store.database).add_trial(sweep)
        finish(store, store.find(JobQuery(), 1)[0], 0.5, 1)
        assert not survives()
        assert model.exists()
