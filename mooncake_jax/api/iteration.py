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


def _size(*arrays: Any) -> Any:
    sizes = (jnp.abs(x).max(initial=0) for x in arrays)
    with any_promotion():
        return functools.reduce(jnp.maximum, sizes, np.float32(0))


def distance(new: Sequence[Any], old: Sequence[Any]) -> Any:
    return _size(*map(jnp.subtract, new, old))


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
    leaves = jax.tree.leaves(b)
    tolerance = max(float(jnp.finfo(x.dtype).eps) for x in leaves) ** 0.75
    operator = lambda x: jax.tree.map(lambda x, y, b: x - (y - b), x, f(x), b)
    vectors = min(sum(x.size for x in leaves), _KRYLOV_VECTORS)
    return gmres(operator, b, tol=tolerance, restart=vectors, maxiter=_RESTARTS, solve_method="incremental")[0]


def _excess(settings: Settings, new: Sequence[Any], old: Sequence[Any], travelled: Any) -> Any:
    """By how much a step is longer than it may be."""
    worst, whole = np.float32(-np.inf), _size(*new)
    for after, before in zip(new, old):
        eps, change = float(jnp.finfo(after.dtype).eps), _size(after - before)
        rtol = eps ** (1 / 3 if settings.has_solver else 0.75) if settings.rtol is None else settings.rtol
        if settings.is_linear:
            allowed = rtol + 8 * eps * whole
        else:  # no relative tolerance would accept an answer of zero, so that is judged by the way that it came
            nothing = travelled * (rtol if settings.has_solver else eps)
            allowed = settings.atol + rtol * _size(after) + jnp.where(whole <= nothing, nothing, eps * whole)
        worst = jnp.maximum(worst, jnp.where(jnp.isfinite(change), change - allowed, np.nan))
    return worst


def solution(start: Sequence[Any], travelled: Any, *consts: Any, problem: Problem) -> list[Any]:
    """If the user's solver has found it, ``start`` is only checked, and ``travelled`` is how far that solver came."""
    settings = problem.settings

    def step(x: Sequence[Any]) -> list[Any]:
        return [*map(jnp.add, problem.step(consts, x), start)] if settings.is_linear else problem.step(consts, x)

    def iterate(state: Any) -> Any:
        count, x, first, _ = state
        new = step(x)
        first = first if settings.is_linear else jnp.where(count == 0, distance(new, x), first)
        return count + 1, new, first, _excess(settings, new, x, first).astype(first.dtype)

    with any_promotion():
        scale = _size(*start)
        if settings.is_linear:
            # The tolerance is then relative, and nothing underflows. By way of an integer, the unit is no part of a
            # sparsity pattern.
            unit = jnp.exp2(jnp.log2(jnp.where(scale > 0, scale, 1)).astype("int32").astype(scale.dtype))
            start = [(x / unit).astype(x.dtype) for x in start]
        if settings.has_solver:
            x = by_solver(settings.linear_solver, problem, start, consts) if settings.is_linear else start  # type: ignore[arg-type]
            excess = _excess(settings, step(x), x, travelled)
        else:
            goes_on = lambda state: (state[0] < settings.max_steps) & (state[3] > 0)
            _, x, _, excess = lax.while_loop(goes_on, iterate, (0, list(start), scale, jnp.full_like(scale, np.inf)))
        has_converged = excess <= 0
        if settings.throw:  # a cotangent that is NaN already only passes on
            has_failed = ~has_converged & jnp.isfinite(scale) if settings.is_linear else ~has_converged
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
        f"{what} at {settings.line} did not converge {how}: {state}. Raise max_steps or rtol, give it another "
        f"{name}, or pass throw=False to get NaN."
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
