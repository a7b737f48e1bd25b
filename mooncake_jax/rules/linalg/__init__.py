"""Rules for solves, factorisations and functions of matrices."""

# ruff: noqa: F401
from . import implicit, qr, solves, spectral, triangular
