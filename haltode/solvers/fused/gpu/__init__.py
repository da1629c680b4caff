"""The fused kernel on CUDA. Triton is imported only when a task is launched."""

from torch import Tensor

from haltode.solvers.fused.task import Counts, Stops, Tape, Task


def forward(task: Task, x0: Tensor, record: bool) -> tuple[Stops, Counts, Tape | None]:
    """The GPU's `Kernel`, for a task against which `why_not` has nothing."""
    from haltode.solvers.fused.gpu import launch

    return launch.forward(task, x0, record)
