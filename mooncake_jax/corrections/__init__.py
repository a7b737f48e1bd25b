"""Rewrites and rules that change a derivative for the better, where JAX's is NaN or wrong. They are always on."""

# ruff: noqa: F401, I001
from . import norms
from .linalg import determinants, matrix_functions
from . import jax_functions
from . import special
from . import edges
from . import solvers
