import jax
import scipy.special
from jax import lax

from mooncake_jax import MissingRuleError

from . import Record, uniform
from .elementary import each_of

ONE_ARGUMENT = "erf erfc erf_inv lgamma digamma"
SHAPE, LIMIT = uniform(0.5, 4, 4), uniform(0.2, 5, 4, seed=1)
FIRST_ORDER = {"order": 1}  # their second derivatives are compared with mpmath's instead


def level_of_a_sample(a):
    """A sample keeps its level in its distribution, so this has the slope of ``a``. The sampler itself jumps."""
    level = lax.igamma(a, jax.random.gamma(jax.random.key(0), a, dtype=a.dtype))
    return a + (level - lax.stop_gradient(level))


RECORDS = [
    Record(
        "betaln",
        jax.scipy.special.betaln,
        [(SHAPE, LIMIT)],
        scipy.special.betaln,
        jax_differentiates=False,  # it does, but the newer version is too slow at it
        options=FIRST_ORDER,
    ),
    Record(
        "with_slopes",
        lambda x, y: (jax.scipy.special.spence(x), jax.scipy.special.boxcox(x, y)),
        [(LIMIT, uniform(-0.2, 0.8, 4))],
        options=FIRST_ORDER,
    ),
    Record("random_gamma", level_of_a_sample, [(SHAPE,)], options={**FIRST_ORDER, "vmap": False}),
    Record(ONE_ARGUMENT, each_of(ONE_ARGUMENT), [(uniform(-0.8, 0.8, 4),)], options=FIRST_ORDER),
    Record("bessel_i0e bessel_i1e", each_of("bessel_i0e bessel_i1e"), [(uniform(-3, 3, 4),)], options=FIRST_ORDER),
    Record(
        "polygamma",
        lambda m, x: lax.polygamma(m.astype(x.dtype), x),
        [(SHAPE.astype(int), LIMIT)],
        bad=[((SHAPE.round(), LIMIT), MissingRuleError)],
    ),
    Record("zeta", lax.zeta, [(SHAPE + 1, LIMIT)], scipy.special.zeta, jax_differentiates=False, options=FIRST_ORDER),
    Record("igamma igammac", each_of("igamma igammac"), [(SHAPE, LIMIT)], options=FIRST_ORDER),
    Record(
        "igamma_grad_a random_gamma_grad",
        lambda a, x: lax.igamma_grad_a(a, x),
        [(SHAPE, LIMIT)],
        jax_differentiates=False,
        options=FIRST_ORDER,
    ),
    Record(
        "regularized_incomplete_beta",
        lax.betainc,
        [(SHAPE, LIMIT, uniform(0.1, 0.9, 4))],
        jax_differentiates=False,
        options=FIRST_ORDER,
    ),
]
