"""The training loop. The command line and the server's workers both run this one."""

import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from haltode.errors import SolveError, TrainingError
from haltode.models.classifier import Classifier
from haltode.training import model_file
from haltode.training.adam import Adam
from haltode.training.compiling import compile_encoder
from haltode.training.config import Config
from haltode.training.data.datasets import Split, load_dataset
from haltode.training.records import MODEL_FILE, Record

_LEAST_EVAL_BATCH = 1024


def train(config: Config, out: Path) -> Iterator[Record]:
    """Yield a record for every step and after every epoch, then save the model in `out`."""
    device = _choose_device(config)
    data = load_dataset(config.data, config.train.seed)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.train.seed)
        model = model_file.build(config, data.shape, data.classes)
    model.mean.fill_(data.mean)
    model.std.fill_(data.std)
    model.to(device)
    optimizer = Adam(model.parameters(), config.optimizer.lr)
    shuffle = torch.Generator().manual_seed(config.train.seed)
    training, test = data.train.to(device), data.test.to(device)
    encode: Callable[[Tensor], Tensor] = model.encode
    if config.train.compile:
        first = torch.arange(min(config.train.batch_size, len(training)), device=device)
        encode = compile_encoder(model, training.take(first).inputs)

    per_epoch = math.ceil(len(training) / config.train.batch_size)
    total = per_epoch * config.train.epochs
    total = min(total, config.train.max_steps or total)
    run = {
        "data": data.describe(),
        "device": str(device),
        "parameters": sum(p.numel() for p in model.parameters()),
        "total_steps": total,
    }

    step = 0
    for epoch in range(1, math.ceil(total / per_epoch) + 1):
        order = torch.randperm(len(training), generator=shuffle).to(device)
        try:
            for rows in order.split(config.train.batch_size)[: total - step]:
                step += 1
                metrics = _step(model, encode, optimizer, training.take(rows), config, step)
                record = {"type": "step", "step": step, "epoch": epoch, **metrics}
                yield record | {"run": run} if step == 1 else record
            yield {"type": "eval", "step": step, "epoch": epoch, **_evaluate(model, test, config)}
        except (SolveError, TrainingError) as error:
            raise TrainingError(
                f"Training failed at step {step}. {error.summary} If earlier steps went well, "
                "lower optimizer.lr."
            ) from error
    model_file.save(model, config, data.describe(), out / MODEL_FILE)


def _choose_device(config: Config) -> torch.device:
    name = config.train.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and config.solver.engine != "fused" else "cpu"
    device = torch.device(name)
    if device.type != "cpu":
        count = torch.get_device_module(device.type).device_count()
        if (device.index or 0) >= count:
            raise TrainingError(
                f"train.device is {name}, but torch {torch.__version__} finds {count} such devices "
                "on this machine. Set train.device to auto or cpu."
            )
    return device


def _task_loss(scores: Tensor, labels: Tensor, config: Config) -> Tensor:
    if config.loss.task == "huber":
        return F.huber_loss(scores[:, 0], 2.0 * labels - 1)
    return F.cross_entropy(scores, labels)


def _predict(scores: Tensor) -> Tensor:
    return (scores[:, 0] > 0).long() if scores.shape[1] == 1 else scores.argmax(1)


def _noise_seed(config: Config, index: int) -> int:
    """For a step of training, or from −1 downwards for the batches of every evaluation."""
    return config.train.seed << 64 | index % 2**64


@torch.no_grad()
def _read(*scalars: Tensor) -> list[float]:
    """All in one copy, because on a GPU each copy waits for the device."""
    return torch.stack([x.to(scalars[0]) for x in scalars]).tolist()


def _finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise TrainingError(f"The loss is {loss}.")
    return loss


def _step(
    model: Classifier,
    encode: Callable[[Tensor], Tensor],
    optimizer: Adam,
    batch: Split,
    config: Config,
    step: int,
) -> Record:
    start = time.perf_counter()
    out = model.block(encode(batch.inputs), _noise_seed(config, step))
    halt_time = out.time.mean()
    task = _task_loss(model.head(out.readout), batch.labels, config)
    ponder = config.loss.ponder_weight * halt_time
    loss = task + ponder
    loss.backward()
    optimizer.step()
    total, task_loss, ponder_loss, halt_time_mean, halted, solver_steps = _read(
        loss, task, ponder, halt_time, out.halted.sum(), out.stats.steps.sum()
    )
    return {
        "loss": _finite(total),
        "task_loss": task_loss,
        "ponder_loss": ponder_loss,
        "halt_time_mean": halt_time_mean,
        "halted_fraction": halted / len(batch),
        "solver_steps_mean": solver_steps / len(batch),
        "engine": out.stats.engine,
        "samples_per_second": len(batch) / (time.perf_counter() - start),
    }


@torch.no_grad()
def _evaluate(model: Classifier, test: Split, config: Config) -> Record:
    task = halt_time = correct = 0.0
    size = max(config.train.batch_size, _LEAST_EVAL_BATCH)
    batches = zip(test.inputs.split(size), test.labels.split(size), strict=True)
    for number, (inputs, labels) in enumerate(batches, 1):
        scores, out = model(inputs, _noise_seed(config, -number))
        loss, times, hits = _read(
            _task_loss(scores, labels, config), out.time.sum(), (_predict(scores) == labels).sum()
        )
        task, halt_time, correct = task + loss * len(labels), halt_time + times, correct + hits
    return {
        "loss": _finite((task + config.loss.ponder_weight * halt_time) / len(test)),
        "halt_time_mean": halt_time / len(test),
        "accuracy": correct / len(test),
        "samples": len(test),
    }
