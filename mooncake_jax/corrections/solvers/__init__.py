"""Iterative solvers and eigenvalue searches, differentiated by what they solve."""

# ruff: noqa: F401
from . import lobpcg, minimize, tridiagonal
