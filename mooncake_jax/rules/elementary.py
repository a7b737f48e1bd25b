"""Powers, exponentials, logarithms, and the circular and hyperbolic functions."""

from jax import lax

from .define import elementwise

elementwise("sqrt", lambda t, y, x: t * (0.5 / y))
elementwise("rsqrt", lambda t, y, x: t * (-0.5 * (y / x)))
elementwise("exp", lambda t, y, x: t * y)
elementwise("expm1", lambda t, y, x: t * lax.exp(x))
elementwise("log", lambda t, y, x: t / x)
elementwise("log1p", lambda t, y, x: t / (1 + x))
elementwise("logistic", lambda t, y, x: t * (y * lax.logistic(-x)))
elementwise("tanh", lambda t, y, x: t * ((1 + y) * (1 - y)))
elementwise("sin", lambda t, y, x: t * lax.cos(x))
elementwise("cos", lambda t, y, x: t * -lax.sin(x))
