"""The task loss: torch's own or the user's, alone or in a weighted sum."""

import reprlib
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltode import registry
from haltode.errors import PluginError, TrainingError
from haltode.models.network import Mixture
from haltode.training.config.sections import LossConfig
from haltode.training.data.signature import Signature

# The losses that suit each task. The first is the default.
_SUITED = {
    "classification": ("cross_entropy", "kl_divergence", "binary_cross_entropy", "mse", "huber"),
    "distribution": ("kl_divergence", "cross_entropy", "mse", "huber"),
    "multilabel": ("binary_cross_entropy", "mse", "huber"),
    "regression": ("mse", "huber"),
    "trajectory": ("mse", "huber"),
}
_OF_ONE_SCORE = {"mse", "huber", "binary_cross_entropy"}
_EXPECTED = (
    "Expected a scalar tensor that is computed from the outputs, such as `errors.mean()`, or "
    "`(scalar, stats)` with `stats` a dict from names to numbers."
)

LossStats = dict[str, Tensor]


def loss_weights(config: LossConfig, signature: Signature) -> dict[str, float]:
    return {_SUITED[signature.task][0]: 1.0} if config.task == "auto" else config.weights


def output_width(config: LossConfig, signature: Signature) -> int:
    """The width of the model's head. Two classes share one score if every loss can use its sign."""
    if signature.classes == 2 and _OF_ONE_SCORE.issuperset(config.weights):
        return 1
    return signature.classes or len(signature.targets)


def gives_logits(config: LossConfig, signature: Signature) -> bool:
    """Whether the scores are trained as logits. A registered loss is assumed to treat them so."""
    return not {"mse", "huber"}.issuperset(loss_weights(config, signature))


def threshold_of(config: LossConfig, signature: Signature) -> float:
    """The score above which a label of a multilabel task is predicted."""
    return 0 if gives_logits(config, signature) else 0.5


def classes_of(scores: Tensor) -> Tensor:
    """The predicted class of each row: by the sign of a single score, or else the largest."""
    return (scores[..., 0] > 0).long() if scores.shape[-1] == 1 else scores.argmax(-1)


def answers_of(scores: Tensor, signature: Signature, threshold: float) -> Tensor:
    """The predicted classes, or whether each label of a multilabel task is predicted."""
    return scores > threshold if signature.task == "multilabel" else classes_of(scores)


def true_answers(targets: Tensor, signature: Signature) -> Tensor:
    return targets > 0.5 if signature.task == "multilabel" else true_classes(targets)


def true_classes(targets: Tensor) -> Tensor:
    """Each row's class: its label, or the likeliest of its distribution."""
    return targets.argmax(-1) if targets.is_floating_point() else targets


def scores_of(right: Tensor) -> dict[str, Tensor]:
    """Each row's `accuracy`, and if it has several answers, whether they are an `exact_match`."""
    if right.ndim == 1:
        return {"accuracy": right}
    return {"accuracy": right.flatten(1).float().mean(1), "exact_match": right.flatten(1).all(1)}


class LossValue(NamedTuple):
    total: Tensor
    terms: dict[str, Tensor]  # the unweighted parts, if the loss is a sum
    stats: LossStats


class TaskLoss:
    def __init__(self, config: LossConfig, signature: Signature, device: torch.device) -> None:
        self._config, self.weights = config, loss_weights(config, signature)
        self._own: dict[str, Callable[..., tuple[Tensor, LossStats]]] = {}
        suited, unused = _SUITED[signature.task], set(config.options)
        for name in self.weights:
            if name not in registry.BUILT_IN["loss"]:
                self._own[name] = own = _Registered(name, config.options, device)
                unused -= own.options.keys()
            elif name not in suited:
                raise TrainingError(
                    f"loss.task has {name}, which does not suit a {signature.task}. Choose from "
                    f"{', '.join(suited)}, or change data.task."
                )
        if unused:
            raise PluginError(f"loss.options has {sorted(unused)}, which no loss here takes.")
        if config.label_smoothing and signature.target_scale is not None:
            raise TrainingError(f"A {signature.task} has no labels. Remove loss.label_smoothing.")
        self._independent = signature.task == "multilabel"

    def __call__(
        self, outputs: Tensor, targets: Tensor, halt_time: Tensor, mixture: Mixture | None = None
    ) -> LossValue:
        """Axes between the rows and the last, of times or of places, count as more rows."""
        terms, stats, of_samples = {}, LossStats(), targets
        if outputs.ndim > 2:
            halt_time = halt_time.repeat_interleave(outputs.shape[1:-1].numel())
            outputs, targets = _as_rows(outputs, targets)
        for name in self.weights:
            if name in self._own:
                terms[name], more = self._own[name](outputs, targets, halt_time)
                prefix = f"{name}." if len(self._own) > 1 else ""
                stats |= {prefix + key: value for key, value in more.items()}
            elif mixture is not None:
                terms[name] = self._expected(name, mixture, of_samples)
            else:
                terms[name] = self._built_in(name, outputs, targets)
        first, *rest = (x if (w := self.weights[n]) == 1 else w * x for n, x in terms.items())
        return LossValue(sum(rest, first), terms if rest else {}, stats)

    def _expected(self, name: str, mixture: Mixture, targets: Tensor) -> Tensor:
        outputs, weights = mixture
        entries = self._built_in(name, *_as_rows(outputs, repeated(targets, outputs)), "none")
        entries = entries.sum(1) if name == "kl_divergence" else entries
        each = entries.view(*weights.shape, -1).mean(2)
        return (weights * each).sum(1).mean()

    def _built_in(
        self, name: str, outputs: Tensor, targets: Tensor, reduction: str = "mean"
    ) -> Tensor:
        smoothing, width = self._config.label_smoothing, outputs.shape[-1]
        if name == "cross_entropy":
            return F.cross_entropy(outputs, targets, label_smoothing=smoothing, reduction=reduction)
        signs = width == 1 and not targets.is_floating_point() and name in ("mse", "huber")
        if not targets.is_floating_point():
            targets = (targets[:, None] if width == 1 else F.one_hot(targets, width)).to(outputs)
        if smoothing:
            targets = (1 - smoothing) * targets + smoothing / (
                2 if width == 1 or self._independent else width
            )
        targets = 2 * targets - 1 if signs else targets
        match name:
            case "mse":
                return F.mse_loss(outputs, targets, reduction=reduction)
            case "huber":
                return F.huber_loss(outputs, targets, reduction, delta=self._config.huber_delta)
            case "binary_cross_entropy":
                return F.binary_cross_entropy_with_logits(outputs, targets, reduction=reduction)
            case _:  # Only "batchmean" is the divergence: "mean" also divides by the classes.
                reduction = "batchmean" if reduction == "mean" else reduction
                return F.kl_div(outputs.log_softmax(1), targets, reduction=reduction)


def repeated(targets: Tensor, outputs: Tensor) -> Tensor:
    """The targets for outputs whose second axis has several tries at them."""
    return targets[:, None].expand(*outputs.shape[:2], *targets.shape[1:])


def _as_rows(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return outputs.flatten(0, -2), targets.flatten(0, outputs.ndim - 2)


class _Registered:
    """Calls a user's loss with the options that it accepts, and checks what it returns."""

    def __init__(self, name: str, options: Mapping[str, Any], device: torch.device) -> None:
        self._name, function = name, registry.find("loss", name)
        named = registry.signature(function).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in named.values())
        self.options = {key: x for key, x in options.items() if takes_all or key in named}
        self._keywords = self.options
        if isinstance(function, type):  # A class takes its options in its constructor.
            function, self._keywords = registry.make(function, "loss.options", self.options), {}
        self._function = function.to(device) if isinstance(function, nn.Module) else function
        wanted = registry.signature(function)
        self._timed = "halt_time" in wanted.parameters
        try:
            wanted.bind(None, None, **self._keywords, **({"halt_time": 0} if self._timed else {}))
        except TypeError as error:
            raise PluginError(
                f"The loss {name!r} cannot be called with (outputs, targets) and loss.options: "
                f"{error}."
            ) from None

    def __call__(
        self, outputs: Tensor, targets: Tensor, halt_time: Tensor
    ) -> tuple[Tensor, LossStats]:
        more = {"halt_time": halt_time} if self._timed else {}
        given = self._function(outputs, targets, **self._keywords, **more)
        loss, stats = given if isinstance(given, tuple) and len(given) == 2 else (given, {})
        if not (
            isinstance(loss, Tensor)
            and loss.numel() == 1
            and loss.is_floating_point()
            and (loss.requires_grad or not outputs.requires_grad)
            and isinstance(stats, Mapping)
            and all(isinstance(key, str) and _is_number(x) for key, x in stats.items())
        ):
            raise PluginError(f"The loss {self._name!r} returned {_show(given)}. {_EXPECTED}")
        return loss.reshape(()), {
            key: x.detach().reshape(()) if isinstance(x, Tensor) else loss.new_full((), float(x))
            for key, x in stats.items()
        }


def _is_number(x: object) -> bool:
    return isinstance(x, Real) or (isinstance(x, Tensor) and x.numel() == 1 and not x.is_complex())


def _show(x: object, alone: bool = True) -> str:
    if isinstance(x, Tensor):
        detached = " with no gradient" if alone and not x.requires_grad else ""
        return f"a {str(x.dtype).removeprefix('torch.')} tensor of shape {tuple(x.shape)}{detached}"
    if isinstance(x, tuple | list) and len(x) <= 4:
        parts = (_show(part, i == 0) for i, part in enumerate(x))
        return f"a {type(x).__name__} of {len(x)}: ({', '.join(parts)})"
    if isinstance(x, Mapping) and len(x) <= 16:
        return "{" + ", ".join(f"{key!r}: {_show(part, False)}" for key, part in x.items()) + "}"
    return "None" if x is None else f"the {type(x).__name__} {reprlib.repr(x)}"
