"""The experiments that ship with haltode."""
