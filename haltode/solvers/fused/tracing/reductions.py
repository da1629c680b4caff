"""Sums, extremes, norms and normalisations, along any axes but the batch's."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from haltode.solvers.fused.program.graph import UntraceableError
from haltode.solvers.fused.tracing.rearranging import SELECTING, cat, places_along, stack
from haltode.solvers.fused.tracing.rules import RULES, RuleKind, add_rule, rule
from haltode.solvers.fused.tracing.symbolic import (
    EVERY_ROW,
    GREATEST,
    LEAST,
    SOME_ROW,
    MixesRowsError,
    Symbolic,
)

Axes = int | Sequence[int] | None


def _axes(x: Symbolic, dim: Axes) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(axis % x.ndim for axis in listed) if x.ndim else []


def _reduction(of_last_axis: Callable[[Symbolic], Symbolic]) -> Callable[..., Symbolic]:
    def reduce(x: Symbolic, dim: Axes = None, keepdim: bool = False) -> Symbolic:
        axes = _axes(x, dim)
        out = of_last_axis(x.with_axes_last(axes))
        return out.like(np.expand_dims(out.elements, axes)) if keepdim else out

    return reduce


def _in_pairs(combine: Callable[..., Sequence[Symbolic]], *parts: Symbolic) -> Sequence[Symbolic]:
    """Reduce the last axis of some tensors together, by combining neighbours until one is left."""
    while (size := parts[0].shape[-1]) > 1:
        even = size - size % 2
        pairs = combine(*(x[..., 0:even:2] for x in parts), *(x[..., 1:even:2] for x in parts))
        parts = tuple(cat([pair, x[..., even:]], -1) for pair, x in zip(pairs, parts, strict=True))
    return [x[..., 0] for x in parts]


def fold(operation: str, x: Symbolic) -> Symbolic:
    return _in_pairs(lambda a, b: [a.apply(operation, a, b)], x)[0]


def _mean(x: Symbolic) -> Symbolic:
    if x.has_rows_along_last_axis:
        raise MixesRowsError
    return x.sum_of_last_axis() / x.shape[-1]


def _truth(operation: str, mark: int, x: Symbolic) -> Symbolic:
    reduce, x = partial(fold, operation), x.ne(0)
    return x.across_rows(reduce, mark) if x.has_rows_along_last_axis else reduce(x)


def extreme(operation: str, x: Symbolic) -> Symbolic:
    """As in torch, entries that tie share the gradient equally."""
    if x.has_rows_along_last_axis:
        mark = GREATEST if operation == "maximum" else LEAST
        return x.across_rows(partial(fold, operation), mark)
    return shared_among_ties(fold(operation, x.detach()), x)


def shared_among_ties(value: Symbolic, x: Symbolic) -> Symbolic:
    """`value`, which has no gradient, with the mean of those of the entries that equal it."""
    ties = x.eq(value[..., None])
    change = ties.choose(x.detach() - x, 0).sum_of_last_axis() / ties.sum_of_last_axis()
    return (value.abs() < math.inf).choose(value - change, value)


def first_extreme(operation: str, x: Symbolic, indices: Symbolic) -> Sequence[Symbolic]:
    """The first greatest or least entry along the last axis, and its index."""

    def combine(a: Symbolic, i: Symbolic, b: Symbolic, j: Symbolic) -> list[Symbolic]:
        second = (a < b if operation == "maximum" else b < a) + (b.isnan() > a.isnan())
        return [second.choose(b, a), second.choose(j, i)]

    return _in_pairs(combine, x, indices.expand(x.shape))


def _max_or_min(operation: str, x: Symbolic, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return extreme(operation, x.flatten())
    return first_extreme(operation, x.movedim(dim, -1), places_along(x, dim))


def _place_of_extreme(operation: str, x: Symbolic, dim: int | None, keepdim: bool) -> Symbolic:
    return _max_or_min(operation, x.flatten() if dim is None else x, dim or 0)[1]


def _log_sum_exp(x: Symbolic) -> Symbolic:
    most = fold("maximum", x.detach())
    most = (most.abs() < math.inf).choose(most, 0)
    return (x - most[..., None]).exp().sum_of_last_axis().log() + most


def _square_root(x: Symbolic) -> Symbolic:
    """With a derivative of zero at zero, as torch's norms have."""
    return x.eq(0).choose(0, x.eq(0).choose(1, x).sqrt())


total = _reduction(Symbolic.sum_of_last_axis)
mean = _reduction(_mean)
add_rule("sum", total, RuleKind.SUMMING)
add_rule("mean", mean)
add_rule("prod", _reduction(partial(fold, "mul")))
add_rule("all _is_all_true", _reduction(partial(_truth, "mul", EVERY_ROW)), SELECTING)
add_rule("any _is_any_true", _reduction(partial(_truth, "maximum", SOME_ROW)), SELECTING)
add_rule("logsumexp", _reduction(_log_sum_exp))
for _name, _operation in (("max", "maximum"), ("min", "minimum")):
    add_rule(_name, partial(_max_or_min, _operation), SELECTING)
    add_rule(f"a{_name}", _reduction(partial(extreme, _operation)), SELECTING)
    add_rule(f"arg{_name}", partial(_place_of_extreme, _operation), SELECTING)


@rule("var")
def variance(x: Symbolic, dim: Axes, correction: float | None, keepdim: bool) -> Symbolic:
    count = math.prod(x.shape[axis] for axis in _axes(x, dim))
    deviation = x - mean(x, dim, True)
    freedom = max(count - (1 if correction is None else correction), 0)
    return total(deviation * deviation, dim, keepdim) / freedom


add_rule("std", lambda *args, **kwargs: _square_root(variance(*args, **kwargs)))


@rule("var_mean")
def variance_and_mean(x: Symbolic, dim: Axes, **options: Any) -> tuple[Symbolic, Symbolic]:
    return variance(x, dim, **options), mean(x, dim)


@rule("std_mean")
def deviation_and_mean(x: Symbolic, dim: Axes, **options: Any) -> tuple[Symbolic, Symbolic]:
    return _square_root(variance(x, dim, **options)), mean(x, dim)


add_rule("trace", lambda x: x.like(x.elements.diagonal().copy()).sum_of_last_axis())


@rule("linalg_vector_norm")
def norm(x: Symbolic, p: float = 2, dim: Axes = None, keepdim: bool = False) -> Symbolic:
    if p == 2:
        return _square_root(total(x * x, dim, keepdim))
    if p in (0, 1):
        return total(x.abs() if p else x.ne(0), dim, keepdim)
    if math.isinf(p):
        return RULES["amax" if p > 0 else "amin"].function(x.abs(), dim, keepdim)

    def power(base: Symbolic, exponent: float) -> Symbolic:
        """As in torch, no gradient passes through a zero."""
        at_zero = 0 if exponent > 0 else math.inf
        return base.eq(0).choose(at_zero, base.eq(0).choose(1, base).pow(exponent))

    return power(total(power(x.abs(), p), dim, keepdim), 1 / p)


@rule("_cdist_forward _euclidean_dist")
def distances(a: Symbolic, b: Symbolic, p: float = 2, compute_mode: Any = None) -> Symbolic:
    return norm(a[..., :, None, :] - b[..., None, :, :], p, -1)


@rule("_pdist_forward")
def distances_within(x: Symbolic, p: float) -> Symbolic:
    first, second = np.triu_indices(x.shape[0], 1)
    return norm(x[first] - x[second], p, -1)


def _shifted(x: Symbolic, dim: int) -> Symbolic:
    return x - _reduction(partial(fold, "maximum"))(x.detach(), dim, True)


@rule("_softmax")
def softmax(x: Symbolic, dim: int, half_to_float: bool = False) -> Symbolic:
    exponentials = _shifted(x, dim).exp()
    return exponentials * (1 / total(exponentials, dim, True))


@rule("_safe_softmax")
def safe_softmax(x: Symbolic, dim: int, dtype: None = None) -> Symbolic:
    """That of attention, which is zero where every score is masked."""
    any_left = total(x.ne(-math.inf), dim, True)
    return any_left.choose(softmax(any_left.choose(x, 0), dim), 0)


@rule("_log_softmax")
def log_softmax(x: Symbolic, dim: int, half_to_float: bool) -> Symbolic:
    shifted = _shifted(x, dim)
    return shifted - total(shifted.exp(), dim, True).log()


add_rule("glu", lambda x, dim: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid())


def _cumulative(operation: str, start: int, x: Symbolic, dim: int) -> Symbolic:
    _, *results = accumulate(x.unbind(dim), partial(x.apply, operation), initial=x.lift(start))
    return stack(results, dim)


add_rule("cumsum", partial(_cumulative, "add", 0), RuleKind.SUMMING)
add_rule("cumprod", partial(_cumulative, "mul", 1))
add_rule(
    "logcumsumexp", lambda x, dim: stack([*accumulate(x.unbind(dim), x.methods["logaddexp"])], dim)
)


def _affine(x: Symbolic, weight: Any, bias: Any, trailing: int = 0) -> Symbolic:
    """`trailing` axes of `x` come after those of the weight and the bias."""
    index = (..., *[None] * trailing)
    x = x if weight is None else x * weight[index]
    return x if bias is None else x + bias[index]


def _standardised(x: Symbolic, axes: Axes, eps: float) -> tuple[Symbolic, Symbolic, Symbolic]:
    """With the mean and the scale, which torch's backward operators take."""
    centre = mean(x, axes, True)
    deviation = x - centre
    scale = (mean(deviation * deviation, axes, True) + eps).rsqrt()
    return deviation * scale, centre, scale


@rule("native_layer_norm")
def layer_norm(x: Symbolic, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    standardised, *statistics = _standardised(x, range(-len(shape), 0), eps)
    return _affine(standardised, weight, bias), *statistics


@rule("native_group_norm")
def group_norm(x: Symbolic, weight: Any, bias: Any, *options: Any) -> Any:
    *_, count, eps = options
    groups, *statistics = _standardised(x.reshape(x.shape[0], count, -1), -1, eps)
    return _affine(groups.reshape(x.shape), weight, bias, x.ndim - 2), *statistics


@rule("native_batch_norm")
def batch_norm(x: Symbolic, weight: Any, bias: Any, *options: Any) -> Any:
    """Instance norm comes as this too, with a channel for each of every sample."""
    running_mean, running_var, training, _, eps = options
    if training and running_mean is not None:
        raise UntraceableError("updates the running statistics of batch norm or instance norm")
    if training:
        standardised, *statistics = _standardised(x, [0, *range(2, x.ndim)], eps)
        return _affine(standardised, weight, bias, x.ndim - 2), *statistics
    centred = _affine(x, None, -running_mean, x.ndim - 2)
    standardised = _affine(centred, (running_var + eps).rsqrt(), None, x.ndim - 2)
    return _affine(standardised, weight, bias, x.ndim - 2)
