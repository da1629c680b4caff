"""The training loop. The command line and the server's workers both run this one."""

import math
import random
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from haltode import registry
from haltode.errors import SolveError, TrainingError
from haltode.models.network import Network
from haltode.models.trajectory import Trajectory
from haltode.training.building import build
from haltode.training.checkpoints import Checkpoints
from haltode.training.compiling import compile_encoder
from haltode.training.config import Config
from haltode.training.data.datasets import load_dataset
from haltode.training.data.images import pixel_statistics
from haltode.training.data.splits import Dataset, Split
from haltode.training.devices import choose_device
from haltode.training.objective import Objective
from haltode.training.optimizers import Optimizer, factor_at
from haltode.training.records import Record

_MOST_SHOWN_PARAMETERS = 16


def train(config: Config, out: Path) -> Iterator[Record]:
    """Yield a record for every step and every evaluation, and then save the model in `out`."""
    yield from Run(config, out).records()


class Run:
    def __init__(self, config: Config, out: Path) -> None:
        self._config, settings = config, config.train
        fused = config.solver.engine == "fused"
        device = choose_device("train.device", settings.device, prefer_cuda=not fused)
        registry.use_plugins(())  # Before seeding, in case importing one draws random numbers.
        _seed(settings.seed)
        data = load_dataset(config)
        self._model = model = _start_model(config, data).to(device)
        self._objective = Objective(model, config, data.signature)
        spared = [model.starts] if isinstance(model, Trajectory) else []
        self._optimizer = Optimizer(model.parameters(), config.optimizer, spared)
        self._checkpoints = Checkpoints(model, config, data, out)
        self._training, self._test = data.train.to(device), data.test.to(device)
        self._validation = None if data.validation is None else data.validation.to(device)
        self._test_name = "train" if data.tests_on_train else "test"
        if settings.compile and isinstance(model, Network):
            compile_encoder(model, self._training.inputs[: settings.batch_size])

        self._batch_size = min(settings.batch_size * settings.accumulate, len(data.train))
        batches = len(data.train) / self._batch_size
        self._per_epoch = math.floor(batches) if settings.drop_last else math.ceil(batches)
        total = self._per_epoch * settings.epochs
        self._total = min(total, settings.max_steps or total)
        self._step, self._warned = 0, False
        self._introduction = {
            "data": data.describe(),
            "device": str(device),
            "kind": config.model.kind,
            "parameters": sum(p.numel() for p in model.parameters())
            - sum(p.numel() for p in spared),
            "total_steps": self._total,
        }

    def records(self) -> Iterator[Record]:
        try:
            yield from self._epochs()
        except (SolveError, TrainingError) as error:
            advice = ["If earlier steps went well, lower optimizer.lr or set optimizer.clip_norm."]
            if isinstance(error, SolveError):
                advice.append("To leave such rows out and count them, set train.skip_failed.")
            sentences = [error.summary, *advice, self._checkpoints.describe_last()]
            text = f"Training failed at step {self._step}. {' '.join(sentences)}"
            raise TrainingError(text.strip()) from error
        self._checkpoints.finish()

    def _epochs(self) -> Iterator[Record]:
        settings, training = self._config.train, self._training
        shuffle = torch.Generator().manual_seed(settings.seed)
        for epoch in range(1, math.ceil(self._total / self._per_epoch) + 1):
            order = torch.randperm(len(training), generator=shuffle).to(training.inputs.device)
            steps = min(self._per_epoch, self._total - self._step)
            for rows in order.split(self._batch_size)[:steps]:
                metrics = self._take_step(training.take(rows))
                record = {"type": "step", "step": self._step, "epoch": epoch, **metrics}
                yield record | {"run": self._introduction} if self._step == 1 else record
            if epoch % settings.eval_every == 0 or self._step == self._total:
                record = {"type": "eval", "step": self._step, "epoch": epoch, **self._evaluate()}
                yield record
                if "stopped_early" in record:
                    return

    def _take_step(self, batch: Split) -> Record:
        start, config = time.perf_counter(), self._config
        self._step = step = self._step + 1
        lr = config.optimizer.lr * factor_at(config.optimizer.schedule, step, self._total)
        weight = config.loss.ponder_weight * factor_at(
            config.loss.ponder_schedule, step, self._total
        )
        record = self._objective.differentiate(batch, step, weight) | {"lr": lr}
        self._checkpoints.save_if_due(step - 1)
        self._optimizer.step(lr)
        if config.model.kind == "halting":
            record |= {"ponder_weight": weight, **self._warn_of_t_max(record["halted_fraction"])}
        return record | {"samples_per_second": len(batch) / (time.perf_counter() - start)}

    def _warn_of_t_max(self, halted: float) -> Record:
        """Once, and again only if nearly all the samples have halted in between."""
        if self._warned or halted >= 0.5:
            self._warned &= halted < 0.9
            return {}
        self._warned, t_max = True, self._config.model.t_max
        return {
            "warning": f"{1 - halted:.0%} of the samples ran to t_max = {t_max:g} "
            "without halting, so the ponder term has no gradient for them. Raise model.t_max or "
            "model.h_min."
        }

    def _evaluate(self) -> Record:
        record = self._objective.evaluate(self._test) | {"split": self._test_name}
        if learned := _few_parameters(self._model, self._config):
            record["field_parameters"] = learned
        if self._validation is None:
            self._checkpoints.evaluated(self._step, None)
            return record
        record["validation"] = validation = self._objective.evaluate(self._validation)
        record["best"] = self._checkpoints.evaluated(self._step, validation)
        stop = self._checkpoints.out_of_patience and self._step < self._total
        return record | {"stopped_early": True} if stop else record


def _seed(seed: int) -> None:
    """Every generator that a registered dataset, field or loss might draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic = True


def _start_model(config: Config, data: Dataset) -> Network | Trajectory:
    if config.train.monitor == "accuracy" and data.signature.target_scale is not None:
        raise TrainingError(f"A {data.signature.task} has no accuracy. Set train.monitor to loss.")
    model = build(config, data.signature)
    with torch.no_grad():
        if isinstance(model, Trajectory):
            assert data.starts is not None
            model.starts[:, : model.observed] = data.starts
        elif data.signature.images and config.data.normalize:
            for buffer, values in zip(
                (model.mean, model.std), pixel_statistics(data.train.inputs), strict=True
            ):
                buffer.copy_(values.view_as(buffer))
    return model


def _few_parameters(model: Network | Trajectory, config: Config) -> dict[str, object]:
    """Those of a field that is an equation, whose values are the result of the fit."""
    if not isinstance(model, Trajectory) or config.model.field == "mlp":
        return {}
    named = dict(model.field.get_submodule("net").named_parameters())
    few = sum(p.numel() for p in named.values()) <= _MOST_SHOWN_PARAMETERS
    return {name: p.tolist() for name, p in named.items() if few and p.isfinite().all()}
