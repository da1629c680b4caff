"""Complex states and complex `args`, which the engines see as pairs of real numbers.

Autograd goes through the conversions, so gradients follow torch's convention.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from haltode import _torch
from haltode.core.functions import StateLayout, States, Times, UserFunction
from haltode.core.noise import flatten_diffusion
from haltode.core.problem import Problem
from haltode.core.system import ImpulseTable, System
from haltode.frontend.arguments import read_state
from haltode.frontend.recasting import call_flat, layout_of_vectors, recast, with_functions


@dataclass(frozen=True)
class ComplexLayout(StateLayout):
    """In the flat state a complex tensor has all its real parts, and then all its imaginary ones.

    Each part is then one run of entries for the fused engine's instructions.
    """

    is_complex: tuple[bool, ...] = ()  # for each tensor

    @property
    def flat(self) -> bool:
        return False

    @cached_property
    def sizes(self) -> list[int]:
        pairs = zip(self.shapes, self.is_complex, strict=True)
        return [math.prod(shape) * (1 + is_complex) for shape, is_complex in pairs]

    @cached_property
    def of_entries(self) -> StateLayout:
        """The layout of real tensors with the same shapes."""
        return StateLayout(self.shapes, self.tree)

    @cached_property
    def places(self) -> list[int]:
        """Of the flat state's numbers, among all the entries' real and then imaginary parts."""
        entries, places = self.of_entries, list[int]()
        starts = accumulate(entries.sizes, initial=0)
        for start, size, is_complex in zip(starts, entries.sizes, self.is_complex, strict=False):
            places += range(start, start + size)
            if is_complex:
                places += range(entries.size + start, entries.size + start + size)
        return places

    def unflatten(self, flat: Tensor) -> Any:
        tensors = []
        parts = zip(flat.split(self.sizes, -1), self.shapes, self.is_complex, strict=True)
        for part, shape, is_complex in parts:
            own = torch.complex(*part.chunk(2, -1)) if is_complex else part.clone()
            tensors.append(own.contiguous().view(flat.shape[:-1] + shape))
        return tensors[0] if self.tree is None else _torch.tree_unflatten(tensors, self.tree)

    def flatten(self, name: str, value: Any, rows: int, dtype: torch.dtype) -> States:
        flat = []
        parts = zip(self.parts(name, value), self.shapes, self.is_complex, strict=True)
        for part, shape, is_complex in parts:
            halves = _real_and_imaginary(part) if is_complex else [part]
            flat += [StateLayout((shape,)).flatten(name, half, rows, dtype) for half in halves]
        return torch.cat(flat, 1)

    def diffusion_matrix(self, value: Any, rows: int, dtype: torch.dtype) -> Tensor:
        """The two parts of an entry share their noise, so even a diagonal one needs a matrix."""
        reals, imaginaries = [], []
        for part, is_complex in zip(self.parts("diffusion", value), self.is_complex, strict=True):
            real, imaginary = _real_and_imaginary(part)
            reals.append(real if is_complex else part)
            imaginaries.append(imaginary)
        halves = []
        for parts in (reals, imaginaries):
            whole = parts[0] if self.tree is None else _torch.tree_unflatten(parts, self.tree)
            half = flatten_diffusion(self.of_entries, whole, rows, dtype)
            halves.append(torch.diag_embed(half) if half.ndim == 2 else half)
        return torch.cat(halves, 1)[:, self.places]


def _real_and_imaginary(x: Any) -> Sequence[Any]:
    """What is no tensor is passed on, to be refused where it is flattened."""
    if not isinstance(x, Tensor):
        return x, x
    return (x.real, x.imag) if x.is_complex() else (x, torch.zeros_like(x))


def _is_complex(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_complex()


def read_real_or_complex_state(y0: object) -> tuple[Tensor, StateLayout]:
    """The flat state is real in either case."""
    if isinstance(y0, Tensor) and not y0.is_complex():
        return read_state(y0)
    if not any(is_complex := tuple(map(_is_complex, _torch.tree_leaves(y0)))):
        return read_state(y0)
    real, entries = read_state(_torch.tree_map(lambda x: x.real if _is_complex(x) else x, y0))
    layout = ComplexLayout(entries.shapes, entries.tree, is_complex)
    return layout.flatten("y0", y0, len(real), real.dtype), layout


def in_real_numbers(problem: Problem) -> Problem:
    """The same problem and the same flat state, with functions that take and give real tensors."""
    system, settings = problem.system, problem.settings
    layout = system.field.layout
    if not (isinstance(layout, ComplexLayout) or _has_complex_data(system)):
        return problem
    if isinstance(layout, ComplexLayout) and settings.method == "milstein":
        raise ValueError(
            "Method 'milstein' takes real states only, since the two parts of a complex entry "
            "share their noise. Choose 'euler'."
        )
    if isinstance(layout, ComplexLayout) and isinstance(settings.atol, Tensor):
        settings = replace(settings, atol=settings.atol.repeat(2)[layout.places])
    tables = tuple(_table_in_pairs(table, problem.y0.dtype) for table in system.impulses)
    real, paired_args = _args_in_pairs(replace(system, impulses=tables))
    paired_values = {x.apply: [value.is_complex() for value in x.values] for x in system.impulses}
    vectors = layout_of_vectors(layout.sizes)

    def change(function: UserFunction) -> UserFunction:
        paired = [paired_values[function]] if function in paired_values else []
        return recast(function, vectors, partial(_call_with_complex, [*paired, paired_args]))

    return replace(problem, system=with_functions(real, change), settings=settings)


def _has_complex_data(system: System) -> bool:
    if not (system.data or system.impulses):
        return False
    values = (x for table in system.impulses for x in table.values)
    return any(x.is_complex() for x in (*system.data, *values))


def _table_in_pairs(table: ImpulseTable, dtype: torch.dtype) -> ImpulseTable:
    values = [
        torch.stack([x.real, x.imag], 2).to(dtype) if x.is_complex() else x for x in table.values
    ]
    return table._replace(values=tuple(values))


def _args_in_pairs(system: System) -> tuple[System, list[bool]]:
    """And which leaves of `args` are to be made complex again. A signal does that itself."""
    given, data, signals, paired = iter(system.data), list[Tensor](), [], []
    for signal in system.args.signals:
        first = next(given)
        paired.append(signal is None and first.is_complex())
        if signal is None:
            data.append(torch.stack([first.real, first.imag], 1) if paired[-1] else first)
        else:
            signal = signal._on_rows(first, next(given), None)._in_real_numbers()
            data += signal.times, signal.values
        signals.append(signal)
    return replace(system, data=tuple(data), args=system.args._replace(signals=signals)), paired


def _call_with_complex(
    paired: Sequence[Sequence[bool]],
    function: UserFunction,
    t: Times,
    y: States,
    others: Sequence[Any],
) -> Tensor:
    """`paired` says, for each of the `others`, which of its leaves are pairs."""
    others, layout = list(map(_from_pairs, others, paired)), function.layout
    if function.name != "diffusion":
        return call_flat(function, t, y, others)
    out = function.function(t, layout.unflatten(y), *others)
    if isinstance(layout, ComplexLayout):
        return layout.diffusion_matrix(out, y.shape[0], y.dtype)
    return flatten_diffusion(layout, out, y.shape[0], y.dtype)


def _from_pairs(value: Any, paired: Sequence[bool]) -> Any:
    if not any(paired):
        return value
    leaves, tree = _torch.tree_flatten(value)
    pairs = zip(leaves, paired, strict=True)
    leaves = [torch.complex(*x.unbind(1)) if is_pair else x for x, is_pair in pairs]
    return _torch.tree_unflatten(leaves, tree)
