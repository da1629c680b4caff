"""Setting up a run: its device, its seeds, and its model, which may be compiled."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from haltode import registry
from haltode.errors import TrainingError
from haltode.models.network import Network
from haltode.models.trajectory import Trajectory
from haltode.solvers.fused.gpu import nvrtc
from haltode.training.building import Model, build
from haltode.training.config.limits import Limits
from haltode.training.config.schema import Config
from haltode.training.data.images import pixel_statistics
from haltode.training.data.signature import Signature
from haltode.training.data.splits import Dataset
from haltode.training.devices import checked, named_device, why_unusable
from haltode.training.run.group import ProcessGroup


def device_for(config: Config, name: str, group: ProcessGroup) -> torch.device:
    own = named_device("train.device", name)
    if own.type == "cpu":
        return own
    others: list[torch.device] = []
    if group.size > 1:
        first, count = own.index or 0, torch.cuda.device_count()
        if first + group.size > count:
            if name == "auto":
                return torch.device("cpu")
            raise TrainingError(
                f"Each of the {group.size} train.processes takes a GPU, from cuda:{first} on, and "
                f"this machine has {count}. Lower it, or set train.device to cpu."
            )
        cards = [torch.device("cuda", first + rank) for rank in range(group.size)]
        own, kind_of = cards[group.rank], torch.cuda.get_device_capability
        # All ranks must decide alike. Trying a card takes some of its memory for good, so a rank's
        # own card stands for those of its kind.
        others = [card for card in cards if kind_of(card) != kind_of(own)]
    checks = [why_unusable]
    if name == "auto" and config.solver.engine == "fused":
        checks.append(nvrtc.why_not)
    obstacles = (check(card) for card in (own, *others) for check in checks)
    return checked("train.device", name, own, next(filter(None, obstacles), None))


@contextmanager
def parameters_within(limits: Limits | None) -> Iterator[None]:
    """Count parameters as they are made, to refuse a huge model before it fills the memory."""
    counts: dict[tuple[int, str], int] = {}

    def count(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        if limits is not None and not torch.nn.parameter.is_lazy(parameter):
            counts[id(module), name] = parameter.numel()
            if refusal := limits.of_parameters(sum(counts.values())):
                raise TrainingError(refusal)

    with register_module_parameter_registration_hook(count):
        yield


def seed_everything(seed: int, step: int = 0, rank: int = 0) -> None:
    """Seed every global generator that a registered dataset, field or loss might draw from.

    Seeding them for each step lets a run resume without their states.
    """
    if step:
        seed = int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def runs_users_code(config: Config) -> bool:
    """Whether a step calls a plugin. Only then can it draw from a global generator."""
    names: dict[registry.PluginKind, Iterable[str]] = {
        "field": [config.model.field],
        "halting": [config.model.halting],
        "stem": [config.model.stem],
        "model": [config.model.kind],
        "loss": config.loss.weights,
        "metric": config.train.metrics,
    }
    return any(name not in registry.BUILT_IN[kind] for kind in names for name in names[kind])


def check_objectives(objectives: Iterable[str], signature: Signature) -> None:
    """Fail a search's trial at once if its evaluations will lack what the search compares."""
    lacking = ("rmse", "mae") if signature.target_scale is None else ("accuracy",)
    if wrong := [name for name in objectives if name in lacking]:
        other = "accuracy" if signature.target_scale is None else "rmse"
        raise TrainingError(
            f"A {signature.task} has no {wrong[0]}. Search again with the objective {other}."
        )


def start_model(config: Config, data: Dataset) -> Model:
    if config.train.monitor == "accuracy" and data.signature.target_scale is not None:
        raise TrainingError(f"A {data.signature.task} has no accuracy. Set train.monitor to loss.")
    model = build(config, data.signature)
    with torch.no_grad():
        if isinstance(model, Trajectory):
            assert data.starts is not None
            guess = data.starts.flatten(1)[:, : model.starts.shape[1]]
            model.starts[:, : guess.shape[1]] = guess
        elif isinstance(model, Network) and data.signature.images and config.data.normalize:
            for buffer, values in zip(
                (model.mean, model.std), pixel_statistics(data.train.inputs), strict=True
            ):
                buffer.copy_(values.view_as(buffer))
    return model


def compile_encoder(model: Network, batch: Tensor) -> None:
    """Compile standardisation and the stem, for training batches of this shape only.

    The head and the loss are so small that calling a compiled graph would cost more than they do.
    """
    eager, shape = model.encode, batch.shape
    try:
        compiled = torch.compile(eager, fullgraph=True, dynamic=False)
        # Each pass is compiled at first use, so run both now and fail before training starts.
        if (state := compiled(batch)).requires_grad:
            state.backward(torch.zeros_like(state))
            model.zero_grad()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        raise TrainingError(
            f"train.compile is on, but torch.compile failed: {reason}. It needs a C++ compiler "
            "such as g++, and Triton on CUDA. Install them, or set train.compile to false."
        ) from error

    def encode(inputs: Tensor) -> Tensor:
        return compiled(inputs) if inputs.shape == shape and model.training else eager(inputs)

    model.encode = encode  # type: ignore[method-assign]
