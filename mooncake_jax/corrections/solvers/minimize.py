"""``jax.scipy.optimize.minimize``. Its steps stop when the value has settled, whether or not their derivative has.

So its result gets the derivative of the point where the gradient is zero. If it did not find a minimum, forward mode
gives the derivative of its steps, as JAX does, and reverse mode gives NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg

from ...ad.registry import built_in
from ...ad.site import Site
from ...errors import MissingRuleError
from ...ir.graph import Graph
from ...ir.loops import Loop
from ...ir.program import Op, Program, Var, free_variables, prune, splice
from ...ir.read import program_of
from ...ir.rewriter import Rewrite, pattern
from ...ir.types import is_differentiable
from ...rules.control.loops.activity import loop_dependencies
from ...rules.slopes import zero_with_no_slope
from .searches import loop_origin, without_derivative

_SEARCHES = ("scipy/optimize/bfgs.py:body_fun", "scipy/optimize/_lbfgs.py:body_fun")
_MOST_DENSE = 1000  # unknowns


def _parts(op: Op) -> tuple[Program, Sequence[Any], Sequence[Any]]:
    """The body of a ``while``, as it was written even under ``vmap``; and its constants and its carry."""
    body, count = program_of(op.params["body_jaxpr"]), op.params["body_nconsts"]
    return body, body.inputs[:count], body.inputs[count:]


def _objective(loop: Op) -> tuple[Program, int] | None:
    """From the body's constants and a point to the value and the gradient there; and where the carry has the point.

    The line search evaluates them at ``x + t * p``, and carries the value and then the gradient times ``p``.
    """
    body, consts, carried = _parts(loop)
    search = next((op for op in body.ops if op.name == "while" and "line_search" in (loop_origin(op) or "")), None)
    if search is None:
        return None
    inner, inner_consts, _ = _parts(search)
    outer, graph = dict(zip(inner_consts, search.inputs[search.params["cond_nconsts"] :])), Graph(inner)
    point = next((op for op in inner.ops if op.name == "add" and outer.get(op.inputs[0]) in carried), None)
    stride = point and graph.producer(point.inputs[1], "mul")
    slope = stride and next((op for op in graph.users(stride.inputs[1]) if op.name == "dot_general"), None)
    if point is None or not slope or slope.outputs[0] not in inner.outputs:
        return None
    results = [inner.outputs[inner.outputs.index(slope.outputs[0]) - 1], slope.inputs[0]]
    ops = prune([op for op in inner.ops if op is not point], results, keep_effects=False)
    read = [var for var in free_variables(ops, results) if var is not point.outputs[0]]
    if not outer.keys() >= set(read):
        return None
    joined, x = list(body.ops), Var(point.outputs[0].aval)
    results = splice(joined, Program([*read, *point.outputs], ops, results), [*map(outer.__getitem__, read), x])
    ops, inputs = prune(joined, results, keep_effects=False), [*consts, x]
    is_closed = set(inputs).issuperset(free_variables(ops, results)) and x.aval.dtype.kind == "f"
    return (Program(inputs, ops, results), carried.index(outer[point.inputs[0]])) if is_closed else None


def _newton_step(product: Callable[[Any], Any], b: Any) -> Any:
    """Any leading axes are those of ``vmap``."""
    if b.shape[-1] <= _MOST_DENSE:
        identity = jnp.eye(b.shape[-1], dtype=b.dtype)
        hessians = jax.vmap(lambda v: product(jnp.broadcast_to(v, b.shape)), out_axes=-1)(identity)
        # Along a valley of minima, the nearest is taken.
        is_singular = (jnp.linalg.slogdet(lax.stop_gradient(hessians))[0] == 0)[..., None, None]
        inverses = jnp.linalg.inv(jnp.where(is_singular, identity, hessians))
        return jnp.matvec(jnp.where(is_singular, jnp.linalg.pinv(hessians), inverses), b)
    solve = lambda product, b: cg(product, b, tol=float(jnp.finfo(b.dtype).eps) ** 0.75)[0]
    return lax.custom_linear_solve(product, b, solve, symmetric=True)


def _implicit(objective: Callable[[Any], Any], at: int, found: Sequence[Any], is_minimum: Any) -> list[Any]:
    """The carry, in which the point is followed by the value and the gradient. Its other floats have no derivative."""
    x = lax.custom_root(lambda x: objective(x)[1], found[at], lambda _, x: x, _newton_step)
    moved = [old + (new - lax.stop_gradient(new)) for old, new in zip(found[at + 1 :], objective(x))]
    like = lambda old, each: jnp.expand_dims(each, range(each.ndim, old.ndim)).astype(old.dtype)
    undefined = lambda old, where: like(old, zero_with_no_slope(x.sum(-1) + moved[0], where))
    known = dict(enumerate([x, *moved], at))
    return [
        known.get(number, old) + undefined(old, ~is_minimum | (number not in known))
        if is_differentiable(jax.typeof(old))
        else old
        for number, old in enumerate(found)
    ]


@pattern("while")
def implicit_minimum(op: Op, graph: Graph) -> Rewrite | None:
    parts = _objective(op) if loop_origin(op) in _SEARCHES and not op.has_effects else None
    if parts is None:
        return None
    (objective, at), loop = parts, Loop.of(op)

    def search(*args: Any) -> list[Any]:
        (consts, start, _), found = loop.split(args), without_derivative(op, args)
        # A line search often fails when only rounding is left.
        (has_converged, has_failed, *_), sizes = found, [jnp.abs(each[at + 2]).max(-1) for each in (start, found)]
        is_minimum = has_converged | has_failed & (sizes[1] <= 1e-2 * sizes[0] + 1e-3)
        implicit = functools.partial(
            _implicit, functools.partial(objective.run, *consts[op.params["cond_nconsts"] :]), at, found, is_minimum
        )
        if graph.context.mode == "reverse":
            return implicit()
        step = lambda carry, _: (loop.body.run(*consts, *carry), ())
        return lax.cond(is_minimum.all(), implicit, lambda: loop.rebuilt(op, step, consts, start, ())[0])

    return Rewrite(op.inputs, search)


@built_in("reverse", "while", masks=True, dependencies=loop_dependencies)
def minimisation(site: Site) -> None:
    if loop_origin(site.op) in _SEARCHES:
        raise MissingRuleError(
            f"This use of jax.scipy.optimize.minimize{site.where} has no reverse mode, because its objective could not "
            "be told apart from its steps. Call it as the solver of jax.lax.custom_root, with the "
            "gradient as the function."
        )
