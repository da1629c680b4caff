"""The halting block, and the networks that experiments build around it."""
