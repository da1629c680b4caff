"""Solving a trained trajectory for each row of a table."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from haltode.models.network import Result
from haltode.training.config.schema import Config
from haltode.training.data.series import series_for, whole
from haltode.training.data.signature import Signature
from haltode.training.data.table import Table


def forecasts(
    model: nn.Module,
    config: Config,
    signature: Signature,
    table: Table,
    size: int,
    reasons: dict[int, str],
) -> Iterator[tuple[Tensor, Tensor, Tensor, Result]]:
    """Yield each batch's table rows, the sample and time index of each row, and the result.

    Args:
        reasons: Gets the index of each row that no batch has, with why it cannot be predicted.
    """
    series, device = series_for(signature, config.data, table), next(model.parameters()).device
    every = whole(series, [config.model.start_rows] * len(series))
    for chosen in every.batches(size):
        some, batch = [series[i] for i in chosen.tolist()], every.padded(chosen).to(device)
        lengths = torch.tensor([len(one) for one in some])
        yield (
            torch.tensor(np.concatenate([one.rows for one in some])),
            torch.repeat_interleave(lengths),
            torch.cat([torch.arange(len(one)) for one in some]),
            model(batch.inputs, batch.known),
        )
