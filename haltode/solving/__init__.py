"""`solve`: checks the arguments, cuts the solve into legs, and joins an engine to an adjoint."""
