"""Rules for solves, factorisations and functions of matrices."""

# ruff: noqa: F401
from . import determinants, implicit, matrix_functions, qr, similarity, solves, spectral, triangular
