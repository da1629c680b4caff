"""Time the examples beside torchdiffeq or SciPy, and convolutional blocks beside torchdiffeq.

Each peer has the example's own weights, data and tolerances. Exits with 1 if the two disagree.
"""

import argparse
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares
from timing import Verdict, take_turns
from torch import Tensor, nn
from torchdiffeq import odeint

import haltode

UNIT = torch.tensor([0.0, 1.0])


class Pair(NamedTuple):
    """Each side returns what is compared: a gradient, or the fitted parameters."""

    ours: Callable[[], Tensor]
    peer: str
    theirs: Callable[[], Tensor]


def example(name: str) -> SimpleNamespace:
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / name)))


def gradient(loss: Callable[[], Tensor], weights: Sequence[Tensor]) -> Callable[[], Tensor]:
    def run() -> Tensor:
        torch.manual_seed(0)
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss(), weights)])

    return run


def across(
    field: Callable[[Tensor], Tensor], y: Tensor, lengths: Tensor, **options: float
) -> Tensor:
    """torchdiffeq has one clock, so each row's own interval is rescaled to [0, 1]."""
    return odeint(lambda s, y: lengths[:, None] * field(y), y, UNIT.to(y), **options)[1]


def latent_ode() -> Pair:
    code = example("latent_ode.py")
    seen, values, _ = code.series(64)

    class InTorchdiffeq(code.LatentODE):
        def encode(self, times: Tensor, values: Tensor) -> Tensor:
            h, ends = (
                torch.zeros(len(times), 16),
                nn.functional.pad(nn.functional.pad(times, (1, 0)), (0, 1), value=code.END),
            )
            for i in reversed(range(times.shape[1] + 1)):
                h = across(self.drift.net, h, ends[:, i] - ends[:, i + 1], **code.TOLERANCES)
                h = self.cell(values[:, i - 1, None], h) if i else h
            return h

        def decode(self, z0: Tensor, times: Tensor) -> Tensor:
            on_grid = odeint(self.dynamics, z0, code.GRID, **code.TOLERANCES).transpose(0, 1)
            return on_grid.take_along_dim(seen[..., None], 1)

    ours, theirs = code.LatentODE(), InTorchdiffeq()
    theirs.load_state_dict(ours.state_dict())
    runs = [gradient(partial(m.loss, seen, values), [*m.parameters()]) for m in (ours, theirs)]
    return Pair(runs[0], "torchdiffeq", runs[1])


def neural_cde() -> Pair:
    code = example("neural_cde.py")
    model, (times, points, areas) = code.NeuralCDE(), code.paths(64)

    def in_torchdiffeq() -> Tensor:
        z = torch.zeros(len(times), code.HIDDEN)
        for move in points.diff(dim=1).unbind(1):

            def field(s: Tensor, z: Tensor, move: Tensor = move) -> Tensor:
                return torch.einsum("bhc,bc->bh", model.net(z).view(-1, code.HIDDEN, 2), move)

            z = odeint(field, z, UNIT, **code.TOLERANCES)[1]
        return (model.readout(z)[:, 0] - areas).square().mean()

    weights = [*model.parameters()]
    ours = gradient(lambda: (model(times, points) - areas).square().mean(), weights)
    return Pair(ours, "torchdiffeq", gradient(in_torchdiffeq, weights))


def normalising_flow() -> Pair:
    code = example("normalising_flow.py")
    flow, x = code.Flow(), code.banana(256)[0]

    def in_torchdiffeq() -> Tensor:
        start = x, torch.zeros(len(x))
        z, log_volume = odeint(
            lambda t, y: flow.field(t.expand(len(x)), y), start, UNIT, **code.TOLERANCES
        )
        return (code.log_normal(z[1]) + log_volume[1]).mean()

    weights = [*flow.parameters()]
    ours = gradient(lambda: flow.log_density(x).mean(), weights)
    return Pair(ours, "torchdiffeq", gradient(in_torchdiffeq, weights))


def dosing() -> Pair:
    code = example("dosing.py")
    parameters = torch.tensor([0.5, 1.0, 20.0], dtype=torch.float64, requires_grad=True)
    times, order = torch.cat([code.sample_times, code.dose_times.clamp(max=code.END)], 1).sort()
    doses = torch.cat([0 * code.sample_times, code.amounts], 1).gather(1, order)

    def in_torchdiffeq() -> Tensor:
        *rates, volume = code.scaled(parameters)
        y, in_blood = times.new_zeros(len(times), 2), []
        for lengths, dose in zip(times.diff(prepend=0 * times[:, :1]).T, doses.T, strict=True):
            y = across(lambda y: code.field(None, y, rates), y, lengths, **code.TOLERANCES)
            y = y + torch.stack([dose, 0 * dose], 1)
            in_blood.append(y[:, 1] / volume)
        return code.misfit(torch.stack(in_blood, 1).gather(1, order.argsort()[:, :10]))

    ours = gradient(
        lambda: code.misfit(code.concentrations(parameters, code.sample_times)), [parameters]
    )
    return Pair(ours, "torchdiffeq", gradient(in_torchdiffeq, [parameters]))


def stiff_fit(method: str) -> Pair:
    code = example("stiff_fit.py")

    def residuals(log_k: np.ndarray) -> np.ndarray:
        return ((code.in_scipy(np.exp(log_k), method) - code.measured) / code.spread).ravel()

    def in_scipy() -> Tensor:
        # The default step of the differences would be lost in the solver's own error.
        return torch.tensor(least_squares(residuals, np.log(code.GUESS), diff_step=1e-4).x)

    return Pair(lambda: torch.tensor(code.fit().x), f"SciPy, {method}", in_scipy)


CASES = [
    *((f"`{case.__name__}`", case) for case in (latent_ode, neural_cde, normalising_flow, dosing)),
    *(("`stiff_fit`", partial(stiff_fit, method)) for method in ("Radau", "LSODA")),
]


def time_examples(verdict: Verdict) -> None:
    print("| case | ms | peer | ms | × peer | difference |\n|---|--:|---|--:|--:|--:|")
    for name, build in CASES:
        torch.manual_seed(0)
        ours, peer, theirs = build()
        difference = float((ours() - theirs()).norm() / theirs().norm())
        ms = take_turns({"ours": ours, peer: theirs}, rounds=5, seconds=0.3)
        ratio = ms[peer] / ms["ours"]
        cells = (
            name,
            f"{ms['ours']:,.1f}",
            peer,
            f"{ms[peer]:,.0f}",
            f"{ratio:.3g}",
            f"{difference:.0e}",
        )
        print("|", " | ".join(cells), "|", flush=True)
        if not difference < 1e-2:
            verdict.faults.append(f"{name}: it differs from {peer} by {difference:.0e}")
        if ratio < 1:
            verdict.below_target.append(f"{name}: {ratio:.2f}× {peer}")


def convolutional_blocks() -> Iterator[tuple[str, nn.Module, Tensor]]:
    """Blocks that are too large for `fused`, each with its name and its images."""
    convolution, norm = partial(nn.Conv2d, 32, 32, 3, padding=1), partial(nn.GroupNorm, 8, 32)
    for activation in (nn.SiLU, nn.ReLU):
        torch.manual_seed(0)
        net = nn.Sequential(convolution(), activation(), convolution())
        yield activation.__name__, net, torch.randn(16, 32, 14, 14)
    torch.manual_seed(0)
    net = nn.Sequential(norm(), nn.ReLU(), convolution(), norm(), nn.ReLU(), convolution(), norm())
    yield "GroupNorm and ReLU", net, torch.randn(16, 32, 6, 6)


def time_convolutional(name: str, net: nn.Module, x: Tensor, verdict: Verdict) -> None:
    """The errors are against backprop through 100 steps of rk4."""
    field = haltode.as_field(net)
    weights = [*field.parameters()]

    def in_haltode(**options: Any) -> Callable[[], Tensor]:
        return gradient(
            lambda: haltode.solve(field, x, t1=1.0, **options).y.square().mean(), weights
        )

    def in_torchdiffeq(**options: Any) -> Callable[[], Tensor]:
        return gradient(lambda: odeint(field, x, UNIT, **options)[1].square().mean(), weights)

    exact = in_torchdiffeq(method="rk4", options={"step_size": 0.01})()
    for rtol, atol in ((1e-3, 1e-3), (1e-4, 1e-6)):
        runs = {
            "torchdiffeq": in_torchdiffeq(rtol=rtol, atol=atol),
            "default": in_haltode(rtol=rtol, atol=atol),
            "backprop": in_haltode(rtol=rtol, atol=atol, adjoint="backprop"),
        }
        errors = {who: (run() - exact).norm() / exact.norm() for who, run in runs.items()}
        ms = take_turns(runs, rounds=3, seconds=0.3)
        case = f"{name}, {rtol:.0e}, {atol:.0e}"
        cells = [f"{ms[who]:,.0f} ms, {errors[who]:.0e}" for who in runs]
        print("|", " | ".join([case, *cells]), "|", flush=True)
        if (ratio := ms["default"] / ms["torchdiffeq"]) > 2:
            verdict.below_target.append(f"{case}: {ratio:.1f} times backprop's time, not 2")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["examples", "kinks"], help="one of the two tables")
    only, verdict = parser.parse_args().only, Verdict([], [])
    if only != "kinks":
        time_examples(verdict)
    if only != "examples":
        print("\n| block, rtol, atol | torchdiffeq | default | `backprop` |\n|---|--:|--:|--:|")
        for block in convolutional_blocks():
            time_convolutional(*block, verdict)
    return verdict.report()


if __name__ == "__main__":
    sys.exit(main())
