"""Rows whose derivative fails: the error or the warning, and leaving those rows out."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from haltode._torch import Gradients
from haltode.core.solution import Status, name_rows, raise_for_failures
from haltode.core.system import Rows
from haltode.errors import LostGradientWarning, SolveError


def no_slope(rows: list[int]) -> SolveError:
    return SolveError(
        f"{name_rows(rows)} stopped where the event has no slope along the trajectory, so their "
        "stop time has no derivative. Use an event that is smooth and crosses zero.",
        rows=rows,
    )


def without_failed_rows(
    pull_back: Callable[..., Gradients],
    upstream: Sequence[Tensor],
    status: Tensor,
    throw: bool,
    names: Tensor | None = None,
    owners: Sequence[Tensor | None] | None = None,
) -> Gradients:
    """Call `pull_back` on the upstream gradients, with zeros in the rows that have failed.

    Without `throw`, a row that fails in `pull_back` itself joins those, and it is called again.

    Args:
        names: The rows' indices in the user's batch, which are what errors give.
        owners: For each upstream gradient, the row of the batch that each of its rows belongs to,
            or None if they are the same rows.
    """

    def without(rows: Tensor) -> list[Tensor]:
        pairs = zip(upstream, owners or [None] * len(upstream), strict=True)
        return [zero_rows(g, rows if owner is None else rows[owner]) for g, owner in pairs]

    skipped = None if throw else status > Status.EVENT  # With `throw`, no failed row gets here.
    while True:
        given = upstream if skipped is None else without(skipped)
        try:
            return pull_back(*given)
        except SolveError as error:
            if not all(g.isfinite().all() for g in given):
                # This is not the solver's failure. Pass it on as any operation would, because loss
                # scaling relies on finding it in the gradients.
                nothing = pull_back(*(torch.zeros_like(g) for g in given))
                return [None if g is None else torch.full_like(g, torch.nan) for g in nothing]
            names = torch.arange(len(status), device=status.device) if names is None else names
            failed = torch.isin(names, names.new_tensor(error.rows))
            if skipped is None or skipped[failed].all():
                raise
            warn_of_lost_gradient(error)
            skipped |= failed


def warn_of_lost_gradient(error: SolveError) -> None:
    lost = LostGradientWarning(f"These rows get no gradient. {error}", error.rows)
    warnings.warn(lost, stacklevel=2)


@contextmanager
def collecting_lost_gradients() -> Iterator[set[int]]:
    """Collects the rows whose derivative fails, in place of a warning for each."""
    rows: set[int] = set()
    show = warnings.showwarning

    def collect(message: Warning | str, *rest: object, **named: object) -> None:
        if isinstance(message, LostGradientWarning):
            rows.update(message.rows)
        else:
            show(message, *rest, **named)  # type: ignore[arg-type]

    with warnings.catch_warnings():
        warnings.simplefilter("always", LostGradientWarning)
        warnings.showwarning = collect
        yield rows


def zero_rows(gradient: Tensor, rows: Tensor) -> Tensor:
    return gradient.masked_fill(rows.view(-1, *[1] * (gradient.ndim - 1)), 0)


def lose_tangents(error: SolveError, throw: bool) -> None:
    if throw:
        raise error
    warn_of_lost_gradient(error)


def report_failures(status: Tensor, max_steps: int, throw: bool, names: Rows | None = None) -> None:
    """Of a tangent solve, in which a stop without a slope has the status `GRAZING`."""
    try:
        if len(flat := (status == Status.GRAZING).nonzero()[:, 0]):
            raise no_slope((flat if names is None else names[flat]).tolist())
        raise_for_failures(status, None, max_steps, names, where="in forward mode")
    except SolveError as error:
        lose_tangents(error, throw)
