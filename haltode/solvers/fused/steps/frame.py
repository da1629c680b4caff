"""What the programs of all the passes are made of: a frame's slots, and functions placed in it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from haltode.core.tableaus import Tableau
from haltode.solvers.fused import interface
from haltode.solvers.fused.program import functions
from haltode.solvers.fused.program.builder import Array, Builder, Lifetime
from haltode.solvers.fused.program.encoding import WIDEST_VECTOR, EncodedProgram, Encoder
from haltode.solvers.fused.program.instructions import SPACE, moved
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.program.schedule import INPUTS, RESULT, WORK, Schedule, Section

FIELD, EVENTS, FIRST_CHANGE = map(interface.constant, ("field", "events", "first_change"))
_MOST_INLINED = 64  # operations on single numbers
_LASTING = {"state", "slope", "least_scale", "earliest", "latest", "sides", "surface_offset"}
_LASTING |= {"integrand_at_start", "shift_gradient", "spread_integrals"}


class Recipe(NamedTuple):
    """What a program depends on, beside the traced model."""

    tableau: Tableau | None  # None for radau5
    adjoint: str
    dtype: torch.dtype
    atol_count: int  # 1, or the size of the state
    threshold_column: int  # or −1
    spreads: bool = False  # whether a continuous adjoint's steps may cross saved times
    algebraic: tuple[int, ...] = ()  # as in `Settings`
    pivots_all: bool = False  # as in `Problem`
    noisy: bool = False
    milstein: bool = False
    # Whether a discrete adjoint can do without the dense output and the gradients in times.
    ends_only: bool = False

    @property
    def implicit(self) -> bool:
        return self.tableau is None

    @property
    def discrete(self) -> bool:
        return self.adjoint == "backprop"

    @property
    def dense_factors(self) -> tuple[NDArray[np.float64], ...]:
        """Of an explicit method. Within its step, an SDE's path is taken to be straight."""
        tableau = self.tableau
        assert tableau is not None
        return (tableau.matrix[None, tableau.stages - 1],) if self.noisy else tableau.dense_factors

    @property
    def dense_terms(self) -> int:
        return 4 if self.tableau is None else 1 + len(self.dense_factors[0])


class Frame(Builder):
    """Each slot of `csrc/interface.h` is an attribute, such as `next_state` for `kNextState`."""

    def __init__(self, model: TracedModel, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.recipe, self.limits = model, recipe, torch.finfo(recipe.dtype)
        self.size, self.x_size, self.terms = model.size, model.x_size, recipe.dense_terms
        self.header = interface.Program()
        self.encoder = Encoder()
        self.shared_bindings: list[tuple[int, int]] = []
        self.row_bindings: list[tuple[int, int]] = []
        noisy = functions.MILSTEIN_FIELD if recipe.milstein else functions.NOISY_FIELD
        self.field = noisy if recipe.noisy else FIELD  # the function that a step evaluates
        self.reads_time = model.build_once(functions.value, self.field).reads_time
        self._slots: dict[str, Array] = {}
        events, point = len(model.events), self.size + 1
        results = max(point + recipe.noisy, events, len(model.diffusion))
        self._lengths = dict.fromkeys(
            ("state", "slope", "next_state", "next_slope", "velocity"), self.size
        )
        self._lengths |= dict.fromkeys(("point", "event_gradient", "surface_offset"), point)
        self._lengths |= dict.fromkeys(("cotangent", "result"), results)
        self._lengths |= {"atol": recipe.atol_count, "spread_integrals": 2}
        self._lengths["moments"] = (max(interface.constant("powers"), self.terms) + 1) * self.size
        self._lengths["sides"] = interface.constant("side_fields") * events
        self._lengths["samples"] = (interface.constant("cells") + 1) * events
        self._lengths["events_at_end"] = events

    def __getattr__(self, name: str) -> Array:
        return self.slot(name, self._lengths.get(name, 1))

    def slot(self, name: str, length: int, is_record: bool = False) -> Array:
        if name not in self._slots:
            interface.constant(name)
            # The control flow reads a record into the frame in whole vectors.
            room = -(-length // WIDEST_VECTOR) * WIDEST_VECTOR if is_record else length
            lifetime = Lifetime.LASTING if name in _LASTING else Lifetime.VISIBLE
            self._slots[name] = self.new(room, lifetime)[:length]
        return self._slots[name]

    def start_of_step(self) -> Array:
        """What a discrete adjoint has of a step: x and any normal numbers. Their scale follows."""
        self.header.recorded = self.x_size + self.model.noises
        return self.slot("recorded", self.header.recorded + self.recipe.noisy, is_record=True)

    @property
    def noise(self) -> Array:
        return self.start_of_step()[self.x_size :] if self.recipe.noisy else self.new(0)

    def alias(self, name: str, array: Array) -> None:
        self._slots[name] = array

    def differential(self, x: Array) -> Array:
        """M x, which has zeros in the algebraic entries."""
        return self.is_differential[: len(x)].choose(x, 0.0) if self.recipe.algebraic else x

    def algebraic(self, x: Array) -> Array:
        return self.is_differential[: len(x)].choose(0.0, x)

    @cached_property
    def is_differential(self) -> Array:
        """The diagonal of M."""
        mass, algebraic = self.new(self.size, Lifetime.INTERNAL), set(self.recipe.algebraic)
        for i, entry in enumerate(mass.run.entries()):
            self.constants[entry] = float(i not in algebraic)
        return mass

    def set_time(self, c: float | Array) -> None:
        """Give the field the time at this fraction of the step."""
        if not self.reads_time:
            return
        if isinstance(c, Array) or 0 < c < 1:
            self.confine_time(self.step.multiply_add(c, self.time_rest) + self.time)
        else:
            self.confine_time(self.last_time if c else self.first_time)

    def confine_time(self, t: Array) -> None:
        self.point_time.assign(t.at_least(self.earliest).at_most(self.latest))

    def derivative(self, polynomials: Array) -> Array:
        """In θ, at the frame's `theta`."""
        terms = self.terms
        slope = polynomials[terms - 1 :: terms] * (terms - 1.0)
        for power in range(terms - 2, 0, -1):
            slope = slope.multiply_add(self.theta, polynomials[power::terms] * float(power))
        return slope

    def add_changes(self, write: Callable[[int], None]) -> None:
        """A routine for each reset and each impulse, written by `write(its function)`."""
        numbers = range(FIRST_CHANGE, len(self.model.functions))
        self.header.change_routines = self.add_routines(numbers, write)

    def encode(self, terms: Sequence[Any] = ()) -> EncodedProgram:
        """`terms` has the `Terms` of each function, in a pass that has any."""
        # The control flow may write to a slot that no routine reads.
        unused = self.new(max(self.size + 1, len(self.model.events)), Lifetime.VISIBLE)
        starts, ends = self.lay_out()
        header, encoder, model, recipe = self.header, self.encoder, self.model, self.recipe
        header.slots[:] = [moved(unused.run.first, starts)] * len(header.slots)
        for name, array in self._slots.items():
            header.slots[interface.constant(name)] = moved(array.run.first, starts)
        header.frame_size = ends[Lifetime.TEMPORARY] + WIDEST_VECTOR
        header.lasting = ends[Lifetime.LASTING]
        header.state_size, header.x_size, header.dense_terms = self.size, self.x_size, self.terms
        header.part_sizes = encoder.listed(model.part_sizes)
        header.events = encoder.listed(model.events)
        header.row_columns = sum(functions.sizes_of(model.row_data))
        header.functions, header.reads_time = len(model.functions), self.reads_time
        header.threshold_column, header.discrete = recipe.threshold_column, recipe.discrete
        header.has_constraints = bool(recipe.algebraic)
        header.atol_count = len(self._slots.get("atol", ()))

        def bindings(pairs: Any) -> Any:
            return encoder.listed((moved(entry, starts), index) for entry, index in pairs)

        header.shared_bindings = bindings(self.shared_bindings)
        header.row_bindings = bindings(self.row_bindings)
        header.constant_bindings = bindings(
            (entry, encoder.place_of([value])) for entry, value in self.constants.items()
        )
        # The sums for the matrices come last, since a GPU's workers have none.
        targets = [np.zeros(0, np.int32)]
        structs = [own.encode(starts, targets) for own in terms]
        products = [
            own.encode_products(struct, starts, targets)
            for own, struct in zip(terms, structs, strict=True)
        ]
        header.terms = encoder.listed(structs)

        placed = [[x.moved(starts) for x in routine] for routine in self.routines]
        routines = [[(x, encoder.instruction(x)) for x in routine] for routine in placed]
        lists = [encoder.listed(integers for _, integers in routine) for routine in routines]
        header.routines = encoder.listed(lists)
        integers, constants, weights = encoder.finish(header)
        return EncodedProgram(
            header,
            integers,
            constants,
            weights,
            targets=np.concatenate(targets, dtype=np.int32),
            terms=list(zip(structs, products, strict=True)),
            routines=routines,
            literals={moved(entry, starts): value for entry, value in self.constants.items()},
            visible=ends[Lifetime.VISIBLE],
        )


class Function:
    """A schedule in a frame. It reads `point`, `point_time`, `cotangent` and `noise`.

    A small one is written out wherever it runs, and a large one is called.
    """

    def __init__(self, frame: Frame, schedule: Schedule) -> None:
        self.frame, self.schedule = frame, schedule
        arrays = {WORK: frame.new(schedule.size, Lifetime.INTERNAL), RESULT: frame.result}
        inputs = frame.point, frame.point_time, frame.cotangent, frame.noise
        arrays |= dict(zip(INPUTS.values(), inputs, strict=True))
        self._starts = {space: array.run.first for space, array in arrays.items()}
        self.terms = [moved(entry, self._starts) for entry in schedule.terms]
        self._routines: dict[Section, int] = {}
        work = (
            x.length * (1 + _MOST_INLINED * (x.operation == "linear"))
            for section in schedule.sections[1:]
            for x in section
        )
        self._inlined = sum(work) <= _MOST_INLINED
        self._has_term_in_point = any(entry // SPACE == INPUTS["y"] for entry in schedule.terms)

        graph = frame.model.graph
        for entry, index in schedule.shared:
            entry = moved(entry, self._starts)
            if index == 0 or index >= graph.first_literal:
                frame.constants[entry] = (
                    graph.literals[index - graph.first_literal] if index else 0.0
                )
            else:
                frame.shared_bindings.append((entry, index))
        frame.row_bindings += [(moved(entry, self._starts), i) for entry, i in schedule.row_data]
        with frame.routine("set_up"):
            self._write(Section.SETUP)

    def run(self, *sections: Section, at: Array | None = None, out: Array | None = None) -> None:
        """`at` is an x to take for that of `point`. The results go to `out`, or else `result`."""
        frame, places = self.frame, {} if out is None else {RESULT: out.run.first}
        if at is not None and self._inlined and not self._has_term_in_point:
            places[INPUTS["y"]] = at.run.first
        elif at is not None:  # As another `Array`, so that it is copied and `at` stays where it is.
            frame.point[: len(at)].assign(Array(frame, at.run))
        if self._inlined:
            for section in sections:
                self._write(section, self._starts | places)
            return
        for section in filter(self.schedule.sections.__getitem__, sections):
            if section not in self._routines:
                self._routines[section] = frame.add_routines([section], self._write)
            frame.call(self._routines[section])
        if out is not None:
            out.assign(frame.result[: len(out)])

    def _write(self, section: Section, starts: dict[int, int] | None = None) -> None:
        for instruction in self.schedule.sections[section]:
            self.frame.add(instruction.moved(starts or self._starts))


def value(frame: Frame, function: int) -> Function:
    return Function(frame, frame.model.build_once(functions.value, function))


def pullback(frame: Frame, function: int, in_time: bool) -> Function:
    return Function(frame, frame.model.build_once(functions.pullback, function, in_time)[0])
