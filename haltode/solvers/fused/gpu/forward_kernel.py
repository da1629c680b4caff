"""The forward pass of one tile. Each row has its own clock and step.

The kernel reads no memory that it writes, so its threads cannot race.
"""

import triton
import triton.language as tl

from haltode.solvers.fused.gpu.dense import (
    find_root,
    horner,
    powers,
    save_states,
    tape_capacity,
    write_step,
)
from haltode.solvers.fused.gpu.nets import evaluate
from haltode.solvers.fused.gpu.stepping import (
    COLUMNS,
    EVENT,
    GOING,
    MAX_STEPS,
    NONFINITE,
    PLACE,
    REACHED_END,
    ROWS,
    begin,
    combine,
    error_terms,
    locate,
    next_step,
    put,
    shortest_step,
    some,
    step_end,
    why_stuck,
)


@triton.jit(
    do_not_specialize=["batch", "times", "capacity", "max_steps"],
    do_not_specialize_on_alignment=["p_x0", "p_times"],
)
def solve_tile(
    p_weights: tl.tensor,
    p_method: tl.tensor,
    p_x0: tl.tensor,
    p_span: tl.tensor,  # (2, batch): each row's t0 and t1; or None
    p_times: tl.tensor,  # (batch, times)
    p_y: tl.tensor,  # (batch, entries): x, or in a halting block [x, mass, mean]
    p_time: tl.tensor,
    p_saved: tl.tensor,  # (batch, times, dim)
    p_counts: tl.tensor,
    p_powers: tl.tensor,  # (places, degree + 1, dim): each step's polynomial
    p_clocks: tl.tensor,  # (batch + places, 2): each row's stop and A; each step's start and end
    p_starts: tl.tensor,  # with `capacity`, as in `tape_capacity`
    capacity: tl.int32,
    batch: tl.int64,
    times: tl.int32,
    max_steps: tl.int32,
    t0: tl.float64,
    t1: tl.float64,
    dt: tl.float64,  # 0 to choose it
    dt_max: tl.float64,
    threshold: tl.float64,
    h_min: tl.float32,
    rtol: tl.float32,
    atol: tl.float32,
    plan: tl.constexpr,
) -> None:
    row, real, column, wanted = locate(tl.program_id(0), batch, plan)
    cell, inside = row[:, None] * plan.dim + column, real[:, None] & wanted
    first_place, places = tape_capacity(row, real, p_starts, capacity)
    if p_span is None:
        t, limit = tl.full([ROWS], t0, tl.float64), tl.full([ROWS], t1, tl.float64)
    else:
        t, limit = tl.load(p_span + row, real, 0.0), tl.load(p_span + batch + row, real, 0.0)
    longest, goal = tl.full([ROWS], dt_max, tl.float64), tl.full([ROWS], threshold, tl.float64)
    h = tl.full([ROWS], dt, tl.float64)

    # z = [x, mean, mass] has the slope [f, rate x, rate].
    x = tl.load(p_x0 + cell, inside, 0.0)
    mean, mass = tl.full(x.shape, 0, tl.float32), tl.full([ROWS], 0, tl.float32)
    f, rate, _trace = evaluate(p_weights, x, t.to(tl.float32), h_min, plan)
    if plan.adaptive and dt == 0:
        h = _first_step(p_weights, x, f, rate, t, limit, h_min, atol, rtol, plan)
    h = tl.minimum(h, longest)
    finite = tl.sum(f * 0 + rate[:, None] * x * 0, 1) == 0
    status = tl.where(finite, tl.where(real & (t != limit), GOING, REACHED_END), NONFINITE)
    steps = tl.full([ROWS], 0, tl.int32)
    rejected, saves = steps, steps
    end, k_x, k_mean, k_mass = t, begin(f, plan), begin(mean, plan), begin(mass, plan)

    # A row that crosses the threshold stays where it was, and so takes the same step again and
    # again. When the loop ends, the slopes are those of every such row's last step.
    while some(status == GOING):
        end = step_end(t, h, limit, longest, plan)
        span = (end - t).to(tl.float32)
        k_x, k_mean, k_mass = begin(f, plan), begin(rate[:, None] * x, plan), begin(rate, plan)
        x1 = x
        for stage in range(1, plan.stages):
            if not plan.resident:
                # Out of a loop without effects, the compiler moves every weight to shared memory.
                tl.debug_barrier()
            x1 = tl.fma(span[:, None], combine(k_x, p_method, stage), x)
            now = tl.fma(span, tl.load(p_method + stage * COLUMNS + PLACE), t.to(tl.float32))
            f1, rate1, _trace1 = evaluate(p_weights, x1, now, h_min, plan)
            k_x = put(k_x, stage, f1)
            if plan.halts:
                k_mean, k_mass = put(k_mean, stage, rate1[:, None] * x1), put(k_mass, stage, rate1)

        # Multiplying by zero leaves only a NaN, where a number is not finite.
        error = tl.sum(x1 * 0 + k_x[plan.stages - 1] * 0, 1)
        if plan.halts:
            mean1 = tl.fma(span[:, None], combine(k_mean, p_method, plan.stages - 1), mean)
            mass1 = tl.fma(span, combine(k_mass, p_method, plan.stages - 1), mass)
            error += tl.sum(mean1 * 0, 1) + mass1 * 0
        if plan.adaptive:  # As `step_error` in core/stepper.py.
            of_x = error_terms(k_x, span[:, None], x, x1, atol, rtol, p_method)
            embedded, null, change = tl.sum(of_x[0], 1), tl.sum(of_x[1], 1), tl.sum(of_x[2], 1)
            if plan.halts:
                of_mean = error_terms(k_mean, span[:, None], mean, mean1, atol, rtol, p_method)
                of_mass = error_terms(k_mass, span, mass, mass1, atol, rtol, p_method)
                embedded += tl.sum(of_mean[0], 1) + of_mass[0]
                null += tl.sum(of_mean[1], 1) + of_mass[1]
                change += tl.sum(of_mean[2], 1) + of_mass[2]
            null *= tl.where(null < change, null / change, 1.0)
            error += tl.sqrt(tl.where(null > embedded, null, embedded) / plan.entries)
        going = status == GOING
        accepted = going & (error <= 1)

        if plan.saves or capacity != 0:
            path = powers(x, k_x, span[:, None], p_method, plan)
            place, kept = first_place + steps, accepted & (steps < places)
            write_step(p_powers, p_clocks + 2 * batch, place, kept, path, t, end, plan)
            if plan.saves:
                p_states = p_saved + row[:, None] * times * plan.dim + column
                p_due, last = p_times + row * times, tl.where(accepted, times, 0)
                saves = save_states(p_states, wanted, p_due, saves, last, path, t, end, plan)
        steps += accepted.to(tl.int32)
        rejected += (going & ~accepted).to(tl.int32)

        moved = accepted
        if plan.halts:
            moved = accepted & (mass1 < goal)
            status = tl.where(accepted & ~moved, EVENT, status)
            mean, mass = tl.where(moved[:, None], mean1, mean), tl.where(moved, mass1, mass)
            rate = tl.where(moved, k_mass[plan.stages - 1], rate)
        status = tl.where(moved & (end == limit), REACHED_END, status)
        going = status == GOING
        if plan.adaptive:
            h = tl.where(going, tl.minimum(next_step(end - t, error, plan), longest), h)
            stuck = h < shortest_step(t)
        else:
            stuck = ~accepted
        status = tl.where(going & (steps + rejected >= max_steps), MAX_STEPS, status)
        status = tl.where(going & stuck, why_stuck(error), status)
        t = tl.where(moved, end, t)
        x, f = tl.where(moved[:, None], x1, x), tl.where(moved[:, None], k_x[plan.stages - 1], f)

    if plan.halts:
        halted, span = status == EVENT, (end - t).to(tl.float32)
        masses = powers(mass, k_mass, span, p_method, plan)
        root = find_root(masses, goal, halted)
        t, theta = tl.where(halted, t + root * (end - t), t), root.to(tl.float32)
        x_stop = horner(powers(x, k_x, span[:, None], p_method, plan), theta[:, None])
        mean_stop = horner(powers(mean, k_mean, span[:, None], p_method, plan), theta[:, None])
        x, mean = tl.where(halted[:, None], x_stop, x), tl.where(halted[:, None], mean_stop, mean)
        mass = tl.where(halted, horner(masses, theta), mass)
        tl.store(p_y + row * plan.entries + plan.dim, mass, real)
        tl.store(p_y + row[:, None] * plan.entries + plan.dim + 1 + column, mean, inside)
    if plan.saves:
        for index in range(tl.min(tl.where(real, saves, times), 0), times):
            p_state = p_saved + (row[:, None] * times + index) * plan.dim + column
            tl.store(p_state, x, inside & (index >= saves)[:, None])
    tl.store(p_y + row[:, None] * plan.entries + column, x, inside)
    tl.store(p_time + row, t.to(tl.float32), real)
    tl.store(p_clocks + 2 * row, t, real)
    tl.store(p_clocks + 2 * row + 1, mass.to(tl.float64), real)
    calls = (steps + rejected).to(tl.int64) * (plan.stages - 1) + tl.where(dt == 0, 2, 1)
    counts = status, steps, rejected, calls
    for i in tl.static_range(4):
        tl.store(p_counts + batch.to(tl.int64) * i + row, counts[i].to(tl.int64), real)


@triton.jit
def _first_step(
    p_weights: tl.tensor,
    x: tl.tensor,
    f: tl.tensor,
    rate: tl.tensor,
    t: tl.tensor,
    limit: tl.tensor,
    h_min: tl.tensor,
    atol: tl.tensor,
    rtol: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    """As `StepController.initial_step`."""
    scale, flow = atol + rtol * tl.abs(x), rate[:, None] * x
    size = tl.sqrt(tl.sum((x / scale) * (x / scale), 1) / plan.entries)
    speed = _norm(f / scale, flow / atol, rate / atol, plan)
    trial = tl.where((size < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * size / speed)
    trial = tl.minimum(trial, tl.abs(limit - t).to(tl.float32))
    signed = tl.where(limit < t, -trial, trial)
    x1 = x + signed[:, None] * f
    f1, rate1, _trace = evaluate(p_weights, x1, t.to(tl.float32) + signed, h_min, plan)
    flow1 = rate1[:, None] * x1
    acceleration = _norm((f1 - f) / scale, (flow1 - flow) / atol, (rate1 - rate) / atol, plan)
    acceleration /= trial
    change = tl.where(acceleration > speed, acceleration, speed)
    h = tl.minimum(1000 * trial, tl.exp2(tl.log2(10 / change) / plan.order))
    longest = 0.5 * tl.maximum(speed, tl.sqrt(acceleration)) / acceleration
    h = tl.where(longest < h, longest, h)
    # Where a norm overflowed, the controller finds the step.
    return tl.maximum(tl.where(h > 0, h, 1e-6).to(tl.float64), 100 * shortest_step(t))


@triton.jit
def _norm(x: tl.tensor, mean: tl.tensor, mass: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return tl.sqrt((tl.sum(x * x + mean * mean, 1) + mass * mass) / plan.entries)
