"""A tester for rules, whether written, derived or built in."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .api.transforms import jvp, vjp
from .config import Config

__all__ = ["check_rule"]


def check_rule(
    f: Callable[..., Any],
    *args: Any,
    reference: Callable[..., Any] | None = None,
    order: int = 2,
    rtol: float = 1e-6,
    seed: int = 0,
    config: Config | None = None,
) -> None:
    """Raise ``AssertionError`` unless the derivatives of ``f`` at ``args`` pass every check, in float64."""
    rng = np.random.default_rng(seed)

    def noise(x: Any) -> Any:
        real, imag = rng.standard_normal((2, *x.shape))
        return real + 1j * imag if x.dtype.kind == "c" else real

    def pair(a: Any, b: Any) -> Any:
        return sum(np.sum(x * y).real for x, y in zip(a, b))

    def agree(check: str, got: Any, want: Any) -> None:
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            if not np.allclose(a, b, rtol=rtol, atol=rtol * np.max(np.abs(b), initial=1e-3)):
                raise AssertionError(f"{check}: got {a}, expected {b}")

    with jax.enable_x64():
        leaves, tree = jax.tree.flatten(args)
        floats = [i for i, x in enumerate(leaves) if jnp.issubdtype(jnp.result_type(x), jnp.inexact)]
        xs = [np.asarray(leaves[i], np.result_type(leaves[i], np.float64)) for i in floats]

        def flat(xs: Any, f: Callable[..., Any] = f) -> list[Any]:
            given = dict(zip(floats, xs))
            results = jax.tree.leaves(f(*tree.unflatten([given.get(i, x) for i, x in enumerate(leaves)])))
            return [y for y in results if jnp.issubdtype(y.dtype, jnp.inexact)]

        def slope(g: Callable[..., Any], step: float = 1e-5) -> Any:
            up, down = (g([x + sign * step * v for x, v in zip(xs, vs)]) for sign in (1, -1))
            return jax.tree.map(lambda a, b: (np.asarray(a) - np.asarray(b)) / (2 * step), up, down)

        vs, ws = [noise(x) for x in xs], [noise(y) for y in jax.eval_shape(flat, xs)]

        def first(xs: Any) -> dict[str, Any]:
            y, pullback = vjp(flat, xs, config=config)
            again, pushed = jvp(flat, (xs,), (vs,), config=config)
            return {"plain": flat(xs), "values": [y, again], "pushed": pushed, "pulled": pullback(ws)[0]}

        compiled = jax.jit(first)
        found = jax.device_get(compiled(xs))
        agree("value", found["values"], [found["plain"] if reference is None else flat(xs, reference)] * 2)
        slopes = slope(compiled)
        agree("forward mode against finite differences", found["pushed"], slopes["plain"])
        agree("adjoint identity", pair(found["pulled"], vs), pair(ws, found["pushed"]))

        def gradient(xs: Any) -> Any:
            return vjp(flat, xs, config=config)[1](ws)[0]

        def rest(xs: Any) -> tuple[Any, Any]:
            batched = jax.vmap(gradient)([jnp.stack([x, x]) for x in xs])
            if order < 2:
                return batched, None
            return batched, [jvp(gradient, (xs,), (vs,), config=config)[1], vjp(gradient, xs, config=config)[1](vs)[0]]

        batched, second = jax.device_get(jax.jit(rest)(xs))
        agree("vmap", [g[1] for g in batched], found["pulled"])
        if second is not None:
            agree("second order", second, [slopes["pulled"]] * 2)
