"""Arithmetic, complex parts and conversions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from .. import _compat
from ..ad.cotangents import Cotangent, keep_live, masked, unmask
from ..ad.define import elementwise, linear, piecewise_constant, unbroadcast
from ..ad.site import Site
from ..ir.types import cast
from .builders import direct
from .slopes import unit_vector

piecewise_constant("floor", "ceil", "round", "bitcast_convert_type")

for _name in ("add", "add_any"):
    elementwise(_name, lambda t, y, a, b: t, lambda t, y, a, b: t, constant_slopes=True)
elementwise("sub", lambda t, y, a, b: t, lambda t, y, a, b: -t, constant_slopes=True)
elementwise("neg", lambda t, y, x: -t, constant_slopes=True)
elementwise(
    "mul",
    lambda t, y, a, b: lax.mul(cast(t, y.dtype), cast(b, y.dtype)),
    lambda t, y, a, b: lax.mul(cast(a, y.dtype), cast(t, y.dtype)),
)
# Squaring the divisor would underflow or overflow long before the slope does. XLA would turn `y / b` into `a / b**2`.
elementwise("div", lambda t, y, a, b: lax.div(t, b), lambda t, y, a, b: -lax.mul(lax.div(t, b), y))
elementwise("rem", lambda t, y, a, b: t, lambda t, y, a, b: -t * (lax.sign(a / b) * lax.floor(lax.abs(a / b))))
elementwise("square", lambda t, y, x: t * (x + x))


def _integer_power(t: Any, result: Any, x: Any, *, y: int) -> Any:
    return jnp.zeros_like(t) if y == 0 else t * (y * lax.integer_pow(x, y - 1))


elementwise("integer_pow", _integer_power)


def _on_values(function: Callable[..., Sequence[Any]]) -> Callable[..., list[Cotangent]]:
    """The transpose of an elementwise linear op, which leaves the mask as it is."""

    def transpose(site: Site, cotangent: Cotangent) -> list[Cotangent]:
        value, live = unmask(cotangent)
        return [unbroadcast(masked(part, live), aval) for part, aval in zip(function(site, value), site.avals)]

    return transpose


def _convert_back(site: Site, t: Any) -> list[Any]:
    (aval,) = site.avals
    return [_compat.convert(cast(t, aval.dtype), aval.dtype, aval.weak_type)]


# JAX's convention: the pullback is the transpose under the pairing Re(sum(a * b)), with no conjugate.
linear("real", _on_values(lambda site, t: [lax.complex(t, jnp.zeros_like(t))]), masks=True)
linear("imag", _on_values(lambda site, t: [lax.complex(jnp.zeros_like(t), -t)]), masks=True)
linear("complex", _on_values(lambda site, t: [t.real, -t.imag]), masks=True)
linear("conj", _on_values(lambda site, t: [cast(lax.conj(t), site.avals[0].dtype)]), masks=True)
linear("convert_element_type", _on_values(_convert_back), masks=True)
linear("reduce_precision", _on_values(lambda site, t: [site.bind(t)]), masks=True)


def _direction(x: Any) -> Any:
    """``conj(x) / |x|``, and 0 at 0."""
    re, im = unit_vector(x.real, x.imag)
    return lax.complex(re, -im)


@direct("reverse", "abs", masks=True)
def abs_reverse(site: Site, x: Any) -> Any:
    y = site.bind(x)

    def pullback(cotangent: Cotangent) -> list[Cotangent]:
        t, live = unmask(cotangent)
        if jnp.iscomplexobj(x):
            return [masked(keep_live(cast(t, x.dtype) * _direction(x), live), live)]
        return [masked(lax.select(x >= 0, t, -t), live)]

    return y, pullback


@direct("forward", "abs")
def abs_forward(site: Site, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    (x,), (t,) = primals, tangents
    y = site.bind(x)
    return y, (t * _direction(x)).real if jnp.iscomplexobj(x) else lax.select(x >= 0, t, -t)
