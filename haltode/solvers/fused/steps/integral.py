"""The routines that sample the integral for the parameters' gradient, and estimate its error.

The `batched` engine's own gives the reasons. `csrc/integral.h` chooses the panels.
"""

import numpy as np

from haltode.core import quadrature
from haltode.solvers.fused.program.builder import Array, combine
from haltode.solvers.fused.program.schedule import Section
from haltode.solvers.fused.steps.adjoint import Adjoint
from haltode.solvers.fused.steps.frame import Recipe
from haltode.solvers.fused.steps.radau import RadauStepper
from haltode.solvers.fused.steps.stepper import Stepper
from haltode.solvers.fused.steps.terms import Terms


def rule_for(recipe: Recipe) -> quadrature.QuadratureRule:
    if recipe.adjoint == "quadrature":
        return quadrature.gauss_kronrod()
    method = recipe.tableau or RadauStepper
    return quadrature.gauss(method.order, method.adaptive)


class Integral:
    def __init__(
        self,
        rule: quadrature.QuadratureRule,
        adjoint: Adjoint,
        stepper: Stepper,
        terms: Terms,
    ) -> None:
        self.rule, self.adjoint, self.stepper, self.terms = rule, adjoint, stepper, terms
        self.frame = frame = adjoint.frame
        self.nodes, self.weights = (
            rule.nodes[rule.inside].tolist(),
            rule.weights[rule.inside].tolist(),
        )
        self.checked = rule.checks is not None
        self.s = frame.slot("integrand", len(self.nodes) + 2)

    def write(self) -> None:
        frame, header, recipe = self.frame, self.frame.header, self.frame.recipe
        long_panels = recipe.adjoint == "quadrature" and not recipe.implicit
        header.nodes, header.first_node = len(self.nodes), frame.encoder.place_of(self.nodes)
        header.checked = self.checked
        header.steps_in_a_panel = quadrature.STEPS_IN_A_KRONROD_PANEL if long_panels else 1
        if not long_panels:
            with frame.routine("integrate_step"):
                self.stepper.take_dense_stages()
                for node, u in enumerate(self.nodes):
                    self.adjoint.place(u)
                    self.adjoint.stage_state.assign(self.stepper.at(u))
                    if recipe.spreads:
                        self.adjoint.place_quadratures(u)
                    self._sample(node)
                if self.checked:
                    self._estimate_error()
        if self.checked:
            self._write_ends()
            self._write_waiting_panels()

    def _write_ends(self) -> None:
        """The integrand at a step's ends comes with its first and its last stage."""
        frame, start, end = self.frame, self.frame.integrand_at_start, self.frame.integrand_at_end
        with frame.routine("restart"):
            self.terms.pullback.run(Section.TERMS)
            start.assign(frame.mask.choose(self.terms.project(), start))
        with frame.routine("attempt"):
            self.terms.pullback.run(Section.TERMS)
            end.assign(self.terms.project())
        with frame.routine("advance"):
            start.assign(frame.mask.choose(end, start))

    def _write_waiting_panels(self) -> None:
        frame, x_size = self.frame, self.frame.x_size
        count = frame.terms * x_size
        # The quadrature variables' adjoints are constants, or lines where jumps are spread.
        terms = 2 if frame.recipe.spreads else 1
        frame.header.kept = count + terms * (frame.size - x_size)
        kept = frame.slot("adjoint_dense", frame.header.kept, is_record=True)
        of_quadratures = kept[count:]
        with frame.routine("write_dense"):
            if frame.header.steps_in_a_panel > 1:  # Otherwise its step has been integrated.
                self.stepper.take_dense_stages()
            self.stepper.write_dense(kept[:count])
            of_quadratures[::terms].assign(frame.state[x_size:])
            if frame.recipe.spreads:
                of_quadratures[1::terms].assign(self.adjoint.change_of_quadratures())

        def place(u: float | Array) -> None:
            self.adjoint.place(u)
            theta = frame.adjoint_rate.multiply_add(u, frame.adjoint_fraction)
            self.adjoint.stage_state.assign(kept[:count].polynomial(theta, frame.terms))
            frame.cotangent[x_size : frame.size].assign(of_quadratures.polynomial(theta, terms))

        def sample(node: int) -> None:
            place(self.nodes[node])
            self._sample(node)

        frame.header.node_routines = frame.add_routines(range(len(self.nodes)), sample)
        with frame.routine("estimate_panel"):
            self._estimate_error()
        with frame.routine("place_node"):
            place(frame.theta)
        with frame.routine("project_integrand"):
            if frame.reads_time:
                frame.confine_time(frame.point_time)
            self.terms.pullback.run(Section.PRIMAL, Section.COMMON, Section.TERMS)
            frame.result[0].assign(self.terms.project())

    def _sample(self, node: int) -> None:
        self.terms.pullback.run(Section.PRIMAL, Section.COMMON, Section.TERMS)
        if self.checked:
            self.s[node].assign(self.terms.project())
        # Backward steps run against the direction of the integral.
        self.terms.set_aside(node, self.frame.step * -self.weights[node])

    def _estimate_error(self) -> None:
        """Set the panel's integrals of s and of |s|, and by how much the first may miss."""
        frame, rule, s, count = self.frame, self.rule, self.s, len(self.nodes)
        # The ends only serve this estimate, so where one is singular, its neighbour stands in.
        s[count].assign(frame.integrand_at_start.finite_or(s[0]))
        s[count + 1].assign(frame.integrand_at_end.finite_or(s[count - 1]))
        values, order = s.split(count + 2), np.argsort(~rule.inside, kind="stable")
        frame.panel_integral.assign(combine((-w for w in self.weights), values, frame.step))
        typical = s.abs().reduce("project", [1 / len(s)] * len(s))
        width, scale = frame.step.abs(), typical + frame.limits.tiny
        frame.panel_size.assign(typical * width)
        # Two jumps in a panel can cancel in a check, but not in this too.
        roughness = combine(rule.roughness[order] * np.sqrt(0.1), values)
        worst = frame.constant(0.0).at_least(roughness * (roughness / scale))
        assert rule.checks is not None
        for check in rule.checks:
            worst = worst.larger_magnitude(combine(check[order], values))
        frame.check.assign(worst)
        # The estimate presumes a smooth integrand. Where it is large, as at a jump, trust it less.
        safety_factor = (frame.check * 100.0 / scale).at_least(1.0).at_most(10.0)
        frame.panel_error.assign(frame.check * safety_factor * width)
