"""Datasets: where they are found, and how they are read."""
