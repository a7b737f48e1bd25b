"""``mj.fixed_point``. Its derivatives are fixed points too, of a linear step, so the same rules serve every order."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from .. import _compat
from ..ad.registry import BUILT_IN, Rule, register
from ..ad.site import Site
from ..config import Config
from . import arguments
from .adapter import Adapter
from .iteration import Problem, Settings, by_gmres, by_solver, posed, size_of, solution
from .primitive import primitive
from .transforms import jvp, linearize, vjp

Function = Callable[..., Any]


@_compat.api_boundary
def fixed_point(
    step: Function,
    start: Any,
    *args: Any,
    solver: Function | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    max_steps: int = 10_000,
    linear_solver: Function | None = None,
    throw: bool = True,
) -> Any:
    """The pytree ``x`` for which ``step(x, *args) == x``, with the implicit derivative, whatever the ``start``.

    Args:
        solver: ``solver(f, start)`` gives a fixed point of ``f(x) = step(x, *args)``, which is then checked. It is
            never differentiated. By default ``f`` is iterated.
        rtol, atol: in each leaf, a step may move no element by more than ``atol + rtol * max(abs(leaf))``. With
            ``eps`` that of the dtype, ``rtol`` is ``eps ** 0.75``, or ``max(eps ** 0.5, 1e-6)`` for a ``solver``.
        max_steps: of the iteration, and of that for each derivative.
        linear_solver: as ``solver``, for the affine ``f`` whose fixed point is a derivative. By default that is
            iterated too, or given to GMRES if there is a ``solver``. Its tolerance is relative to the (co)tangent.
            It runs when a derivative is built, so may not close over traced values.
        throw: on failure to converge, raise ``ConvergenceError``. ``False`` gives NaN instead, and needs no callback.
    """
    for function in (step, solver or step, linear_solver or step):
        arguments.require_callable(function)
    for name, number in (("rtol", rtol or 0), ("atol", atol), ("max_steps", max_steps)):
        if not isinstance(number, numbers.Real) or not number >= 0:
            raise ValueError(f"{name} must be a Python number that is not negative, but got {number!r}.")
    line = _compat.user_line(_compat.current_source()) or "an unknown line"
    linear_solver = linear_solver or (by_gmres if solver else None)
    settings = Settings(solver is not None, linear_solver, rtol, atol, int(max_steps), throw, line)
    problem, start, consts = posed(lambda x: step(x, *args), start, settings)
    found = start = [*map(lax.stop_gradient, start)]
    if solver is not None:
        found = [*map(lax.stop_gradient, by_solver(solver, problem, start, [*map(lax.stop_gradient, consts)]))]
    return problem.tree.unflatten(_fixed_point(found, size_of(*start), *consts, problem=problem))


_fixed_point = primitive(solution)
_fixed_point.__name__ = "fixed_point"


def _linear_solution(linear_map: Function, b: Sequence[Any], like: Problem) -> list[Any]:
    """The ``x`` that is ``linear_map(x) + b``."""
    step = lambda x: like.tree.unflatten(linear_map(like.tree.flatten_up_to(x)))
    problem, b, consts = posed(step, like.tree.unflatten(b), like.settings.for_derivative())
    return _fixed_point(b, 1.0, *consts, problem=problem)


def _step_of_moving(problem: Problem, x: Sequence[Any], consts: Sequence[Any], active: Sequence[bool]) -> Function:
    def step(*moving: Any) -> list[Any]:
        given = iter(moving)
        return problem.step([next(given) if flag else const for const, flag in zip(consts, active)], x)

    return step


def _forward(active: Sequence[bool], config: Config, primals: Any, tangents: Any, *, problem: Problem) -> Any:
    x, consts = _fixed_point(*primals, problem=problem), primals[2:]
    moving = [[each for each, flag in zip(both[2:], active) if flag] for both in (primals, tangents)]
    b = tangents[0]  # for a linear problem, that of the right-hand side; otherwise zero
    if any(active):
        b = jax.tree.map(lax.add, b, jvp(_step_of_moving(problem, x, consts, active), *moving, config=config)[1])
    pushforward = linearize(functools.partial(problem.step, consts), x, config=config)[1]
    return x, _linear_solution(pushforward, b, problem)


def _reverse(active: Sequence[bool], config: Config, *primals: Any, problem: Problem) -> Any:
    x, consts = _fixed_point(*primals, problem=problem), primals[2:]

    def pullback(cotangent: Sequence[Any]) -> Any:
        by_x = vjp(functools.partial(problem.step, consts), x, config=config)[1]
        total = _linear_solution(lambda c: by_x(c)[0], cotangent, problem)
        moving = [const for const, flag in zip(consts, active) if flag]
        pulled = iter(
            vjp(_step_of_moving(problem, x, consts, active), *moving, config=config)[1](total) if moving else ()
        )
        return total if problem.settings.is_linear else None, None, *(next(pulled) if flag else None for flag in active)

    return x, pullback


def _builder(adapt: Function, rule: Function, site: Site) -> Function:
    adapter = Adapter(site, _RULE)
    config = dataclasses.replace(site.config, debug=False)
    return adapt(adapter, functools.partial(rule, adapter.active_args[2:], config), lambda: None)


_RULE = Rule(
    "implicit",
    functools.partial(_builder, Adapter.reverse, _reverse),
    functools.partial(_builder, Adapter.forward, _forward),
    masks=True,
)
register(_fixed_point, _RULE, BUILT_IN)
