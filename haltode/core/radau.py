"""The constants of Radau IIA of order 5 (Hairer and Wanner, Solving ODEs II, section IV.8)."""

import math

import numpy as np

NODES = np.array([(4 - math.sqrt(6)) / 10, (4 + math.sqrt(6)) / 10, 1])
POWERS = np.arange(1, 4)
# From the stages k to the coefficients of θ, θ² and θ³, and so to Butcher's matrix.
DENSE = np.linalg.inv(POWERS * NODES[:, None] ** (POWERS - 1))
A = NODES[:, None] ** POWERS @ DENSE
GAMMA = float(min(np.linalg.eigvals(A), key=lambda value: abs(value.imag)).real)
# The error is judged from the defect u′ − f(u) at these fractions of the step. The first is the
# book's estimate. It is blind to the dense output of a stiff component, which the second shows.
CHECKS = np.array([0, 0.4])
# Only the defect inside the step shows the error of an algebraic entry, and at one point it passes
# through zero: steps then pass that are a thousand tolerances off. So a DAE has a third check.
DAE_CHECKS = np.array([*CHECKS, 0.85])
ROUNDINGS = 10  # Newton's method gets no closer than so many units in the last place.
# An algebraic entry is solved anew at each node, so its errors do not add up over the steps, and
# this fraction of the tolerance is enough for Newton's method.
ENOUGH_IF_ALGEBRAIC = 0.1
