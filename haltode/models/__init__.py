"""The halting block, and the models that experiments train."""
