"""The loss of a batch with its penalties, its gradient, and the metrics to report."""

import math
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from haltode.errors import TrainingError
from haltode.models.network import Network, Result, keep
from haltode.models.trajectory import Trajectory
from haltode.sensitivity.failures import collecting_lost_gradients
from haltode.training.building import Model
from haltode.training.config.schema import Config
from haltode.training.data.signature import Signature
from haltode.training.data.splits import Split
from haltode.training.losses import (
    TaskLoss,
    answers_of,
    repeated,
    scores_of,
    threshold_of,
    true_answers,
)
from haltode.training.records import Record, histogram
from haltode.training.run.accumulator import Accumulator
from haltode.training.run.difficulty import against_difficulty
from haltode.training.run.group import ProcessGroup
from haltode.training.run.metrics import RegisteredMetrics
from haltode.training.run.settling import SETTLING_WEIGHTS, Settling

_LEAST_EVAL_BATCH, _MOST_EVAL_NUMBERS = 1024, 1 << 17
# The work penalty doubles the time of a step that has it. So one step in four does, at four times
# the weight, which leaves the mean gradient as it is: the lazy regularisation of StyleGAN2.
_WORK_EVERY = 4
_ALL_FAILED = "The solve failed for every row of the {}. To see why, turn off train.skip_failed."


class Objective:
    def __init__(
        self, model: Model, config: Config, signature: Signature, group: ProcessGroup
    ) -> None:
        self._group = group
        self._model, self._config, self._signature = model, config, signature
        self._parameters = list(model.parameters())
        self._loss = TaskLoss(config.loss, signature, self._parameters[0].device)
        self._metrics = RegisteredMetrics(config.train.metrics, signature)
        self._weights = {
            name: getattr(config.loss, f"{name}_weight")
            for name in ("ponder", "kinetic", "work", "continuity")
        }
        self._penalties = {"ponder", *(name for name, weight in self._weights.items() if weight)}
        self.threshold = threshold_of(config.loss, signature)
        self._settling = None
        if config.model.settles:
            assert isinstance(model, Network)
            self._settling = Settling(model, config, signature)
            self._weights |= SETTLING_WEIGHTS

    def differentiate(
        self, batch: Split, step: int, scheduled: dict[str, float], with_histogram: bool
    ) -> Record:
        """Leave the clipped gradient of a batch in the model, taking `batch_size` rows at a time.

        Each part is weighted by its share of the whole, so the result is that of one large batch.

        Args:
            scheduled: This step's weights of the penalties that have a schedule.
        """
        settings, group, accumulator = self._config.train, self._group, Accumulator()
        scored, engine = self._scored(batch.targets), None
        weights = self._weights | scheduled
        applied = weights | {"work": _WORK_EVERY * weights["work"]}
        wanted = self._penalties if step % _WORK_EVERY == 1 else self._penalties - {"work"}
        with accumulator.pooled(group):
            size = math.ceil(settings.batch_size / group.size)
            for number, part in group.share(batch.parts(size)):
                seed, settling = _noise_seed(self._config, step, number), self._settling
                result = settling(part, seed) if settling else self._solve(part, seed, wanted)
                task, count = self._measure(result, part, accumulator)
                if self._signature.target_scale is None:
                    self._score(result, part, accumulator)
                penalties = result.penalties.items()
                costs = [applied[name] / len(batch) * x.sum() for name, x in penalties]
                if task is not None:
                    costs.append(task if count == scored else count / scored * task)
                skips = settings.skip_failed
                with collecting_lost_gradients() if skips else nullcontext(set[int]()) as rows:
                    if len(result.time):
                        sum(costs[1:], costs[0]).backward()
                accumulator.rows.update(solved=len(result.time), lost=len(rows))
                if with_histogram:
                    accumulator.keep("halt_time", result.time)
                if result.growth is not None:
                    accumulator.keep("growth", result.growth[None])
                engine = result.stats.engine
        if not (solved := accumulator.rows["solved"]):
            raise TrainingError(_ALL_FAILED.format("batch"))
        group.sum_gradients(self._parameters)
        accumulator.add_mean("gradient_norm", self._finish_gradients(len(batch) / solved))
        means, kept = accumulator.read()
        record = self._summarise(means, weights) | {"gradient_norm": means["gradient_norm"]}
        if settings.skip_failed:
            record["failed_rows"] = len(batch) - solved + accumulator.rows["lost"]
        self._require_finite(record)
        if "growth" in kept:
            record |= _finite_or_none({"state_growth": max(kept["growth"].tolist())})
        if with_histogram:
            record["halt_histogram"] = histogram(kept["halt_time"].tolist())
        return record | {"engine": engine}

    @torch.no_grad()
    def measure(self, split: Split) -> Record:
        """A step's record for the whole split, without a gradient."""
        accumulator = Accumulator()
        for part in split.parts(self.evaluation_batch(split)):
            result = self._solve(part, 0, self._penalties)
            self._measure(result, part, accumulator)
        record = self._summarise({"task_loss": math.nan} | accumulator.read()[0], self._weights)
        return _finite_or_none(record) | {"engine": result.stats.engine}

    def evaluation_batch(self, split: Split) -> int:
        size = _LEAST_EVAL_BATCH
        if self._config.model.convolves or self._signature.place_axes:
            # A convolution's activations are as large as the image.
            size = min(size, _MOST_EVAL_NUMBERS // split.inputs[0].numel())
        return max(size, self._config.train.batch_size)

    @torch.no_grad()
    def evaluate(self, split: Split) -> Record:
        """Evaluate at the penalties' full weights, unscheduled, so that epochs can be compared."""
        model, accumulator = self._model, Accumulator()
        size = self.evaluation_batch(split)
        model.eval()
        with accumulator.pooled(self._group):
            for number, part in self._group.share(split.parts(size)):
                result = self._solve(part, _noise_seed(self._config, 0, number), self._penalties)
                self._measure(result, part, accumulator)
                scores = self._score(result, part, accumulator)
                self._keep_rows(result, part, scores, accumulator)
                accumulator.rows.update(solved=len(result.time))
        model.train()
        failed = len(split) - accumulator.rows["solved"]
        means, rows = accumulator.read()
        means = {"task_loss": math.nan} | means  # There is none if every row failed.
        record = self._summarise(means, self._weights)
        if "mae" in means:
            record["mae"] = means["mae"] * self._unit
            record["rmse"] = math.sqrt(means["squared_error"]) * self._unit
        if not isinstance(model, Network) or self._config.train.skip_failed:
            record["failed_rows"] = failed
        if isinstance(model, Network):  # A long forecast may overflow while its fit is going well.
            if failed == len(split):
                raise TrainingError(_ALL_FAILED.format("evaluation"))
            self._require_finite(record)
        if split.difficulty is not None:
            record |= against_difficulty(rows)
        if self._metrics:
            record["metrics"] = self._metrics(rows)
        return _finite_or_none(record) | {"samples": len(split)}

    def results(self, split: Split) -> Iterator[tuple[Split, Result]]:
        """Solve each batch as an evaluation does, but all on this rank."""
        for number, part in enumerate(split.parts(self.evaluation_batch(split))):
            yield part, self._solve(part, _noise_seed(self._config, 0, number), self._penalties)

    def _keep_rows(
        self, result: Result, batch: Split, scores: dict[str, Tensor], accumulator: Accumulator
    ) -> None:
        """Keep what the difficulty's figures and the registered metrics need of each solved row."""
        if batch.difficulty is None and not self._metrics:
            return
        accumulator.keep("halt_time", result.time)
        accumulator.keep("evaluations", keep(result.solved, result.stats.evaluations))
        if batch.difficulty is not None:
            accumulator.keep("difficulty", keep(result.solved, batch.difficulty))
            for name, values in scores.items():
                accumulator.keep(name, values)
        if self._metrics:
            accumulator.keep("outputs", result.outputs)
            accumulator.keep("targets", keep(result.solved, batch.targets))

    def _solve(self, batch: Split, seed: int, penalties: set[str]) -> Result:
        if isinstance(self._model, Network):
            return self._model(batch.inputs, seed, penalties)
        assert isinstance(self._model, Trajectory)
        if batch.links is not None:
            return self._model.shoot(batch.inputs, batch.links)
        return self._model(batch.inputs, batch.known)

    def _scored(self, targets: Tensor) -> int:
        """How many terms the task loss averages: rows, or the measured values of time series."""
        return len(targets) if self._signature.clock is None else int(targets.isfinite().sum())

    def _measure(
        self, result: Result, batch: Split, accumulator: Accumulator
    ) -> tuple[Tensor | None, int]:
        """Accumulate metrics, and return the task loss and its number of terms."""
        outputs, targets = result.outputs, keep(result.solved, batch.targets)
        if self._signature.clock is not None:
            outputs, targets = outputs[measured := targets.isfinite()], targets[measured]
        if result.late_outputs is not None:
            outputs, targets = result.late_outputs, repeated(targets, result.late_outputs)
        accumulator.add("halt_time_mean", result.time)
        accumulator.add("halted_fraction", result.halted)
        accumulator.add("solver_steps_mean", result.stats.steps)
        accumulator.add("evaluations_mean", result.stats.evaluations)
        for name, values in result.penalties.items():
            accumulator.add(name, values)
        if not (count := len(targets)):
            return None, 0
        loss = self._loss(outputs, targets, result.time, result.mixture)
        accumulator.add_mean("task_loss", loss.total, count)
        for group, named in (("terms", loss.terms), ("stats", loss.stats)):
            for name, value in named.items():
                accumulator.add_mean(f"{group} {name}", value, count)
        return loss.total, count

    @property
    def _unit(self) -> float:
        """The unit in which errors are summed, since squares in the data's units could overflow."""
        assert self._signature.target_scale is not None
        return max(self._signature.target_scale.std)

    def _score(self, result: Result, batch: Split, accumulator: Accumulator) -> dict[str, Tensor]:
        """Accumulate the scores and return each row's; or for quantities, only their errors."""
        outputs, targets = result.outputs.detach(), keep(result.solved, batch.targets)
        if (scale := self._signature.target_scale) is not None:
            errors = (outputs - targets) * outputs.new_tensor([s / self._unit for s in scale.std])
            errors = errors[targets.isfinite()]
            accumulator.add("mae", errors.abs())
            accumulator.add("squared_error", errors.square())
            return {}
        answers = answers_of(outputs, self._signature, self.threshold)
        scores = scores_of(answers == true_answers(targets, self._signature))
        for name, values in scores.items():
            accumulator.add(name, values)
            if failed := len(batch) - len(values):  # A failed row counts as a wrong answer.
                accumulator.add(name, values.new_zeros(failed))
        return scores

    def _summarise(self, means: dict[str, float], weights: dict[str, float]) -> Record:
        time, clock = means.get("halt_time_mean", 0.0), self._signature.clock
        parts = {"task_loss": means.get("task_loss", 0.0), "ponder_loss": 0.0}
        parts |= {f"{name}_loss": w * means[name] for name, w in weights.items() if name in means}
        record: Record = {"loss": sum(parts.values()), **parts}
        record["halt_time_mean"] = time * (1 if clock is None else clock.unit)
        for name in ("halted_fraction", "solver_steps_mean", "evaluations_mean"):
            record[name] = means.get(name, 0.0)
        record |= {name: means[name] for name in ("accuracy", "exact_match") if name in means}
        for name, value in means.items():
            group, space, key = name.partition(" ")
            if space:
                record.setdefault(group, {})[key] = value if math.isfinite(value) else None
        return record

    def _finish_gradients(self, scale: float) -> Tensor:
        """Rescale the gradient for failed rows, and clip it. Returns its norm before clipping."""
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        for gradient in gradients if scale != 1 else ():
            gradient.mul_(scale)
        norm = torch.nn.utils.get_total_norm(gradients)
        if (most := self._config.optimizer.clip_norm) is not None:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, most, norm)
        return norm

    def _require_finite(self, record: Record) -> None:
        """Raise with the first cause of a loss or a gradient that is not finite."""
        if math.isfinite(record["loss"]) and math.isfinite(record.get("gradient_norm", 0)):
            return
        named = list(self._model.named_parameters())
        if broken := [name for name, p in named if not p.isfinite().all()]:
            raise TrainingError(f"The weights in {broken[0]} are no longer finite.")
        if not math.isfinite(record["loss"]):
            terms = [name for name, value in record.get("terms", {}).items() if value is None]
            parts = [k for k, x in record.items() if k.endswith("_loss") and not math.isfinite(x)]
            cause = ", ".join(terms or (self._loss.weights if "task_loss" in parts else parts))
            largest = max(float(p.detach().abs().max()) for _, p in named if p.numel())
            raise TrainingError(
                f"The loss is {record['loss']}, from {cause or 'its sum'}. The largest weight is "
                f"{largest:.3g}."
            )
        # Clipping spreads a NaN to every gradient, so the source can be named only without it.
        broken = [name for name, p in named if p.grad is not None and not p.grad.isfinite().all()]
        where = f" in {broken[-1]}" if broken and not self._config.optimizer.clip_norm else ""
        raise TrainingError(
            f"The loss is {record['loss']:.3g}, but its gradient{where} is not finite."
        )


def _noise_seed(config: Config, step: int, part: int) -> int:
    """Every evaluation is step 0, so that they all have the same noise."""
    # The three are hashed, since the generator's key has only 64 bits.
    mixed = np.random.SeedSequence([config.train.seed, step, part])
    return int(mixed.generate_state(1, np.uint64)[0])


def _finite_or_none(record: Record) -> Record:
    return {
        k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in record.items()
    }
