"""A trace that can work out the value of a tracer on request, so that Python may branch on it.

Outside ``jit``, ``jax.grad`` lets a function write ``if x > 0`` or ``x[x > 0]``. Here the ops are recorded,
and those behind a value are evaluated only when Python asks for it.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _compat
from .custom_calls import CustomCallTrace
from .traits import ROUNDINGS, UNREPEATABLE
from .types import is_differentiable


class LazyTracer(_compat.JaxprTracer):
    __slots__ = ()

    def to_concrete_value(self) -> Any:
        value = self._trace.value_of(self)
        return None if value is None else _compat.to_concrete_value(value)

    def full_lower(self) -> Any:
        """Asked by an op that runs at once. So a value without a derivative may be kept, and used afterwards."""
        value = self._plain_value() if self._trace.finished else None
        return super().full_lower() if value is None or isinstance(value, _compat.Tracer) else value

    def _plain_value(self) -> Any:
        """The value, if it can leave JAX without losing a derivative, as it could under ``jax.grad``."""
        return None if self._trace.is_perturbed(self) else self._trace.value_of(self)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        value = self._plain_value()
        return super().__array__(*args, **kwargs) if value is None else np.asarray(value, *args, **kwargs)

    def __float__(self) -> float:
        value = self._plain_value()
        return super().__float__() if value is None else float(value)

    def __complex__(self) -> complex:
        value = self._plain_value()
        return super().__complex__() if value is None else complex(value)

    def __format__(self, spec: str) -> str:
        value = self._plain_value()
        return super().__format__(spec) if value is None else format(value, spec)

    def __str__(self) -> str:
        value = self._plain_value()
        return super().__str__() if value is None else str(value)

    def devices(self) -> Any:
        value = self._plain_value()
        return super().devices() if value is None else jnp.asarray(value).devices()

    def tobytes(self, order: Any = "C") -> bytes:
        value = self._plain_value()
        return super().tobytes(order) if value is None else np.asarray(value).tobytes(order)

    def tolist(self) -> Any:
        value = self._plain_value()
        return super().tolist() if value is None else value.tolist()


class LazyTrace(CustomCallTrace):
    __slots__ = (
        "arguments",
        "copies",
        "eager",
        "finished",
        "known",
        "outer_scopes",
        "pending_args",
        "perturbed",
        "snapshots",
    )

    def know(self, args: Sequence[Any]) -> None:
        """Give the values of the arguments that are about to be made."""
        self.pending_args = list(reversed(args))
        self.arguments: dict[Any, Any] = {}
        self.known: dict[Any, Any] = {}  # what has been worked out from them
        self.copies: dict[int, tuple[Any, Any]] = {}  # by id, each result that was left outside, and its copy here
        self.snapshots: dict[Any, np.ndarray] = {}
        self.perturbed: dict[Any, bool] = {}
        self.finished = False
        self.eager = is_eager(self.parent_trace)
        self.outer_scopes = _compat.current_scopes()

    def finish(self) -> None:
        self.finished = True
        self.known.clear()
        self.copies.clear()
        self.snapshots.clear()

    def new_arg(self, aval: Any, source_info: Any) -> Any:
        tracer = self._adopt(super().new_arg(aval, source_info))
        self.arguments[tracer.val] = self.pending_args.pop()
        # JAX's caches can reach this trace long afterwards, so it holds a value only for as long as its tracer lives.
        weakref.finalize(tracer, self.arguments.pop, tracer.val).atexit = False
        return tracer

    def var_to_tracer(self, var: Any, source_info: Any, parent: Any = None) -> Any:
        return self._adopt(super().var_to_tracer(var, source_info, parent))

    def new_const(self, c: Any, source_info: Any, aval: Any = None) -> Any:
        return super().new_const(
            self._snapshot(c) if self.eager and isinstance(c, np.ndarray) else c, source_info, aval
        )

    def _snapshot(self, array: np.ndarray) -> np.ndarray:
        """``array`` as it is now, since Python may write to it before the op runs. Unchanged, it is copied once."""
        place = (array.ctypes.data, array.strides, jax.typeof(array))
        if place not in self.snapshots or self.snapshots[place].tobytes() != array.tobytes():
            self.snapshots[place] = array.copy()
        return self.snapshots[place]

    def stage_value(self, value: Any) -> Any:
        if self._owns(value):
            return value
        return self.parent_trace.stage_value(value) if self.eager else super().stage_value(value)

    def process_primitive(self, primitive: Any, args: Sequence[Any], params: Any, /) -> Any:
        if self.eager and primitive.name == "bcoo_sum_duplicates" and params["nse"] is None:
            with _compat.set_current_trace(self):  # its size follows from its indices, so it cannot be recorded whole
                return list(primitive.impl(*args, **params))
        if self._belongs_outside(primitive, args, params):
            with _compat.set_current_trace(self.parent_trace), _compat.inside_scopes(self.outer_scopes):
                results = primitive.bind(*args, **params)
            if not self.eager:
                self._record_copy(primitive, args, params, results if primitive.multiple_results else [results])
            return results
        if self.eager and any(params.get("donated_invars", ())):  # the op may be run more than once
            params = {**params, "donated_invars": (False,) * len(params["donated_invars"])}
        results = super().process_primitive(primitive, args, params)
        return [*map(self._adopt, results)] if primitive.multiple_results else self._adopt(results)

    def _record_copy(self, primitive: Any, args: Sequence[Any], params: Any, results: Sequence[Any]) -> None:
        """Let the program compute for itself what was left outside, so that the pipeline sees the whole function.

        The original serves only a value that the user's Python keeps, and is otherwise dead code.
        """
        avals = [jax.typeof(x) for x in (*args, *results)]
        if primitive.name in UNREPEATABLE or not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
            return
        if not primitive.abstract_eval(*avals[: len(args)], **params)[1]:
            operands = [self.to_jaxpr_tracer(arg, _compat.current_source()) for arg in args]
            copies = super().process_primitive(primitive, operands, params)
            pairs = zip(results, copies if primitive.multiple_results else [copies])
            self.copies.update((id(pair[0]), pair) for pair in pairs if isinstance(pair[0], _compat.Tracer))

    def to_jaxpr_tracer(self, x: Any, source_info: Any) -> Any:
        return super().to_jaxpr_tracer(self.copies[id(x)][1] if id(x) in self.copies else x, source_info)

    def process_custom_jvp_call(self, *args: Any, **params: Any) -> Any:
        return self._at_once_if_constant(super().process_custom_jvp_call(*args, **params))

    def process_custom_vjp_call(self, *args: Any, **params: Any) -> Any:
        return self._at_once_if_constant(super().process_custom_vjp_call(*args, **params))

    def _at_once_if_constant(self, results: Sequence[Any]) -> Sequence[Any]:
        """As ``_belongs_outside``, for a call that had to be recorded to find what it closes over."""
        eqn = results[0].parent if self.eager and results and self._owns(results[0]) else None
        if eqn is None or eqn.effects:
            return results
        if any(isinstance(self.get_const(operand), (_compat.Tracer, type(None))) for operand in eqn.in_tracers):
            return results
        return [self.value_of(result) for result in results]

    def _belongs_outside(self, primitive: Any, args: Sequence[Any], params: Any) -> bool:
        """Whether an op is no part of the derivative, so that its result can outlive this trace.

        Under ``jit`` ops on constants alone stay, because patterns look for masks and scales among them.
        """
        if any(map(self._owns, args)) or not (self.eager or any(isinstance(arg, _compat.Tracer) for arg in args)):
            return False
        try:
            _, effects = primitive.abstract_eval(*map(jax.typeof, args), **params)
        except NotImplementedError:
            return self.eager  # it can be run, but not recorded
        return not _compat.has_effects(effects)

    def _owns(self, value: Any) -> bool:
        return isinstance(value, _compat.JaxprTracer) and value._trace is self

    def _adopt(self, tracer: Any) -> Any:
        if self.eager and self._owns(tracer):
            tracer.__class__ = LazyTracer
        return tracer

    def value_of(self, tracer: Any) -> Any:
        """What ``tracer`` stands for in the enclosing trace, or ``None`` if finding out would repeat an effect."""
        stack, known = [tracer], {} if self.finished else self.known

        def lookup(tracer: Any) -> Any:
            const = self.get_const(tracer)
            return known.get(tracer.val, self.arguments.get(tracer.val)) if const is None else const

        with _compat.set_current_trace(self.parent_trace):
            while stack:
                top, eqn = stack[-1], stack[-1].parent
                if lookup(top) is not None:
                    stack.pop()
                elif eqn is None:
                    return None
                elif _compat.has_effects(eqn.effects):
                    if not self._run_effects_up_to(eqn):
                        return None
                elif missing := [operand for operand in eqn.in_tracers if lookup(operand) is None]:
                    stack.extend(missing)
                else:
                    known.update(zip(eqn.outvars, _evaluate(eqn, map(lookup, eqn.in_tracers))))
        return lookup(tracer)

    def _run_effects_up_to(self, last: Any) -> bool:
        """Let the recorded effects happen now, in order, and turn their results into constants.

        That is possible only while they are no part of the derivative.
        """
        if self.finished or not self.eager:
            return False
        for eqn in [eqn for eqn in self.frame.tracing_eqns if _compat.has_effects(eqn.effects)]:
            if _compat.makes_ref(eqn.primitive) or any(map(self.is_perturbed, eqn.in_tracers)):
                return False
            if (operands := self.values_of(eqn.in_tracers)) is None:
                return False
            self.frame.constvar_to_val.update(zip(eqn.outvars, _evaluate(eqn, operands)))
            self.frame.tracing_eqns = [other for other in self.frame.tracing_eqns if other is not eqn]
            if eqn is last:
                return True
        return False

    def values_of(self, args: Sequence[Any]) -> list[Any] | None:
        if not self.eager:
            return None
        values = [self.value_of(arg) if self._owns(arg) else arg for arg in args]
        return None if any(value is None for value in values) else values

    def trace_outside(self, function: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> tuple[Any, Any]:
        with _compat.set_current_trace(self.parent_trace):
            trace = _compat.start_trace(LazyTrace, function.__name__)
        trace.know([None] * len(avals))
        return _compat.run_trace(trace, function, avals)

    def is_source(self, tracer: Any) -> bool:
        """Whether a tracer that no op made has a derivative."""
        return self.get_const(tracer) is None

    def is_perturbed(self, value: Any) -> bool:
        """Whether floating-point ops link ``value`` to an argument with no ``stop_gradient`` or the like between."""
        stack, seen = [value] if self._owns(value) else [], set()
        while stack:
            top = stack.pop()
            if not is_differentiable(top.aval):
                continue
            if self.is_source(top) if top.parent is None else self.perturbed.get(top.val):
                if value.parent is not None:
                    self.perturbed[value.val] = True
                return True
            if top.parent is None or top.val in seen or top.val in self.perturbed:
                continue
            seen.add(top.val)
            stack.extend(top.parent.in_tracers[index] for index in _sloped_operands(top.parent, top.val))
        self.perturbed.update(dict.fromkeys(seen, False))
        return False


def _evaluate(eqn: Any, operands: Iterable[Any]) -> Sequence[Any]:
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _sloped_operands(eqn: Any, result: Any, depth: int = 0) -> Iterable[int]:
    """The operands from which one result of an equation may get a derivative."""
    name = eqn.primitive.name
    if name == "stop_gradient" or (name in ROUNDINGS and not jnp.issubdtype(result.aval.dtype, jnp.complexfloating)):
        return ()
    if name != "jit" or eqn.effects or depth > 1:  # shared calls, nested deeply, would take exponential time
        return range(len(eqn.invars))
    jaxpr = _compat.open_jaxpr(eqn.params["jaxpr"])
    is_sloped = lambda atom: not isinstance(atom, _compat.Literal) and is_differentiable(atom.aval)
    reached = set(filter(is_sloped, [jaxpr.outvars[eqn.outvars.index(result)]]))
    for inner in reversed(jaxpr.eqns):
        for var in reached.intersection(inner.outvars):
            operands = (inner.invars[index] for index in _sloped_operands(inner, var, depth + 1))
            reached.update(filter(is_sloped, operands))
    return [index for index, var in enumerate(jaxpr.invars) if var in reached]


def revive(value: Any) -> Any:
    """A value that a custom rule closed over, as it stands outside the finished traces that it came from."""
    while isinstance(value, _compat.JaxprTracer) and isinstance(value._trace, LazyTrace) and value._trace.finished:
        value = value._trace.value_of(value)
    return value


def is_eager(trace: Any) -> bool:
    """Whether values under this trace can be computed now: no ``jit``, loop or the like is staging them."""
    while trace is not None:
        if isinstance(trace, _compat.JaxprTrace):
            return isinstance(trace, LazyTrace) and trace.eager
        if isinstance(trace, _compat.EvalTrace):
            return True
        trace = getattr(trace, "parent_trace", None)
    return False
