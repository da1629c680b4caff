"""One call of one of the user's functions, which can be made again on some of its rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from haltode import _torch
from haltode.core.functions import UserFunction
from haltode.core.system import Flatten, Rows, States, Times


class FunctionCall(NamedTuple):
    function: UserFunction
    flatten: Flatten
    t: Times
    y: States
    values: tuple[Any, ...]  # an impulse's, which come before `args`
    args: tuple[Any, ...]
    rows: Rows  # their indices in the whole batch, once more for each further time in the call
    select_args: Callable[[Rows], tuple[Any, ...]]

    def run(self) -> Tensor:
        out = self.function(self.t, self.y, self.values + self.args)
        return self.flatten(self.function, out, self.y)

    def run_and_copy(self) -> Tensor:
        """For a result that must outlast the next call, which may write into the same buffer."""
        return self.run().clone()

    def take(self, places: list[int]) -> "FunctionCall":
        """The call on the rows at these places in it."""
        index = self.rows.new_tensor(places)
        rows = self.rows[index % len(self.rows)]
        return self._replace(
            t=self.t[index],
            y=self.y[index],
            values=self.values and _torch.tree_map(lambda x: x[index], self.values),
            args=self.args and self.select_args(rows),
            rows=rows,
        )

    def detached(self) -> "FunctionCall":
        return self._replace(t=self.t.detach(), y=self.y.detach())

    def run_in_groups(self, groups: list[list[int]]) -> Tensor:
        """The result from a call for each group of places. Each place must be in one group."""
        parts = [self.take(group).run_and_copy() for group in groups]
        places = self.rows.new_tensor([place for group in groups for place in group])
        return torch.cat(parts)[places.argsort()]
