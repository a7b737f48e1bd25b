"""Native code as users meet it: under each entry point and transform, and where it must stand aside."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.experimental.ode import odeint
from jax.sharding import NamedSharding, PartitionSpec

import mooncake_jax as mj
from mooncake_jax.backends.native import availability, costs
from mooncake_jax.ir.stage import stage
from mooncake_jax.passes.native import regions
from mooncake_jax.passes.native.basic import Simplifier
from mooncake_jax.target import Target

pytestmark = pytest.mark.usefixtures("x64")
P = np.array([1.5, 1.0, 1.0, 3.0])


def rate(y, p):
    return jnp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])


def orbit(p, extra=lambda y: y):
    step = lambda y, _: (extra(y + 0.01 * rate(y, p)), jnp.sin(y[0]))
    return lax.scan(step, jnp.ones(2, p.dtype) + 0 * p[:2], length=300)[1].sum()


def kernels(f, *args):
    return jax.jit(f).lower(*args).as_text().count("custom_call @mooncake_")


def assert_native(ours, theirs, *args, tolerance=1e-10):
    assert kernels(ours, *args) >= 1
    found, expected = jax.jit(ours)(*args), jax.jit(theirs)(*args)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), found, expected)


WAYS = {
    "grad": lambda ad: ad.value_and_grad(orbit),
    "jvp": lambda ad: lambda p: ad.jvp(orbit, (p,), (p / 2,)),
    "vjp": lambda ad: lambda p: ad.vjp(orbit, p)[1](2.0),
    "linearize": lambda ad: lambda p: ad.linearize(orbit, p)[1](p),
    "hessian": lambda ad: ad.hessian(orbit),
    "grad of grad": lambda ad: ad.grad(lambda p: (ad.grad(orbit)(p) ** 2).sum()),
    "vmap of grad": lambda ad: lambda p: jax.vmap(ad.grad(orbit))(p * jnp.linspace(1, 1.1, 19)[:, None]),
    "grad of vmap": lambda ad: ad.grad(lambda p: jax.vmap(orbit)(p * jnp.linspace(1, 1.1, 19)[:, None]).sum()),
    "in a scan": lambda ad: lambda p: lax.scan(lambda p, _: (p - 1e-4 * ad.grad(orbit)(p), None), p, length=3)[0],
    "odeint": lambda ad: ad.grad(lambda p: odeint(lambda y, t: rate(y, p), jnp.ones(2), jnp.arange(3.0)).sum()),
    "differentiable": lambda ad: jax.grad(mj.differentiable(orbit) if ad is mj else orbit),
    "jit": lambda ad: ad.jit(orbit),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_in(way):
    assert_native(WAYS[way](mj), WAYS[way](jax), P, tolerance=1e-7 if way == "odeint" else 1e-10)


def test_float32():
    with jax.enable_x64(False):
        assert_native(mj.grad(orbit), jax.grad(orbit), np.float32(P), tolerance=1e-4)


def test_a_cache_and_its_memory():
    cache = mj.prepare_gradient_cache(orbit, P)
    np.testing.assert_allclose(cache(P)[1], jax.grad(orbit)(P), 1e-10)
    assert 300 * 8 <= cache.memory_analysis().temp_size_in_bytes < 300 * 8 * 10  # the tape is XLA's to count


def test_a_sum_over_pairs_keeps_no_array_of_pairs():
    energy = lambda x: (1 / (1 + ((x[:, None] - x) ** 2).sum(-1))).sum()
    x = np.random.default_rng(0).standard_normal((700, 3))
    assert_native(mj.value_and_grad(energy), jax.value_and_grad(energy), x)
    memory = lambda n: mj.prepare_gradient_cache(energy, np.ones((n, 3))).memory_analysis().temp_size_in_bytes
    assert memory(20_000) < 11 * memory(2000) < 2000**2 * 16


def test_jax_sees_through_it():
    np.testing.assert_allclose(jax.jit(jax.jacrev(jax.jit(mj.grad(orbit))))(P), jax.hessian(orbit)(P), 1e-9)
    pullback = jax.jit(lambda c: mj.vjp(lambda x: jnp.sin(x).cumsum(), P)[1](c)[0])
    np.testing.assert_allclose(jax.linear_transpose(pullback, P)(P)[0], np.cumsum(np.cos(P) * P))
    error, _ = checkify.checkify(mj.grad(lambda p: jnp.sqrt(-p).sum()), checkify.float_checks)(P)
    assert "nan" in error.get()


@pytest.mark.parametrize("config", [mj.Config(native=False), mj.Config(fast_rules=False), mj.Config(debug=True)])
def test_a_config_turns_it_off(config):
    assert kernels(mj.grad(orbit, config=config), P) == kernels(mj.jit(orbit, config=config), P) == 0
    assert mj.explain(orbit, P, config=config).regions == []


def test_the_environment_turns_it_off(without_native):
    assert kernels(mj.grad(orbit), P) == 0


def test_a_short_program_is_left_to_xla():
    assert kernels(mj.grad(lambda p: jnp.sin(p).sum()), P) == 0


def test_an_export_and_other_platforms_get_the_reference():
    exported = jax.export.export(jax.jit(mj.grad(orbit)), platforms=["cpu", "cuda"])(P)
    assert "@mooncake_" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(P), jax.grad(orbit)(P), 1e-10)


@pytest.mark.skipif(jax.device_count("cpu") < 2, reason="needs two devices")
def test_it_runs_inside_shard_map_and_not_where_xla_partitions():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("batch",))
    ps = jax.device_put(np.stack([P, 1.1 * P]), NamedSharding(mesh, PartitionSpec("batch")))
    assert kernels(jax.vmap(mj.grad(orbit)), ps) == 0
    mapped = lambda ad: jax.shard_map(
        ad.grad(lambda p: lax.psum(orbit(p[0]), "batch")),
        mesh=mesh,
        in_specs=ps.sharding.spec,
        out_specs=ps.sharding.spec,
    )
    assert_native(mapped(mj), mapped(jax), ps)


def test_the_self_test_passes_under_the_users_mesh():
    availability.works.cache_clear()
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], ("batch",))):
        assert availability.works()


def test_ops_that_expand_to_loops_run_inside_shard_map():
    def loss(x):
        factor = jnp.linalg.cholesky(x[:6, :6] @ x[:6, :6].T + jnp.eye(6))
        attended = jax.nn.softmax(jnp.where(np.tri(512, dtype=bool), x @ x.T, -np.inf)) @ x
        return jnp.sin(attended.cumsum(0) + jnp.sort(x)).sum() + jnp.linalg.solve(factor, x[0, :6]).sum()

    mesh, spec = jax.sharding.Mesh(jax.devices("cpu")[:2], ("batch",)), PartitionSpec("batch")
    mapped = lambda ad: jax.shard_map(ad.grad(loss), mesh=mesh, in_specs=spec, out_specs=spec)
    assert_native(mapped(mj), mapped(jax), np.random.default_rng(0).standard_normal((1024, 8)) / 3)


def test_an_unsupported_op_splits_a_region_and_explain_names_it():
    def f(p):
        middle = jnp.fft.fft(p * orbit(p) / 300).real / 8 + p
        return orbit(middle)

    assert kernels(mj.grad(f), P) >= 2
    assert_native(mj.grad(f), jax.grad(f), P)
    report = mj.explain(f, P)
    assert sum(region.loops for region in report.regions) == 4
    assert "ended by fft at test_regions.py" in str(report) or "complex128" in str(report)


def test_an_unsupported_op_in_a_loop_leaves_the_rest_of_its_step_native(capsys):
    def f(p):
        def step(p, _):
            jax.debug.print("step")
            return p + orbit(p) / 1e4, None

        return lax.scan(step, p, length=2)[0].sum()

    assert kernels(mj.grad(f), P) >= 1
    found = jax.block_until_ready(jax.jit(mj.grad(f))(P))
    jax.effects_barrier()
    assert capsys.readouterr().out == "step\n" * 2
    np.testing.assert_allclose(found, jax.grad(f)(P), 1e-10)


def checked(limit):
    def complain(y):
        if y[0] > 2:
            raise ValueError("too many prey")
        return np.asarray(y) / 2

    call = lambda y: jax.pure_callback(complain, y, y)
    return lambda p: orbit(p, lambda y: lax.cond(y[0] > limit, call, lambda y: y, y))


def test_a_callback_runs_inside_a_native_loop():
    assert "stablehlo.while" not in jax.jit(mj.jit(checked(1.5))).lower(P).as_text()
    assert_native(mj.jit(checked(1.5)), checked(1.5), P)
    with pytest.raises(Exception, match="too many prey"):
        jax.block_until_ready(mj.jit(checked(2.5))(P))


def test_a_fault_of_the_generator_costs_only_speed(monkeypatch):
    monkeypatch.setattr(regions, "generate", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="(?s)leaves this function to XLA.*ZeroDivisionError"):
        np.testing.assert_allclose(jax.jit(mj.grad(lambda p: orbit(p)))(P), jax.grad(orbit)(P), 1e-10)


def test_a_table_is_filled_in_place():
    def f(first, w):
        table = jnp.zeros((500, 10, 10)).at[0].set(first)
        return lax.fori_loop(1, 500, lambda i, t: t.at[i].set(jnp.tanh(t[i - 1] @ w)), table).sum()

    assert_native(mj.grad(f, (0, 1)), jax.grad(f, (0, 1)), np.eye(10), np.tri(10) / 4)


def test_a_loop_that_would_copy_its_array_at_every_step_stays_with_xla():
    def f(x):
        step = lambda i, y: y.reshape(-1).at[i].set(jnp.sin(y[0, i % 50])).reshape(y.shape)
        return lax.fori_loop(0, 3000, step, x)

    assert kernels(mj.jit(f), np.ones((400, 50))) == 0


def descend(w, momentum, x):
    gradient = mj.grad(lambda w: jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]).var())(w)
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, gradient)
    return jax.tree.map(lambda w, m: w - m, w, momentum), momentum


@pytest.mark.parametrize("options", [{"donate_argnums": (0, 1)}, {"donate_argnames": ("w", "momentum")}])
def test_a_step_updates_what_is_donated_in_place(options):
    *arrays, x = np.random.default_rng(0).normal(0, 0.1, (5, 150, 150))
    expected = jax.jit(descend)(arrays[:2], arrays[2:], x)
    compiled = mj.jit(descend, **options).lower(arrays[:2], arrays[2:], x).compile()
    assert " copy(" not in compiled.as_text() and compiled.as_text().count('target="mooncake_') == 1
    found = compiled(*jax.tree.map(jnp.array, (arrays[:2], arrays[2:], x)))
    np.testing.assert_allclose(found, expected, atol=1e-13)


READ_ELSEWHERE = {
    "shifted": lambda a, b: (jnp.sin(a) + jnp.roll(a, 1, 0), jnp.sin(b) + jnp.roll(b, 1, 1)),
    "swapped": lambda a, b: (jnp.sin(b), jnp.sin(a)),
    "transposed": lambda a, b: (jnp.sin(a) + b.T, jnp.sin(b) + a.T),
    "by a product": lambda a, b: (jnp.sin(a @ b) + a, jnp.sin(b @ a) + b),
    "later": lambda a, b: (c := jnp.sin(a), jnp.sin(a * c.sum()) + b),
    "flattened": lambda a, b: (c := jnp.sin(a), (a.ravel()[::-1] * c.sum()).reshape(b.shape)),
    "returned": lambda a, b: (jnp.sin(a) + b, a),
    "by a loop": lambda a, b: (c := jnp.sin(a), lax.scan(lambda h, row: (h + row, h), c[0], a)[1]),
}


@pytest.mark.parametrize("name", READ_ELSEWHERE)
def test_nothing_donated_is_overwritten_before_it_is_read(name):
    f, (a, b) = READ_ELSEWHERE[name], np.random.default_rng(0).normal(0, 1, (2, 150, 150))
    step = mj.jit(f, donate_argnums=(0, 1))
    assert kernels(step, a, b) == 1
    np.testing.assert_allclose(step(jnp.array(a), jnp.array(b)), f(jnp.array(a), jnp.array(b)), atol=1e-10)
    twice = jax.jit(lambda a: step(2 * a, 2 * a))  # XLA makes these one array
    np.testing.assert_allclose(twice(a), f(2 * jnp.array(a), 2 * jnp.array(a)), atol=1e-10)


def test_a_hi_primitive_does_not_cost_a_loop_its_kernel():
    f = lambda p: orbit(p, lambda y: jnp.ldexp(y, 0) + 0.001 * jnp.searchsorted(jnp.arange(3.0), y[0]))
    assert_native(mj.grad(f), jax.grad(f), P)


def test_the_stages_of_a_step_and_a_batch_of_small_transposes_are_native():
    def stages(y):
        table = lax.fori_loop(1, 7, lambda i, k: k.at[i].set(jnp.sin(y + k.sum(0) / i)), jnp.zeros((7, 2)))
        return y + 0.01 * lax.scan(lambda a, row: (a / 2 + row, a), y, table, reverse=True)[1][0]

    assert_native(*(ad.grad(lambda p: orbit(p, stages)) for ad in (mj, jax)), P)
    energy = lambda x: jax.vmap(lambda a: jnp.linalg.det(a.T @ jnp.linalg.inv(a + 3 * jnp.eye(2)).T))(x).sum()
    assert_native(mj.grad(energy), jax.grad(energy), np.random.default_rng(0).uniform(size=(8000, 2, 2)))


def test_a_loop_that_could_be_batched_selects_no_whole_array():
    def f(y):
        row = lambda i, y: y.at[i].set(lax.fori_loop(0, i % 3, lambda k, x: x * y[k], y[i]))
        return lax.fori_loop(0, 400 + (y[0] > 9), row, y).sum()

    def selected(program):
        for op in program.ops:
            yield from [op.outputs[0].aval.size] if op.name == "select_n" else ()
            yield from (size for inner in costs.programs_in(op) for size in selected(inner))

    y, gradient = np.linspace(0.5, 1.5, 3000), mj.grad(f, config=mj.Config(loop_memory=2**17))
    program, _ = stage(gradient, jax.typeof(y))
    assert max(selected(Simplifier(Target("cpu")).basic(program))) < len(y)
    assert_native(gradient, jax.jacfwd(f), y)


def test_the_gradient_of_a_patch_embeddings_input_multiplies_no_zeros():
    w, x = (np.random.default_rng(0).standard_normal(shape) for shape in [(32, 3, 8, 8), (4, 3, 64, 64)])
    loss = lambda x: jnp.sin(lax.conv(x, w, (8, 8), "VALID")).sum()
    assert "ended by mooncake_convolution" in str(mj.explain(loss, x))
    assert_native(mj.grad(loss), jax.grad(loss), x)


def test_recomputed_activations_are_not_stored():
    def loss(ws, x):
        for w in ws:
            x = jax.nn.gelu(x @ w)
        return x.sum()

    x, ws = jax.ShapeDtypeStruct((8192, 256), "f4"), [jax.ShapeDtypeStruct((256, 256), "f4")] * 8
    assert kernels(mj.grad(loss), ws, x) == 1
    memory = jax.jit(mj.grad(loss)).lower(ws, x).compile().memory_analysis().temp_size_in_bytes
    assert memory < 2 * (len(ws) - 1) * x.size * 4  # to keep both sides of each activation


def test_xla_does_not_take_a_long_kernel_for_a_cheap_program():
    """It would run that on the caller's thread, and a training loop could not prepare its next batch meanwhile."""
    w = np.ones((512, 512), "f4")
    gradient = mj.grad(lambda w: jnp.tanh(jnp.tanh(w @ w) @ w).sum())
    assert kernels(gradient, w) == 1
    assert jax.jit(gradient).lower(w).compile().cost_analysis()["flops"] >= 1000
