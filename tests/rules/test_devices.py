"""Several devices: ``shard_map``, collectives, and automatic and explicit sharding, against JAX and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import mooncake_jax as mj
from tests.helpers import assert_same, equations
from tests.records import normal
from tests.records.devices import P, exchanges, mesh, partial_sums, per_device

pytestmark = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")

W, X = (normal(*shape).astype(np.float32) for shape in ((2, 2), (4, 2)))
STRICT = mj.Config(strict=True)


def assert_as_jax(f, *args):
    """The value and both modes, with the same shardings in their types."""

    def derivatives(engine, args, **options):
        value, pullback = engine.vjp(f, *args, **options)
        return value, pullback(value), engine.jvp(f, args, args, **options)[1]

    @jax.jit
    def both(*args):
        ours, theirs = derivatives(mj, args, config=STRICT), derivatives(jax, args)
        assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
        return ours, theirs

    assert_same(*both(*args), rtol=1e-4, atol=1e-5)


def layer(w, x):
    """Holds an invariant and a varying residual, a mask, a loop, a branch and a checkpoint."""
    h = jax.nn.relu(x @ jnp.sin(w)) * jnp.cos(w.sum())
    h, _ = lax.scan(lambda h, row: (jax.checkpoint(lambda h: jnp.tanh(h * row))(h) + x[0], None), h, w)
    h = lax.cond(w[0, 0] > 0, lambda: h.at[0].add(w[1]), lambda: h * w[0, 0])
    return lax.pmean(h.max(0), "d") * w[0]


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_under_a_derivative(check_vma):
    assert_as_jax(per_device(layer, check_vma=check_vma, out_specs=P()), W, X)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_derivative_under_shard_map(check_vma):
    loss = lambda w, x: layer(w, x).sum() + exchanges(w, x).sum()
    both = lambda w, x: [engine.grad(loss, (0, 1))(w, x) for engine in (mj, jax)]
    assert_same(*jax.jit(per_device(both, check_vma=check_vma, out_specs=[(P(), P("d"))] * 2))(W, X), rtol=1e-4)


def test_shard_map_outside_jit_and_what_is_discarded_around_it():
    f = lambda x: jnp.where(x > 0, per_device(lambda w, x: jnp.sqrt(x))(0.0, jnp.log(x + 1)), 0).sum()
    x = np.float32([[-2], [np.e - 1]])
    assert_same(mj.grad(f)(x), np.float32([[0], [0.5 / np.e]]))


def divergent(activation):
    def f(w, x):
        """Each device takes its own branch, and then its own number of steps."""
        h = lax.cond(x[0, 0] > 0, lambda: jnp.sin(x @ activation(w)), lambda: x * w[0, 0] ** 2)
        step = lambda h: lax.scan(lambda h, row: (jnp.sin(h * row + 1), None), h, w)[0]
        return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 0.5, step(c[1])), (x[0, 0], h))[1].sum()[None]

    return f


def test_devices_that_branch_and_loop_in_their_own_ways():
    x, f = np.float32([[0.7, 1], [2, 3], [-0.7, 1], [3, 2]]), divergent(jnp.cos)
    ours = jax.jit(mj.grad(lambda w: per_device(f)(w, x).sum()))(W)
    assert_same(ours, jax.jit(jax.jacfwd(lambda w: (f(w, x[:2]) + f(w, x[2:]))[0]))(W), rtol=1e-4)
    with pytest.raises(mj.MissingRuleError, match=r"inside a cond .*pcast\(value, \('d',\)"):
        mj.grad(lambda w: per_device(divergent(jax.nn.softplus))(w, x).sum())(W)


def own_steps(w, x):
    return lax.fori_loop(0, (3 * jnp.abs(x.sum())).astype(int), lambda i, h: jnp.sin(h * w + i), x)


# In each, JAX types as shared something that differs between devices.
MISTYPED = {
    "result": lambda w, x: lax.cond(x[0] > 0, lambda: jnp.sin(w), lambda: jnp.exp(w)) * x,
    "constant result": lambda w, x: lax.cond(x[0] > 0, lambda: 2.0, lambda: 3.0) * w * x,
    "saved constant": lambda w, x: lax.cond(x[0] > 0, lambda: x * x, lambda: jnp.cos(jnp.arange(2.0)) * x),
    "carry": lambda w, x: lax.scan(lambda h, r: (lax.cond(x[0] > 0, jnp.sin, jnp.cos, h * r), None), w, w)[0] * x,
    "count": own_steps,
    "counts": lambda w, x: jax.vmap(own_steps)(w, x),
}


@pytest.mark.parametrize("name", MISTYPED)
def test_what_devices_disagree_on_is_not_taken_for_shared(name):
    body, w, x = MISTYPED[name], W[0], np.float32([[0.3, 1], [-0.7, 3]])
    f = lambda w, x: jnp.sin(per_device(lambda w, x: body(w, x[0])[None])(w, x)).sum()
    # On the host, only one device's copy is left of anything that is typed as shared.
    pullback = jax.device_get(jax.jit(lambda *args: mj.vjp(f, *args, config=mj.Config(fast_rules=False))[1])(w, x))
    expected = jax.jit(jax.jacfwd(lambda w, x: jnp.sin(lax.map(lambda x: body(w, x), x)).sum(), (0, 1)))(w, x)
    assert_same(jax.jit(lambda pullback: pullback(np.float32(1)))(pullback), expected, rtol=1e-4, atol=1e-5)


def test_a_type_that_cannot_be_mended_is_refused():
    def f(w, cast):
        def body(w, x):
            return jax.nn.softplus(cast(lax.cond(x[0, 0] > 0, lambda: 2.0, lambda: 3.0)) * w) * x

        return per_device(body)(w, X).sum()

    with pytest.raises(mj.MissingRuleError, match=r"mul at .*test_devices.*pcast\(result, \('d',\)"):
        jax.eval_shape(lambda w: mj.grad(f)(w, lambda scale: scale), W)
    jax.eval_shape(lambda w: mj.grad(f)(w, lambda scale: lax.pcast(scale, "d", to="varying")), W)


def test_a_sum_that_not_all_devices_would_reach_is_refused():
    def loss(w, x):
        return (w * x * jnp.multiply(*lax.cond(x[0] > 0, lambda: (w, w * x), lambda: (2 * w, x)))).sum()

    with pytest.raises(mj.MissingRuleError, match=r"inside a cond .*pcast"):
        jax.eval_shape(per_device(lambda w, x: mj.grad(loss)(w[0], x[0]), out_specs=P()), W, X[:2])


def test_a_rule_that_mixes_shared_and_varying_values_has_its_cotangent_summed():
    assert_as_jax(per_device(lambda w, x: jax.scipy.special.xlogy(w[0], x**2 + 1) + jnp.logaddexp(w[1], x)), W, X)


def test_patterns_can_read_constants_inside_shard_map():
    attend = lambda w, x: jax.nn.dot_product_attention(*[(x @ w)[:, None]] * 3, is_causal=True)[:, 0]
    assert_as_jax(per_device(attend), W, X)


def test_nested_and_partly_manual_shard_maps():
    grid = jax.make_mesh((2, 1), ("d", "e"), (AxisType.Auto,) * 2)
    inner = jax.shard_map(
        lambda h: lax.psum(jnp.sin(h) * h, "e"), in_specs=P(None, "e"), out_specs=P(), axis_names={"e"}
    )
    outer = jax.shard_map(
        lambda w, x: inner(x @ w) * x, mesh=grid, in_specs=(P(), P("d")), out_specs=P("d"), axis_names={"d"}
    )
    plain = lambda w, x: jnp.sin(x @ w) * (x @ w) * x
    assert_same(*jax.jit(lambda *args: [mj.vjp(outer, *args)[1](X), jax.vjp(plain, *args)[1](X)])(W, X))


def test_unreduced_and_reduced_values():
    assert_as_jax(partial_sums, W, X)


def test_collectives_of_vmap_around_and_inside_a_derivative():
    def f(x):
        y = jnp.sin(x) * lax.psum(x, "d")
        return (y * exchanges(W, jnp.stack([x, y]))[:2, 0]).sum()

    def derivatives(engine, x):
        around = jax.vmap(lambda x: (engine.grad(f)(x), engine.jvp(f, (x,), (x,))), axis_name="d")(x)
        return around, engine.grad(lambda x: jax.vmap(f, axis_name="d")(x).sum())(x)

    assert_same(*jax.jit(lambda x: [derivatives(engine, x) for engine in (mj, jax)])(W), rtol=1e-4)


@pytest.mark.parametrize(("split", "concat"), [(0, 0), (0, 1), (1, 0)])
def test_all_to_all_that_is_not_tiled(split, concat):
    exchange = lambda x: lax.all_to_all(x, "d", split, concat)
    x, cotangent = (normal(2, 2, 2, seed=seed).astype(np.float32) for seed in (1, 2))
    expected = np.moveaxis(np.moveaxis(cotangent, concat + 1, 0), 1, split + 1)
    for f in (lambda x: per_device(lambda w, x: exchange(x[0])[None])(W, x), jax.vmap(exchange, axis_name="d")):
        assert_same(jax.jit(lambda x, f=f: mj.vjp(f, x)[1](cotangent)[0])(x), expected)


def test_devices_that_tie_share_the_slope():
    f = per_device(lambda w, x: lax.pmax(x, "d"), out_specs=P())
    slopes = jax.jit(mj.grad(lambda x: f(0.0, x).sum()))(np.float32([[1, 2], [1, 0]]))
    assert_same(slopes, np.float32([[0.5, 1], [0.5, 0]]))


def ragged_stand_in(x, output, starts, sent, targets, received):
    x, starts, sent, targets = (lax.all_gather(value, "d") for value in (x, starts, sent, targets))
    rows, me = jnp.arange(len(output)), lax.axis_index("d")
    for source in range(2):
        offset = rows - targets[source, me]
        output = jnp.where((offset >= 0) & (offset < sent[source, me]), x[source][starts[source, me] + offset], output)
    return output


RAGGED_PLAN = np.int32([[[0, 1], [0, 1]], [[1, 2], [1, 1]], [[0, 0], [1, 2]], [[1, 1], [2, 1]]])
# What XLA cannot run on a CPU: the op, the same thing made of other collectives, and each device's arguments.
ELSEWHERE = {
    "ragged_all_to_all": (
        lambda *args: lax.ragged_all_to_all(*args, axis_name="d"),
        ragged_stand_in,
        (X.reshape(2, 4)[:, :3], X.reshape(2, 4) + 1, *RAGGED_PLAN),
    ),
    "pbroadcast": (lambda x: lax.pbroadcast(x, "d", 1), lambda x: lax.all_gather(x, "d")[1], (X.reshape(2, 4),)),
}
if jax.__version_info__ >= (0, 12):
    ELSEWHERE["pbroadcast_dynamic"] = (
        lambda x, source: lax.pbroadcast(x, "d", source),
        lambda x, source: lax.all_gather(x, "d")[source],
        (X.reshape(2, 4), np.int32([1, 1])),
    )


@pytest.mark.parametrize("name", ELSEWHERE)
def test_collectives_of_accelerators_through_stand_ins(name):
    collective, stand_in, args = ELSEWHERE[name]

    def gradient(engine, f):
        loss = lambda *args: (f(*args) ** 2 * np.arange(1, 5) * (1 + lax.axis_index("d"))).sum()
        return engine.grad(loss, [i for i, arg in enumerate(args) if arg.dtype.kind == "f"])

    closed = jax.make_jaxpr(gradient(mj, collective), axis_env=[("d", 2)])(*(arg[0] for arg in args))

    def replay(*args):
        values = dict(zip([*closed.jaxpr.constvars, *closed.jaxpr.invars], [*closed.consts, *args]))
        for eqn in closed.eqns:
            operands = [atom.val if hasattr(atom, "val") else values[atom] for atom in eqn.invars]
            result = stand_in(*operands) if eqn.primitive.name == name else eqn.primitive.bind(*operands, **eqn.params)
            values.update(zip(eqn.outvars, result if eqn.primitive.multiple_results else [result]))
        return tuple(values[var] for var in closed.jaxpr.outvars)

    both = jax.vmap(lambda *args: (replay(*args), gradient(jax, stand_in)(*args)), axis_name="d")
    assert_same(*jax.jit(both)(*args))


def test_device_put_moves_the_cotangent_back():
    first, second = jax.devices()[:2]
    f = lambda x: jnp.sin(jax.device_put(2 * x, second, src=first)).sum()
    gradient = mj.grad(f)(jax.device_put(W, first))
    assert_same(gradient, 2 * np.cos(2 * W))
    assert gradient.devices() == {first}


def test_shard_alike():
    shard_alike = pytest.importorskip("jax.experimental.shard_alike", reason="later versions lack it").shard_alike
    assert_as_jax(lambda x, y: [lax.mul(*shard_alike(x, y)), shard_alike(x, y)[1] ** 2], X, X + 1)


def test_a_constraint_holds_for_the_cotangent():
    pin = lambda x: lax.with_sharding_constraint(x, jax.NamedSharding(mesh(), P("d")))
    names = [eqn.primitive.name for eqn in equations(jax.make_jaxpr(mj.grad(lambda x: jnp.sin(pin(x)).sum()))(X))]
    assert names.count("sharding_constraint") == 2


# Each takes `w`, which is replicated, and `x`, whose rows are sharded.
EXPLICIT = {
    "arithmetic": lambda w, x: jax.nn.softmax(jax.nn.relu(x @ w + w[0]) / (1 + x**2)) * jnp.abs(x).max(0) * x.mean(),
    "selection": lambda w, x: jnp.where(x[:, :1] > 0, jnp.sqrt(x * x + 1), w[0]) + jnp.clip(x, w[0], 1) @ w,
    "shapes": lambda w, x: jnp.concatenate([jnp.maximum(x, 0).T, jnp.stack(jnp.unstack(x, axis=1))]).T.reshape(4, 2, 2),
    "padding": lambda w, x: jax.nn.relu(jnp.tile(jnp.pad(jnp.split(x, 2, 1)[0], ((0, 0), (1, 2))), (1, 2))[:, ::-1]),
    "contraction": lambda w, x: jax.nn.relu(jnp.einsum("bi,bj->ij", x, jnp.tanh(x), out_sharding=P())) * w,
    "unused parts": lambda w, x: jax.nn.relu(jnp.unstack(x, axis=1)[0]).reshape(2, 2) * w[0],
    "reshard": lambda w, x: jax.nn.relu(jax.reshard(jnp.tanh(x @ w), P(None, "d"))),
    "auto_axes": lambda w, x: jax.nn.relu(
        jax.sharding.auto_axes(lambda w, x: (x @ w)[::-1], out_sharding=P("d"))(w, x)
    ),
    "indexing": lambda w, x: w.at[(x[:, 0] > 0).astype(int)].get(out_sharding=P("d")) * x.at[:, 0].mul(2.0),
    "loop": lambda w, x: jax.nn.relu(lax.scan(lambda h, row: (jax.nn.relu(h * row) + x, h.sum(1)), x, w)[0]),
    "branch": lambda w, x: jax.nn.relu(lax.cond(w[0, 0] > 0, lambda: jax.nn.relu(x @ w), lambda: x[:, :1] * w[0])),
    "shard_map": lambda w, x: jax.nn.relu(jax.shard_map(exchanges, out_specs=P())(w, x)),
}


@pytest.mark.parametrize("name", EXPLICIT)
def test_explicit_sharding(name):
    with jax.set_mesh(mesh(AxisType.Explicit)):
        assert_as_jax(EXPLICIT[name], jax.device_put(W, P()), jax.device_put(X, P("d")))


def test_a_slice_of_an_explicitly_sharded_array_with_no_mesh_set():
    explicit = jax.make_mesh((2,), ("i",), axis_types=(AxisType.Explicit,))
    x = jax.device_put(normal(4, 8).astype(np.float32), jax.NamedSharding(explicit, P("i")))
    gradient = jax.jit(mj.grad(lambda x: jnp.sin(x)[:, 0].sum() + x.sum()))(x)
    np.testing.assert_allclose(gradient, 1 + np.cos(np.asarray(x)) * (np.arange(8) == 0), rtol=1e-6)
