"""One call of a user's function, traced: where pytrees end and the engine's flat programs begin."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef, keystr

from .. import _compat
from ..config import Config
from ..debug.watch import Watch
from ..engine.context import Context
from ..engine.cotangents import dense_form, is_differentiable, zero_cotangent, zero_tangent
from ..engine.derivatives import Adjoint, Pushforward
from ..engine.forward import derive_pushforward
from ..engine.reverse import derive_adjoint
from ..program.ir import Program
from ..program.stage import stage_user_function
from . import arguments
from .recurring import remembered

_known_platform: contextvars.ContextVar[str | None] = contextvars.ContextVar("platform", default=None)


@contextlib.contextmanager
def for_platform(platform: str | None) -> Iterator[None]:
    """Promise that the derivative built next will be lowered for this platform only."""
    token = _known_platform.set(platform)
    try:
        yield
    finally:
        _known_platform.reset(token)


def platform_of(values: Sequence[Any]) -> str:
    """The platform on which JAX would run an operation on these values."""
    for value in values:
        if isinstance(value, jax.Array) and not isinstance(value, _compat.Tracer) and not value.committed:
            continue
        sharding = None if isinstance(value, _compat.Tracer) else getattr(value, "sharding", None)
        if sharding is not None and not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            return next(iter(sharding.device_set)).platform
    device = jax.config.jax_default_device
    return jax.default_backend() if device is None else getattr(device, "platform", device)


class Traced:
    """``function(*primals)`` as a program from the leaves of ``primals`` to those of its value and its aux."""

    def __init__(self, function: Callable[..., Any], primals: Sequence[Any], has_aux: bool, config: Config) -> None:
        leaves, self.in_tree = jax.tree.flatten(tuple(primals))
        for leaf in leaves:
            if _compat.is_ref(arguments.type_of(leaf, "Each input to differentiate")):
                raise TypeError("Cannot differentiate with respect to a Ref. Pass its value, ref[...], instead.")
        # A pullback may keep its arguments, and the caller may write to a NumPy array afterwards.
        self.args = [x.copy() if isinstance(x, np.ndarray) else x for x in map(_compat.canonicalize_value, leaves)]
        self.has_aux = has_aux
        platform = _known_platform.get()
        # A jit inside the function may cache what it traces, and be lowered elsewhere later.
        with for_platform(None):
            self.program, eager = stage_user_function(self._flat(function), self.args, arguments.name_of(function))
        self.context = Context(config, platform_of(self.args) if eager else platform, eager)
        self.in_avals = self.program.in_avals
        self.out_avals = self.program.out_avals[: self.out_tree.num_leaves]
        self.active = [is_differentiable(aval) for aval in self.in_avals]
        aux_count = len(self.program.outputs) - len(self.out_avals)
        self.wanted = [*map(is_differentiable, self.out_avals), *[False] * aux_count]

    def _flat(self, function: Callable[..., Any]) -> Callable[..., list[Any]]:
        def flat(*leaves: Any) -> list[Any]:
            result = function(*self.in_tree.unflatten(leaves))
            value, aux = arguments.value_and_aux(result, self.has_aux)
            outputs, self.out_tree = jax.tree.flatten(value)
            for output in outputs:
                arguments.type_of(output, "Each result of the function")
            aux_leaves, self._aux_tree = jax.tree.flatten(aux)
            # Anything may be auxiliary, so only what is traced goes through the program.
            self._plain_aux = [None if isinstance(leaf, _compat.Tracer) else [leaf] for leaf in aux_leaves]
            return [*outputs, *(leaf for leaf in aux_leaves if isinstance(leaf, _compat.Tracer))]

        return flat

    def fresh_adjoint(self, whole: bool = False) -> Adjoint:
        """Its seeds are the cotangents of the floating-point outputs."""
        return self._adjoint_of(self.program, whole)

    def fresh_pushforward(self) -> Pushforward:
        return self._pushforward_of(self.program)

    def adjoint(self, whole: bool = False) -> Adjoint:
        """As ``fresh_adjoint``, but fit only to be run: outside ``jit`` it may be reused, with its ops grouped."""
        derive = functools.partial(self._adjoint_of, whole=whole)
        return remembered(derive, self.program, self.context, ("reverse", *self.wanted))

    def pushforward(self) -> Pushforward:
        return remembered(self._pushforward_of, self.program, self.context, ("forward", *self.wanted))

    def _adjoint_of(self, program: Program, whole: bool) -> Adjoint:
        forms = [dense_form(aval) if flag else None for aval, flag in zip(program.out_avals, self.wanted)]
        return derive_adjoint(program, self.active, forms, self.context, dense=True, whole=whole)

    def _pushforward_of(self, program: Program) -> Pushforward:
        return derive_pushforward(program, self.active, self.wanted, self.context)

    def watch(self, positions: Sequence[int] | None = None) -> Watch:
        """What checks the results, in debug mode. ``positions`` are those of the primals among the arguments."""

        def names() -> tuple[list[str], list[str]]:
            numbers = positions or range(len(self.in_tree.children()))
            inputs = [f"argument {numbers[path[0].idx]}{keystr(path[1:])}" for path in _paths(self.in_tree)]
            return inputs, [f"the value{keystr(path)}" for path in _paths(self.out_tree)]

        return Watch.over(self.program, self.args, self.active, self.wanted, self.context.config, names)

    def value_and_aux(self, outputs: Sequence[Any]) -> tuple[Any, Any]:
        results = iter([arguments.as_result(*pair) for pair in zip(outputs, self.program.out_avals)])
        value = self.out_tree.unflatten([next(results) for _ in self.out_avals])
        return value, self._aux_tree.unflatten([plain[0] if plain else next(results) for plain in self._plain_aux])


def _paths(tree: PyTreeDef) -> list[Any]:
    return [path for path, _ in jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))]


def as_cotangents(cotangents: Sequence[Any], avals: Sequence[_compat.Aval]) -> list[Any]:
    """Cotangents as users get them: zeros for ``None``, and weakly typed where the input is."""
    return [
        zero_cotangent(aval) if cotangent is None else arguments.as_result(cotangent, aval)
        for cotangent, aval in zip(cotangents, avals)
    ]


def as_tangents(tangents: Sequence[Any], avals: Sequence[_compat.Aval]) -> list[Any]:
    """Tangents as users get them; any beyond ``avals`` belong to the aux and are dropped."""
    return [
        zero_tangent(aval) if tangent is None else arguments.as_result(tangent, aval)
        for tangent, aval in zip(tangents, avals)
    ]
