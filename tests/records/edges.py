"""The fused ops that mend a derivative at an edge, here away from that edge."""

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np

from . import Record, normal, uniform

RECORDS = [
    Record(
        "root_of_squares power_of_squares hypot",
        lambda x, y: (jnp.linalg.norm(x), jnp.linalg.norm(x, 3), (x * x * jnp.arange(1, 4)) ** y, jnp.hypot(x, y)),
        [(normal(3), uniform(0.2, 0.8))],
    ),
    Record(
        "xlogy xlog1py logaddexp logaddexp2",
        lambda x, y: [
            jax.vmap(f, (1, None))(x, y) for f in (special.xlogy, special.xlog1py, jnp.logaddexp, jnp.logaddexp2)
        ],
        [(normal(3, 3), uniform(0.5, 2, 3))],
    ),
    Record("exp_in_divisor", lambda x, y: (y / (1 + jnp.exp(-x)), (jnp.exp(x) + 2) ** -2), [(normal(3), normal())]),
    Record("scaled_zero", jnp.ldexp, [(normal(2), np.array([3, -1]))]),
    Record("log_ndtr erfcx dawsn", lambda x: (special.log_ndtr(x), special.erfcx(x), special.dawsn(x)), [(normal(3),)]),
    Record(
        "log_of_sum weighted_exp",
        lambda a, b: (special.logsumexp(a, 0), special.logsumexp(a, 1, b)),
        [(normal(2, 3), uniform(0.5, 2, 3))],
    ),
]
