"""One call of a user's function, traced: where pytrees end and the engine's flat programs begin."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from .. import _compat, pipeline
from ..ad.context import Context
from ..ad.cotangents import dense_form, zero_cotangent, zero_tangent
from ..ad.derivatives import Adjoint, Pushforward
from ..config import Config
from ..debug.solvers import Solvers
from ..debug.watch import Watch
from ..ir.program import Program
from ..ir.stage import stage_user_function
from ..ir.types import is_differentiable
from ..target import compiling_for, current_target, target_of
from . import arguments
from .recurring import reused
from .residuals import saving_slopes


class Traced:
    """``function(*primals)`` as a program from the leaves of ``primals`` to those of its value and its aux.

    For a ``Ref`` among the primals the program takes its contents. If it changes them, the new ones are an output,
    which comes between the value and the aux. ``nonzero`` marks the leaves that may have a tangent.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        primals: Sequence[Any],
        has_aux: bool,
        config: Config,
        nonzero: Sequence[bool] | None = None,
    ) -> None:
        leaves, self.in_tree = jax.tree.flatten(tuple(primals))
        types = [arguments.type_of(leaf, "Each input to differentiate") for leaf in leaves]
        self.refs = {index: leaves[index] for index, aval in enumerate(types) if _compat.is_ref(aval)}
        # A pullback may keep its arguments, and the caller may write to a NumPy array afterwards.
        args = [x.copy() if isinstance(x, np.ndarray) else x for x in map(_compat.canonicalize_value, leaves)]
        self.has_aux = has_aux
        target = current_target()
        # A jit inside the function may cache what it traces, and be lowered elsewhere later.
        with compiling_for(target.on(None)):
            staged = stage_user_function(self._flat(function), args, arguments.name_of(function))
        self.args = [arg[...] if index in self.refs else arg for index, arg in enumerate(args)]
        self.context = Context(config, target_of(self.args) if staged.eager else target, pipeline.SWEEPS, staged.eager)
        self.x64 = staged.x64

        program, count = staged.program, self.out_tree.num_leaves
        self._stored = staged.written
        if self._stored:
            value, aux = program.outputs[:count], program.outputs[count : -len(self._stored)]
            program = Program(program.inputs, program.ops, [*value, *program.outputs[-len(self._stored) :], *aux])
        self.program, self.in_avals, self.out_avals = program, program.in_avals, program.out_avals[:count]
        each = zip(self.in_avals, nonzero or [True] * len(args))
        self.active = [flag and is_differentiable(aval) for aval, flag in each]
        # The changed Refs whose contents have a derivative.
        self.written = [index for index in self._stored if self.active[index]]
        self.wanted = [*map(is_differentiable, self.out_avals), *(self.active[index] for index in self._stored)]
        self.wanted += [False] * (len(program.outputs) - len(self.wanted))
        if config.debug:
            with self.precision():
                self.program = Solvers(self.context, warns=True).checked(program, self.active, self.wanted)

    def precision(self) -> contextlib.AbstractContextManager[None]:
        """The context in which to derive from the program, and to run what comes of that."""
        return _compat.x64_if(self.x64)

    def _flat(self, function: Callable[..., Any]) -> Callable[..., list[Any]]:
        def flat(*leaves: Any) -> list[Any]:
            result = function(*self.in_tree.unflatten(leaves))
            value, aux = arguments.value_and_aux(result, self.has_aux)
            outputs, self.out_tree = jax.tree.flatten(value)
            for output in outputs:
                if _compat.is_ref(arguments.type_of(output, "Each result of the function")):
                    raise ValueError("A function that is differentiated cannot return a Ref. Return ref[...].")
            aux_leaves, self._aux_tree = jax.tree.flatten(aux)
            # Anything may be auxiliary, so only what is traced goes through the program.
            self._plain_aux = [None if isinstance(leaf, _compat.Tracer) else [leaf] for leaf in aux_leaves]
            return [*outputs, *(leaf for leaf in aux_leaves if isinstance(leaf, _compat.Tracer))]

        return flat

    def fresh_adjoint(self) -> Adjoint:
        """Its seeds are the cotangents of the floating-point outputs."""
        with self.precision():
            return self._adjoint_of(self.program, for_pullback=False)

    def fresh_pushforward(self) -> Pushforward:
        return self._pushforward_of(self.program)

    def adjoint(self, for_pullback: bool = False) -> Adjoint:
        """As ``fresh_adjoint``, but fit only to be run: outside ``jit`` it may be reused, with its ops grouped."""
        derive = functools.partial(self._adjoint_of, for_pullback=for_pullback)
        return reused(derive, self.program, self.context, ("reverse", for_pullback, *self.active, *self.wanted))

    def pushforward(self) -> Pushforward:
        return reused(self._pushforward_of, self.program, self.context, ("forward", *self.active, *self.wanted))

    def _adjoint_of(self, program: Program, for_pullback: bool) -> Adjoint:
        forms = [dense_form(aval) if flag else None for aval, flag in zip(program.out_avals, self.wanted)]
        adjoint = pipeline.adjoint(program, self.active, forms, self.context)
        return saving_slopes(adjoint) if for_pullback else adjoint

    def _pushforward_of(self, program: Program) -> Pushforward:
        return pipeline.pushforward(program, self.active, self.wanted, self.context)

    def watch(self, positions: Sequence[int] | None = None) -> Watch:
        """What checks the results, in debug mode. ``positions`` are those of the primals among the arguments."""

        def names() -> tuple[list[str], list[str]]:
            numbers = positions or range(len(self.in_tree.children()))
            inputs = [f"argument {numbers[path[0].idx]}{keystr(path[1:])}" for path in arguments.paths(self.in_tree)]
            values = [f"the value{keystr(path)}" for path in arguments.paths(self.out_tree)]
            return inputs, [*values, *(f"what is written to {inputs[index]}" for index in self._stored)]

        return Watch.over(self.program, self.args, self.active, self.wanted, self.context.config, names)

    def value_and_aux(self, outputs: Sequence[Any]) -> tuple[Any, Any]:
        """Also writes to the Refs among the primals."""
        results = iter([arguments.as_result(*pair) for pair in zip(outputs, self.program.out_avals)])
        value = self.out_tree.unflatten([next(results) for _ in self.out_avals])
        for index in self._stored:
            self.refs[index][...] = next(results)
        return value, self._aux_tree.unflatten([plain[0] if plain else next(results) for plain in self._plain_aux])


def as_cotangents(cotangents: Sequence[Any], avals: Sequence[_compat.Aval]) -> list[Any]:
    """Cotangents as users get them: zeros for ``None``, and weakly typed where the input is."""
    return [zero_cotangent(aval) if c is None else arguments.as_result(c, aval) for c, aval in zip(cotangents, avals)]


def as_tangents(tangents: Sequence[Any], avals: Sequence[_compat.Aval]) -> list[Any]:
    """Tangents as users get them; any beyond ``avals`` belong to the aux and are dropped."""
    return [zero_tangent(aval) if t is None else arguments.as_result(t, aval) for t, aval in zip(tangents, avals)]
