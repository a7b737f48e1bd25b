import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import primitives

from . import Record, complex_normal, normal, uniform

X, Y, ROW, Z = normal(2, 3), normal(2, 3, seed=1), normal(1, 3), complex_normal(2, 3)
CUBE = normal(2, 3, 4)
PAIRS = [(X, ROW), (Z, complex_normal(seed=1))]
MISMATCHED = [((X, normal(3, 2)), TypeError)]


def contract(contracted, batch=((), ())):
    return lambda a, b: lax.dot_general(a, b, (contracted, batch))


@jax.custom_jvp
def cube(x, scale):
    return scale * x**3


cube.defjvp(lambda p, t: (cube(*p), 3 * p[1] * p[0] ** 2 * t[0] + p[0] ** 3 * t[1]))


@jax.custom_vjp
def sine_pair(x, y):
    return jnp.sin(x) * y, x * y


sine_pair.defvjp(
    lambda x, y: (sine_pair(x, y), (x, y, jnp.cos(x))),
    lambda saved, g: (g[0] * saved[2] * saved[1] + g[1] * saved[1], g[0] * jnp.sin(saved[0]) + g[1] * saved[0]),
)


@jax.jit
def long_chain(x):
    """Too long to be inlined when it is called twice."""
    for _ in range(33):
        x = jnp.sin(x) * 1.01
    return x


def called_twice(x):
    closed = jax.make_jaxpr(long_chain.__wrapped__)(x)
    for primitive, jaxpr in [(primitives.call_p, closed.jaxpr), *[(primitives.closed_call_p, closed)] * 2]:
        (x,) = primitive.bind(x, **primitive.get_bind_params({"call_jaxpr": jaxpr}))
    return x


RECORDS = [
    Record("add", lax.add, PAIRS, np.add, MISMATCHED),
    Record("add_any", primitives.add_jaxvals_p.bind, [(X, Y)], np.add),
    Record("sub", lax.sub, PAIRS, np.subtract, MISMATCHED),
    Record("mul", lax.mul, PAIRS, np.multiply, MISMATCHED),
    Record("div", lax.div, PAIRS, np.divide, MISMATCHED),
    Record("rem", lax.rem, [(3 * X, ROW)], np.fmod),
    Record("neg square", lambda x: -jnp.square(x), [(Z,)], lambda x: -np.square(x)),
    Record("integer_pow", lambda x: [lax.integer_pow(x, n) for n in (-2, 0, 3)], [(X,), (Z,)]),
    Record("abs", lax.abs, [(X,), (Z,)], np.abs),
    Record("real imag complex conj", lambda z: lax.complex(z.imag * z.real, z.real).conj() * z, [(Z,)]),
    Record("convert_element_type", lambda x, z: x.astype(z.dtype) * z, [(X, Z)], np.multiply),
    Record("reduce_precision", lambda x: lax.reduce_precision(x, 11, 50) ** 2, [(X,)], np.square),
    Record(
        "floor ceil round sign bitcast_convert_type",
        lambda x: (
            x * (jnp.floor(x) + jnp.ceil(x) + jnp.round(x) + jnp.sign(x) + (lax.bitcast_convert_type(x, int) > 0))
        ),
        [(X,)],
    ),
    Record("stop_gradient", lambda x: x * jnp.sign(lax.stop_gradient(x)), [(X,)], np.abs),
    Record("copy name stage", lambda x: checkpoint_name(lax.stage(jnp.copy(x)), "x") ** 2, [(X,)], np.square),
    Record(
        "optimization_barrier", lambda x, y: lax.mul(*lax.optimization_barrier((x, y, x))[:2]), [(X, Y)], np.multiply
    ),
    Record("max min", lambda a, b: lax.max(a, b) * lax.min(b, -a), [(X, ROW)], bad=MISMATCHED),
    Record("clamp", lambda *xs: lax.clamp(*xs) ** 2, [(np.full((2, 3), -0.5), X, abs(Y) / 2), (X, Y, ROW + 0 * X)]),
    Record("select_n", lambda *xs: lax.select_n(np.int32([[0, 1, 2], [2, 0, 0]]), *xs) ** 2, [(X, Y, X * Y)]),
    Record("select_along", lambda a, b: jnp.where(np.array([True, False, True]), a, b) ** 2, [(X, Y)]),
    Record("relu", lambda x: jax.nn.relu(x) ** 2, [(X,)], lambda x: np.maximum(x, 0) ** 2),
    Record("reshape", lambda x: [x.reshape(4, 6), lax.reshape(x, (6, 4), (2, 0, 1))], [(CUBE,)]),
    Record("squeeze transpose rev", lambda x: jnp.flip(x.squeeze(1).transpose(2, 0, 1), 1), [(normal(2, 1, 3, 4),)]),
    Record("broadcast_in_dim", lambda x: lax.broadcast_in_dim(x, (4, 2, 1, 3), (1, 3)), [(X,), (ROW,)]),
    Record("tile", lambda x: lax.tile(x, (2, 3)), [(X,)], lambda x: np.tile(x, (2, 3))),
    Record("concatenate", lambda a, b: lax.concatenate([a, b, a], 0), [(X, ROW)], bad=MISMATCHED),
    Record("split", lambda x: lax.split(x, (1, 2, 1), 2)[:2], [(CUBE,)]),
    Record("stack unstack", lambda x: jnp.stack(jnp.unstack(x, axis=1)[::2], 2), [(CUBE,)]),
    Record("pad", lambda x, v: lax.pad(x, v, [(1, 2, 1), (-1, 1, 2)]), [(X, np.array(0.3))]),
    Record("reduce_sum", lambda x: x.sum((0, 2)) ** 2, [(CUBE,)], lambda x: x.sum((0, 2)) ** 2),
    Record("reduce_max reduce_min", lambda x: x.max((0, 2)) * x.min(), [(CUBE,)], lambda x: x.max((0, 2)) * x.min()),
    Record("dot_general", jnp.matmul, [(X, normal(3, 4)), (Z, complex_normal(3))], np.matmul, [((X, X), TypeError)]),
    Record(
        "dot_general", contract(((3, 0), (0, 2)), ((1,), (3,))), [(normal(2, 3, 4, 5), normal(5, 2, 2, 3))], label="any"
    ),
    Record("dot_general", contract(((), ())), [(X, complex_normal(2))], np.multiply.outer, label="mixed"),
    Record("jit", lambda x: long_chain(long_chain(x)), [(uniform(0.5, 1, 3),)]),
    # Later versions of JAX have eval_jaxpr under both of the older names.
    Record("call closed_call eval_jaxpr", called_twice, [(uniform(0.5, 1, 3),)]),
    Record("remat2", jax.checkpoint(lambda x, y: jnp.sin(x * y) * x), [(X, Y)]),
    Record("custom_jvp_call", cube, [(X, Y)], lambda x, scale: scale * x**3),
    Record("custom_vjp_call", lambda x, y: sine_pair(x, y)[0], [(X, Y)], jax_differentiates=False),
]
