"""Checking a user's arguments, and building a `Problem` from them."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from haltode._torch import tree_flatten, unwrapped
from haltode.core.functions import StateLayout, UserFunction
from haltode.core.interpolant import Interpolant
from haltode.core.problem import Problem
from haltode.core.system import ArgsLayout, Rows, System
from haltode.frontend.events import as_list, read_events, read_impulses
from haltode.frontend.jumps import find_ties
from haltode.frontend.times import read_saved_times, read_span, read_times
from haltode.options import Settings, check_count, check_number

RowData = tuple[tuple[Tensor, ...], ArgsLayout]  # the tensors in `args`, and how they fit together
# A threshold sees the whole state as it is, with the quadrature variables.
_FLAT = StateLayout(((-1,),))
_NO_ARGS: RowData = (), ArgsLayout()


def build_problem(
    field: Callable[..., Any],
    y0: Tensor,
    layout: StateLayout,
    t0: object,
    t1: object,
    settings: Settings,
    *,
    event: object = None,
    jump_t: object = None,
    t_eval: object = None,
    args: RowData = _NO_ARGS,
    params: Iterable[Tensor] | None = None,
    diffusion: Callable[..., Any] | None = None,
    seed: int | None = None,
    integrand: UserFunction | None = None,
    one_system: bool = False,
    **flags: Any,
) -> Problem:
    """Most arguments are those of `solve`, but `y0` is flat. Call this within `solver_mode`.

    Args:
        args: What `read_args` has made of them, before autocast was turned off.
        integrand: That of any quadrature variables, as in `System`.
        one_system: As in `UserFunction`.
        flags: Further fields of the `Problem`.
    """
    data, args_layout = args
    if seed is not None:
        check_count("seed", seed, least=0)
    elif diffusion is not None:
        seed = int(torch.randint(2**62, (), device="cpu"))
    listed = as_list(event)
    events = read_events(listed, layout if integrand is None else _FLAT)
    span = read_span(t0, t1, y0, events is not None)
    jumps, impulses = read_impulses(listed, layout, y0, span)
    if jump_t is not None:
        jumps.append(read_times("jump_t", jump_t, span))
        flags["ties"] = find_ties(jumps[-1], span, y0.dtype)
    system = System(
        field=UserFunction("field", field, layout, one_system),
        rows=_all_rows(y0.shape[0], y0.device),
        integrand=integrand,
        events=events,
        diffusion=None if diffusion is None else UserFunction("diffusion", diffusion, layout),
        data=tuple(x.clone() if x.is_inference() else x for x in data),
        args=args_layout,
        impulses=impulses,
        saves_states=t_eval is not None,
    )
    return Problem(
        system,
        y0,
        span,
        settings,
        params=read_params(params),
        jump_t=torch.cat(jumps, 1) if len(jumps) > 1 else jumps[0] if jumps else None,
        t_eval=None if t_eval is None else read_saved_times("t_eval", t_eval, span),
        seed=int(seed or 0),
        **flags,
    )


@lru_cache(maxsize=16)
def _all_rows(batch: int, device: torch.device) -> Rows:
    return unwrapped(torch.arange(batch, device=device))


def full_precision(x: Tensor) -> Tensor:
    """What autocast has made half precision goes back to float32."""
    half = x.dtype in (torch.float16, torch.bfloat16)
    return x.float() if half and torch.is_autocast_enabled(x.device.type) else x


def check_states(name: str, y: object) -> Tensor:
    if not isinstance(y, Tensor):
        raise TypeError(f"`{name}` must be a tensor, not {type(y).__name__}.")
    y = full_precision(y)
    if y.is_complex():
        raise TypeError(f"`{name}` must be real. Pass `torch.view_as_real({name})`.")
    if y.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"`{name}` must be float32 or float64, not {y.dtype}. Call `.float()`.")
    if y.ndim == 0 or 0 in y.shape[1:]:
        raise ValueError(
            f"`{name}` has shape {tuple(y.shape)}. It must be (batch, ...), with at least one "
            f"number for each sample; a single sample is `{name}[None]`."
        )
    return y


def read_state(y0: object, name: str = "y0") -> tuple[Tensor, StateLayout]:
    if isinstance(y0, Tensor):
        y = check_states(name, y0)
        layout = _layout_of(tuple(map(int, y.shape[1:])))  # A tracer's sizes cannot be hashed.
        return y if y.ndim == 2 else y.reshape(y.shape[0], layout.size), layout
    leaves, tree = tree_flatten(y0)
    if not leaves:
        raise ValueError(f"`{name}` holds no tensors.")
    parts = [check_states(name, leaf) for leaf in leaves]
    if len({(len(part), part.dtype, part.device) for part in parts}) > 1:
        found = ", ".join(f"{tuple(p.shape)} {p.dtype} on {p.device}" for p in parts)
        raise ValueError(
            f"The tensors in `{name}` must agree in batch size, type and device: {found}."
        )
    layout = StateLayout(tuple(tuple(part.shape[1:]) for part in parts), tree)
    return layout.flatten(name, y0, len(parts[0]), parts[0].dtype), layout


@lru_cache(maxsize=64)
def _layout_of(shape: tuple[int, ...]) -> StateLayout:
    return StateLayout((shape,))


def read_atol(atol: object, layout: StateLayout, like: Tensor) -> float | Tensor:
    """A number, or one entry for each of the flat state's."""
    if isinstance(atol, Tensor):
        parts = [atol] * len(layout.shapes)
    elif layout.tree is not None and isinstance(atol, tuple | list | dict):
        parts = layout.parts("atol", atol)
    else:
        return atol  # type: ignore[return-value]
    flat = []
    for part, shape in zip(parts, layout.shapes, strict=True):
        if not isinstance(part, Tensor):
            check_number("atol", part)
        part = torch.as_tensor(part, dtype=like.dtype, device=like.device).detach()
        try:
            flat.append(part.expand(shape).reshape(-1))
        except RuntimeError:
            raise ValueError(
                f"`atol` has shape {tuple(part.shape)}, which does not broadcast to one sample's "
                f"state, {shape}."
            ) from None
    if (each := unwrapped(torch.cat(flat))).ndim > 1:
        raise ValueError("`atol` cannot be mapped over. Give all the solves of a `vmap` the same.")
    return each


def read_args(args: object, batch: int) -> RowData:
    if args is None:
        return _NO_ARGS
    leaves: list[Any] = [args]
    tree = None
    if not isinstance(args, (Tensor, Interpolant)):
        leaves, tree = tree_flatten(tuple(args) if isinstance(args, list) else args)
    data: list[Tensor] = []
    for leaf in leaves:
        first = leaf.times if isinstance(leaf, Interpolant) else leaf
        shared = isinstance(leaf, Interpolant) and leaf.times.ndim == 1
        if not shared and not (isinstance(first, Tensor) and first.shape[:1] == (batch,)):
            got = f"shape {tuple(first.shape)}" if isinstance(first, Tensor) else repr(first)[:40]
            raise ValueError(
                f"`args` must hold tensors with one row for each of the {batch} samples, but got "
                f"{got}. Close over data that the samples share."
            )
        data += [leaf.times, leaf.values] if isinstance(leaf, Interpolant) else [leaf]
    signals = [leaf if isinstance(leaf, Interpolant) else None for leaf in leaves]
    return tuple(map(full_precision, data)), ArgsLayout(signals, tree)


def read_params(params: Iterable[Tensor] | None) -> list[Tensor]:
    if isinstance(params, dict):
        params = params.values()
    tensors = [] if params is None else [params] if isinstance(params, Tensor) else list(params)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"`params` must hold tensors, not {type(tensor).__name__}. For a module, pass "
                "`module.parameters()`."
            )
    return tensors
