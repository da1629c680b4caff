"""Least squares for written equations, and how far its estimates can be trusted."""
