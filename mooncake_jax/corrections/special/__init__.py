"""The functions of ``jax.scipy.special`` and ``jax.scipy.stats``."""

from . import hypergeometric  # noqa: F401  (it has no pattern, and adds to the functions of `replacing`)
