"""The halting block: a neural ODE that learns, for each sample, how long to integrate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter, is_
from typing import Any

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn

from haltode._torch import never_compiled, tree_map
from haltode.choices import AdjointName, Calculus, EngineName, MethodName, Readout
from haltode.core.functions import StateLayout, UserFunction
from haltode.core.solution import Stats, Status
from haltode.core.system import Threshold
from haltode.frontend.arguments import build_problem, read_args, read_state
from haltode.frontend.complex_states import in_real_numbers
from haltode.frontend.solve import run_engine, solver_mode
from haltode.options import DEFAULT_ADJOINT, DEFAULT_METHOD, Adjoint, Settings, check_number
from haltode.spelling import check_choice

_EVENT = Status.EVENT.value
_SOLVER_OPTIONS = "engine", "rtol", "atol", "dt", "dt_max", "max_steps", "throw", "calculus"
_options_of = attrgetter(
    "method", "adjoint", *_SOLVER_OPTIONS, "t_max", "eps", "h_min", "readout", "compile_steps"
)


@dataclass(frozen=True)
class HaltingOutput:
    """`readout`, `state` and `states` have the structure of x: a tensor, or a tuple or dict."""

    readout: Any
    state: Any  # x at the stop
    time: Float[Tensor, " batch"]
    halted: Bool[Tensor, " batch"]  # false where the sample ran to `t_max`, or failed
    status: Int64[Tensor, " batch"]
    stats: Stats
    states: Any = None  # (batch, times, ...) at `t_eval`; after its stop, a sample holds its state


class HaltingODE(nn.Module):
    """Integrates each sample until it has accumulated enough halting mass.

    From [x, A, x̄] = [x₀, 0, 0], with rate = halting(x) + h_min:

        dx/dt = field(x)      dA/dt = rate      dx̄/dt = rate · x

    until A = 1 − eps, or until `t_max`. The stop time is differentiable, so adding its mean to the
    loss teaches the block to stop sooner.

    Args:
        field: Maps x to dx/dt of the same shape. x is (B, ...), or a tuple or dict of such.
        halting: Maps x to a non-negative rate, (B,) or (B, 1).
        readout: "mean_field" is x̄ + (1 − A) · x at the stop; "endpoint" is x, and needs no x̄.
        time_dependent: Call both as `f(t, x)`, with `t` of shape (B,).
        detach_time: Treat each stop time as a constant, in `time` and in the readout.
        engine: "auto" takes "fused" wherever it can run, and "batched" otherwise.
        diffusion: Maps x to the scale of the noise in each of its entries, or to (B, ..., M) for M
            noises that they share, which adds diffusion(x) dW to dx. A has no noise, so the stop
            time stays differentiable.

    The other arguments are those of `haltode.solve`.
    """

    _checked: tuple[tuple[object, ...], Settings] | None = None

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
        method: MethodName = DEFAULT_METHOD,
        adjoint: AdjointName | Adjoint = DEFAULT_ADJOINT,
        engine: EngineName = "auto",
        rtol: float = 1e-4,
        atol: float = 1e-6,
        dt: float | None = None,
        dt_max: float | None = None,
        diffusion: nn.Module | None = None,
        calculus: Calculus = "ito",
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
        self.max_steps, self.throw, self.calculus = max_steps, throw, calculus
        self.compile_steps = compile  # `compile` is a method of every module.
        self._settings(field, halting)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the checked settings, so that a pickled block names no private class."""
        return super().__getstate__() | {"_checked": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_checked": None})  # Earlier releases pickled them.
        if "calculus" not in state:
            self.calculus = "ito"
            # All SDEs then had torchsde's noise, and a seed is to give what it gave.
            if self.diffusion is not None:
                self.engine = "torchsde"

    def extra_repr(self) -> str:
        return f"t_max={self.t_max}, method={self.method!r}, engine={self.engine!r}"

    @never_compiled
    def forward(
        self,
        x: Any,
        seed: int | None = None,
        *,
        args: Any = None,
        t_eval: Tensor | Sequence[float] | None = None,
    ) -> HaltingOutput:
        """Integrate each sample of `x` to its own stop.

        Args:
            seed: Fixes the noise, if there is any.
            args: Per-sample data as in `haltode.solve`, given last to each of the modules.
            t_eval: Times at which to save x in `states`, (N,) or (B, N).
        """
        flat, layout = read_state(x, "x")
        field, halting, diffusion = self.field, self.halting, self.diffusion
        settings, row_data = self._settings(field, halting), read_args(args, flat.shape[0])
        timed, size = self.time_dependent, flat.shape[1]
        averages = self.readout == "mean_field"
        integrand = _HaltingIntegrand(halting, self.h_min, timed, layout, averages)
        with solver_mode(flat.device):
            # A and x̄ are the quadrature variables, and the stop is a threshold of A.
            problem = build_problem(
                field if timed else _Autonomous(field),
                flat,
                layout,
                0.0,
                self.t_max,
                settings,
                event=Threshold(size, 1 - self.eps),
                integrand=UserFunction("halting", integrand, layout),
                quadrature_sizes=(1, size) if averages else (1,),
                diffusion=diffusion if timed or diffusion is None else _Autonomous(diffusion),
                args=row_data,
                t_eval=t_eval,
                seed=seed,
                detach_time=self.detach_time,
            )
            _, result = run_engine(in_real_numbers(problem), "block")
        readout = state = result.y
        if averages:
            mass, mean = result.quadratures
            readout = mean.addcmul(torch.rsub(mass, 1), state)
        return HaltingOutput(
            readout=layout.unflatten(readout),
            state=layout.unflatten(state),
            time=result.t.detach() if self.detach_time else result.t,
            halted=result.status.eq(_EVENT),
            status=result.status,
            stats=result.stats,
            states=None
            if result.ys is None
            else layout.unflatten(result.ys[..., :size].contiguous()),
        )

    def _settings(self, field: object, halting: object) -> Settings:
        """The attributes may be changed between calls, and are then checked again."""
        diffusion = self.diffusion
        noisy = diffusion is not None
        for name, part in (("field", field), ("halting", halting), ("diffusion", diffusion)):
            if not callable(part) and (noisy or name != "diffusion"):
                raise TypeError(f"`{name}` must be an nn.Module, not {part!r}.")
        options = *_options_of(self), noisy
        if self._checked is not None and all(map(is_, options, self._checked[0])):
            return self._checked[1]
        for name in ("t_max", "eps", "atol"):
            check_number(name, getattr(self, name))
        check_number("h_min", self.h_min, zero=True)
        check_choice("readout", self.readout, Readout)
        if self.eps >= 1:
            raise ValueError(f"`eps` must be below 1, since A stops at 1 − eps; it is {self.eps}.")
        named = {name: getattr(self, name) for name in _SOLVER_OPTIONS}
        settings = Settings.check(
            self.method, self.adjoint, noisy=noisy, compile=self.compile_steps, **named
        )
        self._checked = options, settings
        return settings


class _Autonomous:
    """A function of x, as one of t and x."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.__wrapped__ = function

    def __call__(self, t: Tensor, x: Any, *args: Any) -> Any:
        return self.__wrapped__(x, *args)


class _HaltingIntegrand:
    """[dA/dt, dx̄/dt] = [rate, rate · x], from a halting unit. Unless it `averages`, no x̄."""

    def __init__(
        self,
        halting: Callable[..., Tensor],
        h_min: float,
        timed: bool,
        layout: StateLayout,
        averages: bool,
    ) -> None:
        self.__wrapped__, self.h_min, self.timed, self.layout = halting, h_min, timed, layout
        self.averages = averages

    def __call__(self, t: Tensor, x: Any, *args: Any) -> Tensor:
        layout = self.layout
        rows = (x if layout.tree is None else layout.parts("x", x)[0]).shape[0]
        flat = x if layout.flat else layout.flatten("x", x, rows, t.dtype)
        # The unit may change its input in place.
        copy = x.clone() if layout.tree is None else tree_map(torch.clone, x)
        rate = self.__wrapped__(t, copy, *args) if self.timed else self.__wrapped__(copy, *args)
        if rate.shape != (rows, 1):
            # A bare `squeeze()` leaves no axis at all once a single row remains.
            if rate.ndim > 1 or rate.numel() != rows:
                raise ValueError(
                    f"`halting` returned shape {tuple(rate.shape)} for {rows} rows. It must give "
                    f"one rate for each: ({rows},) or ({rows}, 1)."
                )
            rate = rate.reshape(rows, 1)
        if self.h_min:
            rate = rate + self.h_min
        return (torch.cat([rate, rate * flat], 1) if self.averages else rate).type_as(flat)
