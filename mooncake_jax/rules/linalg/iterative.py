"""Solvers for the derivatives of ``cg``, ``gmres`` and ``bicgstab``.

A tangent or cotangent has another scale than ``b`` and another solution than ``x``, so ``atol`` and ``x0`` mean nothing
for it. Its solve starts from zero and stops at a relative residual. The transposed one transposes the preconditioner.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg, gmres

from ... import _compat
from ...engine.conversions import transpose
from ...engine.cotangents import dense, dense_form
from ...engine.derivatives import asked_platform
from ...engine.site import Site
from ...errors import MissingRuleError, RuleError
from ...program.read import program_of
from .solver_settings import Settings

Vector = list[Any]
Operator = Callable[[Vector], Vector]

_DEFAULT_TOL = 1e-5  # that of JAX's solvers


def derivative_solvers(site: Site, settings: Settings, groups: Sequence[Sequence[Any]]) -> tuple[list[Any], Any]:
    """The constants and the parameters of a ``custom_linear_solve`` like the op, but with these solvers."""
    matvec, vecmat, constants, _, b = groups
    jaxprs, given = site.params["jaxprs"], [constants[index] for index in settings.reads]
    avals = [dense_form(aval) for aval in site.avals[-len(b) :]]
    limits = _limits(site, settings, given, constants, b)

    def traced(operator: Any, operands: Sequence[Any], preconditioner: Operator) -> tuple[Any, list[Any]]:
        def solve(*rhs: Any) -> Vector:
            apply = lambda x: program_of(operator).run(*operands, *x)
            return _each_system(settings, apply, preconditioner, list(rhs), limits)

        jaxpr, consts = _compat.trace_to_jaxpr(solve, avals)
        return _compat.close_jaxpr(jaxpr), consts

    precondition = lambda x: settings.preconditioner.run(*given, *x)
    solve, first = traced(jaxprs.matvec, matvec, precondition)
    transpose_solve, second = traced(jaxprs.vecmat, vecmat, _transposed(site, settings, given, precondition))
    return [*matvec, *vecmat, *first, *second], {
        "const_lengths": site.params["const_lengths"]._replace(solve=len(first), transpose_solve=len(second)),
        "jaxprs": jaxprs._replace(solve=solve, transpose_solve=transpose_solve),
    }


def _transposed(site: Site, settings: Settings, given: Sequence[Any], precondition: Operator) -> Operator:
    program = settings.preconditioner
    if settings.method == "cg":  # it is Hermitian
        return lambda x: [y.conj() for y in precondition([leaf.conj() for leaf in x])]
    scratch = dataclasses.replace(site, inner=[])  # this sweep is not over a program that is being differentiated
    try:
        rule = transpose(scratch, program, len(given), [dense_form(aval) for aval in program.out_avals])
    except (RuleError, MissingRuleError):
        site.note("the preconditioner cannot be transposed, so the transposed solve uses it as it is")
        return precondition
    site.asked_platform |= asked_platform(scratch.inner)
    return lambda x: list(map(dense, rule(*given)[1](x), program.in_avals[len(given) :]))


def _limits(site: Site, settings: Settings, given: Sequence[Any], constants: Sequence[Any], b: Vector) -> list[Any]:
    """``maxiter``, ``tol`` and ``atol`` for each system."""
    maxiter, *tolerances = settings.limits.run(*given)
    if settings.method != "gmres":
        tolerances = [jnp.sqrt(tolerances[0]), 0.0]
    elif settings.threshold is not None:
        tol = _attainable(b)
        if not site.context.linear:  # where `b` is a tangent, the threshold is lost with it
            ratio = settings.threshold.run(*constants)[0] / _mapped(_norm, settings.batch)(b)
            tol = jnp.where(ratio < 1, jnp.minimum(ratio, _DEFAULT_TOL), tol)
        tolerances = [tol, 0.0]
    return [jnp.broadcast_to(limit, settings.batch) for limit in (maxiter, *tolerances)]


def _epsilon(x: Vector) -> float:
    return float(jnp.finfo(jnp.result_type(*x)).eps)


def _attainable(x: Vector) -> float:
    """A relative residual that rounding leaves within reach. gmres would spend all of ``maxiter`` on a smaller one."""
    return _epsilon(x) ** 0.7


def _mapped(function: Callable[..., Any], batch: Sequence[int], names: Sequence[Any] = ()) -> Callable[..., Any]:
    for name in reversed(names or [None] * len(batch)):
        function = jax.vmap(function, axis_name=name)
    return function


def _each_system(settings: Settings, apply: Operator, precondition: Operator, b: Vector, limits: Any) -> Vector:
    """The operators take all the systems of a ``vmap`` at once, but each needs its own scale, steps and stop."""
    names = [f"mooncake_system_{axis}" for axis in range(len(settings.batch))]

    def on_one(operator: Operator) -> Operator:
        def call(x: Vector) -> Vector:
            for name in reversed(names):
                x = lax.all_gather(x, name)
            results = operator(x)
            for name in names:
                results = [lax.dynamic_index_in_dim(y, lax.axis_index(name), keepdims=False) for y in results]
            return results

        return call

    if any(0 in leaf.shape[: len(names)] for leaf in b):
        return b
    solve = functools.partial(_solve, settings, on_one(apply), on_one(precondition))
    return _mapped(solve, settings.batch, names)(b, *limits)


def _solve(settings: Settings, apply: Operator, precondition: Operator, b: Vector, *limits: Any) -> Vector:
    # Squared norms would underflow or overflow, and gmres takes a residual below epsilon for zero.
    largest = functools.reduce(jnp.maximum, [jnp.abs(leaf).max(initial=0) for leaf in b])
    tiny = 4 * float(jnp.finfo(largest.dtype).tiny)
    scale = jnp.clip(largest, tiny, 1 / tiny)
    b = [(leaf * (1 / scale)).astype(leaf.dtype) for leaf in b]
    maxiter, tol, atol = limits
    tol = jnp.maximum(tol, _epsilon(b)).astype(scale.dtype)
    if settings.method == "cg":
        x, _ = cg(apply, b, tol=tol, maxiter=maxiter, M=precondition)
    elif settings.method == "bicgstab":
        x = _bicgstab(apply, precondition, b, tol, maxiter)
    else:
        atol = jnp.minimum(atol / scale, _attainable(b)).astype(scale.dtype)
        options = {"restart": settings.restart, "solve_method": "incremental" if settings.is_incremental else "batched"}
        x, _ = gmres(apply, b, tol=tol, atol=atol, maxiter=maxiter, M=precondition, **options)
    # A solver stops at once on a residual that is not finite, and would return its zero start.
    scale = jnp.where(jnp.isfinite(largest), scale, jnp.nan)
    return [(found * scale).astype(leaf.dtype) for found, leaf in zip(x, b)]


def _inner(x: Vector, y: Vector) -> Any:
    return sum(jnp.vdot(a, b, precision=lax.Precision.HIGHEST) for a, b in zip(x, y))


def _norm(x: Vector) -> Any:
    return jnp.sqrt(_inner(x, x).real)


def _plus(x: Vector, factor: Any, y: Vector) -> Vector:
    return [(a + factor * b).astype(a.dtype) for a, b in zip(x, y)]


def _bicgstab(apply: Operator, precondition: Operator, b: Vector, tol: Any, maxiter: Any) -> Vector:
    """Van der Vorst's iteration, started afresh when the residual becomes orthogonal to its shadow.

    JAX's gives up there, and a cotangent with a single nonzero entry often gets there in one step.
    """
    goal = tol * _norm(b)

    def step(state: Any) -> Any:
        number, x, r, shadow, p, rho = state
        along = precondition(p)
        v = apply(along)
        alpha = rho / _inner(shadow, v)
        s = _plus(r, -alpha, v)
        across = precondition(s)
        t = apply(across)
        omega = jnp.where(_norm(s) <= goal, 0, _inner(t, s) / _inner(t, t))
        x, r = _plus(_plus(x, alpha, along), omega, across), _plus(s, -omega, t)
        next_rho = _inner(shadow, r)
        p = _plus(r, next_rho / rho * alpha / omega, _plus(p, -omega, v))
        is_stuck = (jnp.abs(next_rho) <= _epsilon(b) * _norm(shadow) * _norm(r)) | (omega == 0)
        afresh = functools.partial(jnp.where, is_stuck)
        return number + 1, x, r, *jax.tree.map(afresh, (r, r, _inner(r, r)), (shadow, p, next_rho))

    start = 0, [jnp.zeros_like(leaf) for leaf in b], b, b, b, _inner(b, b)
    return lax.while_loop(lambda state: (state[0] < maxiter) & (_norm(state[2]) > goal), step, start)[1]
