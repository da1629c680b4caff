"""Lifting a function of plain tensors through the transforms of `torch.func`.

A solve branches on its data and hands memory to a kernel, so no transform can run it as it is.
Instead each transform becomes another function of plain tensors, which calls it again under plain
autograd. That one is lifted in the same way, so the transforms nest.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from haltode import _torch
from haltode.core.functions import FIELD_CHANGED

# Up to this many rows, `vmap` makes one batch of all that it maps over.
_MOST_FOLDED_ROWS = 2**16


class PlainFunction:
    """From tensors to tensors, of which those with floating-point numbers are differentiable."""

    # If each row of its results depends on the same row alone: which inputs have rows.
    has_rows: Sequence[bool] | None = None

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError


class Lifted(torch.autograd.Function):
    """(function, *tensors) → function(*tensors)."""

    @staticmethod
    def forward(function: PlainFunction, *tensors: Tensor) -> tuple[Tensor, ...]:
        # A transform hides inference mode, beneath which plain autograd would give silent zeros.
        with torch.inference_mode(False), torch.no_grad(), _torch.set_forward_mode_enabled(False):
            plain = [x.clone() if x.is_inference() else x.detach() for x in tensors]
            return tuple(function(*plain))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.function, *tensors = inputs
        ctx.save_for_backward(*tensors, *output)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.differentiable = [x.is_floating_point() for x in output]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        needed, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        places = [i for i, g in enumerate(upstream) if g is not None]
        outputs = [saved[len(needed) + i].detach() for i in places]
        given = *saved[: len(needed)], *outputs, *(upstream[i] for i in places)
        gradients = iter(Lifted.apply(_Pullback(ctx.function, needed, places), *given))
        return None, *(next(gradients) if need else None for need in needed)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        places = [i for i, x in enumerate(tangents) if x is not None]
        given = *ctx.saved_tensors, *(tangents[i] for i in places)
        results = iter(Lifted.apply(_Pushforward(ctx.function, places), *given))
        return tuple(next(results) if wanted else None for wanted in ctx.differentiable)

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: PlainFunction, *tensors: Tensor) -> Any:
        count, axes, has_rows = info.batch_size, in_dims[1:], function.has_rows
        if has_rows and all(
            rows or axis is None for rows, axis in zip(has_rows, axes, strict=True)
        ):
            stacked = {
                i: x.expand(count, *x.shape) if axes[i] is None else x.movedim(axes[i], 0)
                for i, x in enumerate(tensors)
                if has_rows[i]
            }
            if count * (batch := stacked[0].shape[1]) <= _MOST_FOLDED_ROWS:
                folded = [
                    stacked[i].flatten(0, 1) if i in stacked else x for i, x in enumerate(tensors)
                ]
                results = Lifted.apply(function, *folded)
                return tuple(x.unflatten(0, (count, batch)) for x in results), (0,) * len(results)
        return map_by_loop(Lifted.apply, count, in_dims, (function, *tensors))


def map_by_loop(apply: Callable[..., Any], count: int, axes: Any, inputs: Sequence[Any]) -> Any:
    """A Function's rule for `vmap`: its results and their mapped axes."""

    def call(i: int) -> Any:
        pairs = zip(inputs, axes, strict=True)
        return apply(*(x if axis is None else x.select(axis, i) for x, axis in pairs))

    results = [call(i) for i in range(count)]
    # A solve pads its record of resets to the longest that it has seen, which is now the longest.
    if len({tuple(x.shape for x in each if x is not None) for each in results}) > 1:
        results = [call(i) for i in range(count)]
    stacked = [
        None if parts[0] is None else torch.stack(parts) for parts in zip(*results, strict=True)
    ]
    return tuple(stacked), tuple(None if x is None else 0 for x in stacked)


class _Pullback(PlainFunction):
    """(*inputs, *some outputs, *their cotangents) → the gradients of the needed inputs."""

    def __init__(self, function: PlainFunction, needed: Sequence[bool], places: list[int]) -> None:
        self.function, self.needed, self.places = function, needed, places
        self._latest: tuple[object, list[Tensor], list[Tensor]] | None = None

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        inputs, others = tensors[: len(self.needed)], tensors[len(self.needed) :]
        recorded, cotangents = others[: len(self.places)], others[len(self.places) :]
        # The rows of a Jacobian share their inputs, and so one forward pass.
        key = [(x.data_ptr(), x.stride()) for x in inputs]
        if self._latest is None or self._latest[0] != key or any(map(_torch.is_tracked, tensors)):
            self._latest = key, *self._run(inputs, recorded)
        _, inputs_now, outputs = self._latest
        wanted = [x for x, need in zip(inputs_now, self.needed, strict=True) if need]
        nested = any(x.requires_grad for x in tensors)
        found = _torch.vjp(outputs, wanted, cotangents, create_graph=nested)
        if any(map(_torch.is_tracked, tensors)):
            self._latest = None
        return [torch.zeros_like(x) if g is None else g for x, g in zip(wanted, found, strict=True)]

    @torch.enable_grad()
    def _run(
        self, inputs: Sequence[Tensor], recorded: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        own = [_variable(x) if need else x for x, need in zip(inputs, self.needed, strict=True)]
        results = self.function(*own)
        outputs = [results[i] for i in self.places]
        for now, then in zip(outputs, recorded, strict=True):
            now, then = (x.detach().nan_to_num(0.0, 0.0, 0.0) for x in (now, then))
            if now.shape != then.shape or (now - then).norm() > 1e-3 * then.norm() + 1e-6:
                raise RuntimeError(FIELD_CHANGED)
        return own, outputs


def _variable(x: Tensor) -> Tensor:
    """The same values and memory, as a tensor of its own to differentiate in."""
    if x.requires_grad:
        return x.view_as(x)
    tangent, leaf = _torch.tangent_of(x), x.detach().requires_grad_()
    return leaf if tangent is None else forward_ad.make_dual(leaf, tangent)


class _Pushforward(PlainFunction):
    """(*inputs, *the tangents of some) → the tangents of the differentiable outputs."""

    def __init__(self, function: PlainFunction, places: list[int]) -> None:
        self.function, self.places = function, places
        if rows := function.has_rows:
            self.has_rows = [*rows, *(rows[i] for i in places)]

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        if any(_torch.tangent_of(x) is not None for x in tensors):
            raise RuntimeError(
                "Forward mode cannot be applied twice to a solve. For second derivatives, use "
                "`torch.func.hessian` or `jacrev`, with adjoint='backprop'."
            )
        inputs, tangents = list(tensors[: -len(self.places)]), tensors[-len(self.places) :]
        level = nullcontext() if _torch.dual_level() >= 0 else forward_ad.dual_level()
        with level, _torch.set_forward_mode_enabled(True):
            for i, tangent in zip(self.places, tangents, strict=True):
                # An expanded tensor cannot hold a tangent whose entries differ.
                inputs[i] = forward_ad.make_dual(inputs[i].clone(), tangent.clone())
            outputs = [x for x in self.function(*inputs) if x.is_floating_point()]
            found = map(_torch.tangent_of, outputs)
            return [
                torch.zeros_like(x) if d is None else d for x, d in zip(outputs, found, strict=True)
            ]
