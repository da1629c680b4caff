"""Making the cost of a gradient go with the steps, where there are many more saved times.

The loss's gradient is Σ gⱼ · S(tⱼ), where g = ∂L/∂ys and S is the state's sensitivity to everything
before it. Within a step S is usually as smooth as the state. It is then replaced by the quintic
with its values and slopes at the ends and the middle, so that all the jumps g move onto those.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from haltode._torch import Gradients, vjp
from haltode.core import quadrature
from haltode.core.system import Rows, States, Times
from haltode.sensitivity.parameters import add_gradients
from haltode.solvers.batched.adjoints.adjoint_solve import StopTimes, solve_adjoint, try_one_step
from haltode.solvers.batched.adjoints.integral import Integrator, ParameterIntegral
from haltode.solvers.batched.integrate import SavedStates, SegmentResult

_FEW_SAVES = 4  # So many in a step cost no more than interpolating does.
_MOST_HALVINGS = 12
_ENTRIES_AT_ONCE = 2**17


class Jumps(NamedTuple):
    """At each of these times, a row's adjoint jumps by its `size`."""

    rows: Rows
    t: Times
    size: States

    @staticmethod
    def join(parts: Sequence["Jumps"]) -> "Jumps":
        return Jumps(*map(torch.cat, zip(*parts, strict=True)))

    def take(self, index: Rows) -> "Jumps":
        return Jumps(*(x.index_select(0, index) for x in self))


class _Pieces(NamedTuple):
    """Intervals of time, each within the forward step `source`."""

    rows: Rows
    source: Rows
    start: Times
    end: Times

    def take(self, index: Rows) -> "_Pieces":
        return _Pieces(*(x.index_select(0, index) for x in self))

    def halves(self) -> "_Pieces":
        """Those of piece i are 2i and 2i + 1."""
        middle = self.start.lerp(self.end, 0.5)
        start = torch.stack([self.start, middle], 1).flatten()
        end = torch.stack([middle, self.end], 1).flatten()
        return _Pieces(self.rows.repeat_interleave(2), self.source.repeat_interleave(2), start, end)


def has_many_saves(result: SegmentResult, saved: SavedStates) -> bool:
    return result.tape is not None and len(saved.t) > _FEW_SAVES * len(result.tape.order)


def move_to_steps(
    result: SegmentResult,
    integrator: Integrator,
    leaves: Sequence[Tensor],
    saved: SavedStates,
    upstream: States,
) -> tuple[SavedStates, States, Gradients]:
    """Jumps at the ends of steps that are worth as much as `upstream` is at the saved times.

    Returns their times, which have no states, their sizes, and the leaves' part on the way.
    """
    jumps = Jumps(saved.rows, saved.t, upstream)
    at_an_end = (saved.t == result.segment.t0[saved.rows]) | (saved.t == result.t[saved.rows])
    inside = jumps.take(_where(~at_an_end & (upstream != 0).any(1)))
    gradients: Gradients = [None] * len(leaves)
    # A stiff field's slopes would magnify the error of S.
    if not result.segment.settings.implicit:
        inside, gradients = _interpolate(result, leaves, inside)
    inside, cotangents = _carry_back(result, integrator, leaves, inside)
    rows, t, size = Jumps.join([jumps.take(_where(at_an_end)), inside])
    return SavedStates(rows, t, size[:0]), size, add_gradients(gradients, cotangents)


def _where(mask: Bool[Tensor, " entries"]) -> Rows:
    return mask.nonzero()[:, 0]


def _in_chunks(index: Rows, like: States) -> Sequence[Rows]:
    return index.split(max(1, _ENTRIES_AT_ONCE // like.shape[1])) if len(index) else ()


def _interpolate(
    result: SegmentResult, leaves: Sequence[Tensor], jumps: Jumps
) -> tuple[Jumps, Gradients]:
    """Fewer jumps that are worth as much. A step is halved until S is smooth or jumps are few."""
    tape = result.tape
    assert tape is not None
    rows = torch.repeat_interleave(tape.count)
    is_last = torch.arange(len(rows), device=rows.device) == (tape.first + tape.count - 1)[rows]
    end = torch.where(is_last, result.t[rows], tape.steps.end[tape.order])
    pieces = _Pieces(rows, tape.order, tape.steps.start[tape.order], end)
    owner = tape.find(jumps.rows, jumps.t)  # the piece that holds each jump
    integral = ParameterIntegral(result, leaves, quadrature.hermite_check(), None)
    done: list[Jumps] = []
    gradients: Gradients = [None] * len(leaves)
    for _ in range(_MOST_HALVINGS):
        counts = torch.bincount(owner, minlength=len(pieces.rows))
        crowded = counts > _FEW_SAVES
        done.append(jumps.take(_where(~crowded.index_select(0, owner))))
        pieces, jumps, owner = _keep(crowded, pieces, jumps, owner)
        if len(owner) == 0:
            break
        middle, radius = pieces.start.lerp(pieces.end, 0.5), (pieces.end - pieces.start) / 2
        x = (jumps.t - middle.index_select(0, owner)) / radius.index_select(0, owner)
        probe, moments = _sums(jumps.size, x.to(jumps.size.dtype), counts[crowded])
        smooth = torch.zeros_like(pieces.rows, dtype=torch.bool)
        for some in _in_chunks(_where(~smooth), probe):
            smooth[some] = _is_smooth(result, integral, pieces.take(some), probe[some])
        for some in _in_chunks(_where(smooth), moments.flatten(1)):
            moved, cotangents = _at_nodes(result, leaves, pieces.take(some), moments[some])
            done.append(moved)
            gradients = add_gradients(gradients, cotangents)
        halves = 2 * owner + (x > 0)
        pieces, jumps, owner = _keep((~smooth).repeat_interleave(2), pieces.halves(), jumps, halves)
    return Jumps.join([*done, jumps]), gradients


def _keep(kept: Tensor, pieces: _Pieces, jumps: Jumps, owner: Rows) -> tuple[_Pieces, Jumps, Rows]:
    """Some of the pieces, and the jumps in them with their owners' new places."""
    if kept.all():
        return pieces, jumps, owner
    inside = _where(kept.index_select(0, owner))
    places = (kept.cumsum(0) - 1).index_select(0, owner.index_select(0, inside))
    return pieces.take(_where(kept)), jumps.take(inside), places


def _sums(
    g: States, x: Tensor, counts: Tensor
) -> tuple[States, Float[Tensor, "pieces powers state"]]:
    """For each piece, a random mixture of its jumps g, and Σ xᵏ g, where x goes from −1 to 1."""
    each = torch.arange(len(g), device=g.device)
    firsts = counts.cumsum(0) - counts

    def total(weights: Tensor, terms: States = g) -> States:
        # The jumps are in order of row and time, so each piece's are one run.
        return F.embedding_bag(each, terms, firsts, mode="sum", per_sample_weights=weights)

    # The weights go by the time alone, so that they do not depend on the rest of the batch.
    mixture = total((x + 2).square_().mul_(1000).sin_())
    # Its size is not left to chance, because that sets the piece's share of the row's tolerance.
    size = total(torch.ones_like(x), g.abs()).amax(1, keepdim=True)
    mixture = (mixture / mixture.abs().amax(1, keepdim=True)).nan_to_num_(1.0) * size
    moments = [total(x**k) for k in range(6)]
    return mixture, torch.stack(moments, 1)


def _is_smooth(
    result: SegmentResult, integral: ParameterIntegral, pieces: _Pieces, probe: States
) -> Bool[Tensor, " pieces"]:
    """Whether the quintic fits S, on each piece, in the direction of the `probe`.

    S is made of the flow's Jacobian and the parameter integral. So one backward step must be enough
    for an adjoint that starts from the probe, and its integral must fit a quintic too.
    """
    steps, smooth = try_one_step(result, *pieces, probe)
    if integral.leaves and len(accepted := _where(smooth)):
        smooth[accepted] = integral.resolves(steps.take(accepted))
    return smooth


def _at_nodes(
    result: SegmentResult, leaves: Sequence[Tensor], pieces: _Pieces, moments: Tensor
) -> tuple[Jumps, Gradients]:
    """The jumps at each piece's ends and middle, and the leaves' part of the slopes there."""
    assert result.tape is not None
    weights = moments.new_tensor(quadrature.hermite_basis()).T @ moments
    of_values, of_slopes = weights.transpose(0, 1).chunk(2)
    of_slopes = of_slopes * ((pieces.end - pieces.start) / 2).to(moments.dtype)[:, None]
    t = torch.stack([pieces.start, pieces.start.lerp(pieces.end, 0.5), pieces.end])
    y = result.tape.steps.take(pieces.source).at(t).flatten(0, 1).requires_grad_()
    rows, t = pieces.rows.repeat(3), t.flatten()
    # dS/dt = ∂f/∂y S + ∂f/∂θ, so the weight of a slope is a cotangent of the field.
    with torch.enable_grad():
        f = result.segment.system.take(rows)(t, y)
    of_y, *gradients = vjp([f], [y, *leaves], [of_slopes.flatten(0, 1)])
    size = of_values.flatten(0, 1)
    return Jumps(rows, t, size if of_y is None else size + of_y), gradients


def _carry_back(
    result: SegmentResult, integrator: Integrator, leaves: Sequence[Tensor], jumps: Jumps
) -> tuple[Jumps, Gradients]:
    """Take each jump that is inside a step back to that step's start.

    The adjoint equation is linear, so each can go as a row of its own, side by side with the others
    and not after them.
    """
    segment, tape = result.segment, result.tape
    assert tape is not None
    t, size = jumps.t.clone(), jumps.size.clone()
    source = tape.order[tape.find(jumps.rows, t)]
    start = tape.steps.start[source]
    inside = (t != start) & (t != tape.steps.end[source]) & (t != result.t[jumps.rows])
    no_saves = SavedStates(jumps.rows[:0], t[:0], size[:0])
    gradients: Gradients = [None] * len(leaves)
    for some in _in_chunks(_where(inside), size):
        rows, stop, a = jumps.take(some)
        each = torch.arange(len(some), device=some.device)
        system = segment.system.take(rows)
        alone = replace(
            result,
            segment=replace(segment, system=system, t0=start[some], t1=segment.t1[rows]),
            tape=replace(tape, order=source[some], first=each, count=torch.ones_like(each)),
            y=tape.steps.take(source[some]).at(stop),
            t=stop,
            status=result.status[rows],
        )
        tstops = StopTimes.plan(alone, no_saves, inside[:0], a[:0])
        path = solve_adjoint(alone, no_saves, tstops, a, dense=bool(leaves))
        gradients = add_gradients(gradients, integrator(alone, leaves, path, None))
        t[some], size[some] = start[some], a
    return Jumps(jumps.rows, t, size), gradients
