"""What every backward pass does about second derivatives, NaN gradients and failed rows."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from haltode.errors import LostGradientWarning, SolveError
from haltode.sensitivity.vjp import Gradients
from haltode.solvers.results import Status


def guarded(
    run: Callable[..., Gradients],
    upstream: Sequence[Tensor],
    status: Tensor,
    throw: bool,
    names: Tensor | None = None,
    owners: Sequence[Tensor | None] | None = None,
) -> Gradients:
    """Call `run` on the upstream gradients, with zeros in the rows that must take no part.

    Args:
        names: The rows' indices in the user's batch, which are what errors give.
        owners: For each gradient, the row that each of its own belongs to, if not the same one.
    """
    if torch.is_grad_enabled():
        raise RuntimeError(
            "This adjoint gives first derivatives only. For `create_graph=True`, solve with "
            "adjoint='backprop'."
        )

    def without(rows: Tensor) -> list[Tensor]:
        pairs = zip(upstream, owners or [None] * len(upstream), strict=True)
        return [zero_rows(g, rows if owner is None else rows[owner]) for g, owner in pairs]

    skipped = None if throw else status > Status.EVENT  # With `throw`, no failed row gets here.
    while True:
        given = upstream if skipped is None else without(skipped)
        try:
            return run(*given)
        except SolveError as error:
            if not all(g.isfinite().all() for g in given):
                # Not the solver's failure. Pass it on as any operation would, because loss
                # scaling relies on finding it in the gradients.
                nothing = run(*(torch.zeros_like(g) for g in given))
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


def zero_rows(gradient: Tensor, rows: Tensor) -> Tensor:
    return gradient.masked_fill(rows.view(-1, *[1] * (gradient.ndim - 1)), 0)
