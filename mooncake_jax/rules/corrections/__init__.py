"""Rewrites and rules that change a derivative for the better, where JAX's is NaN or wrong. They are always on."""

# ruff: noqa: F401, I001
from . import special
from . import edges
from . import solvers
