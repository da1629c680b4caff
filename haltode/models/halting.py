"""The halting block: a neural ODE that learns, for each sample, how long to integrate."""

import warnings
from dataclasses import dataclass
from functools import cache

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn

from haltode.choices import AdjointName, Engine, Method, Readout, check_choice
from haltode.errors import EngineError
from haltode.models.halting_system import solve_in_torch
from haltode.sensitivity.fused import solve_fused
from haltode.solvers.eager import never_traced
from haltode.solvers.fused import native
from haltode.solvers.fused.recognise import recognise
from haltode.solvers.fused.task import Halting, Task
from haltode.solvers.results import Stats, Status
from haltode.solvers.settings import (
    DEFAULT_ADJOINT,
    DEFAULT_METHOD,
    Adjoint,
    Settings,
    check_number,
)
from haltode.solving.arguments import check_states

_NOT_BUILT = (
    "haltode's native kernel was not built. Install a C++ compiler (g++ or clang++), then "
    "reinstall haltode with `pip install --no-cache-dir --force-reinstall --no-deps`"
)


@dataclass(frozen=True)
class HaltingOutput:
    readout: Float[Tensor, "batch ..."]
    state: Float[Tensor, "batch ..."]  # x at the stop
    time: Float[Tensor, " batch"]
    halted: Bool[Tensor, " batch"]  # false where the sample ran to `t_max`, or failed
    status: Int64[Tensor, " batch"]
    stats: Stats


class HaltingODE(nn.Module):
    """Integrates each sample until it has accumulated enough halting mass.

    From [x, A, x̄] = [x₀, 0, 0], with rate = halting(x) + h_min:

        dx/dt = field(x)      dA/dt = rate      dx̄/dt = rate · x

    until A = 1 − eps, or until `t_max`. The stop time is differentiable, so adding its mean to the
    loss teaches the block to stop sooner.

    Args:
        field: Maps x, (B, ...), to dx/dt of the same shape.
        halting: Maps x to a non-negative rate, (B,) or (B, 1).
        readout: "mean_field" is x̄ + (1 − A) · x at the stop; "endpoint" is x.
        time_dependent: Call both as `f(t, x)`, with `t` of shape (B,).
        detach_time: Treat each stop time as a constant, in `time` and in the readout.
        engine: "auto" takes "fused" wherever it can run, and "batched" otherwise.
        diffusion: Maps x to the scale of the noise in each of its entries, which adds
            diffusion(x) dW to dx. A has no noise, so the stop time stays differentiable.

    The other arguments are those of `haltode.solve`.
    """

    def __init__(
        self,
        field: nn.Module,
        halting: nn.Module,
        *,
        t_max: float = 2.5,
        eps: float = 1e-4,
        h_min: float = 0.0,
        readout: Readout = "mean_field",
        time_dependent: bool = False,
        detach_time: bool = False,
        method: Method = DEFAULT_METHOD,
        adjoint: AdjointName | Adjoint = DEFAULT_ADJOINT,
        engine: Engine = "auto",
        rtol: float = 1e-4,
        atol: float = 1e-6,
        dt: float | None = None,
        dt_max: float | None = None,
        diffusion: nn.Module | None = None,
        max_steps: int = 10_000,
        throw: bool = True,
        compile: bool = False,
    ) -> None:
        super().__init__()
        self.field, self.halting, self.diffusion = field, halting, diffusion
        self.t_max, self.eps, self.h_min, self.readout = t_max, eps, h_min, readout
        self.time_dependent, self.detach_time = time_dependent, detach_time
        self.method, self.adjoint, self.engine = method, adjoint, engine
        self.rtol, self.atol, self.dt, self.dt_max = rtol, atol, dt, dt_max
        self.max_steps, self.throw = max_steps, throw
        self.compile_steps = compile  # `compile` is a method of every module.
        self._settings()

    def extra_repr(self) -> str:
        return f"t_max={self.t_max}, method={self.method!r}, engine={self.engine!r}"

    @never_traced
    def forward(self, x: Float[Tensor, "batch ..."], seed: int | None = None) -> HaltingOutput:
        """`seed` fixes the noise, if there is any."""
        x = check_states("x", x)
        settings = self._settings()
        if task := self._fused_task(x, settings):
            (state, time, mean_field, _), counts = solve_fused(native.forward, task, x)
            status, steps, rejected, evaluations = counts.unbind()
            stats = Stats(steps, rejected, evaluations, "fused")
            assert mean_field is not None
        else:
            state, mean_field, time, status, stats = solve_in_torch(self, x, settings, seed)
        readout = mean_field if self.readout == "mean_field" else state
        time = time.detach() if self.detach_time else time
        return HaltingOutput(readout, state, time, status == Status.EVENT.value, status, stats)

    def _settings(self) -> Settings:
        """Checked at every call, because the attributes may be changed between calls."""
        noisy = self.diffusion is not None
        for name in ("field", "halting", "diffusion")[: 2 + noisy]:
            if not callable(getattr(self, name)):
                raise TypeError(f"`{name}` must be an nn.Module, not {getattr(self, name)!r}.")
        for name in ("t_max", "eps", "atol"):
            check_number(name, getattr(self, name))
        check_number("h_min", self.h_min, zero=True)
        check_choice("readout", self.readout, Readout)
        if self.eps >= 1:
            raise ValueError(f"`eps` must be below 1, since A stops at 1 − eps; it is {self.eps}.")
        return Settings.check(
            *(self.method, self.adjoint, self.engine, self.rtol, self.atol),
            *(self.dt, self.dt_max, self.max_steps, self.throw),
            noisy=noisy,
            compile=self.compile_steps,
        )

    def _fused_task(self, x: Tensor, settings: Settings) -> Task | None:
        """This block as the kernel takes it, or None if another engine is to run."""
        if settings.engine not in ("auto", "fused") or settings.noisy or settings.implicit:
            return None
        try:
            if not x.is_cpu or x.dtype != torch.float32 or x.ndim != 2:
                raise EngineError(
                    "it takes float32 of shape (batch, features) on the CPU, and x is "
                    f"{x.dtype} of shape {tuple(x.shape)} on {x.device}"
                )
            if settings.adjoint.name != "gauss":
                raise EngineError(f"it has the gauss adjoint, not {settings.adjoint.name}")
            if settings.adjoint.checkpoint_every is not None:
                raise EngineError("it has no checkpoints")
            dim = x.shape[1]
            field = recognise("field", self.field, dim, dim, self.time_dependent)
            halting = recognise("halting", self.halting, dim, 1, self.time_dependent)
            if native.kernel() is None:
                if settings.engine == "auto":
                    _warn_once_that_the_kernel_is_missing()
                raise EngineError(_NOT_BUILT)
        except EngineError as reason:
            if settings.engine == "auto":
                return None
            raise EngineError(
                f"The fused engine cannot run this block: {reason}. Pass engine='auto' or "
                "'batched', which take any module."
            ) from None
        return Task(
            field,
            Halting(halting, 1 - self.eps, self.h_min, self.detach_time),
            0.0,
            self.t_max,
            None,
            settings,
        )


@cache
def _warn_once_that_the_kernel_is_missing() -> None:
    warnings.warn(f"{_NOT_BUILT}. Until then the slower batched engine runs.", stacklevel=2)
