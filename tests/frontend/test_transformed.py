"""`torch.func` through a solve, against the same transform of a closed form."""

import math

import pytest
import torch
from support.numerics import TIGHT, close, falling, make_block, relative_error
from torch import func, nn
from torch.autograd.functional import jacobian

import haltode
from haltode import Event, Impulse

BOTH = (0, 1)
TRANSFORMS = {
    "grad": lambda f: func.grad(lambda k, y0: f(k, y0).sin().sum(), BOTH),
    "vjp": lambda f: lambda k, y0: func.vjp(f, k, y0)[1](torch.arange(8.0).to(k)),
    "jacrev": lambda f: func.jacrev(f, BOTH),
    "jvp": lambda f: lambda k, y0: func.jvp(f, (k, y0), (k + 1, -y0)),
    "jacfwd": lambda f: func.jacfwd(f, BOTH),
    "jacfwd in y0": lambda f: lambda k, y0: [func.jacfwd(f, 1)(k, y0)],
    "vmap": lambda f: lambda k, y0: [func.vmap(f, (0, None))(torch.stack([k, 2 * k]), y0)],
    "vmap in y0": lambda f: (
        lambda k, y0: [func.vmap(f, (None, 1))(k, torch.stack([y0, 2 * y0], 1))]
    ),
    "vmap of grad": lambda f: (
        lambda k, y0: func.vmap(TRANSFORMS["grad"](f), (None, 0))(k, y0[:, None])
    ),
    "grad of vmap": lambda f: TRANSFORMS["grad"](
        lambda k, y0: func.vmap(f, (None, 0))(k, y0[:, None])
    ),
    "vectorised": lambda f: lambda k, y0: jacobian(f, (k, y0), vectorize=True),
}


def decay(options):
    """The field, the dose and the event close over tensors that are computed from k."""

    def run(k, y0):
        rate, level, dose = k.exp(), k / 2, Impulse(k[None] / 4, y0[:, None])
        sol = haltode.solve(
            *(lambda t, y: -rate * y, y0),
            t1=9 + k,
            event=[dose, lambda t, y: y - level],
            t_eval=[0.3],
            params=[rate, level],
            **options,
        )
        assert options["engine"] in (sol.stats.engine, "auto")
        return torch.cat([sol.t, sol.y, sol.ys[:, 0], sol.evaluate(0.1)])

    return run


def exact_decay(k, y0):
    rate = k.exp()
    start = y0 * (1 + (rate * k / 4).exp())
    stop = (2 * start / k).log() / rate
    return torch.cat(
        [stop, (k / 2).expand_as(y0), start * (-0.3 * rate).exp(), y0 * (-0.1 * rate).exp()]
    )


@pytest.mark.only(dtype=[torch.float64], adjoint=["gauss", "backprop"], engine=["batched", "fused"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform_through_an_impulse_and_a_stop(setup, tensor, name):
    inputs, transform = (tensor(0.5), tensor([1.5, 4.0])), TRANSFORMS[name]
    options = setup.loose | {"rtol": 1e-9, "atol": 1e-10}
    if (setup.engine, setup.adjoint) == ("fused", "backprop") and name.startswith(
        ("jvp", "jacfwd")
    ):
        options["engine"] = "auto"  # which leaves forward mode to batched
    for got, want in zip(
        transform(decay(options))(*inputs), transform(exact_decay)(*inputs), strict=True
    ):
        close(got, want, atol=1e-7)


def test_a_map_over_solves_with_different_numbers_of_resets(engine, tensor):
    def bounces(e):
        bounce = Event(
            lambda t, y: y[:, 0], -1, lambda t, y: torch.stack([y[:, 0], -e * y[:, 1]], 1)
        )
        return haltode.solve(
            falling(2.0), tensor([[1.0, 0.0]]), t1=2.2, event=bounce, engine=engine
        ).resets.t[0]

    times = func.vmap(bounces)(tensor([0.9, 0.5]))
    close(times.nan_to_num(-1.0), [[1, -1], [1, 2]])
    close(func.vmap(func.jacfwd(bounces))(tensor([0.9, 0.5])), [[0, 0], [0, 2]])


def test_the_gradient_of_each_sample_in_a_blocks_weights(engine, device):
    block = make_block(3, engine=engine, **TIGHT).to(device, torch.float64)
    weights, x = (
        dict(block.named_parameters()),
        torch.randn(3, 3, dtype=torch.float64, device=device),
    )

    def loss(weights, sample):
        out = func.functional_call(block, weights, sample[None])
        return out.readout.square().sum() + out.time.sum()

    each = func.vmap(func.grad(loss), (None, 0))(weights, x)
    for i, sample in enumerate(x):
        for name, want in zip(
            weights, torch.autograd.grad(loss(weights, sample), [*weights.values()]), strict=True
        ):
            assert relative_error(each[name][i], want) < 1e-9


def test_an_ensemble_of_blocks_and_plain_autograd_around_the_map(engine, device):
    blocks = [make_block(2, engine=engine).to(device) for _ in range(2)]
    weights, x = func.stack_module_state(blocks)[0], torch.randn(4, 2, device=device)
    times = func.vmap(lambda weights: func.functional_call(blocks[0], weights, x).time)(weights)
    times.sum().backward()
    for i, block in enumerate(blocks):
        (want := block(x).time).sum().backward()
        close(times[i], want)
        close(weights["field.0.weight"].grad[i], block.field[0].weight.grad)


def test_args_interpolants_and_tolerances_made_under_the_transform(engine, tensor):
    def run(a, b, end):
        shared = haltode.Interpolant(tensor([0.0, 9.0]), torch.stack([0 * b, 9 * b]))
        own = haltode.Interpolant(tensor([[0.0, 9.0]]), a.expand(1, 2))
        options = {"engine": engine, "rtol": 1e-9, "atol": torch.full((), 1e-10)}
        return haltode.solve(
            lambda t, y, u: u(t) + shared(t),
            0 * a[None],
            t1=end,
            args=own,
            t_eval=end[None],
            **options,
        ).ys[0, 0]

    def exact(a, b, end):
        return a * end + b * end**2 / 2

    inputs = tensor([1.0, 2.0]), tensor([3.0, 4.0]), tensor([0.5, 1.5])
    for transform in (func.jacrev, func.jacfwd):
        got, want = (func.vmap(transform(f, (0, 1, 2)))(*inputs) for f in (run, exact))
        close(torch.stack(got), torch.stack(want))


@pytest.mark.parametrize("inner", ["autograd", "func"])
def test_a_field_may_differentiate_under_a_transform(device, tensor, inner):
    def run(k):
        def energy(y):
            return (k * y**2).sum() / 2

        def field(t, y):
            if inner == "func":
                return -func.grad(energy)(y)
            return -torch.autograd.grad(energy(y), y, create_graph=True)[0]

        return haltode.solve(field, tensor([1.0]), t1=1.0, **TIGHT).y[0]

    for transform in (func.grad, func.jacfwd):
        close(transform(run)(tensor(0.5)), -math.exp(-0.5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "twice", [func.hessian, lambda f: func.grad(func.grad(f)), lambda f: func.grad(func.jacfwd(f))]
)
def test_second_derivatives_are_right_with_backprop_and_refused_without(engine, tensor, twice):
    def stop(k, **options):
        sol = haltode.solve(
            lambda t, y: -k * y, tensor([4.0]), t1=9.0, event=lambda t, y: y - 1, **TIGHT | options
        )
        return sol.t[0]

    close(twice(lambda k: stop(k, adjoint="backprop"))(tensor(0.5)), 2 * math.log(4) / 0.5**3)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        twice(lambda k: stop(k, engine=engine))(tensor(0.5))


def test_what_a_transform_cannot_follow_is_an_error(device, tensor):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y, k):
            return y * k

    def late(k):
        return haltode.solve(lambda t, y: k * y if t.max() > 0.5 else y, tensor([1.0]), t1=1.0).y[0]

    def looped(ks, y0=tensor([1.0])):  # noqa: B008
        total = 0
        for k in ks:
            total = total + haltode.solve(lambda t, y: k * y, y0, t1=1.0).y[0]  # noqa: B023
        return total

    with pytest.raises(ValueError, match="autograd Function"):
        func.grad(
            lambda k: haltode.solve(lambda t, y: Scale.apply(y, k), tensor([1.0]), t1=1.0).y[0]
        )(tensor(1.0))
    with pytest.raises(ValueError, match="`params`"):
        func.grad(late)(tensor(1.0))
    with pytest.raises(ValueError, match="loop variable"):
        func.grad(looped)(tensor([1.0, 2.0]))
    with pytest.raises(RuntimeError, match="other values now"):
        func.grad(lambda y0: looped([1.0, 2.0], y0))(tensor([1.0]))


class Wrapped(nn.Module):
    def forward(self, y):
        return haltode.solve(lambda t, y: -y, y, t1=1.0).y


@pytest.mark.filterwarnings("ignore")  # torch warns of tracing as such.
@pytest.mark.parametrize(
    "trace",
    [
        torch.jit.trace,
        lambda m, x: torch.export.export(m, (x,)),
        lambda m, x: torch.export.export(m, (x,), strict=True),
    ],
    ids=["jit", "export", "strict"],
)
def test_tracing_is_refused_by_name(trace):
    with pytest.raises(Exception, match="haltode's solver cannot be traced"):
        trace(Wrapped(), torch.ones(2, 1))


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")],
    ids=["no_grad", "inference", "autocast"],
)
def test_a_transform_works_whatever_the_mode_around_it(engine, tensor, mode):
    if mode is torch.inference_mode and torch.__version__ < "2.12":
        pytest.skip("this torch has no `jacfwd` in inference mode")

    def run(k):
        return haltode.solve(lambda t, y: -k * y, tensor([1.0]), t1=1.0, engine=engine, **TIGHT).y[
            0
        ]

    with mode():
        for transform in (func.jacfwd, func.grad):
            close(transform(run)(tensor(1.0)), -1 / math.e)


def test_autograd_grad_may_be_mapped_and_two_other_uses_say_what_to_do(engine, tensor):
    def run(y0):
        return haltode.solve(lambda t, y: -y, y0, t1=1.0, engine=engine, **TIGHT)

    y0 = tensor([1.0, 2.0], True)
    sol, basis = run(y0), torch.eye(2).to(y0)
    close(
        func.vmap(lambda v: torch.autograd.grad(sol.y, y0, v, retain_graph=True)[0])(basis),
        basis / math.e,
    )
    with pytest.raises(RuntimeError, match="make the solve under it too"):
        func.jacrev(sol.evaluate)(tensor(0.5))
    with pytest.raises(RuntimeError, match=r"Use `torch\.func\.jacfwd`"):
        jacobian(lambda y0: run(y0).y, y0, vectorize=True, strategy="forward-mode")
