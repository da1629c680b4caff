"""Holding layers that change at every call fixed for one solve, so that there is one ODE.

Each dropout or RReLU gets one mask for each sample, which travels with `args`. Spectral norm takes
one step of its power iteration, and then keeps those singular vectors.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from haltode.core.functions import ALPHA_DROPOUTS, dropout_rate, is_power_iteration, random_slopes
from haltode.core.problem import Problem
from haltode.errors import UnsuitableLayerError

_ROWS = 11  # The first call has so many, which few other axes do, unless the user gave just one.


def with_fixed_layers(problem: Problem) -> Problem:
    if not len(problem.y0):  # That engine then calls nothing.
        return replace(problem, settings=replace(problem.settings, engine="batched"))
    wrappers: list[_FixedLayers] = []
    rows = 1 if problem.system.batch == 1 else _ROWS

    def wrap(function: Callable[..., Any]) -> _FixedLayers:
        wrappers.append(_FixedLayers(function, rows))
        return wrappers[-1]

    system = problem.system.wrapped_in(wrap)
    few, t, y = replace(problem, system=system).on_rows(rows)
    few.call_each(t, y)
    masks: list[Tensor] = []
    for wrapper in wrappers:
        wrapper.first_mask = len(masks)
        masks += [mask for draw in wrapper.draws for mask in draw(len(problem.y0))]
    for wrapper in wrappers:
        wrapper.gets_masks = bool(masks)
    args = system.args._replace(
        signals=[*system.args.signals, *[None] * len(masks)], masks=len(masks)
    )
    return replace(problem, system=replace(system, data=(*system.data, *masks), args=args))


def _draw(dropout: Any, rate: float, like: Tensor, batch: int) -> list[Tensor]:
    """What the dropout multiplies its input by, and what an alpha dropout then adds."""
    ones = torch.ones(batch, *like.shape[1:], dtype=like.dtype, device=like.device)
    if dropout not in ALPHA_DROPOUTS:
        return [dropout(ones, rate, True)]
    with torch.random.fork_rng([like.device] if like.is_cuda else []):
        offset = dropout(0 * ones, rate, True)
    return [dropout(ones, rate, True) - offset, offset]


def _draw_slopes(bounds: tuple[float, float], like: Tensor, batch: int) -> list[Tensor]:
    return [like.new_empty(batch, *like.shape[1:]).uniform_(*bounds)]


class _FixedLayers:
    """Until `first_mask` is set, a call only notes the `draws` and the singular vectors."""

    def __init__(self, function: Callable[..., Any], first_rows: int) -> None:
        self.__wrapped__, self._first_rows = function, first_rows
        self.draws: list[Callable[[int], list[Tensor]]] = []
        self.vectors: list[Tensor] = []
        self.first_mask: int | None = None
        self.gets_masks = False

    def __call__(self, *args: Any) -> Any:
        mode: TorchFunctionMode
        if self.first_mask is None:
            mode = _FirstCall(self._first_rows)
            self.draws, self.vectors = mode.draws, mode.vectors
        elif self.gets_masks:
            mode, args = _LaterCall(args[-1][self.first_mask :], self.vectors), args[:-1]
        else:
            mode = _LaterCall([], self.vectors)
        with mode:
            return self.__wrapped__(*args)


class _FirstCall(TorchFunctionMode):
    def __init__(self, rows: int) -> None:
        self._rows = rows
        self.draws: list[Callable[[int], list[Tensor]]] = []
        self.vectors: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_power_iteration(func, kwargs):
            self.vectors.append(F.normalize(*args, **kwargs | {"out": None}))
            return kwargs["out"].copy_(self.vectors[-1])
        rate, slopes = dropout_rate(func, args, kwargs), random_slopes(func, args, kwargs)
        if not (rate or slopes):
            return func(*args, **kwargs)
        x = args[0] if args else kwargs["input"]
        if x.shape[:1] != (self._rows,):
            raise UnsuitableLayerError(
                "Dropout in a solve keeps one mask for each sample, so the first axis of its input "
                f"must be the batch. For a batch of {self._rows} its shape is {tuple(x.shape)}. "
                "Reshape that, or put the layer in eval mode."
            )
        like = x.detach()
        self.draws.append(
            partial(_draw_slopes, slopes, like) if slopes else partial(_draw, func, rate, like)
        )
        return x


class _LaterCall(TorchFunctionMode):
    def __init__(self, masks: list[Tensor], vectors: list[Tensor]) -> None:
        self._masks, self._vectors = iter(masks), iter(vectors)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_power_iteration(func, kwargs):
            return next(self._vectors).clone()
        slopes = random_slopes(func, args, kwargs)
        if not (slopes or dropout_rate(func, args, kwargs)):
            return func(*args, **kwargs)
        x, mask = args[0] if args else kwargs["input"], next(self._masks, None)
        if mask is None or mask.shape != x.shape:
            raise UnsuitableLayerError(
                "Dropout in a solve keeps one mask for each sample, so every call of a function "
                "must apply the same dropout layers in the same order."
            )
        if slopes:
            mask = torch.where(x > 0, 1, mask)
        out = x * mask + next(self._masks) if func in ALPHA_DROPOUTS else x * mask
        return x.copy_(out) if kwargs.get("inplace") or func.__name__.endswith("_") else out
