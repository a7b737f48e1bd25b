"""``mj.differentiable`` and ``mj.jit``: a whole function as one op, which this engine derives or optimises."""

import collections
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from .. import _compat
from ..config import Config, resolve
from ..ir.lazy import LazyTrace
from ..ir.refs import run_on_values, without_refs
from . import arguments, under_jax  # noqa: F401  (gives the call its derivatives under JAX)
from .call import Call, call_p

P = ParamSpec("P")
R = TypeVar("R")


def differentiable(f: Callable[P, R], config: Config | None = None) -> Callable[P, R]:
    """``f``, with its derivative supplied by this engine even under ``jax.grad`` or ``jax.jvp``.

    So a library that calls JAX's transforms itself, as optax, NumPyro and BlackJAX do, runs these rules unchanged.
    ``f`` may take and return anything, and close over traced values. With no ``config`` it takes that of an
    enclosing transform of this package, if there is one.
    """
    return _one_op(f, config, None)


def jit(f: Callable[..., Any] | None = None, config: Config | None = None, **options: Any) -> Any:
    """``jax.jit(f, **options)``, with this package's optimiser and kernels applied to all of ``f``.

    ``f`` need hold no derivative: it may be a simulation, an evaluation pass or a whole training step. A derivative of
    the result is this engine's, as for ``differentiable``. Without ``f``, this returns a decorator.
    """
    if f is None:
        return functools.partial(jit, config=config, **options)
    return jax.jit(_one_op(f, config, options), **options)


def _one_op(f: Callable[P, R], config: Config | None, jit_options: Mapping[str, Any] | None) -> Callable[P, R]:
    arguments.require_callable(f)
    resolve(config)
    call = Call(arguments.name_of(f), config=config, is_optimised=jit_options is not None)

    @_compat.api_boundary
    def function(*args: P.args, **kwargs: P.kwargs) -> R:
        if _compat.is_top_level():
            return f(*args, **kwargs)
        donated = _donated(f, jit_options or {}, args, kwargs)
        if (nnx := sys.modules.get("flax.nnx")) is not None:
            return _with_nnx_state(nnx, call, f, args, kwargs, donated)
        return _as_one_call(call, lambda: f(*args, **kwargs), donated)

    return functools.update_wrapper(function, f, updated=())


def _donated(f: Callable[..., Any], options: Mapping[str, Any], args: Sequence[Any], kwargs: Any) -> list[Any]:
    """The leaves that ``jax.jit`` donates. They only guide the kernels: XLA copies an array that is still needed."""
    numbers, names = (jax.tree.leaves(options.get(option)) for option in ("donate_argnums", "donate_argnames"))
    if not numbers and not names:
        return []
    parameters = list(inspect.signature(f).parameters) if names or kwargs else []
    chosen = {*numbers, *names, *(x for pair in enumerate(parameters) for x in pair if {*pair} & {*numbers, *names})}
    return jax.tree.leaves([arg for key, arg in (*enumerate(args), *sorted(kwargs.items())) if key in chosen])


def _donors(donated: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """JAX gives each result the memory of the first donated array of its type that is left."""
    kind = lambda x: (x.shape, x.dtype) if isinstance(x, jax.Array) else None
    left: dict[Any, collections.deque[Any]] = collections.defaultdict(collections.deque)
    for x in donated:
        left[kind(x)].append(x)
    return [left[kind(x)].popleft() if left[kind(x)] else None for x in results]


class _CapturingTrace(LazyTrace):
    """Records every op on a traced value, as any of them may be what an enclosing transform differentiates."""

    __slots__ = ()

    def _belongs_outside(self, primitive: Any, args: Sequence[Any], params: Any) -> bool:
        is_concrete = not any(isinstance(arg, _compat.Tracer) for arg in args)
        return is_concrete and super()._belongs_outside(primitive, args, params)

    def is_source(self, tracer: Any) -> bool:
        return isinstance(self.get_const(tracer), _compat.Tracer)

    def is_perturbed(self, value: Any) -> bool:
        return super().is_perturbed(value) if self._owns(value) else isinstance(value, _compat.Tracer)

    def stage_value(self, value: Any) -> Any:
        return value if isinstance(value, _compat.Tracer) else super().stage_value(value)


def _as_one_call(call: Call, thunk: Callable[[], Any], donated: Sequence[Any] = ()) -> Any:
    """The result of ``thunk``, computed by one op whose operands are the traced values that it reaches."""
    trace = _compat.start_trace(_CapturingTrace, call.name)
    trace.know([])
    flattened: list[Any] = []

    def computed() -> list[Any]:
        flattened.extend(jax.tree.flatten(thunk()))
        return list(filter(trace._owns, flattened[0]))

    jaxpr, consts = _compat.run_trace(trace, computed, [])
    trace.finish()
    leaves, tree = flattened
    donors = [donor for leaf, donor in zip(leaves, _donors(donated, leaves)) if trace._owns(leaf)] if donated else []
    results = iter(_bind(call, jaxpr, consts, donors))
    return tree.unflatten([next(results) if trace._owns(leaf) else leaf for leaf in leaves])


def _bind(call: Call, jaxpr: _compat.Jaxpr, consts: Sequence[Any], donors: Sequence[Any]) -> Sequence[Any]:
    """Bind the call. A reference from outside is read before it, and written after it."""
    is_ref = [_compat.is_ref(jax.typeof(const)) for const in consts]
    if not any(is_ref):
        jaxpr, operands = _compat.close_over_constants(*without_refs(jaxpr, consts))
        numbers = {id(x): number for number, x in enumerate(operands)}
        donated = tuple((result, numbers[id(x)]) for result, x in enumerate(donors) if id(x) in numbers)
        return call_p.bind(*operands, jaxpr=jaxpr, call=dataclasses.replace(call, donated=donated))
    values = [const[...] if flag else const for const, flag in zip(consts, is_ref)]
    results, changes = _as_one_call(call, lambda: run_on_values(jaxpr, consts, values))
    for ref, value in zip(consts, changes):
        if value is not None:
            ref[...] = value
    return results


def _with_nnx_state(nnx: Any, call: Call, f: Callable[..., Any], args: Any, kwargs: Any, donated: Any) -> Any:
    """Flax's objects may not change inside another trace, so ``f`` gets copies, whose changes are passed on."""
    is_object = lambda node: isinstance(node, (nnx.Module, nnx.Rngs, nnx.Variable, nnx.Pytree))
    leaves, tree = jax.tree.flatten((f, args, kwargs), is_leaf=is_object)
    objects = list(filter(is_object, leaves))
    if not objects:
        return _as_one_call(call, lambda: f(*args, **kwargs), donated)
    graph, state = nnx.split(objects)
    before = {path: jax.tree.leaves(value) for path, value in nnx.to_flat_state(state)}

    def is_unchanged(path: Any, value: Any) -> bool:
        return path in before and [*map(id, jax.tree.leaves(value))] == [*map(id, before[path])]

    def on_copies() -> tuple[Any, Any]:
        copies = nnx.merge(graph, state, copy=True)
        remaining = iter(copies)
        function, given, named = tree.unflatten([next(remaining) if is_object(leaf) else leaf for leaf in leaves])
        result = function(*given, **named)
        return result, nnx.from_flat_state(
            [pair for pair in nnx.to_flat_state(nnx.state(copies)) if not is_unchanged(*pair)]
        )

    result, changes = _as_one_call(call, on_copies, donated)
    nnx.update(objects, changes)
    return result
