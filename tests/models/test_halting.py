"""The halting block, on all three engines."""

import copy

import pytest
import torch
from support.numerics import (
    BLOCKS,
    check_reference_block,
    close,
    everything,
    float64_only,
    grads,
    make_block,
    relative_error,
    same_gradients,
)
from torch import nn

import haltode

ENGINES = ["fused", "batched", "torchdiffeq"]
METHODS = {"tsit5": {}, "dopri5": {}, "rk4": {"dt": 0.01}}


@pytest.mark.every_setup
@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.tight
def test_reference_blocks_agree_with_scipy(setup, name):
    bound = 1e-6 if setup.double else 2e-4
    check_reference_block(name, setup.dtype, setup.device, bound, **setup.tight)


@float64_only
@pytest.mark.only(adjoint=["gauss"])
@pytest.mark.parametrize("method", ["dopri5", "rk4"])
@pytest.mark.parametrize("name", BLOCKS)
def test_reference_blocks_agree_with_scipy_by_other_methods(setup, name, method):
    options = setup.tight | METHODS[method]
    check_reference_block(name, setup.dtype, setup.device, 1e-6, method=method, **options)


@pytest.mark.every_setup
@pytest.mark.parametrize("detach_time", [False, True])
def test_a_block_with_a_constant_rate(setup, tensor, detach_time):
    field, halting = (setup.put(nn.Linear(1, 1)) for _ in range(2))
    a, c, x0, eps = field.weight, halting.bias, tensor([[1.0], [-2.5]], True), 1e-4
    with torch.no_grad():
        for parameter, value in ((a, -0.4), (field.bias, 0), (halting.weight, 0), (c, 0.8)):
            parameter.fill_(value)
    out = haltode.HaltingODE(field, halting, detach_time=detach_time, **setup.tight)(x0)

    time = (1 - eps) / (c.detach() if detach_time else c)
    exact = x0 * (c * ((a * time).exp() - 1) / a + (1 - c * time) * (a * time).exp())
    close(out.time, time)
    same_gradients(out.readout, exact, a, c, x0)
    if detach_time:
        assert not out.time.requires_grad
    else:
        close(grads(out.time, c)[0], -2 * time / c)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("engine", ENGINES)
def test_a_sample_does_not_depend_on_its_batch_mates(engine, method):
    # The kernel gives the same bits. torch's own matrix products round differently by batch size,
    # and torchdiffeq's steps are shared, so it agrees to the solver's tolerance.
    dtype, tolerance = {
        "fused": (torch.float32, 0),
        "batched": (torch.float64, 1e-10),
        "torchdiffeq": (torch.float64, 1e-5),
    }[engine]
    options = {"rtol": 1e-7, "atol": 1e-7} if engine == "torchdiffeq" else {}
    options |= {"dt": 0.05} if method == "rk4" else {}
    block = make_block(5, engine=engine, method=method, t_max=1.6, **options).to(dtype)
    x = 3 * torch.randn(70, 5, dtype=dtype)
    assert 0 < block(x).halted.sum() < 70

    together = everything(block, x)[:4]
    for rows in ([0], [69, 13, 41], list(range(69, 30, -1))):
        for got, want in zip(everything(block, x[rows])[:4], together, strict=True):
            assert relative_error(got, want[rows]) <= tolerance


def test_torchdiffeq_takes_the_steps_for_the_whole_batch_at_once(monkeypatch):
    from torchdiffeq._impl import rk_common

    batches, original = [], rk_common._runge_kutta_step

    def spy(func, y0, *args, **kwargs):
        batches.append(len(y0))
        return original(func, y0, *args, **kwargs)

    monkeypatch.setattr(rk_common, "_runge_kutta_step", spy)
    out = make_block(3, engine="torchdiffeq")(torch.randn(200, 3))
    assert batches[0] == 200
    assert len(batches) == (out.stats.steps + out.stats.rejected).max()


def test_an_empty_batch_has_zero_gradients(setup, tensor):
    block = setup.put(make_block(3, **setup.loose))
    out = block(tensor([]).view(0, 3))
    assert out.readout.shape == (0, 3)
    (out.readout.sum() + out.time.sum()).backward()
    assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in block.parameters())


@pytest.mark.parametrize("method", [{}, {"method": "rk4", "dt": 0.1}], ids=["tsit5", "rk4"])
def test_a_nan_row_is_named_and_spoils_no_other(setup, method):
    block = setup.put(make_block(3, t_max=0.5, **setup.loose, **method))
    x = setup.put(torch.randn(5, 3))
    want = everything(block, x[1:])
    x[0, 1] = torch.nan
    with pytest.raises(haltode.SolveError, match=r"Rows \[0\] became NaN"):
        block(x)

    block.throw = False
    assert block(x).status[0] == haltode.Status.NONFINITE
    got = everything(block, x)
    for ours, theirs in zip([g[1:] for g in got[:4]] + got[4:], want, strict=True):
        close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_running_out_of_steps_is_reported(setup):
    block = make_block(3, method="rk4", dt=0.01, max_steps=9, throw=False, **setup.loose)
    out = setup.put(block)(setup.put(torch.randn(2, 3)))
    assert out.status.tolist() == [haltode.Status.MAX_STEPS] * 2
    close(out.time, 0.09)
    assert not out.halted.any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_gives_the_training_values(setup, mode):
    block, x = setup.put(make_block(3, **setup.loose)), setup.put(torch.randn(4, 3))
    with mode():
        out = block(x)
    assert not out.readout.requires_grad
    assert torch.equal(out.readout, block(x).readout)


@float64_only
def test_a_convolutional_block_matches_finite_differences(setup):
    field = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.Tanh())
    halting = nn.Sequential(nn.Flatten(), nn.Linear(18, 1), nn.Softplus(), nn.Flatten(0))
    block = setup.put(haltode.HaltingODE(field, halting, **setup.tight))
    x = setup.put(torch.randn(2, 2, 3, 3)).requires_grad_()
    assert block(x).readout.shape == x.shape
    assert torch.autograd.gradcheck(lambda x: block(x).readout, x, fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_a_block_runs_inside_a_compiled_model(engine):
    block, x = make_block(3, engine=engine), torch.randn(4, 3)
    assert torch.compile(block, backend="aot_eager")(x).stats.engine == engine
    compiled = copy.deepcopy(block)
    compiled.compile(backend="aot_eager")
    assert all(map(torch.equal, everything(compiled, x), everything(block, x)))


def test_tensors_are_made_on_the_device_of_the_input(setup):
    block, x = setup.put(make_block(3, **setup.loose)), setup.put(torch.randn(4, 3))
    want = everything(block, x)
    with torch.device("meta"):  # A tensor made on the default device now has no values.
        assert all(map(torch.allclose, everything(block, x), want))


@pytest.mark.only(dtype=[torch.float32], adjoint=["gauss"])
def test_a_block_takes_what_autocast_made(setup):
    block, stem = setup.put(make_block(3, **setup.loose)), setup.put(nn.Linear(3, 3))
    with torch.autocast(setup.device, torch.bfloat16):
        x = stem(setup.put(torch.randn(4, 3)))
        inside = block(x).readout
    assert torch.equal(inside, block(x.float()).readout)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"adjoint": "backsolve"}, "not backsolve"),
        ({"adjoint": haltode.Adjoint(checkpoint_every=4)}, "no checkpoints"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_auto_takes_another_engine_for_what_the_kernel_lacks(options, words):
    x = torch.randn(4, 3)
    assert make_block(3, **options)(x).stats.engine == "batched"
    with pytest.raises(ValueError, match=words):
        make_block(3, engine="fused", **options)(x)


def test_a_block_that_has_run_can_be_copied():
    block, x = make_block(3), torch.randn(4, 3)
    want = block(x).readout
    assert torch.equal(copy.deepcopy(block)(x).readout, want)


def test_batch_norm_is_refused_in_training_mode():
    block, x = make_block(3), torch.randn(4, 3)
    block.field.append(nn.BatchNorm1d(3))
    with pytest.raises(ValueError, match="eval mode"):
        block(x)
    assert block.eval()(x).readout.isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"t_max": 0}, "`t_max` must be finite and above zero"),
        ({"eps": 1.0}, "`eps` must be below 1"),
        ({"h_min": -1}, "`h_min` must be finite and zero or more"),
        ({"readout": "meanfield"}, "Did you mean 'mean_field'"),
        ({"method": "rk4"}, "`dt`"),
    ],
)
def test_bad_settings_are_named_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        make_block(3, **options)


def test_settings_changed_between_calls_are_checked_and_used():
    block, x = make_block(3, method="euler", dt=0.25, t_max=0.5), torch.randn(1, 3)
    assert block(x).stats.steps == 2
    block.dt = 0.125
    assert block(x).stats.steps == 4
    block.max_steps = float(block.max_steps)
    with pytest.raises(ValueError, match="`max_steps` must be a positive integer"):
        block(x)


def test_nets_of_the_wrong_width_are_named():
    with pytest.raises(ValueError, match=r"`halting` returned shape \(4, 2\)"):
        haltode.HaltingODE(nn.Linear(3, 3), nn.Linear(3, 2))(torch.ones(4, 3))
    with pytest.raises(ValueError, match=r"`field` returned shape \(4, 2\)"):
        haltode.HaltingODE(nn.Linear(3, 2), nn.Linear(3, 1))(torch.ones(4, 3))


@pytest.mark.only(engine=["batched"], adjoint=["gauss", "backsolve"], dtype=[torch.float64])
@pytest.mark.parametrize("method", [{}, {"method": "rk4", "dt": 0.1}], ids=["tsit5", "rk4"])
def test_nets_may_change_their_input_in_place(setup, method):
    block, x = setup.put(make_block(3, **setup.loose, **method)), setup.put(torch.randn(4, 3))
    first = nn.SiLU()
    block.field.insert(0, first)
    block.halting.insert(0, first)
    want = everything(block, x)
    first.inplace = True
    assert all(map(torch.allclose, everything(block, x), want))


@pytest.mark.parametrize("timed", [False, True])
def test_a_block_takes_args_a_tuple_state_and_saved_times(setup, tensor, timed):
    """x′ = −kx and z′ = 1 at the constant rate c, so T = (1 − eps)/c."""
    x0, k, c = (
        tensor([[1.0, 2.0], [3.0, -1.0]], True),
        tensor([0.5, 2.0], True),
        tensor([2.0, 1.0], True),
    )
    times, eps = tensor([0.2, 0.7, 2.0], True), 0.1

    def field(*given):
        x, args = given[-2:]
        return -args["k"][:, None] * x[0], torch.ones_like(x[1])

    block = haltode.HaltingODE(
        field, lambda *given: given[-1]["c"], eps=eps, time_dependent=timed, **setup.tight
    )
    out = block((x0, tensor([0.0, 0.0])), args={"k": k, "c": c}, t_eval=times)

    assert out.stats.engine == setup.engine
    stop = (1 - eps) / c
    until, decay = torch.minimum(times, stop[:, None]), (-k * stop).exp()
    same_gradients(out.time, stop, c)
    same_gradients(
        out.states[0], x0[:, None] * (-k[:, None] * until).exp()[..., None], x0, k, c, times
    )
    same_gradients(out.states[1], until, c, times)
    same_gradients(out.readout[0], x0 * (c / k * (1 - decay) + eps * decay)[:, None], x0, k, c)
    same_gradients(out.readout[1], c * stop**2 / 2 + eps * stop, c)


@pytest.mark.tight
def test_saved_states_of_a_plain_block_are_those_of_its_field(setup):
    block, x = setup.put(make_block(3, **setup.tight)), setup.put(torch.randn(4, 3))
    out = block(x, t_eval=[0.0, 0.3])
    want = setup.solve(haltode.as_field(block.field), x, t1=0.3, t_eval=[0.0, 0.3]).ys
    assert (out.time > 0.3).all()
    assert block(x).states is None
    same_gradients(out.states, want, *block.field.parameters())
