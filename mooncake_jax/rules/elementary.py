"""Powers, exponentials, logarithms, and the circular and hyperbolic functions.

Each slope is written so that it neither overflows nor cancels before the true slope does, which is why few are in
their textbook form. Some of these ops exist only in the newer versions of JAX.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..ad.define import Partial, broadcast_like, elementwise, piecewise_constant
from ..ad.registry import built_in
from ..ad.site import Site
from ..ir.program import Op
from ..numerics.polynomials import horner
from ..ops.elementary import elementary, logistic_slope, tanh_slope, times_slope
from .builders import direct
from .slopes import rescaled, zero_with_no_slope

LN2 = math.log(2)
_newer_lax: Any = lax


# ---- powers and roots


def power_by_base(t: Any, result: Any, x: Any, exponent: Any) -> Any:
    exponent = lax.convert_element_type(exponent, x.dtype)
    # x**0 is constant at 0 too. Elsewhere the exponent must stay in the formula, for the mixed derivative.
    is_corner = (x == 0) & (exponent == 0)
    slope = exponent * lax.pow(jnp.where(is_corner, 1, x), exponent - 1)
    return t * (slope + zero_with_no_slope(exponent, is_corner))


def power_by_exponent(t: Any, result: Any, x: Any, exponent: Any) -> Any:
    is_constant = (x == 0) | (jnp.isinf(x) & (result == 0))
    slope = result * lax.log(jnp.where(is_constant, 1, x))
    return t * (slope + zero_with_no_slope(x, (x == 0) & (exponent.real <= 1)))


elementwise("pow", power_by_base, power_by_exponent)
elementwise("sqrt", lambda t, y, x: t * (0.5 / y))
elementwise("rsqrt", lambda t, y, x: t * (-0.5 * (y / x)))
elementwise("cbrt", lambda t, y, x: t * ((1 / 3) / (y * y)))
elementwise("one_minus_square", lambda t, y, x: t * (-2 * x))
elementwise("nextafter", lambda t, y, x, towards: t, None, constant_slopes=True)
for _name in ("fma", "fmuladd"):
    elementwise(_name, lambda t, y, a, b, c: t * b, lambda t, y, a, b, c: t * a, lambda t, y, a, b, c: t)


@direct("forward", "polynomial")
def polynomial(site: Site, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    (x, *coefficients), (dx, *by_coefficients) = primals, tangents
    y, dy = site.bind(*primals), horner(x, by_coefficients)
    if dx is not None and len(coefficients) > 1:
        term = dx * horner(x, [power * c for power, c in enumerate(coefficients) if power])
        dy = term if dy is None else dy + term
    return y, None if dy is None else broadcast_like(dy, y)


# ---- the sign, which for a complex number is z / |z|

piecewise_constant("sign")


def _sign_turns(op: Op) -> bool:
    return jnp.issubdtype(op.outputs[0].aval.dtype, jnp.complexfloating)


def _sign_dependencies(op: Op, context: Any) -> Sequence[int]:
    return [int(_sign_turns(op) or context.linear)]


@built_in("forward", "sign", dependencies=_sign_dependencies)
def complex_sign(site: Site) -> Callable[..., Any] | None:
    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (z,), (t,) = primals, tangents
        y = site.bind(z)
        turn = (t * lax.conj(y)).imag / jnp.where(z == 0, 1, abs(z))
        return y, y * lax.complex(jnp.zeros_like(turn), turn)

    return rule if _sign_turns(site.op) else None


# ---- exponentials and logarithms

elementwise("exp", lambda t, y, x: t * y)
elementwise("exp2", lambda t, y, x: t * (LN2 * y))
elementwise("expm1", lambda t, y, x: t * lax.exp(x))
elementwise("exp2m1", lambda t, y, x: t * (LN2 * lax.exp2(x)))
elementwise("log", lambda t, y, x: t / x)
elementwise("log2", lambda t, y, x: t / (LN2 * x))
elementwise("log1p", lambda t, y, x: t / (1 + x))
elementwise("log2p1", lambda t, y, x: t / (LN2 * (1 + x)))
elementwise("logistic", lambda t, y, x: t * logistic_slope(x))
elementwise(elementary.name, times_slope)


# ---- circular and hyperbolic functions


def _tangent_slope(y: Any, x: Any) -> Any:
    # Far from the real axis the result nears i, and 1 + y**2 cancels.
    return 4 * logistic_slope(2j * x) if jnp.iscomplexobj(x) else 1 + y * y


elementwise("sin", lambda t, y, x: t * lax.cos(x))
elementwise("cos", lambda t, y, x: t * -lax.sin(x))
elementwise("tan", lambda t, y, x: t * _tangent_slope(y, x))
elementwise("sinpi", lambda t, y, x: t * (math.pi * _newer_lax.cospi(x)))
elementwise("cospi", lambda t, y, x: t * (-math.pi * _newer_lax.sinpi(x)))
elementwise("tanpi", lambda t, y, x: t * (math.pi * _tangent_slope(y, math.pi * x)))
elementwise("sinh", lambda t, y, x: t * lax.cosh(x))
elementwise("cosh", lambda t, y, x: t * lax.sinh(x))
elementwise("tanh", lambda t, y, x: t * tanh_slope(x))


# ---- their inverses


def _one_minus_square(x: Any) -> Any:
    """The product keeps its digits near 1, and the difference keeps those of its own derivative near 0."""
    return jnp.where(abs(x) < 0.5, 1 - x * x, (1 - x) * (1 + x))


def _over_roots(a: Any, b: Any, estimate: Any) -> Any:
    """``1 / sqrt(a * b)`` for complex factors, with the sign of the root taken from an ``estimate`` of it.

    The estimate comes from the op's result, which on a branch cut is what says the side.
    """
    slope = (1 / lax.sqrt(a)) * (1 / lax.sqrt(b))
    return jnp.where((slope * estimate).real < 0, -slope, slope)


def _asin_slope(y: Any, x: Any) -> Any:
    return _over_roots(1 + x, 1 - x, lax.cos(y)) if jnp.iscomplexobj(x) else lax.rsqrt(_one_minus_square(x))


def _acos_slope(y: Any, x: Any) -> Any:
    return -(_over_roots(1 + x, 1 - x, lax.sin(y)) if jnp.iscomplexobj(x) else lax.rsqrt(_one_minus_square(x)))


def _asinh_slope(y: Any, x: Any) -> Any:
    if jnp.iscomplexobj(x):
        return _over_roots(x + 1j, x - 1j, lax.cosh(y))
    x, one, scale = rescaled(x, jnp.ones_like(x))
    return lax.rsqrt(x * x + one * one) / scale


def _acosh_slope(y: Any, x: Any) -> Any:
    return _over_roots(x + 1, x - 1, lax.sinh(y)) if jnp.iscomplexobj(x) else lax.rsqrt(x - 1) * lax.rsqrt(x + 1)


def _atanh_slope(x: Any) -> Any:
    return (1 / (1 - x)) * (1 / (1 + x)) if jnp.iscomplexobj(x) else 1 / _one_minus_square(x)


def _angle_slope(along: Any, across: Any) -> Any:
    """``along / (along**2 + across**2)``."""
    along, across, scale = rescaled(along, across)
    return along / ((along * along + across * across) * scale)


def _atan_slope(y: Any, x: Any) -> Any:
    return _atanh_slope(1j * x) if jnp.iscomplexobj(x) else 1 / (1 + x * x)


def _angle(name: str, *slopes: Callable[..., Any]) -> None:
    """An inverse circular function, in radians and in half turns."""

    def partial(slope: Callable[..., Any], unit: float) -> Partial:
        return lambda t, y, *xs: t * (slope(y, *xs) if unit == 1 else slope(y * unit, *xs) / unit)

    for suffix, unit in (("", 1), ("pi", math.pi)):
        elementwise(name + suffix, *(partial(slope, unit) for slope in slopes))


_angle("asin", _asin_slope)
_angle("acos", _acos_slope)
_angle("atan", _atan_slope)
_angle("atan2", lambda _, y, x: _angle_slope(x, y), lambda _, y, x: -_angle_slope(y, x))
elementwise("asinh", lambda t, y, x: t * _asinh_slope(y, x))
elementwise("acosh", lambda t, y, x: t * _acosh_slope(y, x))
elementwise("atanh", lambda t, y, x: t * _atanh_slope(x))
