"""Smooth functions at the joints, zeros and infinities of their usual spellings."""

# ruff: noqa: F401
from . import infinities, joints, overflow, radial
