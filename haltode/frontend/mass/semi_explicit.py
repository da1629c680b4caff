"""A problem with a mass matrix, as the semi-explicit one that an engine solves."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from haltode import _torch
from haltode.core.functions import States, Times, UserFunction
from haltode.core.interpolant import Interpolant
from haltode.core.problem import Problem, rounding
from haltode.core.system import System
from haltode.frontend.jumps import split_jumps
from haltode.frontend.mass.index import order_of_equations
from haltode.frontend.mass.projection import NanWatch, Projection
from haltode.frontend.mass.reduction import reduction_of
from haltode.frontend.recasting import call_flat, layout_of_vectors, recast, with_functions

Variations = dict[str, Tensor]  # as `Reduction.variations` gives them


def _direction_at_impulses(problem: Problem) -> int:
    """That of time, which says on which side of the field's jump an impulse finds z."""
    if not problem.system.impulses:
        return 1
    backwards = problem.span.direction < 0
    if backwards.all() or not backwards.any():
        return -1 if backwards.any() else 1
    impulses, jumps = split_jumps(problem)
    on_a_jump = (impulses[:, :, None] == jumps[:, None]).flatten(1).any(1)
    if backwards[on_a_jump].any() and not backwards[on_a_jump].all():
        raise ValueError(
            "This DAE has impulses at jumps of its field, in rows that run forwards and in rows "
            "that run backwards. Solve the two kinds apart."
        )
    return -1 if backwards[on_a_jump].any() else 1


class SemiExplicitForm:
    """`problem` is the engine's. Its state is (x, z) in the places of y, and then any copy.

    `implicit_system` has the state (x, z) alone, and the field (x′, g).
    """

    def __init__(self, given: Problem) -> None:
        assert given.mass is not None
        self._given, settings, y0 = given, given.settings, given.y0
        self.reduction = reduction = reduction_of(given.mass, y0, settings.implicit)
        self.variations = reduction.variations(given.mass, y0)
        _, columns, _, free = reduction.pivots
        if free and not settings.implicit:
            raise ValueError(
                f"`mass` is singular, which makes this a DAE, and method {settings.method!r} is "
                "explicit. Choose 'radau5'."
            )
        self.size, copied = y0.shape[1], columns if reduction.has_copy else []
        algebraic = [*free, *range(self.size, self.size + len(copied))]
        self.projection = Projection(free, self.size, y0.device) if free else None

        places = partial(torch.tensor, dtype=torch.int64, device=y0.device)
        self._copied, self._order = places(copied), self._order_of_equations()
        self._is_algebraic = torch.isin(places(range(self.size + len(copied))), places(algebraic))
        self._places_of_y = places(range(self.size))
        self._places_of_y[self._copied] = places(algebraic[len(free) :])
        self._direction = 1 if self.projection is None else _direction_at_impulses(given)

        sizes, system = given.system.field.layout.sizes, self._with_variations(given.system)
        self._layout = layout_of_vectors([*sizes, len(copied)] if copied else sizes)
        field = recast(system.field, layout_of_vectors(sizes), self._implicit_field)
        self.implicit_system = replace(system, field=field, events=None, impulses=())
        atol = settings.atol
        if isinstance(atol, Tensor):
            atol = torch.cat([atol, atol[self._copied]])
        self.problem = replace(
            given,
            system=with_functions(system, self._recast),
            y0=self._from_users(y0, self.variations),
            settings=replace(settings, atol=atol, algebraic=tuple(algebraic)),
            mass=None,
        )

    def _order_of_equations(self) -> Tensor | None:
        if not (free := self.reduction.pivots.other_columns):
            return None
        order = [free[i] for i in order_of_equations(self._given, self.reduction)]
        if order == free:
            return None
        places = torch.arange(self.size, device=self._given.y0.device)
        places[free] = places[order]
        return places

    def _with_variations(self, system: System) -> System:
        """They travel in `args`, as signals, which are the kind that all the rows share.

        Closed over, they could not be computed from a parameter that the field uses too.
        """
        if not self.variations:
            return system
        args, times = system.args, self._given.y0.new_tensor([0, 1])
        signals = [Interpolant(times, x.expand(2, *x.shape)) for x in self.variations.values()]
        own = args._replace(masks=0).assemble([0] * (len(args.signals) - args.masks))
        _, tree = _torch.tree_flatten((dict.fromkeys(self.variations, 0), own))
        data = [x for signal in signals for x in (signal.times, signal.values)]
        args = args._replace(signals=[*signals, *args.signals], tree=tree)
        return replace(system, data=(*data, *system.data), args=args)

    def _unpack(self, args: Sequence[Any]) -> tuple[Variations, Sequence[Any]]:
        if not self.variations:
            return {}, args
        (signals, own), *masks = args
        return {name: signal.values[0] for name, signal in signals.items()}, (*own, *masks)

    def _from_users(self, y: States, variations: Variations) -> States:
        """Its algebraic entries are only a guess, so they have no derivative."""
        if self.reduction.keeps_variables:
            return y
        state = self.reduction.into(y, variations.get("into"))
        if self.reduction.has_copy:
            state = torch.cat([state, y[:, self._copied]], 1)
        return torch.where(self._is_algebraic, state.detach(), state)

    def to_users(self, state: States, variations: Variations) -> States:
        """From (x, z)."""
        return self.reduction.back(state, variations.get("back"))

    def _recast(self, function: UserFunction) -> UserFunction:
        if function is self._given.system.field:
            rule = self._field_with_copy if self.reduction.has_copy else self._implicit_field
            return recast(function, self._layout, rule)
        reads_z = self.projection is not None and self._reads_z(function)
        return recast(function, self._layout, partial(self._event_or_change, reads_z))

    def _slopes(self, t: Times, y: States, variations: Variations, args: Sequence[Any]) -> States:
        f = call_flat(self._given.system.field, t, y, args)
        slopes = self.reduction.equations(f, variations.get("equations"))
        return slopes if self._order is None else slopes[:, self._order]

    def _implicit_field(
        self, field: UserFunction, t: Times, state: States, args: Sequence[Any]
    ) -> States:
        variations, args = self._unpack(args)
        return self._slopes(t, self.to_users(state, variations), variations, args)

    def _field_with_copy(
        self, field: UserFunction, t: Times, state: States, args: Sequence[Any]
    ) -> States:
        variations, args = self._unpack(args)
        y = state[:, self._places_of_y]
        mismatch = state[:, : self.size] - self.reduction.into(y, variations.get("into"))
        return torch.cat([self._slopes(t, y, variations, args), mismatch[:, self._copied]], 1)

    def _event_or_change(
        self, reads_z: bool, function: UserFunction, t: Times, state: States, others: Sequence[Any]
    ) -> Tensor:
        """An event, a reset or an impulse."""
        is_impulse = function.name == "apply"
        values, packed = (others[:1], others[1:]) if is_impulse else ((), others)
        state = state[:, : self.size]
        if self.projection is not None and reads_z:
            # An impulse finds z as it was before any jump of the field at the same time.
            time = t - self._direction * rounding(t, t.dtype) if is_impulse else t
            field = partial(self._implicit_field, self._given.system.field, time, args=packed)
            # On a jump, g may be that of the other side, which no one Newton step solves.
            state = self.projection(field, state, improves=self._given.jump_t is None)
        variations, args = self._unpack(packed)
        out = call_flat(function, t, self.to_users(state, variations), (*values, *args))
        return out if function.name == "event" else self._from_users(out, variations)

    @torch.no_grad()
    def _reads_z(self, function: UserFunction) -> bool:
        """False only if it is sure that z reaches no event's value, and no x after a change."""
        assert self.projection is not None
        system, t, y = self._given.on_rows(min(len(self._given.y0), 2))
        values = [
            _torch.tree_unflatten([x[system.rows, 0] for x in table.values], table.tree)
            for table in system.impulses
            if table.apply is function
        ]
        others = *values, *system.selected_args
        y = self.to_users(self.projection.with_nan(y), self.variations)
        try:
            with _torch.run_eagerly(), NanWatch() as watch:
                out = call_flat(function, t.to(y.dtype), y, others)
            if function.name != "event":
                out = self._from_users(out, self.variations)[:, ~self._is_algebraic]
            return watch.in_doubt or bool(out.isnan().any())
        except Exception:
            # It may refuse a NaN. If it fails in the solve too, that shows the error.
            return True
