"""The function that ``linearize`` returns, and the tangents that it and ``jvp`` take and give."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from .. import _compat, pipeline
from .._compat import Aval
from ..ad.context import Context
from ..debug.watch import Watch
from ..ir.program import Program, dependents, free_variables, prune
from ..ir.types import vary_like, zeros
from ..rules.control.checkpoint import with_policies_applied
from . import arguments
from .residuals import with_consts_as_residuals
from .traced import Traced, as_tangents


def tangent_seeds(tangents: Sequence[Any], avals: Sequence[Aval], active: Sequence[bool]) -> list[Any]:
    """A value for each active input, and ``None`` for the others. The tangent of a ``Ref`` is a ``Ref``."""
    read = lambda tangent: tangent[...] if isinstance(tangent, jax.Ref) else _compat.canonicalize_value(tangent)
    return [vary_like(read(t), aval) if flag else None for t, aval, flag in zip(tangents, avals, active)]


def store_tangents(refs: Sequence[Any], pushed: Sequence[Any], wanted: Sequence[bool]) -> None:
    """Write the tangents of what was written to each ``Ref``. ``pushed`` and ``wanted`` start after the value."""
    for ref, tangent in zip(refs, (tangent for tangent, flag in zip(pushed, wanted) if flag)):
        ref[...] = zeros(jax.typeof(ref).inner_aval) if tangent is None else tangent


@dataclasses.dataclass(frozen=True, eq=False)
class LinearPass:
    """All of a pushforward that is not an array."""

    program: Program  # from (*residuals, *seeds) to the tangents that are not zero
    has_tangent: Sequence[bool]
    in_tree: PyTreeDef
    out_tree: PyTreeDef
    tangent_avals: Sequence[Aval]
    in_avals: Sequence[Aval]
    out_avals: Sequence[Aval]
    active: Sequence[bool]
    wanted: Sequence[bool]
    written: Sequence[int]
    x64: bool
    context: Context


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LinearMap:
    """Maps tangents of a function's arguments to that of its result. Its leaves are the values that it keeps."""

    residuals: list[Any]
    watch: Watch = dataclasses.field(repr=False)
    linear: LinearPass = dataclasses.field(metadata={"static": True}, repr=False)

    @_compat.api_boundary
    def __call__(self, *tangents: Any) -> Any:
        linear, errors = self.linear, (TypeError, ValueError, ValueError)
        given = arguments.require_like(tangents, linear.in_tree, linear.tangent_avals, "tangents", errors)
        for tangent, aval in zip(given, linear.in_avals):
            if not isinstance(tangent, jax.Ref) and (axes := jax.typeof(tangent).mat.varying - aval.mat.varying):
                raise ValueError(
                    f"A tangent varies over the mesh axes {tuple(axes)}, and its primal does not. "
                    "Apply jax.lax.pcast(..., to='varying') to the primal that is given to linearize."
                )
        seeds = jax.tree.leaves(tangent_seeds(given, linear.in_avals, linear.active))
        with _compat.x64_if(linear.x64):
            found = iter(pipeline.runner(linear.program, linear.context)(*self.residuals, *seeds))
            pushed = self.watch.tangents([next(found) if flag else None for flag in linear.has_tangent], seeds)
            count = len(linear.out_avals)
            store_tangents([given[index] for index in linear.written], pushed[count:], linear.wanted[count:])
            return linear.out_tree.unflatten(as_tangents(pushed, linear.out_avals))

    @property
    def out_nzs(self) -> Any:
        """For each of the function's results, whether its tangent can be other than zero."""
        return _compat.mirrored(self.linear.out_tree, self.linear.has_tangent[: len(self.linear.out_avals)])


def linearized(traced: Traced) -> tuple[Sequence[Any], LinearMap]:
    """The outputs and their pushforward."""
    outputs, program, residuals, has_tangent = _split_pushforward(traced) or _transposed_pullback(traced)
    outputs, watch = traced.watch().outputs(outputs)
    program, residuals = with_consts_as_residuals(program, residuals)
    types = [jax.typeof(traced.refs[i]) if i in traced.refs else aval for i, aval in enumerate(traced.in_avals)]
    linear = LinearPass(
        program,
        has_tangent,
        traced.in_tree,
        traced.out_tree,
        [aval.to_tangent_aval() for aval in types],
        traced.in_avals,
        traced.out_avals,
        traced.active,
        traced.wanted,
        traced.written,
        traced.x64,
        traced.context.replace(built={}),
    )
    return outputs, LinearMap(residuals, watch, linear)


_Linearized = tuple[Sequence[Any], Program, Sequence[Any], Sequence[bool]]


def _split_pushforward(traced: Traced) -> _Linearized | None:
    """Cut the forward sweep by dependence on the tangents. A loop that carries both is run on each side."""
    pushforward = traced.fresh_pushforward()
    program = with_policies_applied(pushforward.program, len(traced.args), traced.context)
    count = len(pushforward.active)
    primals, seeds = program.inputs[: len(traced.args)], program.inputs[len(traced.args) :]
    tainted = dependents(program.ops, seeds)
    ops = prune([op for op in program.ops if not tainted.isdisjoint(op.inputs)], program.outputs[count:], False)
    if any(op.has_effects for op in ops):
        return None
    saved = [var for var in free_variables(ops, program.outputs[count:]) if var not in tainted]
    known = Program([*primals, *seeds], program.ops, [*program.outputs[:count], *saved]).pruned()
    results = pipeline.runner(known, traced.context)(*traced.args, *(zeros(var.aval) for var in seeds))
    return results[:count], Program([*saved, *seeds], ops, program.outputs[count:]), results[count:], pushforward.active


def _transposed_pullback(traced: Traced) -> _Linearized:
    """For a loop with effects, which must not run twice: transpose the reverse pass, which has none."""
    adjoint = traced.fresh_adjoint()
    outputs, residuals = adjoint.run_forward(*traced.args)
    active = [False] * len(residuals) + [True] * len(adjoint.seeds)
    context = traced.context.replace(linear=True)
    transposed = pipeline.adjoint(adjoint.reverse, active, adjoint.reverse.out_avals, context)
    _, saved = transposed.run_forward(*residuals, *(zeros(var.aval) for var in adjoint.seeds))
    return outputs, transposed.reverse, saved, traced.wanted
