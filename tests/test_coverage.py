"""Whatever the installed JAX can differentiate, our own rules can, but for the few primitives excused here."""

import subprocess
import sys

from mooncake_jax.ad import registry
from mooncake_jax.ir import refs

# JAX registers the rules of these when they are imported.
EXPERIMENTAL = "checkify compute_on custom_partitioning fused multihost_utils pallas scheduling_groups sparse"

EXCUSED = {
    "borrowed: Pallas differentiates its own kernels": "pallas_call masked_load masked_swap mpmd_map get_global",
    "borrowed: these schedule vendor code": "compute_on fused_call",
    "borrowed: no public function binds these": "accum_grad_in_ref tie relayout with_memory_space_constraint",
    "borrowed: these move data between hosts, outside jit": (
        "host_local_array_to_global_array global_array_to_host_local_array"
    ),
    "JAX's rule only raises, and asks for a custom one": "pure_callback io_callback buffer_callback ffi_call",
    "no results, so no derivative passes": "check dce_sink debug_callback debug_print inspect_sharding",
    "integer, boolean or key results, which are never active": (
        "and or xor not eq ne ge gt le lt eq_to le_to lt_to is_finite argmax argmin reduce_or mulhi shift_left "
        "shift_right_arithmetic shift_right_logical random_seed random_split random_fold_in random_bits random_wrap "
        "random_unwrap random_poisson raw_bits"
    ),
    "refused: derivatives pass only through floating-point arrays": (
        "to_edtype from_edtype new_box box_get box_set new_log log_extend log_read"
    ),
}


def differentiable():
    """Found in a new process, because other tests and libraries add their own primitives to JAX's tables."""
    modules = ", ".join(f"jax.experimental.{name}" for name in EXPERIMENTAL.split())
    script = f"import {modules}, mooncake_jax._compat as compat; print(*compat.primitives_with_jax_rules())"
    names = set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )
    assert {"sin", "scan", "shard_map", "pallas_call"} <= names
    return names


def excused():
    return {name for names in EXCUSED.values() for name in names.split()}


def test_every_primitive_that_jax_differentiates_has_our_rule():
    # Those on references are rewritten before any rule is looked for.
    ours = {*registry.BUILT_IN._rules, *refs._HANDLERS}
    missing = {name for name in differentiable() - ours - excused() if not name.startswith("mooncake_")}
    assert missing == set()


def test_no_excuse_is_stale():
    assert excused() & set(registry.BUILT_IN._rules) == set()
