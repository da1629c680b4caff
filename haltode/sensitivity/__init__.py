"""The backward pass: the adjoints, the event correction and the quadrature rules."""
