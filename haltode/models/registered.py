"""A user's whole model, behind the interface of the built-in ones."""

import reprlib
from collections.abc import Collection

from torch import Tensor, nn

from haltode.errors import PluginError
from haltode.models.halting import HaltingOutput
from haltode.models.network import Network, NoBlock, Result, SolverOptions, keep, solved_rows


class RegisteredNetwork(Network):
    """Its `head` is the user's module, which returns scores, or those and a block's output."""

    def __init__(
        self, name: str, net: nn.Module, width: int, options: SolverOptions, channels: int
    ) -> None:
        super().__init__(nn.Identity(), NoBlock(), net, options, channels=channels)
        self._name, self._width = name, width

    def forward(
        self, inputs: Tensor, seed: int | None = None, penalties: Collection[str] = ()
    ) -> Result:
        given = self.head(x := self.encode(inputs))
        scores, out = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        if not isinstance(scores, Tensor) or scores.shape != (len(x), self._width):
            found = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else None
            raise PluginError(
                f"The model {self._name!r} returned {found or reprlib.repr(given)}. It must give "
                f"scores of shape {(len(x), self._width)}, whose width is offered as `outputs`."
            )
        if out is None and not self.halts:
            out = self.block(x)
        if not isinstance(out, HaltingOutput) or len(out.time) != len(x):
            raise PluginError(
                f"The model {self._name!r} must return `(scores, out)`, where `out` is what its "
                "HaltingODE returned for the batch, so that its time and work can be counted."
            )
        rows = solved_rows(out.status, throw=False)
        time = keep(rows, out.time)
        found_penalties = {"ponder": time} if self.halts and "ponder" in penalties else {}
        return Result(
            keep(rows, scores),
            rows,
            time,
            keep(rows, out.halted),
            out.status,
            out.stats,
            found_penalties,
        )
