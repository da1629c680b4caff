"""Complex states, parameters and `args`, against closed forms that autograd can follow."""

import math

import pytest
import torch
from support.numerics import TIGHT, close, grads, same_gradients
from torch import nn, view_as_real

import haltode
from haltode import Event, Impulse, Interpolant


def complex_tensor(like, values):
    dtype = like.dtype.to_complex()
    return torch.tensor(values, dtype=dtype, device=like.device, requires_grad=True)


def same_complex_gradients(got, exact, *inputs):
    assert got.dtype == exact.dtype
    ours, theirs = (torch.stack([x.real, x.imag], -1) for x in (got, exact))
    weights = torch.linspace(1, 2, ours.numel()).to(ours).view_as(ours)
    pairs = zip(grads(ours * weights, *inputs), grads(theirs * weights, *inputs), strict=True)
    for a, b in ((got, exact), *pairs):
        bound = 1e-6 if ours.dtype == torch.float64 else 2e-4
        assert (a - b).abs().max() <= bound * b.abs().max(), f"got {a}, want {b}"


@pytest.mark.never(on_host=[True], engine=["torchdiffeq"])
def test_a_rabi_oscillation_stops_at_half_its_population(solve, tensor):
    # H = (Ω σ₊ + Ω* σ₋)/2 excites sin²(|Ω|t/2), which is ½ at T = π/(2|Ω|).
    def field(t, psi, rabi):
        return -0.5j * torch.stack([rabi.conj() * psi[:, 1], rabi * psi[:, 0]], 1)

    def exact(t):
        angle = rabi.abs() * t / 2
        return torch.stack([angle.cos() + 0j, -1j * rabi.sgn() * angle.sin()], 1)

    rabi = complex_tensor(tensor(0.0), [1 + 1j, 0.5 - 2j])
    psi0 = complex_tensor(tensor(0.0), [[1, 0], [1, 0]])
    sol = solve(
        field, psi0, t1=9.0, event=lambda t, y, _: y[:, 1].abs() ** 2 - 0.5, args=rabi, t_eval=[0.3]
    )
    stop = math.pi / 2 / rabi.abs()
    same_complex_gradients(sol.t + 0j, stop + 0j, rabi)
    same_complex_gradients(sol.y, exact(stop), rabi)
    same_complex_gradients(sol.ys[:, 0], exact(0.3), rabi)
    same_complex_gradients(sol.evaluate(0.6), exact(0.6), rabi)


@pytest.mark.never(on_host=[True], engine=["torchdiffeq"])
def test_a_complex_layer_gives_its_matrix_exponential(solve, tensor):
    torch.manual_seed(0)
    y0 = complex_tensor(tensor(0.0), [[1, 1j], [0.5 - 1j, 2]])
    layer = nn.Linear(2, 2, bias=False, dtype=y0.dtype, device=y0.device)
    sol = solve(lambda t, y: -1j * layer(y), y0, t1=1.0)
    same_complex_gradients(sol.y, y0 @ (-1j * layer.weight.T).matrix_exp(), y0, layer.weight)


@pytest.mark.only(adjoint=["gauss"], engine=["fused"], on_host=[False])
def test_a_dict_of_real_and_complex_tensors_takes_resets_and_impulses(solve, tensor):
    rate, kick = complex_tensor(tensor(0.0), -0.2 + 2j), complex_tensor(tensor(0.0), [[[1j, 2]]])
    y0 = {"z": complex_tensor(rate.real, [[1j, 1 + 1j]]), "clock": tensor([0.25], True)}
    events = [
        Event(
            lambda t, y: y["clock"] - 1,
            reset=lambda t, y: {"z": y["z"].conj(), "clock": y["clock"] - 1},
        ),
        Impulse([1.0], {"z": kick, "clock": tensor([[0.0]])}),
        Impulse([1.25], kick, apply=lambda t, y, value: y | {"z": y["z"] * value}),
    ]
    sol = solve(
        lambda t, y: {"z": rate * y["z"], "clock": torch.ones_like(t)}, y0, t1=1.5, event=events
    )
    at_reset = (y0["z"] * (rate * (1 - y0["clock"])).exp()).conj()
    kicked = at_reset * (rate * y0["clock"]).exp() + kick[0]
    exact = kicked * kick[0] * (rate / 2).exp()
    same_complex_gradients(sol.y["z"], exact, rate, kick, *y0.values())
    same_gradients(sol.y["clock"], y0["clock"] + 0.5, y0["clock"])


@pytest.mark.parametrize("where", ["closed over", "args", "args of each row"])
def test_a_signal_may_be_complex(engine, tensor, where):
    pulse, times = complex_tensor(tensor(0.0), [1j, 2, -1 + 1j]), tensor([0.0, 0.5, 1.0])
    signal = Interpolant(times, pulse)
    if where == "args of each row":
        signal = Interpolant(times.expand(2, 3), pulse.expand(2, 3))
    y0 = complex_tensor(times, [1, 1j])
    sol = haltode.solve(
        lambda t, y, u=signal: u(t) * y,
        y0,
        t1=1.0,
        args=None if where == "closed over" else signal,
        engine=engine,
        **TIGHT,
    )
    same_complex_gradients(sol.y, y0 * torch.trapezoid(pulse, times).exp(), pulse)


def test_a_real_state_takes_complex_args(engine, tensor):
    y0, rate = tensor([1.0, 2.0]), complex_tensor(tensor(0.0), [1j, 0.5 + 0.5j])
    sol = haltode.solve(
        lambda t, y, rate: (rate**2).real * y, y0, t1=1.0, args=rate, engine=engine, **TIGHT
    )
    same_complex_gradients(sol.y + 0j, y0 * (rate**2).real.exp() + 0j, rate)


def test_a_halting_block_takes_complex_args_but_no_complex_state(engine, tensor):
    x, c = tensor([[1.0], [2.0]]), complex_tensor(tensor(0.0), [[1 + 1j], [2 - 1j]])
    block = haltode.HaltingODE(
        lambda x, c: {"a": c.imag * x["a"]}, lambda x, c: c.real, eps=0.5, engine=engine, **TIGHT
    )
    state = block({"a": x}, args=c).state["a"]
    same_complex_gradients(state + 0j, x * (0.5 * c.imag / c.real).exp() + 0j, c)
    with pytest.raises(TypeError, match="`x` must be real"):
        block(c, args=c)


def test_each_entry_has_its_atol_in_both_parts(device, tensor):
    def steps(atol, y0):
        y0 = complex_tensor(tensor(0.0), [y0]).detach()
        sol = haltode.solve(lambda t, y: -y, y0, t1=5.0, rtol=1e-13, atol=tensor(atol))
        return sol.stats.steps.item()

    for y0 in ([1, 0], [1j, 0]):
        assert steps([1e-10, 1.0], y0) > 5 * steps([1.0, 1e-10], y0)


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_torch_func_goes_through_a_complex_solve(device, tensor, transform):
    def solved(w):
        return haltode.solve(lambda t, y: 1j * w * y, y0 * w, t1=1.0, **TIGHT).y

    y0, w = complex_tensor(tensor(0.0), [1 + 2j]).detach(), tensor(0.7)
    slope = transform(lambda w: view_as_real(solved(w)))(w)
    close(slope, view_as_real(y0 * (1 + 1j * w) * (1j * w).exp()))


@pytest.mark.parametrize("shared", [False, True], ids=["diagonal", "shared"])
def test_a_complex_diffusion_multiplies_a_real_noise(engine, tensor, shared):
    # dz = iσz ∘ dW has z = z₀ exp(iσW), and dx = dW gives the same W.
    def solve(diffusion, y0):
        options = {"calculus": "stratonovich", "method": "rk4", "dt": 0.002, "seed": 1}
        return haltode.solve(
            lambda t, y: 0 * y,
            y0,
            t1=0.05,
            diffusion=lambda t, y: diffusion(y)[..., None] if shared else diffusion(y),
            engine=engine,
            **options,
        ).y

    sigma, z0 = tensor(0.2, True), complex_tensor(tensor(0.0), [[1, 1j], [2, 1 - 1j]])
    brownian = solve(torch.ones_like, tensor([[0.0, 0.0], [0.0, 0.0]]))
    z = solve(lambda z: 1j * sigma * z, z0)
    same_complex_gradients(z, z0 * (1j * sigma * brownian).exp(), sigma, z0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"event": lambda t, y: y[:, 0]}, r"`event` returned complex .* `\.abs\(\)`\."),
        ({"y0": torch.ones(3, 2)}, "`field` returned complex .* make that tensor of `y0` complex"),
        ({"field": lambda t, y: y[:, :1]}, r"shape \(3, 1\) for a state of shape \(3, 2\)"),
        ({"diffusion": lambda t, y: y, "method": "milstein", "dt": 0.1}, "real states only"),
        ({"t1": torch.tensor(1j)}, "`t1` must be real"),
        ({"y0": (torch.ones(3) * 1j, torch.ones(3).double())}, "must agree in batch size, type"),
    ],
)
def test_a_mistake_is_named_in_the_users_terms(change, message):
    call = {"field": lambda t, y: 1j * y, "y0": torch.ones(3, 2) * 1j, "t1": 1.0}
    with pytest.raises((TypeError, ValueError), match=message):
        haltode.solve(**call | change)
