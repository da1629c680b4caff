"""Pickled `HaltingODE` blocks of release 0.1.0 (256b35a) look for these two classes here."""

from haltode.options import Adjoint, Settings

__all__ = ["Adjoint", "Settings"]
