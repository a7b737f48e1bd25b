"""The functions of ``jax.scipy.special`` and ``jax.scipy.stats``."""
