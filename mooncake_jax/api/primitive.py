"""``mj.primitive``: a function that differentiation sees as one operation, so that it can be given rules."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import jax
import numpy as np

from .. import _compat
from ..ad.registry import OWNER_PARAM, RuleOwner
from ..ir.caches import RecentCache
from ..ir.custom_calls import CustomCallTrace
from . import arguments, under_jax  # noqa: F401  (gives the call its derivatives under JAX)
from .call import Call, call_p

P = ParamSpec("P")
R = TypeVar("R")


class Primitive(RuleOwner, Generic[P, R]):
    """What ``mj.primitive`` returns. Call it as the function that it wraps."""

    __name__: str

    def __init__(self, function: Callable[P, R], elementwise: bool, batch_args: Sequence[int]) -> None:
        super().__init__()
        if not callable(function):
            raise TypeError(f"mj.primitive wraps a function, but got {function!r}.")
        functools.update_wrapper(self, function, updated=())
        self.__name__ = arguments.name_of(function)
        self.function = function
        self.elementwise = elementwise
        self.batch_args = tuple(batch_args)
        self._traces: RecentCache | None = None
        try:
            self._signature: inspect.Signature | None = inspect.signature(function)
        except ValueError:  # a function written in C
            self._signature = None

    def __repr__(self) -> str:
        return f"<mj.primitive {self.__name__}>"

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a method, of a class that is a pytree."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        """Pickled by name and never copied, as a function is."""
        return getattr(self, "__qualname__", self.__name__)

    @_compat.api_boundary
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        positional, statics = self._split(args, kwargs)
        leaves, tree = jax.tree.flatten(positional)
        role = f"Each positional argument of {self.__name__} (a static one must be keyword-only)"
        avals = tuple(arguments.type_of(leaf, role) for leaf in leaves)
        if self._traces is None and _compat.is_top_level():
            return self.function(*positional, **statics)

        self.used = True
        if any(getattr(aval, "mat", None) is not None and aval.mat.varying for aval in avals):
            # Inside shard_map, this leaves summing the cotangent of a replicated argument to the engine.
            leaves = _compat.match_varying_axes(*leaves)
            avals = tuple(map(jax.typeof, leaves))
        jaxpr, call, closed_over = self._traced(tree, avals, statics)
        results = call_p.bind(*closed_over, *leaves, jaxpr=jaxpr, call=call, **{OWNER_PARAM: self})
        return call.out_tree.unflatten(results)

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the static arguments, however they were passed, with defaults filled in."""
        if self._signature is None:
            return args, kwargs
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}(): {error}") from None
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def _traced(self, tree: Any, avals: tuple[Any, ...], statics: Mapping[str, Any]) -> tuple[Any, Any, Sequence[Any]]:
        statics_key = tuple((name, self._static_key(name, value)) for name, value in statics.items())
        # What a function among the static arguments does can change from one call to the next.
        is_stable = not any(inspect.isfunction(value) or inspect.ismethod(value) for value in statics.values())
        traces = self._traces if is_stable else None
        key = (tree, avals, statics_key, _compat.trace_context())
        if traces is not None and (found := traces.get(key)) is not None:
            return found

        out_trees = []

        def body(*leaves: Any) -> list[Any]:
            results, out_tree = jax.tree.flatten(self.function(*tree.unflatten(leaves), **statics))
            out_trees.append(out_tree)
            for result in results:
                arguments.type_of(result, f"Each result of {self.__name__}")
            return results

        jaxpr, consts = _compat.run_trace(_compat.start_trace(CustomCallTrace, self.__name__), body, avals)
        if any(_compat.is_ref(variable.aval) for variable in _compat.binders(jaxpr)):
            raise TypeError(f"The primitive {self.__name__} takes or closes over a Ref. Pass its value, ref[...].")
        jaxpr, closed_over = _compat.close_over_constants(jaxpr, consts)
        transient = traces is None or bool(closed_over)
        call = Call(
            self.__name__,
            tree,
            out_trees[0],
            tuple(jaxpr.in_avals),
            tuple(jaxpr.out_avals),
            statics,
            statics_key,
            tuple(map(weakref.ref, closed_over)),
            transient=transient,
        )
        if traces is not None and not transient:
            traces.put(key, (jaxpr, call, ()))
        return jaxpr, call, closed_over

    def _static_key(self, name: str, value: Any) -> Hashable:
        if any(isinstance(leaf, _compat.Tracer) for leaf in jax.tree.leaves(value)):
            raise TypeError(
                f"The keyword-only argument {name} of {self.__name__} is static, but got a traced value. "
                "Make it a positional argument, or mark it static in the enclosing jit."
            )
        return frozen(value)

    def call_on_batch(self, call: Call, axis: Any, args: Sequence[Any], dims: Sequence[Any]) -> list[Any] | None:
        """The results under ``vmap``, mapped along axis 0, if one larger call of the function gives them."""
        if call.closed_over or call.batchings or axis.spmd_name or axis.explicit_mesh_axis or call.in_tree is None:
            return None
        mapped = [dim is not None for dim in dims]
        owners = [position for position, arg in enumerate(call.in_tree.children()) for _ in range(arg.num_leaves)]
        joined = [owner in self.batch_args for owner in owners]

        def apply(leaves: Sequence[Any]) -> list[Any]:
            return jax.tree.leaves(self(*call.in_tree.unflatten(leaves), **call.statics))  # type: ignore[union-attr]

        ranks = {aval.ndim for aval in call.out_avals} | {a.ndim for a, flag in zip(call.in_avals, mapped) if flag}
        if self.elementwise and any(mapped) and len(ranks) == 1:
            return apply([x if dim is None else _compat.move_batch_axis(x, axis, dim, 0) for x, dim in zip(args, dims)])

        shapes = [aval.shape for aval, flag in zip(call.in_avals, joined) if flag] + [a.shape for a in call.out_avals]
        sizes = {shape[:1] for shape in shapes}
        if not any(mapped) or any(m and not j for m, j in zip(mapped, joined)) or len(sizes) != 1 or () in sizes:
            return None
        ((size,),) = sizes

        def join(x: Any, dim: int | None) -> Any:
            x = _compat.move_batch_axis(x, axis, dim, 0)
            return x.reshape(axis.size * size, *x.shape[2:])

        results = apply([join(x, dim) if flag else x for x, dim, flag in zip(args, dims, joined)])
        return [result.reshape(axis.size, size, *result.shape[1:]) for result in results]


@overload
def primitive(
    function: Callable[P, R], /, *, elementwise: bool = False, batch_args: Sequence[int] = ()
) -> Primitive[P, R]: ...
@overload
def primitive(
    *, elementwise: bool = False, batch_args: Sequence[int] = ()
) -> Callable[[Callable[P, R]], Primitive[P, R]]: ...
def primitive(function: Any = None, /, *, elementwise: bool = False, batch_args: Sequence[int] = ()) -> Any:
    """Make a function one operation, for which rules can be registered. With none, its body is differentiated.

    Its positional arguments are arrays or pytrees of them, and its keyword-only arguments are static. It stays an
    ordinary JAX function, and ``jax.grad`` and ``jax.jvp`` honour its rules.

    Args:
        elementwise: promise that each element of the result depends only on the same element of the arguments,
            broadcast together. A non-finite slope at an element that the caller discards is then dropped.
        batch_args: promise that axis 0 of these arguments, and of every result, runs over independent examples.
            ``vmap`` then makes one call on a larger batch, rather than mapping the rules.
    """
    if function is None:
        return functools.partial(primitive, elementwise=elementwise, batch_args=batch_args)
    return Primitive(function, elementwise, batch_args)


def built_in_primitive(**options: Any) -> Callable[[Callable[P, R]], Primitive[P, R]]:
    """``primitive`` for this package's own functions, which read no globals: each is traced and compiled once."""

    def decorate(function: Callable[P, R]) -> Primitive[P, R]:
        made = primitive(function, **options)
        made._traces = RecentCache(256)
        return made

    return decorate


def frozen(value: Any) -> Any:
    """A key that is equal for equal static values, even lists and arrays, and that tells 1 from 1.0 and True."""
    if isinstance(value, (tuple, list)):
        return type(value), tuple(map(frozen, value))
    if isinstance(value, Mapping):
        return type(value), tuple((key, frozen(item)) for key, item in value.items())
    if isinstance(value, (np.ndarray, jax.Array)) and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return np.ndarray, value.shape, value.dtype, np.asarray(value).tobytes()
    try:
        hash(value)
    except TypeError:
        return object()  # it may have been changed in place, so it equals nothing
    return type(value), value
