"""Iterative solvers and eigenvalue searches, differentiated by what they solve."""

from . import minimize  # noqa: F401  (it has a rule and no pattern)
