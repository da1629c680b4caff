"""What the kernels are compiled for: the shapes of the nets and of the method, and their tables."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from haltode.core import quadrature
from haltode.core.tableaus import Tableau
from haltode.solvers.fused.gpu.stack_problem import StackProblem
from haltode.solvers.fused.gpu.stacks import Net

ROWS = 16  # in a tile: the height of one product on the tensor cores
_NARROWEST = 32  # A layer is padded to this at least. At 16, every warp would compute all of it.
# Every GPU with tf32 gives a program 99 KiB of shared memory at least. These keep within that.
_MOST_RESIDENT_BYTES = 88 * 1024
MOST_WIDTH, MOST_ENTRIES = 256, 128 * 128  # of one layer, padded
MOST_SCRATCH_COLUMNS = (
    2048  # The adjoint holds a point's scratch in registers: this is half of them.
)


@dataclass(frozen=True, eq=False)
class LayerPlan:
    inputs: int  # without the time, which acts as a second bias
    outputs: int
    wide_in: int  # the same, padded
    wide_out: int
    activation: str
    timed: bool
    stride: int  # of the weight's rows
    # The next three are where those start in the flat parameters, and in their gradient.
    weight: int
    time_weight: int  # the weight's column for t
    bias: int  # or −1
    scratch: int  # where its input and its delta start in the adjoint's scratch, in columns

    @property
    def entries(self) -> int:
        """Of the padded weight, if it goes through shared memory."""
        return self.wide_in * self.wide_out if self.wide_out > 1 else 0


@dataclass(frozen=True, eq=False)
class Plan:
    """Each distinct plan is compiled once. It holds no batch size, tolerance or time."""

    layers: tuple[LayerPlan, ...]  # the field's, then the halting unit's
    field_depth: int
    depth: int
    halts: bool
    saves: bool
    resident: bool  # the forward pass keeps all the weights in shared memory
    dim: int
    width: int  # dim, padded
    entries: int  # of a row's whole state
    parameters: int  # rounded up, so that each program's gradient is aligned
    scratch_columns: int
    order: int
    adaptive: bool
    stages: int
    degree: int
    nodes: int  # of the Gauss rule
    slots: int  # points of a step at which the adjoint writes scratch: the nodes, and the end


def plan_for(task: StackProblem, dim: int) -> Plan:
    nets = (task.field,) if task.halting is None else (task.field, task.halting.net)
    saves = task.saved_times is not None
    return _plan(tuple(map(_outline, nets)), dim, saves, task.settings.tableau)


_NetOutline = tuple[tuple[str, ...], tuple[tuple[int, bool, str], ...]]


def _outline(net: Net) -> _NetOutline:
    return net.inputs, tuple((w.shape[0], b is not None, name) for w, b, name in net.layers)


@cache
def _plan(nets: tuple[_NetOutline, ...], dim: int, saves: bool, tableau: Tableau) -> Plan:
    layers: list[LayerPlan] = []
    at = scratch = 0
    for halting, (parts, outline) in enumerate(nets):
        inputs = dim
        for i, (outputs, biased, activation) in enumerate(outline):
            timed = i == 0 and "t" in parts
            stride, time_first = inputs + timed, timed and parts[0] == "t"
            is_rate = halting and i == len(outline) - 1  # It takes a plain sum, not a product.
            wide = _padded(inputs), 1 if is_rate else _padded(outputs)
            end = at + outputs * stride
            starts = at + time_first, at if time_first else at + inputs, end if biased else -1
            layers.append(
                LayerPlan(inputs, outputs, *wide, activation, timed, stride, *starts, scratch)
            )
            inputs, at, scratch = outputs, end + biased * outputs, scratch + sum(wide)
    halts, nodes = len(nets) == 2, len(_gauss(tableau)[0])
    # Two halves of every weight, and of the widest input.
    widest = max(layer.wide_in for layer in layers)
    resident = 8 * (sum(layer.entries for layer in layers) + ROWS * widest) <= _MOST_RESIDENT_BYTES
    return Plan(
        *(tuple(layers), len(nets[0][1]), len(layers), halts, saves, resident),
        *(dim, _padded(dim), 2 * dim + 1 if halts else dim, -(-at // 16) * 16, scratch),
        *(tableau.order, tableau.adaptive, tableau.stages, len(tableau.dense)),
        *(nodes, nodes + tableau.adaptive),
    )


def _padded(width: int) -> int:
    return max(_NARROWEST, 1 << (width - 1).bit_length())


def _gauss(tableau: Tableau) -> tuple[quadrature.Array, quadrature.Array, quadrature.Array]:
    """The nodes inside a step, their weights, and the check and the roughness.

    Those two have weights for the nodes, the end and the start.
    """
    rule = quadrature.gauss(tableau.order, checked=tableau.adaptive)
    check = np.zeros(0) if rule.checks is None else np.roll([rule.checks[0], rule.roughness], -1, 1)
    return rule.nodes[rule.inside], rule.weights[rule.inside], check


# The rows of a method's table. First come its points, the stages and then the Gauss nodes: each has
# the weights of the slopes that give the state there, and in column PLACE how far into the step.
COLUMNS, PLACE = 8, 7
ERROR, QUADRATURE, CHECK, NULL_RULES, DENSE = 10, 11, 12, 14, 16


@cache
def method_table(tableau: Tableau, device: torch.device) -> Tensor:
    nodes, weights, check = _gauss(tableau)
    at_nodes = nodes[:, None] ** np.arange(1, len(tableau.dense) + 1) @ tableau.dense
    points = np.vstack([tableau.matrix, at_nodes])
    assert tableau.stages <= PLACE
    assert len(points) <= ERROR
    table = np.zeros((DENSE + len(tableau.dense), COLUMNS))
    parts = {0: points, ERROR: tableau.error or (), QUADRATURE: weights, CHECK: check}
    if tableau.adaptive:
        parts[NULL_RULES] = tableau.null_rules
    for first, part in (parts | {DENSE: tableau.dense}).items():
        rows = np.array(part, ndmin=2)
        table[first : first + len(rows), : rows.shape[1]] = rows
    table[: len(points), PLACE] = [*tableau.nodes, *nodes]
    return torch.tensor(table, dtype=torch.float32, device=device)


@cache
def direction(columns: int, device: torch.device) -> Tensor:
    """For each column of the scratch, its part in the fixed direction that watches the integral."""
    return torch.tensor(
        quadrature.random_direction([columns], 0), dtype=torch.float32, device=device
    )
