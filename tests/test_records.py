"""The generic checks, multiplied over every record."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mooncake_jax as mj
from mooncake_jax.ad import registry
from tests.records import all_records

pytestmark = pytest.mark.slow

RECORDS = all_records()
SAMPLES = [pytest.param(r, args, id=f"{r.name}-{i}") for r in RECORDS for i, args in enumerate(r.samples)]
BAD = [pytest.param(r, *bad, id=f"{r.name}-{i}") for r in RECORDS for i, bad in enumerate(r.bad)]
STRICT = mj.Config(strict=True)
# Ops that one version of JAX lacks, that JAX cannot batch or run on a CPU, or that have no float64 form, and where
# they are tested instead.
WITHOUT_RECORDS = {
    "rules/test_devices.py": (
        "reshard shard_alike pbroadcast pbroadcast_dynamic ragged_all_to_all all_gather_reduced preduced "
        "unreduced_psum unreduced_reduce_scatter "
        "vary_unreduced_cast vary_unreduced_cast_p reduced_vary_cast reduced_vary_cast_p"
    ),
    "backends/test_exponentials.py": "mooncake_elementary",
    "test_pipeline.py": "mooncake_ready",
    "native/test_regions.py": "mooncake_native",
    "rules/test_sparse.py": (
        "coo_todense coo_fromdense coo_matvec coo_matmat csr_todense csr_fromdense csr_matvec csr_matmat spsolve"
    ),
    "rules/test_wrappers.py": (
        "composite custom_partitioning program_order run_state xla_metadata_call "
        "custom_lin call_hi_primitive_linearized"
    ),
}


def each_record(keep=lambda record: True):
    return pytest.mark.parametrize("record", list(filter(keep, RECORDS)), ids=lambda record: record.name)


def of_floats(record, args, real=None):
    """The record's function of its floating-point arguments alone, and those, in the precision of ``real``."""
    floats = {i: x for i, x in enumerate(args) if jnp.issubdtype(np.asarray(x).dtype, jnp.inexact)}
    if real is not None:
        floats = {i: np.asarray(x).astype(np.complex64 if np.iscomplexobj(x) else real) for i, x in floats.items()}

    def function(*xs):
        given = dict(zip(floats, xs))
        results = jax.tree.leaves(record.function(*(given.get(i, x) for i, x in enumerate(args))))
        return [y for y in results if jnp.issubdtype(y.dtype, jnp.inexact)]

    return function, tuple(floats.values())


def both_modes(engine, function, xs, **options):
    """Pushes the arguments forward and pulls the results back: arrays of the right types that cost nothing."""
    ys, pullback = engine.vjp(function, *xs, **options)
    return pullback([y + 1 for y in ys]), engine.jvp(function, xs, tuple(x + 1 for x in xs), **options)


def test_every_registered_rule_has_a_record():
    covered = {name for record in RECORDS for name in record.covers.split()}
    covered.update(*map(str.split, WITHOUT_RECORDS.values()))
    assert set(registry.BUILT_IN._rules) - covered - {registry.ANY_OP} == set()


@pytest.mark.parametrize(("record", "args"), SAMPLES)
def test_passes_check_rule(record, args):
    options = {"reference": record.reference, "quick": True, **record.options}
    mj.testing.check_rule(record.function, *args, config=STRICT, **options)


@each_record(lambda record: record.jax_differentiates)
def test_float32_agrees_with_jax(record):
    function, xs = of_floats(record, record.samples[0], np.float32)
    ours, theirs = jax.jit(lambda xs: (both_modes(mj, function, xs, config=STRICT), both_modes(jax, function, xs)))(xs)
    for got, want in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got, want, rtol=2e-4, atol=2e-4 * np.max(np.abs(want), initial=1))


@pytest.mark.parametrize(("record", "args", "error"), BAD)
def test_bad_input_raises(record, args, error):
    with pytest.raises(error):
        mj.vjp(record.function, *args)
