"""Finding a fixed point, and making sure that it is one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import gmres

from .. import _compat
from ..errors import ConvergenceError
from ..ir.program import Program
from ..ir.stage import any_promotion, stage
from ..ir.types import is_differentiable
from ..ops.kernel import kernel_op
from ..ops.loops import batch_max
from . import arguments

Function = Callable[..., Any]
_KRYLOV_VECTORS, _RESTARTS = 40, 250


@dataclasses.dataclass(frozen=True)
class Settings:
    has_solver: bool
    linear_solver: Function | None
    rtol: float | None
    atol: float
    max_steps: int
    throw: bool
    line: str
    is_linear: bool = False  # it is for a derivative: the step is linear, and the start is added to it

    def for_derivative(self) -> Settings:
        rtol = self.rtol if self.is_linear or not self.has_solver else None
        return dataclasses.replace(self, has_solver=self.linear_solver is not None, rtol=rtol, atol=0, is_linear=True)


@_compat.cached_weakly
@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    program: Program  # from `(*consts, *x)` to the next `x`
    tree: Any
    settings: Settings

    def step(self, consts: Sequence[Any], x: Sequence[Any]) -> list[Any]:
        return [jnp.asarray(new, old.dtype) for new, old in zip(self.program.run(*consts, *x), x)]


def posed(step: Function, start: Any, settings: Settings) -> tuple[Problem, list[Any], list[Any]]:
    """The problem, the leaves of the start, and the traced values that the step closes over."""
    leaves, tree = jax.tree.flatten(start)
    avals = [arguments.type_of(leaf, "Each leaf of the start") for leaf in leaves]
    program, found = stage(step, tree.unflatten(avals))
    if found == tree and any(aval.weak_type for aval in avals):  # a Python number takes the type that a step gives it
        each = zip(avals, program.out_avals)
        avals = [old.update(dtype=new.dtype, weak_type=False) if old.weak_type else old for old, new in each]
        program, found = stage(step, tree.unflatten(avals))
    before, after = ([aval.update(weak_type=False).str_short() for aval in each] for each in (avals, program.out_avals))
    if (found, after) != (tree, before):
        raise TypeError(
            f"A step must keep the types of the start, {tree.unflatten(before)}, but gave {found.unflatten(after)}."
        )
    if not all(map(is_differentiable, avals)):
        raise TypeError(f"A fixed point must be of floating-point arrays, but the start is {tree.unflatten(before)}.")
    traced = [const for const in program.consts() if const.is_traced]
    leaves = [jnp.asarray(leaf, aval.dtype) for leaf, aval in zip(leaves, avals)]
    return Problem(program.hoisted(traced), tree, settings), leaves, [const.value for const in traced]


def size_of(*arrays: Any) -> Any:
    """The greatest among their finite elements."""
    sizes = (jnp.abs(x).max(initial=0, where=jnp.isfinite(x)) for x in arrays)
    with any_promotion():
        return functools.reduce(jnp.maximum, sizes, np.float32(0))


def by_solver(solver: Function, problem: Problem, start: Sequence[Any], consts: Sequence[Any]) -> list[Any]:
    tree = problem.tree

    def f(x: Any) -> Any:
        new = problem.step(consts, [jnp.asarray(y, old.dtype) for y, old in zip(tree.flatten_up_to(x), start)])
        return tree.unflatten(map(jnp.add, new, start) if problem.settings.is_linear else new)

    found, found_tree = jax.tree.flatten(solver(f, tree.unflatten(start)))
    if found_tree != tree or [*map(jnp.shape, found)] != [x.shape for x in start]:
        got = found_tree.unflatten(map(jnp.shape, found))
        raise TypeError(f"A solver must give the fixed point alone, shaped like the start, but gave the shapes {got}.")
    return [jnp.asarray(x, old.dtype) for x, old in zip(found, start)]


def by_gmres(f: Function, b: Any) -> Any:
    """``f(x)`` is ``A @ x + b``."""
    tolerance = max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(b)) ** 0.75
    flat, unravel = ravel_pytree(b)
    operator = lambda x: x - (ravel_pytree(f(unravel(x)))[0] - flat)
    options = {"restart": min(flat.size, _KRYLOV_VECTORS), "maxiter": _RESTARTS, "solve_method": "incremental"}
    return unravel(gmres(operator, flat, tol=tolerance, **options)[0])


def _changes(new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """The length of a step, in each leaf."""
    return [jnp.where(a == b, 0, jnp.abs(a - b)).max(initial=0) for a, b in zip(new, old)]


def _excess(settings: Settings, x: Sequence[Any], changes: Sequence[Any], earlier: Any, reach: Any) -> Any:
    """By how much the step to ``x`` is longer than it may be. ``earlier`` has the changes of the step before.

    No relative tolerance would accept a leaf that is only the rounding of the others, so that passes once it has
    stopped shrinking. Nor an answer of zero, which passes if it is nothing beside ``reach``.
    """
    worst, whole = np.float32(-np.inf), size_of(*x)
    for leaf, change, before in zip(x, changes, earlier):
        eps, size = float(jnp.finfo(leaf.dtype).eps), size_of(leaf)
        usual = max(eps**0.5, 1e-6) if settings.has_solver else eps**0.75
        rtol = usual if settings.rtol is None else settings.rtol
        if settings.is_linear:  # the right-hand side is about 1
            allowed = rtol * (1 if settings.has_solver else jnp.minimum(size, 1)) + 8 * eps * size
        else:
            allowed = settings.atol + rtol * size + jnp.where(whole <= eps * reach, eps * reach, 0)
        worst = jnp.maximum(worst, change - allowed - jnp.where(change >= before, 8 * eps * whole, 0))
    return worst


def solution(start: Sequence[Any], reach: Any, *consts: Any, problem: Problem) -> list[Any]:
    """``reach`` is the size of the user's start. If their solver has found the answer, ``start`` is that."""
    settings = problem.settings

    def step(x: Sequence[Any]) -> list[Any]:
        return [*map(jnp.add, problem.step(consts, x), start)] if settings.is_linear else problem.step(consts, x)

    def iterate(state: Any) -> Any:
        count, x, earlier, excess = state
        changes = _changes(new := step(x), x)
        last_resort = jnp.where(count + 1 < settings.max_steps, 0, reach)
        return count + 1, new, changes, _excess(settings, new, changes, earlier, last_resort).astype(excess.dtype)

    with any_promotion():
        scale, is_given = size_of(*start), jnp.array([jnp.isfinite(x).all() for x in start], bool).all()
        if settings.is_linear:
            # The tolerance is then relative, and nothing underflows. By way of an integer, the unit is no part of a
            # sparsity pattern.
            unit = jnp.exp2(jnp.log2(jnp.where(scale > 0, scale, 1)).astype("int32").astype(scale.dtype))
            start = [(x / unit).astype(x.dtype) for x in start]
        if settings.has_solver:
            x = by_solver(settings.linear_solver, problem, start, consts) if settings.is_linear else start  # type: ignore[arg-type]
            excess = _excess(settings, x, _changes(step(x), x), [0] * len(x), reach)
        else:
            goes_on = lambda state: (state[0] < settings.max_steps) & (state[3] > 0)
            endless = [jnp.full((), np.inf, jnp.finfo(x.dtype).dtype) for x in start]
            _, x, _, excess = lax.while_loop(goes_on, iterate, (0, list(start), endless, jnp.full_like(scale, np.inf)))
        for leaf, first in zip(x, start):  # an infinity may stay as it began, but to reach one is to diverge
            excess = jnp.where((jnp.isfinite(leaf) | (leaf == first)).all(), excess, np.nan)
        has_converged = excess <= 0
        if settings.throw:  # a cotangent that is NaN already only passes on
            has_failed = ~has_converged & is_given if settings.is_linear else ~has_converged
            has_converged &= _unless_failed(has_failed, excess, settings=settings)
        x = [(leaf * unit).astype(leaf.dtype) for leaf in x] if settings.is_linear else x
        return [jnp.where(has_converged, leaf, np.nan) for leaf in x]


def _raise_if(settings: Settings, has_failed: Any, excess: Any) -> Any:
    if not np.any(has_failed):
        return np.ones(np.shape(has_failed), bool)
    what = "The derivative of mj.fixed_point" if settings.is_linear else "mj.fixed_point"
    name, worst = "linear_solver" if settings.is_linear else "solver", np.asarray(excess)[np.asarray(has_failed)].max()
    how = f"by its {name}" if settings.has_solver else f"in {settings.max_steps} steps"
    state = f"a step is still {worst:.3g} longer than it may be" if np.isfinite(worst) else "a step is not finite"
    raise ConvergenceError(
        f"{what} at {settings.line} did not converge {how}: {state}. Raise max_steps, rtol or atol, give it "
        f"another {name}, or pass throw=False to get NaN."
    )


def _checked(has_failed: Any, excess: Any, *, settings: Settings) -> Any:
    """True, unless it raises."""
    check, result = functools.partial(_raise_if, settings), jax.ShapeDtypeStruct((), bool)
    if not any(isinstance(x, _compat.Tracer) for x in (has_failed, excess)):
        return jnp.asarray(check(has_failed, excess))
    report = lambda: jax.pure_callback(check, result, has_failed, excess, vmap_method="broadcast_all")
    return lax.cond(batch_max(has_failed.astype("int32")) > 0, report, lambda: np.True_)


_unless_failed = kernel_op("unless_failed", _checked)
_unless_failed.def_impl(_checked)  # so that outside `jit` the error is not inside one of JAX's
