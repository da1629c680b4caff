"""The training loop. The command line and the server's workers both run this one."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from haltode import registry
from haltode.errors import SolveError, TrainingError
from haltode.models.network import Network
from haltode.models.trajectory import Trajectory
from haltode.solvers.fused import native
from haltode.solvers.fused.tracing.budget import expecting_many_solves
from haltode.training.artifacts.fit_snapshot import ForecastSnapshot, SamplesSnapshot
from haltode.training.artifacts.halting_snapshot import HaltingSnapshot
from haltode.training.artifacts.history import Journal
from haltode.training.artifacts.snapshot import Snapshot
from haltode.training.config.schema import Config
from haltode.training.data.datasets import load_dataset
from haltode.training.data.named_files import UploadedFiles
from haltode.training.data.splits import Dataset, SeriesSplit, Split
from haltode.training.records import Record, result_of
from haltode.training.run.baseline import baseline, shortfall
from haltode.training.run.checkpoints import Checkpoints, HasState, ResumePoint
from haltode.training.run.context import RunContext
from haltode.training.run.fine_tuning import adapted, copy_weights, in_units_of, read_source
from haltode.training.run.group import LostProcess, ProcessGroup
from haltode.training.run.health import unsettled
from haltode.training.run.objective import Objective
from haltode.training.run.optimizers import Optimizer, factor_at
from haltode.training.run.preparing import (
    check_objectives,
    compile_encoder,
    device_for,
    parameters_within,
    runs_users_code,
    seed_everything,
    start_model,
)
from haltode.training.trials import is_poor

_MOST_SHOWN_PARAMETERS, _MOST_HISTOGRAMS = 16, 200
_MOST_COLUMNS = 200  # that a run names in its description


class Paused(Exception):
    """The run was asked to pause, and has saved its checkpoint."""


class _EngineChanged(TrainingError):
    pass


class Run:
    _objective_class = Objective

    def __init__(
        self,
        config: Config,
        journal: Journal | None,
        resume_point: ResumePoint | None,
        context: RunContext,
        group: ProcessGroup,
    ) -> None:
        self._journal, self._pause, self._group = journal, context.pause, group
        self._config, settings = config, config.train
        self._device = device = device_for(config, context.device or settings.device, group)
        registry.use_plugins(())  # Before seeding, in case importing one draws random numbers.
        seed_everything(settings.seed)
        torch.backends.cudnn.deterministic = True
        source, data_seed = None, config.data_seed
        if resume_point is not None:  # The source of a fine-tune may be gone by now.
            data_seed = resume_point.file.data_seed
        elif settings.init_from:
            source = read_source(settings.init_from, context)
            if config.data.seed is None:  # Another split would test on rows that it has learned.
                data_seed = source.data_seed
        files = UploadedFiles(context.uploads, context.upload_names, context.allowed_folders)
        start = source if resume_point is None else resume_point.file
        trained = None if start is None else start.signature
        data = load_dataset(config.with_keys("data", seed=data_seed), files, trained)
        self._trial = context.trial
        if self._trial is not None:
            check_objectives(self._trial["objectives"], data.signature)
        if settings.init_from and resume_point is not None:
            data = in_units_of(data, resume_point.file.signature)
        elif source is not None:
            data = adapted(data, source, config)
        # A run that began without the native kernel resumes without it, to get the same weights.
        slow = resume_point is not None and resume_point.progress.engine == "batched"
        built = config.with_keys("solver", engine="batched") if slow else config
        with parameters_within(context.limits):
            self._model = model = start_model(built, data).to(device)
        if source is not None:
            copy_weights(source, model)
        self._halts = isinstance(model, Network) and model.halts
        self._objective = self._objective_class(model, config, data.signature, group)
        data, optimizer = self._prepare(data, is_new=resume_point is None)
        self._checkpoints = Checkpoints(model, optimizer, config, data, data_seed, journal)
        if resume_point is not None:
            self._checkpoints.restore(resume_point)
        self._progress, self._reseeds = self._checkpoints.progress, runs_users_code(config)
        self._training, self._test = data.train.to(device), data.test.to(device)
        self._validation = None if data.validation is None else data.validation.to(device)
        self._test_name = "train" if data.tests_on_train else "test"
        self._signature = data.signature
        self._baselines = {
            name: baseline(data.train, split, data.signature)
            for name, split in (("test", data.test), ("validation", data.validation))
            if split is not None
        }
        self._result = result_of(resume_point.records if resume_point else [])
        if settings.compile and isinstance(model, Network):
            rows = math.ceil(settings.batch_size / group.size)
            compile_encoder(model, self._training.inputs[:rows])

        self._snapshots = [] if journal is None else self._snapshots_for(data, journal.folder)

        self._batch_size = self._rows_in_a_step()
        batches = len(data.train) / self._batch_size
        self._per_epoch = math.floor(batches) if settings.drop_last else math.ceil(batches)
        total = self._per_epoch * settings.epochs
        self._total = min(total, settings.max_steps or total)
        if context.limits and (refusal := context.limits.of_steps(self._total)):
            raise TrainingError(refusal)
        self._step = self._progress.step  # the current step, which error messages name
        self._run_info = {
            "columns": data.signature.columns[:_MOST_COLUMNS],
            "data": data.describe(),
            "device": str(device),
            "kind": config.model.kind,
            "parameters": self._parameter_count(),
            "threads": torch.get_num_threads(),
            "total_steps": self._total,
        }

    def _prepare(self, data: Dataset, is_new: bool) -> tuple[Dataset, HasState]:
        """Make the optimiser. Returns the data, with any more notices, and what has a state."""
        model = self._model
        no_decay = [model.starts] if isinstance(model, Trajectory) else []
        self._optimizer = Optimizer(model.parameters(), self._config.optimizer, no_decay)
        return data, self._optimizer

    def _parameter_count(self) -> int:
        starts = self._model.starts.numel() if isinstance(self._model, Trajectory) else 0
        return sum(map(torch.numel, self._model.parameters())) - starts

    def _rows_in_a_step(self) -> int:
        settings = self._config.train
        return min(settings.batch_size * settings.accumulate, len(self._training))

    @property
    def _has_converged(self) -> bool:
        """Whether the run ends before its last epoch, since more steps would change nothing."""
        return False

    def _snapshots_for(self, data: Dataset, out: Path) -> list[Snapshot]:
        model, objective, test, signature = self._model, self._objective, self._test, data.signature
        size = objective.evaluation_batch(test)
        if isinstance(model, Trajectory):
            assert isinstance(test, SeriesSplit)
            return [ForecastSnapshot(model, test, data.test_names, signature, size, out)]
        assert isinstance(model, Network)
        results = partial(objective.results, test)
        fit = SamplesSnapshot(model, results, signature, objective.threshold, out)
        if not self._halts:
            return [fit]
        return [fit, HaltingSnapshot(model, test, signature, objective.threshold, size, out)]

    @contextmanager
    def connected(self, rendezvous: Path) -> Iterator[None]:
        """Connect to the other ranks, all of which start from the weights of rank 0."""
        with self._group.connected(rendezvous, self._device):
            self._group.broadcast(self._model.state_dict().values())
            yield

    def records(self) -> Iterator[Record]:
        """Train, and yield a record for each step and evaluation. Then save the model."""
        try:
            yield from self._epochs()
        except (LostProcess, _EngineChanged):
            raise
        except (SolveError, TrainingError) as error:
            sentences = [error.summary, *self._advice(error), self._checkpoints.describe_last()]
            text = f"Training failed at step {self._step}. {' '.join(sentences)}"
            raise TrainingError(text.strip()) from error
        step = self._checkpoints.load_best()
        for snapshot in self._snapshots:
            snapshot.take(step)
        self._checkpoints.finish()

    def _advice(self, error: Exception) -> list[str]:
        advice = ["If earlier steps went well, lower optimizer.lr or set optimizer.clip_norm."]
        if isinstance(error, SolveError):
            advice.append("To leave such rows out and count them, set train.skip_failed.")
        return advice

    def _epochs(self) -> Iterator[Record]:
        settings, training, progress = self._config.train, self._training, self._progress
        shuffle = torch.Generator().manual_seed(settings.seed)
        for epoch in range(1, math.ceil(self._total / self._per_epoch) + 1):
            order = torch.randperm(len(training), generator=shuffle)
            before = (epoch - 1) * self._per_epoch
            end = min(before + self._per_epoch, self._total)
            if progress.step >= end:  # It has resumed from a later point.
                continue
            if self._checkpoints.stops_early or self._has_converged:
                return
            batches = order.to(training.inputs.device).split(self._batch_size)
            for rows in batches[progress.step - before : end - before]:
                for snapshot in filter(Snapshot.is_due, self._snapshots):
                    snapshot.take(progress.step)
                yield self._take_step(training.take(rows), epoch)
            if epoch % settings.eval_every == 0 or end == self._total or self._has_converged:
                yield self._evaluate(epoch)

    @expecting_many_solves()
    def _take_step(self, batch: Split, epoch: int) -> Record:
        start, config, total = time.perf_counter(), self._config, self._total
        self._step = step = self._progress.step + 1
        if self._reseeds:
            seed_everything(config.train.seed, step, self._group.rank)
        lr = config.optimizer.lr * factor_at(config.optimizer.schedule, step, total)
        loss, halts = config.loss, self._halts
        weights = {
            "ponder": loss.ponder_weight * factor_at(loss.ponder_schedule, step, total),
            "work": loss.work_weight * factor_at(loss.work_schedule, step, total),
        }
        record: Record = {"type": "step", "step": step, "epoch": epoch}
        with_histogram = halts and _has_histogram(step, total)
        record |= self._objective.differentiate(batch, step, weights, with_histogram) | {"lr": lr}
        self._pin_engine(record["engine"])
        self._save_if_due()  # Only now are the weights from the step before known to be good.
        self._optimizer.step(lr)
        self._progress.step = step
        if "work_loss" in record:
            self._progress.work_loss = record["work_loss"]
        elif loss.work_weight:  # Most steps do not measure it, and the curve should not jump.
            record["work_loss"] = self._progress.work_loss
            record["loss"] += record["work_loss"]
        if halts:
            record["ponder_weight"] = weights["ponder"]
        record |= self._progress.health.review(record, config.model, halts)
        return self._report(record, len(batch) / (time.perf_counter() - start))

    def _save_if_due(self) -> None:
        if (pausing := self._pause.is_set()) or self._checkpoints.is_due():
            self._checkpoints.save_last()
        if pausing:
            raise Paused

    def _report(self, record: Record, samples_per_second: float) -> Record:
        record["samples_per_second"] = samples_per_second
        if self._step == 1:
            record["run"] = self._run_info
        self._log(record)
        return record

    def _log(self, record: Record) -> None:
        if self._journal is not None:
            self._journal.add(record)

    def _pin_engine(self, engine: str | None) -> None:
        """Keep the engine that `auto` chose, since on the CPU a resumed run must repeat exactly."""
        if self._device.type != "cpu" or engine is None or self._config.solver.engine != "auto":
            return
        has_left_fused = (self._progress.engine, engine) == ("fused", "batched")
        if has_left_fused and native.kernel(torch.float32) is None:
            raise _EngineChanged(
                "The run began on the fused engine, whose kernel this installation lacks. "
                "Reinstall haltode with a C++ compiler, and resume."
            )
        self._progress.engine = engine

    @expecting_many_solves()
    def _evaluate(self, epoch: int) -> Record:
        record: Record = {"type": "eval", "step": self._step, "epoch": epoch}
        record |= self._objective.evaluate(self._test) | {"split": self._test_name}
        record["baseline"] = self._baselines["test"]
        record |= self._findings()
        if self._validation is not None:
            record["validation"] = validation = self._objective.evaluate(self._validation)
            validation.pop("by_difficulty", None)
            validation["baseline"] = self._baselines["validation"]
            record["best"] = self._checkpoints.update_best(validation)
            if self._trial and self._step < self._total and is_poor(self._trial, epoch, validation):
                record["pruned"] = self._progress.pruned = True
            if self._checkpoints.stops_early and self._step < self._total:
                record["stopped_early"] = True
        self._result = result_of([record]) or self._result or record
        if self._step == self._total or "stopped_early" in record or self._has_converged:
            saved = self._result | {"baseline": record["baseline"]}  # A stored one may lack it.
            if warnings := self._last_warnings(saved):
                record["warnings"] = warnings
        self._log(record)
        self._checkpoints.save_last()
        return record

    def _findings(self) -> Record:
        """The parameters of a field that is a small equation, since they are the fit's result."""
        if not isinstance(self._model, Trajectory) or self._config.model.field == "mlp":
            return {}
        named = dict(self._model.field.get_submodule("net").named_parameters())
        few = sum(p.numel() for p in named.values()) <= _MOST_SHOWN_PARAMETERS
        found = {name: p.tolist() for name, p in named.items() if few and p.isfinite().all()}
        return {"field_parameters": found} if found else {}

    def _last_warnings(self, saved: Record) -> dict[str, str]:
        """Those about the weights that are saved, whose evaluation this is."""
        found = {
            "baseline": shortfall(saved, self._signature),
            "t_max": unsettled(saved, self._config.model),
        }
        return {name: text for name, text in found.items() if text}


def _has_histogram(step: int, total: int) -> bool:
    """Whether this step records a histogram: about 200 even steps do, and more early ones."""
    return step % min(math.ceil(total / _MOST_HISTOGRAMS), 2 ** max(0, step.bit_length() - 6)) == 0
