import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import layout, xla_metadata
from jax.sharding import AxisType

from . import Record, normal

P = jax.P
W, X = normal(2, 2), normal(4, 2)


def mesh(kind=AxisType.Auto):
    """Two devices, where there are two. A machine with one GPU runs the same programs on it alone."""
    return jax.make_mesh((min(2, jax.device_count()),), ("d",), (kind,))


def per_device(function=None, *, check_vma=True, out_specs=P("d")):  # noqa: B008
    """Run ``function(w, x)`` with ``w`` on every device, and the rows of ``x`` shared out."""
    if function is None:
        return functools.partial(per_device, check_vma=check_vma, out_specs=out_specs)
    options = {"in_specs": (P(), P("d")), "out_specs": out_specs, "check_vma": check_vma}
    return lambda w, x: jax.shard_map(function, mesh=mesh(), **options)(w, x)


def exchanges(w, x):
    ring = [(i, (i + 1) % lax.axis_size("d")) for i in range(lax.axis_size("d"))]
    h = lax.ppermute(jnp.sin(x @ w), "d", ring) * x
    h = lax.psum_scatter(lax.all_gather(h, "d", tiled=True) * (1 + lax.axis_index("d")), "d", tiled=True)
    return lax.psum(lax.all_to_all(h * x, "d", 1, 0, tiled=True) ** 2, "d")


@per_device(out_specs=P())
def extremes(w, x):
    return lax.pmax(x @ w, "d") * lax.pmin(x, "d") + lax.all_gather(x, "d", to="invarying")[-1] ** 2


def partial_sums(w, x):
    """Casts between values that vary, are still to be summed, and are to be summed in the reverse pass."""

    def local(w, x):
        gathered = lax.pcast(lax.all_gather(x, "d", tiled=True, to="reduced"), "d", to="varying")
        product = lax.pcast(
            gathered @ lax.pcast(lax.pcast(w, "d", to="reduced"), "d", to="varying"), "d", to="unreduced"
        )
        return lax.psum_scatter(product, "d", tiled=True) * lax.psum(product, "d")[: len(x)]

    explicit = mesh(AxisType.Explicit)
    w, x = (jax.reshard(value, jax.NamedSharding(explicit, spec)) for value, spec in ((w, P()), (x, P("d"))))
    with jax.sharding.use_abstract_mesh(explicit.abstract_mesh):
        return jax.reshard(jax.shard_map(local, mesh=explicit, out_specs=P("d"))(w, x), P())


def placed(w, x):
    sharding = jax.NamedSharding(mesh(), P("d"))
    h = lax.with_sharding_constraint(jax.device_put(x, sharding) @ w, sharding)
    return xla_metadata.set_xla_metadata(layout.with_layout_constraint(h, layout.Layout((0, 1))) ** 2, note="kept")


RECORDS = [
    Record(
        "shard_map ppermute all_gather reduce_scatter all_to_all psum_invariant pvary",
        per_device(exchanges, out_specs=P()),
        [(W, X)],
    ),
    Record("psum", per_device(exchanges, check_vma=False, out_specs=P()), [(W, X)]),
    Record("pmax pmin all_gather_invariant", extremes, [(W, X)], jax_differentiates=False),
    Record("device_put sharding_constraint layout_constraint xla_metadata_value", placed, [(W, X)]),
]
