"""`odeint`, `odeint_adjoint` and `odeint_event`, against torchdiffeq and closed forms."""

import inspect
import math

import pytest
import torch
import torchdiffeq
from support.numerics import close, grads, relative_error, same_gradients
from torch import nn
from torch.autograd import forward_ad

import haltode

ADJOINTS = {name: name for name in ("gauss", "quadrature", "backsolve", "backprop")}
ADJOINTS["checkpointed"] = haltode.Adjoint(checkpoint_every=3)
each_adjoint = pytest.mark.parametrize("adjoint", ADJOINTS.values(), ids=ADJOINTS)
TIGHT = {"rtol": 1e-9, "atol": 1e-11}


@pytest.fixture
def ours_only(monkeypatch):
    """Gives torchdiffeq's `odeint`, and makes sure that haltode does not hand on to it."""
    real = torchdiffeq.odeint
    for name in ("odeint", "odeint_adjoint"):
        monkeypatch.delattr(torchdiffeq, name)
    return real


class Coupled(nn.Module):
    """Its rows are not independent, and it needs a scalar time."""

    def __init__(self, device):
        super().__init__()
        self.net = nn.Linear(2, 2, dtype=torch.float64, device=device)

    def forward(self, t, y):
        assert t.shape == ()
        return self.net(y).tanh() * t.cos() - y.mean(0)


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint", "odeint_event"])
def test_the_signatures_are_torchdiffeqs(name):
    def describe(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [
            (p.name, p.kind, getattr(p.default, "__name__", p.default))
            for p in parameters
            if p.name != "adjoint"
        ]

    assert describe(haltode) == describe(torchdiffeq)


@each_adjoint
@pytest.mark.parametrize(
    "times", [[0.0, 0.4, 1.5], [1.0, 0.9, -0.5]], ids=["forwards", "backwards"]
)
def test_values_and_gradients_are_torchdiffeqs(device, tensor, ours_only, adjoint, times):
    func, y0, t = Coupled(device), tensor([[1.0, 0.0], [0.5, -2.0]], True), tensor(times, True)
    got = haltode.odeint(func, y0, t, adjoint=adjoint, **TIGHT)
    same_gradients(got, ours_only(func, y0, t, rtol=1e-12, atol=1e-12), y0, t, *func.parameters())


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("options", [None, {"step_size": 0.13}], ids=["on t", "step_size"])
@pytest.mark.parametrize("method", ["euler", "heun2", "midpoint", "rk4"])
def test_fixed_steps_are_the_same_steps(device, tensor, ours_only, method, options, sign):
    func, y0 = Coupled(device), tensor([[1.0, 0.0], [0.5, -2.0]], True)
    t, settings = sign * tensor([0.0, 0.3, 0.39, 1.0]), {"method": method, "options": options}
    want = ours_only(func, y0, t, **settings)
    got = haltode.odeint(func, y0, t, adjoint="backprop", **settings)
    same_gradients(got, want, y0, func.net.weight, rtol=1e-10)
    for adjoint in ("gauss", "backsolve", ADJOINTS["checkpointed"]):
        close(haltode.odeint(func, y0, t, adjoint=adjoint, **settings), want, 1e-12, 1e-14)


@pytest.mark.parametrize("options", [None, {"step_size": 0.13}], ids=["on t", "step_size"])
@each_adjoint
def test_fixed_steps_have_the_right_gradient(device, tensor, ours_only, adjoint, options):
    k, t = tensor(0.5, True), tensor([0.0, 0.13, 0.26, 0.39, 0.52, 0.6])
    ys = haltode.odeint(
        lambda t, y: -k * y, k**0, t, method="rk4", options=options, adjoint=adjoint
    )
    same_gradients(ys, (-k * t).exp(), k, rtol=1e-5)


@pytest.mark.parametrize("adjoint", [None, "backsolve"])
def test_the_adjoint_takes_tuples_branches_on_time_and_heeds_adjoint_params(
    device, tensor, ours_only, adjoint
):
    a, b = tensor(0.5, True), tensor(2.0, True)
    ignored = b * 1

    def func(t, y):
        return [a * y[0] if t < 1 else -a * y[0], ignored]

    y0, t = (tensor([[1.0, 2.0]], True), tensor(0.0)), tensor([0.0, 1.5])
    options = {"method": "dopri5", "options": {"jump_t": tensor([1.0]), "max_step": 0.5}}
    extras = {"adjoint_params": [a], "adjoint_options": {"norm": "seminorm"}, "adjoint_rtol": 1e-8}
    x, z = haltode.odeint_adjoint(
        func, y0, t, atol=(1e-9, 1e-8), adjoint=adjoint, **options, **extras
    )
    close(z, [0, 3])
    same_gradients(x[1], y0[0] * (a / 2).exp(), a, y0[0])
    (x.sum() + z.sum()).backward()
    assert b.grad is None


def test_the_adjoint_is_right_under_a_small_upstream_gradient(device, tensor, ours_only):
    y0, turn = tensor([0.0, 0.0], True), tensor([[0.0, 10.0], [-10.0, 0.0]])
    options = {"adjoint_params": (), "rtol": 1e-4, "atol": 1e-6}
    ys = haltode.odeint_adjoint(lambda t, y: turn @ y, y0, tensor([0.0, 1.0]), **options)
    assert relative_error(grads(1e-8 * ys[-1, 0], y0)[0], 1e-8 * torch.matrix_exp(turn)[0]) < 2e-3


@pytest.mark.parametrize("method", ["tsit5", "radau5"])
def test_our_own_methods_are_there_too(device, tensor, ours_only, method):
    k, t = tensor(0.5, True), tensor([0.0, 1.0])
    same_gradients(haltode.odeint(lambda t, y: -k * y, k**0, t, method=method), (-k * t).exp(), k)


@pytest.mark.parametrize("reverse_time", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "dopri8"},
        {"method": "rk4", "options": {"step_size": 0.01}, "adjoint": "gauss"},
        {"odeint_interface": haltode.odeint_adjoint},
        {"odeint_interface": torchdiffeq.odeint_adjoint},
        *({"adjoint": adjoint} for adjoint in ADJOINTS.values()),
    ],
    ids=["default", "dopri8", "rk4", "our adjoint", "their adjoint", *ADJOINTS],
)
def test_an_event_has_gradients_in_its_own_parameters(device, tensor, options, reverse_time):
    class Decay(nn.Module):
        def __init__(self):
            super().__init__()
            self.k = nn.Parameter(tensor(-0.7 if reverse_time else 0.7))

        def forward(self, t, y):
            return -self.k * y[0], torch.ones_like(y[1])

    func, x0, c, t0 = Decay(), tensor([1.5], True), tensor(1.2, True), tensor(0.5, True)
    t, (x, clock) = haltode.odeint_event(
        func,
        (x0, tensor(0.0)),
        t0,
        event_fn=lambda t, y: torch.cat([y[0] + 5, c - y[0]]),
        reverse_time=reverse_time,
        **{"rtol": 1e-12, "atol": 1e-13} | options,
    )
    assert (t.shape, x.shape, clock.shape) == ((), (2, 1), (2,))
    span = (x0[0] / c).log() / func.k
    got, exact = torch.stack([t, x[1, 0], clock[1]]), torch.stack([t0 + span, c, span])
    same_gradients(
        got, exact, func.k, x0, c, t0, rtol=1e-5 if "dopri8" in options.values() else None
    )


@pytest.mark.parametrize("options", [{}, {"adjoint": "backprop"}], ids=["default", "ours"])
def test_an_event_has_second_derivatives(device, tensor, options):
    theta = tensor(1.0, True)
    t, _ = haltode.odeint_event(
        lambda t, y: theta * y,
        theta**0,
        0 * theta,
        event_fn=lambda t, y: y - math.e,
        **TIGHT,
        **options,
    )
    (first,) = torch.autograd.grad(t, theta, create_graph=True)
    close(torch.stack([t, first, *torch.autograd.grad(first, theta)]), [1, -1, 2])


@pytest.mark.parametrize("options", [{}, {"adjoint": "gauss"}], ids=["default", "ours"])
def test_an_event_that_is_zero_at_the_start_fires_there_as_in_torchdiffeq(device, tensor, options):
    call = {"func": lambda t, y: 1 + y, "y0": tensor([0.0]), "t0": tensor(2.0), **options}
    assert haltode.odeint_event(**call, event_fn=lambda t, y: y)[0] == 2


@each_adjoint
def test_odeint_with_an_event_takes_its_time_as_a_constant(device, tensor, ours_only, adjoint):
    k, span = tensor(0.7, True), tensor([0.0, 1.0])
    options = {"event_fn": lambda t, y: y - 1, "adjoint_params": [k], "adjoint": adjoint}
    t, ys = haltode.odeint_adjoint(lambda t, y: -k * y, tensor(4.0), span, **options)
    close(torch.cat([t[None], ys]), [math.log(4) / 0.7, 4, 1])
    close(torch.stack(grads(t, k) + grads(ys, k)), [0, -math.log(4) / 0.7])


class Traced(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 2)

    def forward(self, t, y):
        return self.net(y) if y.is_floating_point() else 1j * y

    def callback_step(self, t, y, dt):
        self.stepped = True


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize(
    "change",
    [
        {"method": "dopri8"},
        {"method": "heun3"},
        {"atol": torch.inf},
        {"method": "dopri5", "options": {"safety": 0.8}},
        {"y0": torch.ones(2, dtype=torch.complex64)},
        {"rtol": 0},
        {"func": Traced()},
    ],
    ids=["dopri8", "heun3", "no atol", "options", "complex", "no rtol", "callbacks"],
)
def test_what_we_do_not_implement_is_handed_on(name, change):
    call = {"func": lambda t, y: -y, "y0": torch.ones(2), "t": torch.tensor([0.0, 1.0])}
    call |= (
        {"rtol": 1e-3, "atol": 1e-3} | change | ({} if name == "odeint" else {"adjoint_params": ()})
    )
    assert torch.equal(getattr(haltode, name)(**call), getattr(torchdiffeq, name)(**call))
    with pytest.raises(
        ValueError, match="Only haltode has the gauss adjoint, and only torchdiffeq"
    ):
        getattr(haltode, name)(**call, adjoint="gauss")


def test_dropout_and_failures_behave_as_in_torchdiffeq():
    def run(module, func):
        torch.manual_seed(0)
        t = torch.linspace(0, 1, 9)
        return module.odeint_adjoint(
            func, torch.full((9,), 9.0), t, method="rk4", adjoint_params=()
        )

    for func in (lambda t, y: nn.functional.dropout(y, 1e-9), lambda t, y: y**2):
        torch.testing.assert_close(run(haltode, func), run(torchdiffeq, func), equal_nan=True)
    with pytest.raises(ValueError, match="adjoint_params"):
        haltode.odeint_adjoint(lambda t, y: y, torch.ones(1), torch.tensor([0.0, 1.0]))


def test_batch_norm_is_fine_within_one_system(device, tensor, ours_only):
    norm, y0 = nn.BatchNorm1d(2).to(device, torch.float64), tensor([[1, 0], [0, 2], [3, 3.0]], True)
    call = {"func": lambda t, y: norm(y).sin(), "y0": y0, "t": tensor([0.0, 1.0]), **TIGHT}
    same_gradients(haltode.odeint(**call, adjoint="gauss"), ours_only(**call), y0, norm.weight)


@pytest.mark.parametrize("how", ["fixed step", "autocast"])
def test_the_plain_adjoint_gives_torchdiffeqs_very_numbers(how):
    def run(module):
        options = {"method": "euler"} if how == "fixed step" else {"rtol": 1e-2, "atol": 1e-2}
        with torch.autocast("cpu", enabled=how == "autocast"):
            ys = module.odeint_adjoint(field, torch.ones(1, 2), torch.linspace(0, 1, 4), **options)
        return ys, *grads(ys, *field.parameters())

    field = haltode.as_field(nn.Linear(2, 2))
    assert all(map(torch.equal, run(haltode), run(torchdiffeq)))


@pytest.mark.parametrize("adjoint", [None, "gauss"])
def test_a_complex_state_with_real_and_complex_parameters(device, tensor, ours_only, adjoint):
    w, t = tensor(1.0, True), tensor([0.0, 1.0])
    c, y0 = (
        torch.tensor([x], dtype=torch.complex128, device=device, requires_grad=True)
        for x in (0.1 + 0.2j, 1 - 1j)
    )
    y = haltode.odeint_adjoint(
        lambda t, y: (c - 1j * w) * y, y0, t, adjoint_params=(w, c), adjoint=adjoint
    )[-1]
    want = y0 * (c - 1j * w).exp()
    torch.testing.assert_close(
        (y, *grads(y.real, w, c, y0)), (want, *grads(want.real, w, c, y0)), rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("rate", [-1.0, 2j], ids=["real", "complex"])
def test_dop853_solves_real_and_complex_states(ours_only, name, rate):
    y0 = torch.ones(2, dtype=torch.float64) * rate
    y0.requires_grad_()
    options = {"method": "dop853"} | TIGHT | ({} if name == "odeint" else {"adjoint_params": ()})
    t = torch.tensor([0.0, 0.25, 1.0], dtype=torch.float64)
    ys = getattr(haltode, name)(lambda t, y: rate * y, y0, t, **options)
    want = y0 * (rate * t[:, None]).exp()
    torch.testing.assert_close(
        (ys, *grads(ys.real, y0)), (want, *grads(want.real, y0)), rtol=1e-8, atol=0
    )


def test_a_complex_state_has_an_atol_for_each_entry(ours_only):
    w, y0 = torch.tensor(1.0, requires_grad=True), torch.ones(3, dtype=torch.complex64)
    options = {"rtol": 1e-6, "atol": torch.full((3,), 1e-6), "adjoint_params": (w,)}
    y = haltode.odeint_adjoint(lambda t, y: 1j * w * y, y0, torch.tensor([0.0, 1.0]), **options)
    close(y[-1].imag, w.sin())


def test_the_adjoint_takes_lazy_layers_and_create_graph(ours_only):
    field = haltode.as_field(layer := nn.LazyLinear(1, bias=False))
    y = haltode.odeint_adjoint(field, torch.ones(1, 1), torch.tensor([0.0, 1.0]))[-1]
    close(y, layer.weight.exp())
    close(torch.autograd.grad(y, layer.weight, create_graph=True)[0], y)


@pytest.mark.parametrize("tracking", [True, False])
def test_an_event_time_has_a_tangent(device, tensor, tracking):
    with torch.set_grad_enabled(tracking), forward_ad.dual_level():
        k = forward_ad.make_dual(tensor(0.5), tensor(1.0))
        options = {"event_fn": lambda t, y: y - 1, "adjoint": "gauss"}
        stop, _ = haltode.odeint_event(lambda t, y: -k * y, tensor([4.0]), tensor(0.0), **options)
        close(forward_ad.unpack_dual(stop).tangent, -tensor(4.0).log() / 0.5**2)
