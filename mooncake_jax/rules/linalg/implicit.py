"""``lax.custom_linear_solve``, which carries ``jnp.linalg.solve`` and the iterative solvers.

Its operands are the constants of four programs (``matvec``, ``vecmat``, ``solve`` and ``transpose_solve``), then the
right-hand side. Its results are the solution, then the solver's auxiliary data. Only ``matvec`` is differentiated.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ... import _compat
from ...ad import contract
from ...ad.activity import bits
from ...ad.context import Context
from ...ad.cotangents import Cotangent, dense, form_of, keep_live, masked, unmask, zero_tangent
from ...ad.registry import built_in
from ...ad.site import Site
from ...errors import RuleError
from ...ir.axes import Labels, forwards
from ...ir.program import Atom, Op, Program
from ...ir.read import program_of
from .iterative import derivative_solvers
from .solver_settings import Settings, settings_of


def operand_groups(params: Any, operands: Sequence[Any]) -> list[Sequence[Any]]:
    ends = [0, *itertools.accumulate(params["const_lengths"]), len(operands)]
    return [operands[start:end] for start, end in itertools.pairwise(ends)]


def _dependencies(op: Op, context: Context) -> list[int]:
    positions = range(len(op.inputs))
    if context.linear:  # whatever a tangent reaches must be followed, so that it can be refused
        return [bits(True for _ in positions)] * len(op.outputs)
    operator, *_, b = operand_groups(op.params, positions)
    return [bits(i in operator or i in b for i in positions)] * len(b) + [0] * (len(op.outputs) - len(b))


def _matvec(site: Site) -> Program:
    return program_of(site.params["jaxprs"].matvec)


def _settings(site: Site) -> Settings | None:
    return settings_of(site.params["jaxprs"], len(operand_groups(site.params, site.active)[-1]))


def _for_derivatives(site: Site, args: Sequence[Any]) -> tuple[Sequence[Any], Any]:
    """The constants and the parameters with which to solve for a tangent."""
    groups, settings = operand_groups(site.params, args), _settings(site)
    return (args[: -len(groups[-1])], site.params) if settings is None else derivative_solvers(site, settings, groups)


def _is_linear(site: Site) -> bool:
    """Whether the tangent reaches only ``b``, or also the start and the threshold of an iteration on it."""
    matvec, vecmat, solve, transpose_solve, b = operand_groups(site.params, site.active)
    settings = _settings(site)
    read = [*solve, *transpose_solve] if settings is None else [solve[index] for index in settings.reads]
    return not any([*matvec, *vecmat, *read, *site.wanted[len(b) :]])


@built_in("forward", "custom_linear_solve", dependencies=_dependencies)
def linear_solve_forward(site: Site) -> Callable[..., Any]:
    moving, *_, b_active = operand_groups(site.params, site.active)
    count = len(b_active)
    matvec = site.pushforward(_matvec(site), [*moving, *[False] * count], [True] * count)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        results = site.bind(*primals)
        d_operator, *_, db = operand_groups(site.params, tangents)
        _, moved = matvec.run([*primals[: len(moving)], *results[:count]], d_operator)
        db = [zero_tangent(aval) if t is None else t for t, aval in zip(db, site.avals[-count:])]
        rhs = [t if change is None else t - change for t, change in zip(db, moved)]
        consts, params = _for_derivatives(site, primals)
        pushed = site.op.eqn.primitive.bind(*_compat.match_varying_axes(*consts, *rhs), **params)
        return results, [*pushed[:count], *[None] * (len(results) - count)]

    return rule


@built_in("reverse", "custom_linear_solve", masks=True, dependencies=_dependencies)
def linear_solve_reverse(site: Site) -> Callable[..., Any]:
    moving, *_, b_active = operand_groups(site.params, site.active)
    count = len(b_active)
    if site.context.linear and not _is_linear(site):
        raise contract.not_linear(site)
    if site.params["jaxprs"].transpose_solve is None:
        raise RuleError(
            f"custom_linear_solve{site.where} needs a transpose_solve for reverse mode, but was given none. "
            "Pass one, or symmetric=True if the matrix is symmetric, or use forward mode."
        )

    def rule(*args: Any) -> Any:
        results = site.bind(*args)

        def pullback(cotangents: Sequence[Cotangent]) -> list[Cotangent]:
            used = _used_systems(site, cotangents[:count])
            given = [dense(cotangent, aval) for cotangent, aval in zip(cotangents[:count], site.out_avals)]
            db = list(map(keep_live, _solve_transposed(site, args, given), used))
            seeds = [masked(-value, live) for value, live in zip(db, used)]
            matvec = site.adjoint(_matvec(site), [*moving, *[False] * count], form_of(seeds))
            _, residuals = matvec.run_forward(*args[: len(moving)], *results[:count])
            d_operator = matvec.run_reverse(residuals, seeds)[: len(moving)]
            return [*d_operator, *[None] * (len(args) - len(moving) - count), *map(masked, db, used)]

        return results, pullback

    return rule


def is_positive_solve(op: Op) -> bool:
    """Whether ``op`` comes from ``jax.scipy.linalg.solve(..., assume_a="pos")``."""
    origin = _compat.defined_in_jax(_compat.open_jaxpr(op.params["jaxprs"].solve).debug_info)
    return (origin or "").startswith("scipy/linalg.py:")


def _solve_transposed(site: Site, args: Sequence[Any], rhs: Sequence[Any]) -> Sequence[Any]:
    if is_positive_solve(site.op) and jnp.iscomplexobj(rhs[0]):  # it is declared symmetric, but is Hermitian
        return [jnp.conj(site.bind(*_compat.match_varying_axes(*args[:-1], jnp.conj(rhs[0])))[0])]
    consts, params = _for_derivatives(site, args)
    matvec, vecmat, solve, transpose_solve, _ = operand_groups(params, consts)
    operands = _compat.match_varying_axes(*vecmat, *matvec, *transpose_solve, *solve, *rhs)
    transposed = {name: params[name].transpose() for name in ("const_lengths", "jaxprs")}
    return site.op.eqn.primitive.bind(*operands, **transposed)[: len(rhs)]


def _used_systems(site: Site, cotangents: Sequence[Cotangent]) -> list[Any]:
    """For each part of the solution, a mask of the independent systems of which anything is used."""
    masks = [unmask(cotangent)[1] for cotangent in cotangents if cotangent is not None]
    if any(live is None for live in masks):
        return [None] * len(cotangents)
    if len(cotangents) == 1:
        apart = _independent_axes(_matvec(site))
        return [masks[0].any([axis for axis in range(masks[0].ndim) if axis not in apart], keepdims=True)]
    used = functools.reduce(jnp.logical_or, [live.any() for live in masks])
    return [lax.broadcast(used, (1,) * aval.ndim) for aval in site.out_avals[: len(cotangents)]]


def _independent_axes(matvec: Program) -> set[int]:
    """The axes of its last input along which the operator is only batched, as far as can be seen."""
    x = matvec.inputs[-1]
    labels: dict[Atom, Labels] = {x: tuple(range(x.aval.ndim))}
    for op in matvec.ops:
        reached = [position for position, atom in enumerate(op.inputs) if atom in labels]
        if reached:
            found = forwards(op, reached[0], labels[op.inputs[reached[0]]]) if len(reached) == 1 else None
            if found is None:
                return set()
            labels[op.outputs[0]] = found
    return {axis for axis, label in enumerate(labels.get(matvec.outputs[0], ())) if axis == label}
