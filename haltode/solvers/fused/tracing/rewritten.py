"""Some of torch's functions and operators in terms of others, where torch's own way will not do.

It may read its arguments' values, write behind autograd's back, or import SymPy, which takes longer
than building most programs.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from haltode.core.nested import tensors_in
from haltode.solvers.fused.program.graph import UntraceableError
from haltode.solvers.fused.tracing.rearranging import aten


def _one_hot(indices: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise UntraceableError("uses `one_hot` without `num_classes`")
    return indices.new_zeros(*indices.shape, num_classes).scatter(-1, indices[..., None], 1)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    def direction(x: Tensor) -> Tensor:
        length = x.norm(dim=dim, keepdim=True)
        return x / (length + (length.clamp(min=eps) - length).detach())

    a, b = map(direction, torch.broadcast_tensors(x1, x2))
    return (a * b).sum(dim)


def _from_data(function: Callable[..., Tensor], data: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.tensor([y[1], -y[0]])` is a stack that has no gradient."""
    if not isinstance(data, list | tuple):
        return function(data, *args, **kwargs)

    def type_of(item: Any) -> torch.dtype:
        if isinstance(item, list | tuple):
            return reduce(torch.promote_types, map(type_of, item))
        return torch.as_tensor(item).dtype

    dtype = kwargs.get("dtype") or (args[0] if args else None) or type_of(data)

    def stacked(item: Any) -> Tensor:
        if isinstance(item, list | tuple):
            return torch.stack(list(map(stacked, item)))
        return torch.as_tensor(item, dtype=dtype).detach().reshape(())

    return stacked(data)


def _new_tensor(like: Tensor, data: Any, dtype: Any = None, **kwargs: Any) -> Tensor:
    return _from_data(like.new_tensor, data, dtype=dtype or like.dtype, **kwargs)


def _new(like: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Its arguments are data if they have tensors in a list, and are otherwise sizes."""
    if args and isinstance(args[0], list | tuple) and tensors_in(args[0]):
        return _new_tensor(like, args[0])
    return like.new(*args, **kwargs)


REWRITTEN: dict[object, Callable[..., Tensor]] = {
    F.one_hot: _one_hot,
    F.cosine_similarity: _cosine_similarity,
    **{make: partial(_from_data, make) for make in (torch.tensor, torch.as_tensor, torch.asarray)},
    Tensor.new_tensor: _new_tensor,
    Tensor.new: _new,
}


def _attention(
    q: Tensor, k: Tensor, v: Tensor, *options: Any, attn_mask: Any = None, **named: Any
) -> Any:
    return aten._scaled_dot_product_attention_math(q, k, v, attn_mask, *options, **named)[:1]


def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    options = {"upper": upper != transpose, "unitriangular": unitriangular}
    x = torch.linalg.solve_triangular(a.mT if transpose else a, b, **options)
    return x, a.expand(*x.shape[:-2], -1, -1)


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    """Only the gradient in `x`, which is the transposed convolution."""
    _, stride, padding, dilation, transposed, _, groups, wanted = options
    if transposed or any(wanted[1:]):
        raise UntraceableError("uses `convolution_backward` in a form that has no rule")
    axes = x.ndim - 2
    stride, padding, dilation = (np.broadcast_to(own, axes) for own in (stride, padding, dilation))
    spans = dilation * (np.array(weight.shape[2:]) - 1) + 1
    unread = (np.array(x.shape[2:]) + 2 * padding - spans) % stride
    sizes = [own.tolist() for own in (stride, padding, dilation)]
    return aten.convolution(gradient, weight, None, *sizes, True, unread.tolist(), groups)


# These come before torch's decompositions.
DECOMPOSITIONS: dict[object, Callable[..., Any]] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten.convolution_backward.default: _convolution_backward,
    aten.triangular_solve.default: _triangular_solve,
    aten._sparse_addmm.default: torch.addmm,  # The recorder has made the matrix dense.
}


def select_by_tensors(x: Tensor, items: list[Any], is_computed: Callable[[Any], bool]) -> Tensor:
    """`x[*items]`, where torch would read the computed integers among them into Python."""

    def axes_taken(item: Any) -> int:
        if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
            return item.ndim
        return 0 if item is None or item is ... or isinstance(item, bool) else 1

    while (place := next((i for i, item in enumerate(items) if is_computed(item)), -1)) >= 0:
        axis = sum(map(axes_taken, items[:place]))
        if any(item is ... for item in items[:place]):
            axis = x.ndim - sum(map(axes_taken, items[place:]))
        x = x[(*[slice(None)] * axis, items.pop(place)[None])].squeeze(axis)
    return x[tuple(items)]
