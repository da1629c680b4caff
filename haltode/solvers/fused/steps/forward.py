"""The forward pass's program."""

from haltode.solvers.fused.program.builder import Array, combine
from haltode.solvers.fused.program.encoding import EncodedProgram
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.program.schedule import Section
from haltode.solvers.fused.steps.events import write_events
from haltode.solvers.fused.steps.frame import FIELD, Frame, Recipe, pullback, value
from haltode.solvers.fused.steps.jacobian import Jacobian
from haltode.solvers.fused.steps.radau import RadauStepper, stepper_for
from haltode.solvers.fused.steps.stepper import Stepper, Tolerance


class _Field:
    """The user's own equation, as an `Equation`."""

    sign = 1

    def __init__(self, frame: Frame) -> None:
        self.frame, self.size, self.stage_state = frame, frame.size, frame.point[: frame.x_size]
        self.function = value(frame, frame.field)

    def begin_attempt(self) -> Tolerance:
        return Tolerance(self.frame.rtol, self.frame.atol)

    def evaluate(self, c: float | Array, same_time: bool, out: Array) -> None:
        self.frame.set_time(c)
        self.function.run(Section.PRIMAL, out=out)

    def jacobian(self) -> Jacobian:
        derivative = pullback(self.frame, FIELD, in_time=False)
        return Jacobian(self.frame, derivative, self.size, transposed=False)

    def place_for_jacobian(self, c: float) -> None:
        self.stage_state.assign(self.frame.state[: self.frame.x_size])
        self.frame.set_time(0)


def forward_program(model: TracedModel, recipe: Recipe) -> EncodedProgram:
    frame = Frame(model, recipe)
    field = _Field(frame)
    stepper = stepper_for(frame, field)
    stepper.write_attempt()
    stepper.write_advance()
    if recipe.algebraic:
        assert isinstance(stepper, RadauStepper)
        stepper.write_consistency()
    if stepper.adaptive:
        with frame.routine("choose_first_step"):
            _choose_first_step(frame, field, stepper.order)
    with frame.routine("evaluate"):
        if frame.reads_time:
            frame.confine_time(frame.point_time)
        drift = value(frame, FIELD) if recipe.noisy else field.function
        drift.run(Section.PRIMAL, out=frame.velocity)

    dense, x_size = frame.slot("dense", frame.terms * frame.size), frame.x_size
    with frame.routine("write_dense"):
        stepper.take_dense_stages()
        stepper.write_dense(dense, slice(x_size))
    with frame.routine("write_dense_of_quadratures"):
        stepper.write_dense(dense, slice(x_size, None))
    with frame.routine("interpolate"):
        frame.point[: frame.size].assign(dense.polynomial(frame.theta, frame.terms))
    # The discrete adjoint takes each step again from its start.
    if not recipe.noisy:
        recorded = frame.state[:x_size] if recipe.discrete else dense[: frame.terms * x_size]
        frame.alias("recorded", recorded)
        frame.header.recorded = len(recorded)
    _write_velocity(frame, stepper)

    if model.events:
        write_events(frame)
    frame.add_changes(lambda function: value(frame, function).run(Section.PRIMAL))
    return frame.encode()


def _choose_first_step(frame: Frame, field: _Field, order: int) -> None:
    """After Hairer, Nørsett and Wanner, section II.4, from one step of Euler's."""
    y, f = frame.state, frame.differential(frame.slope)
    unit = (1.0 / y.abs().multiply_add(frame.rtol, frame.atol)).at_most(frame.limits.max)

    def norm(x: Array) -> Array:
        return (x.reduce("sum_of_squares", unit) * (1 / frame.size)).sqrt()

    size, speed, room = norm(y), norm(f), frame.step.abs()
    trial = (size.at_most(speed) < 1e-5).choose(1e-6, size * 0.01 / speed).at_most(room)
    x = slice(frame.x_size)
    field.stage_state.assign(combine([1], [f[x]], trial.copysign(frame.step), y[x]))
    field.evaluate(trial / room, False, frame.velocity)
    acceleration = norm(frame.differential(frame.velocity) - f) / trial
    by_order = ((10.0 / acceleration.at_least(speed)).log() * (1 / order)).exp()
    time_scale = speed.at_least(acceleration.sqrt()) / acceleration
    frame.factor.assign(by_order.at_most(time_scale * 0.5).at_most(trial * 1000.0))


def _write_velocity(frame: Frame, stepper: Stepper) -> None:
    """The field's value is the best estimate of the path's velocity, with two exceptions.

    In stiff components it magnifies the state's error, so there the dense output's slope is taken.
    So it is for the discrete adjoint up to order 2, which is then that of the numbers returned,
    and for an SDE, whose path has no other.
    """
    recipe = frame.recipe
    is_low_order = recipe.discrete and stepper.order <= 2
    frame.header.corrects_velocity = recipe.implicit or is_low_order or recipe.noisy
    if not frame.header.corrects_velocity:
        return
    with frame.routine("correct_velocity"):
        slope = frame.derivative(frame.dense) / frame.step
        if isinstance(stepper, RadauStepper):
            difference = frame.velocity - frame.differential(slope)
            stepper.filter(difference)
            slope = frame.differential(slope + difference)
        frame.velocity.assign(slope)
