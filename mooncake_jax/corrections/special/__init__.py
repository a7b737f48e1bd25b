"""The functions of ``jax.scipy.special`` and ``jax.scipy.stats``."""

# ruff: noqa: F401
from . import densities, gamma_ratios, hypergeometric, integrals, removable, trigonometric
