"""The halting block, on all three engines."""

import copy

import pytest
import torch
from support import (
    BLOCKS,
    TIGHT,
    check_reference_block,
    close,
    everything,
    make_block,
    relative_error,
)
from torch import nn

import haltode

ENGINES = ["fused", "batched", "torchdiffeq"]
METHODS = {"tsit5": {}, "dopri5": {}, "rk4": {"dt": 0.01}}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", BLOCKS)
def test_reference_blocks_agree_with_scipy_in_float64(name, method, how, device):
    options = how | TIGHT | METHODS[method]
    check_reference_block(name, torch.float64, device, 1e-6, method=method, **options)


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


@pytest.mark.parametrize("engine", ENGINES)
def test_an_empty_batch_has_zero_gradients(engine):
    block = make_block(3, engine=engine)
    out = block(torch.empty(0, 3))
    assert out.readout.shape == (0, 3)
    (out.readout.sum() + out.time.sum()).backward()
    assert all(p.grad is None or not p.grad.any() for p in block.parameters())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("engine", ENGINES)
def test_a_nan_row_is_named_and_spoils_no_other(engine, method):
    block = make_block(3, engine=engine, method=method, t_max=0.5, **METHODS[method])
    x = torch.randn(5, 3)
    want = everything(block, x[1:])
    x[0, 1] = torch.nan
    with pytest.raises(haltode.SolveError, match=r"Rows \[0\] became NaN"):
        block(x)

    block.throw = False
    assert block(x).status[0] == haltode.Status.NONFINITE
    got = everything(block, x)
    for ours, theirs in zip([g[1:] for g in got[:4]] + got[4:], want, strict=True):
        close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_running_out_of_steps_is_reported(engine):
    block = make_block(3, engine=engine, method="rk4", dt=0.01, max_steps=7, throw=False)
    out = block(torch.randn(2, 3))
    assert out.status.tolist() == [haltode.Status.MAX_STEPS] * 2
    close(out.time, 0.07)
    assert not out.halted.any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("engine", ENGINES)
def test_inference_gives_the_training_values(engine, mode):
    block, x = make_block(3, engine=engine), torch.randn(4, 3)
    with mode():
        out = block(x)
    assert not out.readout.requires_grad
    assert torch.equal(out.readout, block(x).readout)


def test_a_convolutional_block_matches_finite_differences(how, device):
    field = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.Tanh())
    halting = nn.Sequential(nn.Flatten(), nn.Linear(18, 1), nn.Softplus(), nn.Flatten(0))
    block = haltode.HaltingODE(field, halting, **how, **TIGHT).to(device, torch.float64)
    x = torch.randn(2, 2, 3, 3, dtype=torch.float64, device=device, requires_grad=True)
    assert block(x).readout.shape == x.shape
    assert torch.autograd.gradcheck(lambda x: block(x).readout, x, fast_mode=True)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_block_runs_inside_a_compiled_model(engine):
    block, x = make_block(3, engine=engine), torch.randn(4, 3)
    assert torch.compile(block, backend="aot_eager")(x).stats.engine == engine
    compiled = copy.deepcopy(block)
    compiled.compile(backend="aot_eager")
    assert all(map(torch.equal, everything(compiled, x), everything(block, x)))


@pytest.mark.parametrize("engine", ENGINES)
def test_tensors_are_made_on_the_device_of_the_input(engine):
    block, x = make_block(3, engine=engine), torch.randn(4, 3)
    want = block(x).readout
    with torch.device("meta"):  # A tensor made on the default device now has no values.
        assert torch.equal(block(x).readout, want)


def test_a_block_that_has_run_can_be_copied():
    block, x = make_block(3), torch.randn(4, 3)
    want = block(x).readout
    assert torch.equal(copy.deepcopy(block)(x).readout, want)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(3)], ids=str)
def test_layers_that_break_the_ode_are_refused_in_training_mode(layer):
    block, x = make_block(3), torch.randn(4, 3)
    block.field.append(layer)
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


def test_nets_of_the_wrong_width_are_named():
    with pytest.raises(ValueError, match=r"`halting` returned shape \(4, 2\)"):
        haltode.HaltingODE(nn.Linear(3, 3), nn.Linear(3, 2))(torch.ones(4, 3))
    with pytest.raises(ValueError, match=r"`field` returned shape \(4, 2\)"):
        haltode.HaltingODE(nn.Linear(3, 2), nn.Linear(3, 1))(torch.ones(4, 3))
