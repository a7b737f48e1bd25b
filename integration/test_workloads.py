"""Gradients through the harder corners of real libraries, against JAX's."""

import diffrax
import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import keras
import lineax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from flax import linen
from jax.experimental import pallas
from jax.experimental.ode import odeint
from numpyro.infer.util import potential_energy

import mooncake_jax as mj

KEY = jax.random.key(0)
TOKENS = np.int32([[3, 1, 4, 0], [1, 5, 0, 0]])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def of_parameters(module, *inputs):
    shapes = jax.eval_shape(module.init, KEY, *inputs)
    return lambda params: module.apply(params, *inputs, rngs=KEY), jax.tree.map(lambda x: normal(*x.shape) / 3, shapes)


def bidirectional_rnn():
    class Network(linen.Module):
        @linen.compact
        def __call__(self, x):
            both = linen.Bidirectional(linen.RNN(linen.LSTMCell(3)), linen.RNN(linen.GRUCell(2)))
            return both(x, seq_lengths=(TOKENS > 0).sum(1))

    return of_parameters(Network(), normal(2, 4, 3))


def scanned_and_checkpointed_transformer():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            attention = linen.MultiHeadAttention(2, dropout_rate=0.2, deterministic=False)
            x += attention(linen.RMSNorm()(x), mask=linen.make_causal_mask(TOKENS))
            return x + linen.gelu(linen.Dense(4)(linen.LayerNorm()(x))), None

    class Network(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            block = linen.remat(Block, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable)
            stack = linen.scan(block, {"params": 0}, split_rngs={"params": True, "dropout": True}, length=2)
            return stack()(linen.Embed(6, 4)(tokens), None)[0]

    return of_parameters(Network(), TOKENS)


def keras_gru():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Embedding(6, 3), keras.layers.GRU(2)])
    model.build(TOKENS.shape)
    weights, state = ([v.value for v in group] for group in (model.trainable_variables, model.non_trainable_variables))
    return lambda weights: model.stateless_call(weights, state, TOKENS)[0], weights


def equinox_loop(kind):
    def f(w):
        step = lambda carry: (carry[0] + 1, eqx.error_if(jnp.sin(w @ carry[1]), carry[0] > 9, "overran"))
        return eqxi.while_loop(lambda carry: carry[0] < 3, step, (0, w[0]), max_steps=4, kind=kind)[1]

    return lambda: (f, normal(2, 2))


def lineax_solvers():
    def f(a):
        least_squares = lineax.linear_solve(lineax.MatrixLinearOperator(a), a[:, 0] ** 2, lineax.QR()).value
        gram = lineax.MatrixLinearOperator(a.T @ a + jnp.eye(2), lineax.positive_semidefinite_tag)
        return lineax.linear_solve(gram, least_squares, lineax.CG(1e-6, 1e-6)).value

    return f, normal(3, 2)


def diffrax_solve(adjoint, solver):
    def f(w):
        term = diffrax.ODETerm(lambda t, y, w: jnp.tanh(w[0]) - 4 * y + w[1] * jnp.sin(y))
        return diffrax.diffeqsolve(term, solver, 0, 1, 0.125, w[0], w, adjoint=adjoint, max_steps=8).ys

    return lambda: (f, normal(2, 2))


def jax_odeint():
    return lambda w: odeint(lambda y, t: jnp.sin(w @ y), w[0], jnp.arange(2.0), rtol=1e-5, atol=1e-5), normal(2, 2)


def learning_through_an_optimiser():
    def inner(w):
        logits, targets = normal(3, 2) @ w, jax.nn.one_hot(np.int32([0, 2, 1]), 3)
        return (optax.softmax_cross_entropy(logits, targets) + optax.huber_loss(logits, targets).sum(1)).mean()

    def f(w):
        optimiser = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.1, eps_root=1e-3))
        return inner(w + optimiser.update(jax.grad(inner)(w), optimiser.init(w))[0])

    return f, normal(2, 3)


def numpyro_constraints():
    def model():
        weights, rate = numpyro.sample("w", dist.Dirichlet(jnp.ones(3))), numpyro.sample("r", dist.Gamma(3.0, 1.0))
        factor = numpyro.sample("L", dist.LKJCholesky(3, 1.5))
        numpyro.sample("a", dist.MultivariateNormal(weights, scale_tril=factor), obs=normal(3))
        numpyro.sample("b", dist.Poisson(rate * weights), obs=np.int32([1, 0, 4]))

    return lambda z: potential_energy(model, (), {}, z), {"w": normal(2), "r": normal(), "L": normal(3)}


def pallas_kernel_with_a_custom_rule():
    def elementwise(function):
        def kernel(x, out):
            out[...] = function(x[...])

        return lambda x: pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)

    f = jax.custom_vjp(elementwise(jnp.sin))
    f.defvjp(lambda x: (f(x), x), lambda x, g: (g * elementwise(jnp.cos)(x),))
    return f, normal(8)


WORKLOADS = {
    **{f"equinox_{kind}_loop": equinox_loop(kind) for kind in ("bounded", "checkpointed")},
    "diffrax_direct": diffrax_solve(diffrax.DirectAdjoint(), diffrax.Euler()),
    "diffrax_backsolve": diffrax_solve(diffrax.BacksolveAdjoint(), diffrax.Euler()),
    "diffrax_implicit": diffrax_solve(diffrax.ImplicitAdjoint(), diffrax.Euler()),
    # JAX differentiates this one forwards only.
    "diffrax_forward": diffrax_solve(diffrax.ForwardMode(), diffrax.Heun()),
}
for _build in (
    bidirectional_rnn,
    scanned_and_checkpointed_transformer,
    keras_gru,
    lineax_solvers,
    jax_odeint,
    learning_through_an_optimiser,
    numpyro_constraints,
    pallas_kernel_with_a_custom_rule,
):
    WORKLOADS[_build.__name__] = _build


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_gradient_is_jaxs(name):
    f, x = WORKLOADS[name]()
    loss = lambda x: jnp.sum(jnp.sin(f(x)))
    reference = jax.jacfwd if name.endswith("_forward") else jax.grad
    got, want = (jax.tree.leaves(jax.jit(grad(loss))(x)) for grad in (mj.grad, reference))
    got, want = (np.concatenate([np.ravel(leaf) for leaf in leaves]) for leaves in (got, want))
    assert np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want)
