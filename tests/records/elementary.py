import jax.numpy as jnp
import numpy as np
from jax import lax

from . import Record, complex_normal, normal, uniform


def each_of(names):
    """One function for a family, so that it is compiled once. Names that this JAX lacks are left out."""
    return lambda *xs: [getattr(lax, name)(*xs) for name in names.split() if hasattr(lax, name)]


def polynomials(x, a, b):
    if not hasattr(lax, "polynomial"):
        return lax.add(a * x, b)
    return lax.polynomial(x, [b, a, 2.0, x]), lax.polynomial(x, [a]), lax.fma(x, a, b)


HOLOMORPHIC = "sqrt rsqrt exp exp2 expm1 log log2 log1p logistic sin cos tan sinh cosh tanh one_minus_square"
INVERSES = "asin acos atan asinh atanh"
REAL_ONLY = "cbrt exp2m1 log2p1 sinpi cospi tanpi asinpi acospi atanpi"

# Real arguments, over their whole range, are the business of tests/rules/test_accuracy.py.
RECORDS = [
    Record(HOLOMORPHIC, each_of(HOLOMORPHIC), [(complex_normal(4),)]),
    Record(INVERSES, each_of(INVERSES), [(2 * complex_normal(8),)]),
    Record(REAL_ONLY, each_of(REAL_ONLY), [(uniform(-0.4, 0.4, 3),)]),
    Record("acosh", lax.acosh, [(uniform(1.2, 3, 3),)]),
    Record("atan2 atan2pi", each_of("atan2 atan2pi"), [(normal(2, 3), normal(1, 3))]),
    Record(
        "pow",
        lambda x, y: (lax.pow(x, y), jnp.power(-x, np.array([0, 2, -3]))),
        [(uniform(0.5, 2, 3), normal()), (complex_normal(3), complex_normal(3, seed=1))],
    ),
    Record("polynomial fma fmuladd", polynomials, [(normal(2, 3), normal(1, 3), normal())]),
    Record("sign", lax.sign, [(complex_normal(3),)], label="complex", jax_differentiates=False),
    Record("nextafter", lax.nextafter, [(normal(3), normal(3, seed=1))], jax_differentiates=False),
]
