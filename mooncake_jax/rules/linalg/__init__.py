"""Rules for solves and factorisations."""

# ruff: noqa: F401
from . import implicit, qr, similarity, solves, spectral, triangular
