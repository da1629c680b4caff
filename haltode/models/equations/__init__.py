"""A user's written equations as a model. `expressions` and `specification` load no torch."""
