"""Rules for slices, gathers and scatters."""

# ruff: noqa: F401
from . import reads, writes
