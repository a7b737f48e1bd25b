"""Solvers for the derivatives of ``cg``, ``gmres`` and ``bicgstab``.

A tangent or cotangent has another scale than ``b`` and another solution than ``x``, so ``atol`` and ``x0`` mean nothing
for it. Its solve starts from zero and stops at a relative residual. The transposed one transposes the preconditioner.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from ... import _compat
from ...ad.conversions import transpose
from ...ad.cotangents import dense, dense_form
from ...ad.derivatives import asked_platform
from ...ad.site import Site
from ...errors import MissingRuleError, RuleError
from ...ir.read import program_of
from ...ir.types import vary_like
from .krylov import Operator, Systems, Vector, norm
from .solver_settings import Settings

_DEFAULT_TOL = 1e-5  # that of JAX's solvers


def derivative_solvers(site: Site, settings: Settings, groups: Sequence[Sequence[Any]]) -> tuple[list[Any], Any]:
    """The constants and the parameters of a ``custom_linear_solve`` like the op, but with these solvers."""
    matvec, vecmat, constants, _, b = groups
    jaxprs, given = site.params["jaxprs"], [constants[index] for index in settings.reads]
    avals = [dense_form(aval) for aval in site.avals[-len(b) :]]
    limits = _limits(site, settings, given, constants, list(b))

    def traced(operator: Any, operands: Sequence[Any], preconditioner: Operator) -> tuple[Any, list[Any]]:
        def solve(*rhs: Any) -> Vector:
            apply = lambda x: program_of(operator).run(*operands, *x)
            return Systems(apply, preconditioner, *limits).solve(_method(settings), list(rhs))

        return _compat.close_over_constants(*_compat.trace_to_jaxpr(solve, avals))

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
    """``maxiter`` and ``tol`` for each system."""
    maxiter, *found = settings.limits.run(*given)
    if settings.threshold is None:
        tol = found[0] if settings.method == "gmres" else jnp.sqrt(found[0])
    elif site.context.linear:  # `b` is a tangent, and the threshold is lost with it
        tol = 0.0
    else:
        ratio = settings.threshold.run(*constants)[0] / norm(b, len(settings.batch))
        tol = jnp.where(ratio < 1, jnp.minimum(ratio, _DEFAULT_TOL), 0)
    return [vary_like(jnp.broadcast_to(limit, settings.batch), site.avals[-1]) for limit in (maxiter, tol)]


def _method(settings: Settings) -> Callable[..., Vector]:
    if settings.method == "gmres":
        return functools.partial(Systems.gmres, restart=settings.restart, is_incremental=settings.is_incremental)
    return Systems.cg if settings.method == "cg" else Systems.bicgstab
