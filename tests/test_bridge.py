import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import mooncake_jax as mj
from tests.helpers import assert_same

X = np.float32([0.5, 2.0])


def foreign(name, function, jvp=None, transpose=None):
    """A primitive as another library would define it, with only the rules given."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(function)
    primitive.def_abstract_eval(lambda *avals: jax.make_jaxpr(function)(*avals).out_avals)
    mlir.register_lowering(primitive, mlir.lower_fun(function))
    if jvp:
        ad.primitive_jvps[primitive] = lambda xs, ts: (primitive.bind(*xs), jvp(xs, ts))
    if transpose:
        ad.primitive_transposes[primitive] = transpose
    return primitive.bind


cube_and_sign = foreign(
    "cube_and_sign",
    lambda x, n: [x**3 * n, x > 0],
    lambda xs, ts: [3 * xs[0] ** 2 * xs[1] * ts[0], ad.Zero(jax.typeof(xs[0] > 0).to_tangent_aval())],
)
only_transposed = foreign("only_transposed", lambda x: [2 * x], transpose=lambda cts, x: [2 * cts[0]])
without_rules = foreign("without_rules", lambda x: [x])


def test_both_modes_and_second_order():
    f = lambda x: cube_and_sign(x, 2)[0].sum()
    found = jax.jit(lambda x: [mj.grad(f)(x), mj.jvp(f, (x,), (x,))[1], mj.grad(lambda x: mj.grad(f)(x).sum())(x)])(X)
    assert_same(found, [6 * X**2, (6 * X**3).sum(), 12 * X])


def test_a_cotangent_with_discarded_elements():
    assert_same(mj.grad(lambda x: jnp.where(x > 1, cube_and_sign(x, 2)[0], 0).sum())(X), np.float32([0, 24]))


def test_sparse_arrays():
    indices = np.int32([[0, 1], [1, 1]])
    f = lambda data, x: jnp.sin(sparse.BCOO((data, indices), shape=(2, 2)) @ x).sum()
    assert_same(*jax.jit(lambda *args: [engine.grad(f, (0, 1))(*args) for engine in (mj, jax)])(X, X + 1))
    assert set(mj.explain(f, X, X).borrowed) == {"bcoo_dot_general"}


def with_tangent_rule(linear):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda primals, tangents: (primals[0], linear(tangents[0])))
    return lambda x: f(x).sum()


def test_on_a_tangent_the_transpose_is_borrowed_and_a_nonlinear_op_is_refused():
    assert_same(mj.grad(with_tangent_rule(lambda t: only_transposed(t)[0]))(X), np.float32([2, 2]))
    with pytest.raises(mj.RuleError, match=r"cube_and_sign.*nonlinearly"):
        mj.grad(with_tangent_rule(lambda t: cube_and_sign(t, 2)[0]))(X)


def test_the_mode_that_jax_lacks_is_derived():
    def halved_in_a_loop(xs, ts):
        return [lax.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] / 2), (xs[0], ts[0]))[1]]

    mantissa = foreign("mantissa", lambda x: [x / 8], halved_in_a_loop)
    assert mj.grad(lambda x: mantissa(x)[0])(np.float32(5)) == 1 / 8

    tripled = jax.custom_vjp(lambda x: 3 * x)
    tripled.defvjp(lambda x: (3 * x, None), lambda _, g: (3 * g,))
    reverse_only = foreign("reverse_only", lambda x: [3 * x], lambda xs, ts: [jax.jvp(tripled, xs, ts)[1]])
    assert mj.jvp(lambda x: reverse_only(x)[0], (np.float32(5),), (np.float32(1),))[1] == 3


@pytest.mark.parametrize("differentiate", [mj.grad, mj.jacfwd])
def test_refusals_name_the_line_and_the_reason(differentiate):
    with pytest.raises(mj.MissingRuleError, match=r"without_rules.*test_bridge\.py:\d+.*JAX has none to borrow"):
        differentiate(lambda x: without_rules(x)[0].sum())(X)
    with pytest.raises(mj.MissingRuleError, match=r"cube_and_sign.*test_bridge\.py:\d+.*strict=True"):
        differentiate(lambda x: cube_and_sign(x, 2)[0].sum(), config=mj.Config(strict=True))(X)
