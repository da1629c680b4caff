"""The training loop. The command line and the server's workers both run this one."""

import math
import random
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from haltode import registry
from haltode.errors import SolveError, TrainingError
from haltode.models.network import Network
from haltode.models.trajectory import Trajectory
from haltode.training.building import build
from haltode.training.checkpoints import Checkpoints, Resumption
from haltode.training.compiling import compile_encoder
from haltode.training.config import Config
from haltode.training.context import Context
from haltode.training.data.datasets import load_dataset
from haltode.training.data.images import pixel_statistics
from haltode.training.data.splits import Dataset, Split
from haltode.training.devices import choose_device
from haltode.training.group import Group, LostProcess
from haltode.training.journal import Journal
from haltode.training.limits import Limits
from haltode.training.objective import Objective
from haltode.training.optimizers import Optimizer, factor_at
from haltode.training.records import Record

_MOST_SHOWN_PARAMETERS = 16


class Paused(Exception):
    """The run was asked to pause, and has saved its checkpoint."""


class _OtherEngine(TrainingError):
    pass


class Run:
    def __init__(
        self,
        config: Config,
        journal: Journal | None,
        resumption: Resumption | None,
        context: Context,
        group: Group,
    ) -> None:
        self._journal, self._pause, self._group = journal, context.pause, group
        self._config, settings = config, config.train
        self._device = device = _device_for(config, context.device or settings.device, group)
        registry.use_plugins(())  # Before seeding, in case importing one draws random numbers.
        _seed(settings.seed)
        torch.backends.cudnn.deterministic = True
        data = load_dataset(config, context.uploads)
        # A run that began on a machine without the kernel goes on without it.
        slow = resumption is not None and resumption.progress.engine == "batched"
        built = config.with_keys("solver", engine="batched") if slow else config
        with _parameters_within(context.limits):
            self._model = model = _start_model(built, data).to(device)
        self._objective = Objective(model, config, data.signature, group)
        spared = [model.starts] if isinstance(model, Trajectory) else []
        self._optimizer = Optimizer(model.parameters(), config.optimizer, spared)
        self._checkpoints = Checkpoints(model, self._optimizer, config, data, journal)
        if resumption is not None:
            self._checkpoints.restore(resumption)
        self._progress, self._may_draw = self._checkpoints.progress, _runs_users_code(config)
        self._training, self._test = data.train.to(device), data.test.to(device)
        self._validation = None if data.validation is None else data.validation.to(device)
        self._test_name = "train" if data.tests_on_train else "test"
        if settings.compile and isinstance(model, Network):
            rows = math.ceil(settings.batch_size / group.size)
            compile_encoder(model, self._training.inputs[:rows])

        self._batch_size = min(settings.batch_size * settings.accumulate, len(data.train))
        batches = len(data.train) / self._batch_size
        self._per_epoch = math.floor(batches) if settings.drop_last else math.ceil(batches)
        total = self._per_epoch * settings.epochs
        self._total = min(total, settings.max_steps or total)
        if context.limits and (refusal := context.limits.of_steps(self._total)):
            raise TrainingError(refusal)
        self._step = self._progress.step  # the one in hand, which an error names
        self._introduction = {
            "data": data.describe(),
            "device": str(device),
            "kind": config.model.kind,
            "parameters": sum(map(torch.numel, model.parameters())) - sum(map(torch.numel, spared)),
            "threads": torch.get_num_threads(),
            "total_steps": self._total,
        }

    @contextmanager
    def connected(self, meeting: Path) -> Iterator[None]:
        """To the rest of its group, all of which begin with the leader's weights."""
        with self._group.connected(meeting, self._device):
            self._group.copy_leaders(self._model.state_dict().values())
            yield

    def records(self) -> Iterator[Record]:
        """One for every step and every evaluation. After the last, the model is saved."""
        try:
            yield from self._epochs()
        except (LostProcess, _OtherEngine):
            raise
        except (SolveError, TrainingError) as error:
            advice = ["If earlier steps went well, lower optimizer.lr or set optimizer.clip_norm."]
            if isinstance(error, SolveError):
                advice.append("To leave such rows out and count them, set train.skip_failed.")
            sentences = [error.summary, *advice, self._checkpoints.describe_last()]
            text = f"Training failed at step {self._step}. {' '.join(sentences)}"
            raise TrainingError(text.strip()) from error
        self._checkpoints.finish()

    def _epochs(self) -> Iterator[Record]:
        settings, training, progress = self._config.train, self._training, self._progress
        shuffle = torch.Generator().manual_seed(settings.seed)
        for epoch in range(1, math.ceil(self._total / self._per_epoch) + 1):
            order = torch.randperm(len(training), generator=shuffle)
            before = (epoch - 1) * self._per_epoch
            end = min(before + self._per_epoch, self._total)
            if progress.step >= end:  # It has resumed from a later point.
                continue
            if self._checkpoints.out_of_patience:
                return
            batches = order.to(training.inputs.device).split(self._batch_size)
            for rows in batches[progress.step - before : end - before]:
                yield self._take_step(training.take(rows), epoch)
            if epoch % settings.eval_every == 0 or end == self._total:
                yield self._evaluate(epoch)

    def _take_step(self, batch: Split, epoch: int) -> Record:
        start, config, total = time.perf_counter(), self._config, self._total
        self._step = step = self._progress.step + 1
        if self._may_draw:
            _seed(config.train.seed, step, self._group.rank)
        lr = config.optimizer.lr * factor_at(config.optimizer.schedule, step, total)
        weight = config.loss.ponder_weight * factor_at(config.loss.ponder_schedule, step, total)
        record: Record = {"type": "step", "step": step, "epoch": epoch}
        record |= self._objective.differentiate(batch, step, weight) | {"lr": lr}
        self._hold_to_engine(record["engine"])
        # Only now are the weights from the step before known to be good.
        if (pausing := self._pause.is_set()) or self._checkpoints.is_due():
            self._checkpoints.save_last()
        if pausing:
            raise Paused
        self._optimizer.step(lr)
        self._progress.step = step
        if config.model.kind == "halting":
            record |= {"ponder_weight": weight, **self._warn_of_t_max(record["halted_fraction"])}
        record["samples_per_second"] = len(batch) / (time.perf_counter() - start)
        if step == 1:
            record["run"] = self._introduction
        self._log(record)
        return record

    def _log(self, record: Record) -> None:
        if self._journal is not None:
            self._journal.add(record)

    def _hold_to_engine(self, engine: str | None) -> None:
        """On the CPU, where a resumed run is promised the same weights."""
        if self._device.type != "cpu" or engine is None or self._config.solver.engine != "auto":
            return
        if (self._progress.engine, engine) == ("fused", "batched"):
            raise _OtherEngine(
                "The run began on the fused engine, whose kernel this installation lacks. "
                "Reinstall haltode with a C++ compiler, and resume."
            )
        self._progress.engine = engine

    def _warn_of_t_max(self, halted: float) -> Record:
        """Once, and again only if nearly all the samples have halted in between."""
        progress, t_max = self._progress, self._config.model.t_max
        if progress.warned_of_t_max or halted >= 0.5:
            progress.warned_of_t_max &= halted < 0.9
            return {}
        progress.warned_of_t_max = True
        return {
            "warning": f"{1 - halted:.0%} of the samples ran to t_max = {t_max:g} without halting, "
            "so the ponder term has no gradient for them. Raise model.t_max or model.h_min."
        }

    def _evaluate(self, epoch: int) -> Record:
        record: Record = {"type": "eval", "step": self._step, "epoch": epoch}
        record |= self._objective.evaluate(self._test) | {"split": self._test_name}
        if learned := _few_parameters(self._model, self._config):
            record["field_parameters"] = learned
        if self._validation is not None:
            record["validation"] = validation = self._objective.evaluate(self._validation)
            record["best"] = self._checkpoints.judge(validation)
            if self._checkpoints.out_of_patience and self._step < self._total:
                record["stopped_early"] = True
        self._log(record)
        self._checkpoints.save_last()
        return record


def _device_for(config: Config, name: str, group: Group) -> torch.device:
    device = choose_device("train.device", name, prefer_cuda=config.solver.engine != "fused")
    if group.size == 1 or device.type == "cpu":
        return device
    first = device.index or 0
    if first + group.size <= (count := torch.cuda.device_count()):
        return torch.device("cuda", first + group.rank)
    if name == "auto":
        return torch.device("cpu")
    raise TrainingError(
        f"Each of the {group.size} train.processes takes a GPU, from cuda:{first} on, and this "
        f"machine has {count}. Lower it, or set train.device to cpu."
    )


@contextmanager
def _parameters_within(limits: Limits | None) -> Iterator[None]:
    """Counts them as they are made, and so refuses a huge model before it fills the memory."""
    counts: dict[tuple[int, str], int] = {}

    def count(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        if limits is not None and not torch.nn.parameter.is_lazy(parameter):
            counts[id(module), name] = parameter.numel()
            if refusal := limits.of_parameters(sum(counts.values())):
                raise TrainingError(refusal)

    with register_module_parameter_registration_hook(count):
        yield


def _seed(seed: int, step: int = 0, rank: int = 0) -> None:
    """Every generator that a registered dataset, field or loss might draw from.

    Seeding them for each step lets a run resume without their states.
    """
    if step:
        seed = int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _runs_users_code(config: Config) -> bool:
    """In a step. Nothing that is built in draws from a global generator there."""
    names: dict[registry.Kind, Iterable[str]] = {
        "field": [config.model.field],
        "halting": [config.model.halting],
        "loss": config.loss.weights,
    }
    return any(name not in registry.BUILT_IN[kind] for kind in names for name in names[kind])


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
