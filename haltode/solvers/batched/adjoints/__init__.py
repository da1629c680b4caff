"""The derivatives of a segment that was solved in PyTorch, in reverse and in forward mode."""
