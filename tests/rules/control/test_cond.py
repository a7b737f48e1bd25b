import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mooncake_jax as mj
from tests.helpers import assert_same, equations

pytestmark = pytest.mark.usefixtures("x64")


def test_a_value_that_the_branch_does_not_use_is_discarded():
    def f(x):
        root = jnp.sqrt(x)
        return lax.cond(x[0] > 0, lambda: root.sum(), lambda: lax.cond(x[1] > 0, lambda: root[1], lambda: x.sum()))

    gradient = jax.jit(mj.grad(f))
    for x, expected in [([1, 4], [0.5, 0.25]), ([-1, 4], [0, 0.25]), ([-1, -4], [1, 1])]:
        assert_same(gradient(np.array(x, float)), np.array(expected, float))


def test_a_mask_passes_into_the_branch():
    f = lambda x: jnp.where(x > 0, lax.cond(x[0] < 0, jnp.log, jnp.sqrt, x), 0).sum()
    assert_same(jax.jit(mj.grad(f))(np.array([-1.0, 0.0, 4.0])), np.array([0, 0, 0.25]))


def test_an_output_is_active_only_if_some_branch_makes_it_so():
    def f(x):
        y, constant = lax.cond(x > 0, lambda: (x * x, 2.0), lambda: (x, 3.0))
        return y * jax.pure_callback(np.exp, jax.ShapeDtypeStruct((), float), constant)

    assert_same(jax.jit(mj.grad(f))(3.0), 6 * np.exp(2.0))


def test_a_choice_of_platform_stays_one():
    f = lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.exp)
    for derivative in (mj.grad(f), mj.jacfwd(f)):
        conds = [eqn for eqn in equations(jax.make_jaxpr(derivative)(1.0)) if eqn.primitive.name == "cond"]
        assert conds
        assert all(eqn.params["branches_platforms"] == (("cpu",), None) for eqn in conds)


@pytest.mark.parametrize(
    "on_tangent",
    [
        lambda t: lax.cond(t > 0, lambda: t, lambda: 2 * t),
        lambda t: lax.cond(t > 0, lambda: 1.0, lambda: 2.0),
        lambda t: lax.while_loop(lambda s: jnp.abs(s[0]) > 1e-9, lambda s: (s[0] / 2, s[1] + s[0]), (t, 0.0))[1],
        lambda t: lax.scan(lambda s, _: (s * t, None), t, length=2)[0],
        lambda t: (t * jnp.arange(3.0))[t.astype(int)],
    ],
    ids=["branch", "constant branches", "tolerance", "power", "index"],
)
def test_a_rule_that_is_not_linear_in_its_tangent_is_refused(on_tangent):
    f = jax.custom_jvp(jnp.sin)
    f.defjvp(lambda primals, tangents: (jnp.sin(primals[0]), on_tangent(tangents[0])))
    with pytest.raises(mj.RuleError, match="must be linear"):
        jax.eval_shape(mj.grad(f), 1.0)


def test_a_wide_switch_whose_branches_read_different_elements_stays_linear():
    def f(x, count):
        return lax.switch(x[0].astype("int32"), [lambda x, i=i: jnp.sin(x[i]) * x[i + 1] for i in range(count)], x)

    x = jnp.linspace(3.0, 4.0, 1000)
    small, large = (len(jax.jit(mj.grad(f), static_argnums=1).lower(x, n).as_text()) for n in (20, 80))
    assert large < 5 * small
    np.testing.assert_allclose(mj.grad(f)(x, 20), jax.grad(f)(x, 20), rtol=1e-6)
