"""Mass matrices and DAEs of index 1, against closed forms that autograd can follow."""

import math

import pytest
import torch
from support.numerics import close, grads, same_gradients
from torch.autograd import forward_ad

import haltode
from haltode import Event, Impulse, Interpolant, Status
from haltode.frontend.mass.reduction import reduction_of

TIGHT = {"rtol": 1e-9, "atol": 1e-11}
both_forms = pytest.mark.parametrize("dense", [False, True], ids=["diagonal", "dense"])


@pytest.fixture(params=[pytest.param("batched", marks=pytest.mark.exhaustive), "fused"])
def costly_engine(request, device):
    """As `engine`, for the tests that take `batched` many seconds."""
    return request.param


class Decay:
    """m x′ = −k z² e^(−2ct) with 0 = z² − x e^(2ct). Each row's c is in `args`.

    If it is `dense`, the equations are mixed by Vᵀ, and the state is y = V⁻¹ (x, z).
    """

    def __init__(self, tensor, engine, dense):
        self.engine, self.dense = engine, dense
        self.m, self.k, self.c = tensor(2.0, True), tensor(1.5, True), tensor([0.1, -0.2], True)
        self.v = tensor([[0.8, 0.4], [-0.5, 1]], True)
        self.start = tensor([[4.0, 1.7], [2.0, 1.9]], True)  # Neither z is consistent.
        self.t0 = tensor([0.0, 0.1], True)

    @property
    def inputs(self):
        return self.m, self.k, self.c, self.start, self.t0, *[self.v] * self.dense

    def read(self, y):
        return (y @ self.v.T if self.dense else y).unbind(-1)

    def write(self, x, z):
        state = torch.stack([x, z], -1)
        return state @ self.v.inverse().T if self.dense else state

    def field(self, t, y, c):
        (x, z), growth = self.read(y), (2 * c * t).exp()
        f = torch.stack([-self.k * z**2 / growth, z**2 - x * growth], 1)
        return f @ self.v if self.dense else f

    def solve(self, **options):
        diagonal = torch.stack([self.m, 0 * self.m])
        mass = (self.v.T * diagonal) @ self.v if self.dense else diagonal
        y0 = self.write(*self.start.unbind(1))
        settings = {"t0": self.t0, "args": self.c, "engine": self.engine} | TIGHT
        return haltode.solve(self.field, y0, mass=mass, **settings | options)

    def x_at(self, t):
        return self.start[:, 0] * (-self.k / self.m * (t - self.t0)).exp()

    def z_of(self, t, x):
        return x.sqrt() * (self.c * t).exp()

    def y_at(self, t, x=None):
        x = self.x_at(t) if x is None else x
        return self.write(x, self.z_of(t, x))

    def time_of(self, z):
        first = self.z_of(self.t0, self.start[:, 0])
        return self.t0 + (first / z).log() / (self.k / self.m / 2 - self.c)


@both_forms
def test_a_dae_stops_on_its_algebraic_entry(costly_engine, tensor, dense):
    dae, level, times = (
        Decay(tensor, costly_engine, dense),
        tensor(1.2, True),
        tensor([0.3, 8.0], True),
    )
    sol = dae.solve(t1=9.0, event=lambda t, y, c: dae.read(y)[1] - level, t_eval=times)
    stop = dae.time_of(level)
    got = [sol.t[:, None], sol.y, sol.ys.flatten(1), sol.evaluate(0.2)]
    exact = [stop[:, None], dae.y_at(stop), dae.y_at(times[0]), dae.y_at(stop), dae.y_at(0.2)]
    same_gradients(torch.cat(got, 1), torch.cat(exact, 1), *dae.inputs, level, times)


@both_forms
def test_both_ends_are_consistent_and_move_with_their_times(costly_engine, tensor, dense):
    dae, t1 = Decay(tensor, costly_engine, dense), tensor([0.5, -0.4], True)
    sol = dae.solve(t1=t1, t_eval=torch.stack([dae.t0, t1, 2 * dae.t0 - t1], 1))
    first, last = dae.y_at(dae.t0), dae.y_at(t1)
    got = torch.cat([sol.y[:, None], sol.ys], 1)
    same_gradients(got, torch.stack([last, first, last, first], 1), *dae.inputs, t1)
    with torch.no_grad():
        untracked = dae.solve(t1=t1).y
    assert torch.equal(untracked, sol.y)


@both_forms
def test_a_reset_reads_the_algebraic_entry_and_leaves_it_inconsistent(costly_engine, tensor, dense):
    def reset(t, y, c):
        x, z = dae.read(y)
        return dae.write(x + 9 * z, 2 * z)

    dae = Decay(tensor, costly_engine, dense)
    sol = dae.solve(t1=2.0, event=Event(lambda t, y, c: dae.read(y)[1] - 1.2, -1, reset))
    time = dae.time_of(1.2)
    x = (dae.x_at(time) + 9 * 1.2) * (-dae.k / dae.m * (2 - time)).exp()
    got, exact = [sol.resets.t, sol.y], [time[:, None], dae.y_at(2.0, x)]
    same_gradients(torch.cat(got, 1), torch.cat(exact, 1), *dae.inputs)


@both_forms
def test_each_impulse_finds_a_consistent_state(engine, tensor, dense):
    def apply(t, y, dose):
        x, z = dae.read(y)
        return dae.write(x + dose * z, z)

    dae, time = Decay(tensor, engine, dense), tensor(0.3, True)
    doses = tensor([[0.5, 1.0, 2.0], [1.0, 0.2, 0.1]], True)
    times = torch.stack([time, time, tensor(0.5)])
    sol = dae.solve(t1=0.5, event=Impulse(times, doses, apply))
    x = dae.x_at(time)
    for dose in doses.T[:2]:
        x = x + dose * dae.z_of(time, x)
    x = x * (-dae.k / dae.m * (0.5 - time)).exp()
    x = x + doses[:, 2] * dae.z_of(0.5, x)
    same_gradients(sol.y, dae.y_at(0.5, x), *dae.inputs, time, doses)


@both_forms
@pytest.mark.slow
def test_a_dae_has_tangents(costly_engine, tensor, dense):
    dae = Decay(tensor, costly_engine, dense)
    with forward_ad.dual_level(), torch.no_grad():
        for name in ("m", "k", "c", "start", "t0", "v"):
            x = getattr(dae, name).detach()
            setattr(dae, name, forward_ad.make_dual(x, x.cos()))
        level = forward_ad.make_dual(tensor(1.2), tensor(0.5))
        sol = dae.solve(t1=9.0, event=lambda t, y, c: dae.read(y)[1] - level, t_eval=[0.3])
        stop = dae.time_of(level)
        got = torch.cat([sol.t[:, None], sol.y, sol.ys[:, 0]], 1)
        exact = torch.cat([stop[:, None], dae.y_at(stop), dae.y_at(0.3)], 1)
        close(*(forward_ad.unpack_dual(x).tangent for x in (got, exact)))


def test_torch_func_maps_and_differentiates_over_the_mass(costly_engine, tensor):
    def z(m):
        def field(t, y):
            return torch.stack([-y[:, 1], y[:, 1] - 3 * y[:, 0]], 1)

        options = {"mass": [m, 0], "engine": costly_engine} | TIGHT
        return haltode.solve(field, tensor([[1.0, 0.0]]), t1=0.2, **options).y[0, 1]

    m = tensor([1.0, 2.0])
    close(torch.func.vmap(torch.func.grad(z))(m), 3 * (-0.6 / m).exp() * 0.6 / m**2)


def test_an_algebraic_entry_follows_a_signal_that_jumps(engine, tensor):
    def field(t, y):
        return torch.stack([y[:, 1], y[:, 1] - signal(t)], 1)

    values = tensor([1.0, 1.0, 3.0], True)
    signal = Interpolant(tensor([0.0, 0.5, 1.0]), values, "hold")
    options = {"mass": [1, 0], "t_eval": [0.0, 0.5], "engine": engine} | TIGHT
    sol = haltode.solve(field, tensor([[0.0, 0.0]]), t1=1.0, **options)
    same_gradients(sol.ys[0, :, 1], values[:2], values)
    same_gradients(sol.y[0], torch.stack([values[:2].mean(), values[1]]), values)


@pytest.mark.parametrize("method", ["radau5", "tsit5"])
def test_the_zeros_of_a_nonsingular_mass_have_a_gradient(engine, tensor, method):
    mass, y0 = tensor([[2.0, 0.0], [0.0, 1.0]], True), tensor([[1.0, 2.0]], True)
    sol = haltode.solve(
        lambda t, y: -y, y0, t1=0.5, mass=mass, method=method, engine=engine, **TIGHT
    )
    same_gradients(sol.y, y0 @ (-0.5 * mass.inverse()).matrix_exp().T, mass, y0)


def test_backprop_has_second_derivatives_in_the_mass(device, tensor):
    def solved(mass):
        options = {"method": "euler", "dt": 0.25, "adjoint": "backprop"}
        return haltode.solve(lambda t, y: -y, tensor([[1.0]]), t1=0.5, mass=mass, **options).y

    mass = tensor([2.0], True)
    (slope,) = torch.autograd.grad(solved(mass).sum(), mass, create_graph=True)
    same_gradients(slope, (1 - 0.25 / mass) * 0.5 / mass**2, mass)


def test_a_complex_tuple_takes_a_complex_mass(device, tensor):
    # i x′ = z with 0 = z − 2x.
    x0 = tensor([1.0]) * (1 + 2j)
    sol = haltode.solve(
        lambda t, y: (y[1], y[1] - 2 * y[0]), (x0, 0 * x0), t1=1.0, mass=[1j, 0], **TIGHT
    )
    exact = x0 * complex(math.cos(2), -math.sin(2))
    close(torch.view_as_real(sol.y[1]), torch.view_as_real(2 * exact))


@pytest.mark.parametrize("clamped", [False, True], ids=["nonsingular", "boundary rows"])
def test_finite_elements_decay_at_their_eigenvalue(costly_engine, tensor, clamped):
    # sin πs is an eigenvector of the mass matrix and of the stiffness matrix.
    def field(t, y):
        padded = torch.nn.functional.pad(y, (1, 1))
        return torch.where(inner, padded.diff(2) / h**2, y)

    size, density = 32, tensor(2.0, True)
    h = 1 / (size - 1 if clamped else size + 1)
    places = h * (torch.arange(size).to(density) + (not clamped))
    inner = (places > h / 2) & (places < 1 - h / 2)
    ones = torch.ones_like(places)
    mass = inner[:, None] * (4 * ones.diag() + ones[1:].diag(1) + ones[1:].diag(-1)) / 6
    y0, cos = (math.pi * places).sin()[None], math.cos(math.pi * h)
    rate = 6 * (1 - cos) / (h**2 * (2 + cos)) / density
    assert reduction_of(mass, y0, is_implicit=True).has_copy  # Its inverse would be dense.
    events = [
        lambda t, y: y[:, 9] - y0[0, 9] * 0.9,
        Impulse([0.01], tensor([[1.1]]), lambda t, y, factor: factor[:, None] * y),
    ]
    sol = haltode.solve(
        field,
        y0,
        t1=1.0,
        mass=density * mass,
        event=events,
        t_eval=[0.005],
        engine=costly_engine,
        **TIGHT,
    )
    same_gradients(sol.t, math.log(1.1 / 0.9) / rate[None], density)
    same_gradients(sol.ys[:, 0, 1:-1], y0[:, 1:-1] * (-0.005 * rate).exp(), density)


def test_many_equations_may_come_in_any_order(device, tensor):
    def field(t, y):
        x, z = y
        return -z[:, :1], (z - x).roll(1, 1)

    x0, options = tensor([[1.0]], True), {"mass": [1] + [0] * 129, "engine": "fused"} | TIGHT
    sol = haltode.solve(field, (x0, x0.new_zeros(1, 129)), t1=0.1, **options)
    same_gradients(sol.y[1][:, -1:], x0 * math.exp(-0.1), x0)


def test_the_first_row_changes_no_bit_of_another(device, tensor):
    def field(t, y, a):
        x, u, v = y.unbind(1)
        return torch.stack([u * v - x, a * u + v + 0.1 * v**3 - x, u - 0.7 * v + u**3 - 1], 1)

    def second_row(a):
        y0 = tensor([[1.0] * 3] * 2, True)
        y = haltode.solve(field, y0, t1=1.0, mass=[1, 0, 0], args=tensor([a, 0.3])).y
        return torch.cat([y[1], grads(y, y0)[0][1]])

    assert torch.equal(second_row(0.0), second_row(1.0))


def test_equations_may_come_in_any_order(costly_engine, tensor):
    def field(t, y):
        x, a, b, c = y.unbind(1)
        return torch.stack([-c, b - 2 * a, c - 3 * b, a - x], 1)

    y0 = tensor([[1.0, 0.0, 0.0, 0.0]], True)
    sol = haltode.solve(field, y0, t1=0.1, mass=[1, 0, 0, 0], engine=costly_engine, **TIGHT)
    same_gradients(sol.y, y0[:, :1] * math.exp(-0.6) * tensor([1.0, 1.0, 2.0, 6.0]), y0)


def test_an_event_may_read_the_algebraic_entry_only_later(device, tensor):
    def field(t, y):
        return torch.stack([-y[:, 0], y[:, 1] - k * y[:, 0]], 1)

    def event(t, y):
        return torch.where(t > 0.01, y[:, 1], 3 * y[:, 0]) - 2

    k = tensor(3.0, True)
    sol = haltode.solve(field, tensor([[1.0, 0.0]]), t1=1.0, mass=[1, 0], event=event, **TIGHT)
    same_gradients(sol.t, (k / 2).log()[None], k)


def test_a_row_without_a_consistent_state_fails_alone(engine, tensor):
    def field(t, y):
        return torch.stack([-y[:, 0], k * y[:, 1] ** 2 - y[:, 0]], 1)

    k, y0 = tensor(4.0, True), tensor([[-1.0, 1.0], [math.nan, 1.0], [9.0, 1.0]], True)
    options = {"mass": [1, 0], "t_eval": [0.1], "throw": False, "engine": engine} | TIGHT
    sol = haltode.solve(field, y0, t1=0.2, **options)
    assert sol.status[0] == Status.INCONSISTENT
    exact = (y0[2, 0] / k).sqrt() * (math.exp(-0.1) + math.exp(-0.05))
    of_z = grads(sol.y[:, 1] + sol.ys[:, 0, 1], k, y0)
    for got, want in zip(of_z, grads(exact, k, y0), strict=True):
        close(got, want)


@pytest.mark.parametrize("batch", [0, 1])
def test_a_batch_without_a_solved_row_has_zero_gradients(engine, tensor, batch):
    y0 = tensor([[1.0, 1.0]], True)
    options = {"mass": [1, 0], "t_eval": [0.1], "throw": False, "engine": engine}
    sol = haltode.solve(lambda t, y: y**2 + 1, y0[:batch], t1=0.2, **options)
    assert (sol.status == Status.INCONSISTENT).all()
    for result in (sol.y, sol.ys):
        assert not grads(result, y0)[0].any()


def test_impulses_on_jumps_are_refused_in_rows_that_run_both_ways():
    options = {"t0": torch.tensor([0.0, 1.0]), "t1": torch.tensor([1.0, 0.0]), "jump_t": [0.5]}
    dose = Impulse([0.5], torch.ones(2, 1, 2))
    with pytest.raises(ValueError, match="Solve the two kinds apart"):
        haltode.solve(lambda t, y: -y, torch.ones(2, 2), mass=[1, 0], event=dose, **options)


def pendulum(index):
    def field(t, state):
        x, y, u, v, tension = state.unbind(1)
        constraint = {
            1: u**2 + v**2 - y - tension * (x**2 + y**2),
            2: x * u + y * v,
            3: x**2 + y**2 - 1,
        }
        return torch.stack([u, v, -tension * x, -tension * y - 1, constraint[index]], 1)

    return field


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("mixed", ["neither", "equations", "entries", "both"])
@pytest.mark.parametrize("start", [[0.6, -0.8, 0, 0, 0.8], [1, 1, 1, 1, 0.0]], ids=["on", "off"])
@pytest.mark.parametrize("index", [2, 3])
def test_a_higher_index_is_refused(index, start, mixed, dtype):
    generator = torch.Generator().manual_seed(index)
    u, v = torch.randn(2, 5, 5, generator=generator, dtype=dtype)
    u = u if mixed in ("equations", "both") else torch.eye(5, dtype=dtype)
    v = v if mixed in ("entries", "both") else torch.eye(5, dtype=dtype)
    y0 = torch.tensor([start], dtype=dtype) @ v.inverse().T
    with pytest.raises(ValueError, match=r"index is higher than 1\. Differentiate the constraints"):
        haltode.solve(
            lambda t, y: pendulum(index)(t, y @ v.T) @ u.T, y0, t1=1.0, mass=u[:, :4] @ v[:4]
        )


def test_a_pendulum_of_index_1_has_its_period(device, tensor):
    # From the horizontal, it takes K(½) = Γ(¼)² / (4√π) to reach the bottom, with a tension of 3.
    options = {"mass": [1, 1, 1, 1, 0], "event": lambda t, y: y[:, 0]} | TIGHT
    sol = haltode.solve(pendulum(1), tensor([[1.0, 0, 0, 0, 5]]), t1=9.0, **options)
    close(sol.t, math.gamma(0.25) ** 2 / (4 * math.sqrt(math.pi)))
    close(sol.y[:, 4], 3.0)


def robertson(t, y):
    a, b, c = y.unbind(1)
    first = -0.04 * a + 1e4 * b * c
    return torch.stack([first, -first - 3e7 * b**2, a + b + c - 1], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_robertsons_dae_has_the_solution_of_his_ode(dtype):
    def ode(t, y):
        slopes = robertson(t, y)[:, :2]
        return torch.cat([slopes, -slopes.sum(1, keepdim=True)], 1)

    y0 = torch.tensor([[1.0, 0, 0]], dtype=dtype)
    want = haltode.solve(ode, y0.double(), t1=40.0, method="radau5", **TIGHT).y
    close(haltode.solve(robertson, y0, t1=40.0, mass=[1, 1, 0], rtol=1e-5).y, want, rtol=2e-4)


def test_a_transistor_amplifier_has_its_published_output(device, tensor):
    # From the Bari test set for initial value problems.
    def field(t, y):
        y1, y2, y3, y4, y5, y6, y7, y8 = y.unbind(1)
        first, second = (1e-6 * (u / 0.026).expm1() for u in (y2 - y3, y5 - y6))
        currents = [(y1 - 0.1 * (200 * math.pi * t).sin()) / 1000]
        for base, emitter, collector, diode in ((y2, y3, y4, first), (y5, y6, y7, second)):
            currents.append((2 * base - 6) / 9000 + 0.01 * diode)
            currents.append(emitter / 9000 - diode)
            currents.append((collector - 6) / 9000 + 0.99 * diode)
        return torch.stack([*currents, y8 / 9000], 1)

    between, grounded = tensor([[-1, 1], [1, -1]]), tensor([[-1]])
    mass = 1e-6 * torch.block_diag(between, 2 * grounded, 3 * between, 4 * grounded, 5 * between)
    y0 = tensor([[0, 3, 3, 6, 3, 3, 6, 0]])
    sol = haltode.solve(field, y0, t1=0.2, mass=mass, rtol=1e-7, atol=1e-7)
    close(sol.y[0, 7], 1.236995868091548)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mass": torch.ones(3, 2, 2)}, r"must be \(2, 2\), or \(2,\) for a diagonal"),
        ({"mass": [1.0, math.nan]}, "`mass` must be finite"),
        ({"mass": lambda t, y: y}, "must be a constant matrix"),
        ({"mass": torch.ones(2) * 1j}, "`mass` is complex, and `y0` is real"),
        ({"mass": [torch.tensor(1j), 1]}, "`mass` is complex, and `y0` is real"),
        ({"mass": [1j, 1]}, "`mass` is complex, and `y0` is real"),
        ({"mass": torch.ones(2, 2), "method": "tsit5"}, "`mass` is singular.* Choose 'radau5'"),
        ({"mass": [1, 0], "field": lambda t, y: y.detach()}, "needs the Jacobian of its field"),
        ({"diffusion": lambda t, y: y, "dt": 0.1}, "An SDE takes no `mass`"),
    ],
)
def test_a_mistake_in_the_mass_is_named(change, message):
    call = {"field": lambda t, y: -y, "y0": torch.ones(3, 2), "t1": 1.0, "mass": [1, 2]}
    with pytest.raises((TypeError, ValueError), match=message):
        haltode.solve(**call | change)
