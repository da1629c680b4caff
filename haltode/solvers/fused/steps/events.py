"""The forward pass's routines for events, on which `csrc/events.h` builds its search."""

from haltode.solvers.fused import interface
from haltode.solvers.fused.program.builder import combine
from haltode.solvers.fused.program.schedule import Section
from haltode.solvers.fused.steps.frame import EVENTS, Frame, Function, pullback, value

_CELLS = interface.constant("cells")


def write_events(frame: Frame) -> None:
    events, derivative = value(frame, EVENTS), pullback(frame, EVENTS, in_time=True)
    frame.header.first_read, frame.header.end_of_read = first, end = events.schedule.reads
    frame.reads_time |= events.schedule.reads_time
    read, polynomials = frame.point[first:end], frame.dense[first * frame.terms : end * frame.terms]
    whole = Section.PRIMAL, Section.COMMON, Section.STATE
    with frame.routine("events_at_point"):
        events.run(Section.PRIMAL)
    with frame.routine("events_in_step"):
        read.assign(polynomials.polynomial(frame.theta, frame.terms))
        events.run(Section.PRIMAL)
    with frame.routine("event_derivative"):
        derivative.run(*whole)
    with frame.routine("event_slope_in_step"):
        read.assign(polynomials.polynomial(frame.theta, frame.terms))
        derivative.run(*whole, out=frame.event_gradient)
        slope = frame.event_gradient[-1] * frame.step
        if end > first:
            slope = frame.event_gradient[first:end].reduce(
                "dot", frame.derivative(polynomials), slope
            )
        frame.event_slope.assign(frame.constant(0.0).at_least(slope.abs()))
    frame.slot("surface_offset", frame.size + 1)
    with frame.routine("sample_events"):
        _sample(frame, events, slice(first, end))
        _find_doubtful_steps(frame)


def _sample(frame: Frame, events: Function, read: slice) -> None:
    """Read the events at the ends of the cells of the step."""
    samples = frame.samples.split(_CELLS + 1)
    sides = frame.sides.split(interface.constant("side_fields"))
    last, zero, sign = (
        sides[interface.constant(x)] for x in ("last_reading", "zero", "sign_at_zero")
    )
    polynomials = frame.dense[read.start * frame.terms : read.stop * frame.terms]
    for cell in range(1, _CELLS + 1):
        theta = cell / _CELLS
        if cell < _CELLS:
            frame.point[read].assign(polynomials.polynomial(frame.constant(theta), frame.terms))
        else:  # This is exactly where the next step starts.
            frame.point[read].assign(frame.next_state[read])
        if events.schedule.reads_time:
            inside = frame.step.multiply_add(theta, frame.time_rest) + frame.time
            frame.point_time.assign(inside if cell < _CELLS else frame.last_time)
        events.run(Section.PRIMAL, out=samples[cell])
    frame.events_at_end.assign(samples[-1])
    count = len(last)
    if count < _CELLS:
        parts = [(frame.samples[count + k :: count], zero[k], sign[k]) for k in range(count)]
    else:
        parts = [(g, zero, sign) for g in samples[1:]]
    for g, own_zero, own_sign in parts:
        g.assign(g.eq(own_zero).choose(own_sign, g - own_zero))
    samples[0].assign(last)
    last.assign(frame.mask.choose(samples[-1], last))


def _find_doubtful_steps(frame: Frame) -> None:
    """Samples are worth a closer look if they change sign, or bend by more than their size."""
    count, samples = len(frame.model.events), frame.samples
    left, middle, right = (samples[i * count : (i + _CELLS - 1) * count] for i in range(3))
    sign = middle.sign()
    bend = (combine([1, -2, 1], [left, middle, right]) * sign).at_least(0.0)
    nearest = (left * sign).at_most(right * sign).at_most(middle.abs())
    frame.may_reach_zero.assign((bend < nearest).choose(0.0, 1.0).reduce("largest"))
