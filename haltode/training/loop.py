"""The training loop. The command line and the server's workers both run this one."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from haltode.errors import SolveError, TrainingError
from haltode.models.classifier import Classifier
from haltode.training import model_file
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
    optimizer = torch.optim.Adam(model.parameters(), config.optimizer.lr, fused=True)
    shuffle = torch.Generator().manual_seed(config.train.seed)
    training, test = data.train.to(device), data.test.to(device)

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
                metrics = _step(model, optimizer, training.take(rows), config, step)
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


def _finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise TrainingError(f"The loss is {loss}.")
    return loss


def _step(
    model: Classifier, optimizer: torch.optim.Optimizer, batch: Split, config: Config, step: int
) -> Record:
    start = time.perf_counter()
    scores, out = model(batch.inputs, _noise_seed(config, step))
    halt_time = out.time.mean()
    task, ponder = _task_loss(scores, batch.labels, config), config.loss.ponder_weight * halt_time
    loss = task + ponder
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {
        "loss": _finite(loss.item()),
        "task_loss": task.item(),
        "ponder_loss": ponder.item(),
        "halt_time_mean": halt_time.item(),
        "halted_fraction": out.halted.sum().item() / len(batch),
        "solver_steps_mean": out.stats.steps.sum().item() / len(batch),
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
        task += _task_loss(scores, labels, config).item() * len(labels)
        halt_time += out.time.sum().item()
        correct += (_predict(scores) == labels).sum().item()
    return {
        "loss": _finite((task + config.loss.ponder_weight * halt_time) / len(test)),
        "halt_time_mean": halt_time / len(test),
        "accuracy": correct / len(test),
        "samples": len(test),
    }
