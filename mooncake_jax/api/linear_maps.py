"""The functions that ``vjp`` and ``linearize`` return."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import _compat
from ..debug.watch import Watch
from ..engine.cotangents import is_differentiable, vary_like, zeros
from ..engine.reverse import derive_adjoint
from ..program.ir import Program, dependents, free_variables, prune
from . import arguments
from .traced import Traced, as_cotangents, as_tangents


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LinearMap:
    """A pullback or pushforward. Its leaves are the values that it keeps from the forward pass."""

    residuals: list[Any]
    watch: Watch = dataclasses.field(repr=False)
    apply: Callable[..., Any] = dataclasses.field(metadata={"static": True}, repr=False)

    @_compat.api_boundary
    def __call__(self, *args: Any) -> Any:
        return self.apply(self.residuals, self.watch, *args)


def pulled_back(traced: Traced) -> tuple[Sequence[Any], LinearMap]:
    """The outputs and their pullback."""
    adjoint = traced.adjoint()
    outputs, residuals = adjoint.run_forward(*traced.args)
    outputs, watch = traced.watch().outputs(outputs)
    reverse, residuals = _closed(adjoint.reverse, residuals)
    in_tree, in_avals, out_tree, tree = traced.in_tree, traced.in_avals, traced.out_tree, adjoint.tree
    expected = [aval.to_ct_aval() for aval in traced.out_avals]

    def apply(saved: Sequence[Any], watch: Watch, *args: Any) -> Any:
        if len(args) != 1:
            raise TypeError(
                f"A pullback takes one argument, a cotangent with the structure of the function's result, but got "
                f"{len(args)}. If that result is a tuple, pass one tuple."
            )
        seeds = _seeds(args[0], out_tree, expected, "cotangent")
        cotangents = watch.cotangents(tree.unflatten(reverse.run(*saved, *seeds)), seeds)
        return in_tree.unflatten(as_cotangents(cotangents, in_avals))

    return outputs, LinearMap(residuals, watch, apply)


def linearized(traced: Traced) -> tuple[Sequence[Any], LinearMap]:
    """The outputs and their pushforward."""
    outputs, linear, residuals, has_tangent = _split_pushforward(traced) or _transposed_pullback(traced)
    outputs, watch = traced.watch().outputs(outputs)
    linear, residuals = _closed(linear, residuals)
    in_tree, out_tree, out_avals = traced.in_tree, traced.out_tree, traced.out_avals
    expected = [aval.to_tangent_aval() for aval in traced.in_avals]

    def apply(saved: Sequence[Any], watch: Watch, *tangents: Any) -> Any:
        seeds = _seeds(tangents, in_tree, expected, "tangents")
        found = iter(linear.run(*saved, *seeds))
        pushed = watch.tangents([next(found) if flag else None for flag in has_tangent], seeds)
        return out_tree.unflatten(as_tangents(pushed, out_avals))

    return outputs, LinearMap(residuals, watch, apply)


_Linearized = tuple[Sequence[Any], Program, Sequence[Any], Sequence[bool]]


def _split_pushforward(traced: Traced) -> _Linearized | None:
    """Cut the forward sweep by dependence on the tangents. A loop that carries both is run on each side."""
    pushforward = traced.fresh_pushforward()
    program, count = pushforward.program, len(pushforward.active)
    primals, seeds = program.inputs[: len(traced.args)], program.inputs[len(traced.args) :]
    tainted = dependents(program.ops, seeds)
    ops = prune([op for op in program.ops if not tainted.isdisjoint(op.inputs)], program.outputs[count:], False)
    if any(op.has_effects for op in ops):
        return None
    saved = [var for var in free_variables(ops, program.outputs[count:]) if var not in tainted]
    known = Program([*primals, *seeds], program.ops, [*program.outputs[:count], *saved]).pruned()
    results = known.run(*traced.args, *(zeros(var.aval) for var in seeds))
    return results[:count], Program([*saved, *seeds], ops, program.outputs[count:]), results[count:], pushforward.active


def _transposed_pullback(traced: Traced) -> _Linearized:
    """For a loop with effects, which must not run twice: transpose the reverse pass, which has none."""
    adjoint = traced.fresh_adjoint()
    outputs, residuals = adjoint.run_forward(*traced.args)
    active = [False] * len(residuals) + [True] * len(adjoint.seeds)
    context = traced.context.replace(linear=True)
    transposed = derive_adjoint(adjoint.reverse, active, adjoint.reverse.out_avals, context, dense=True)
    _, saved = transposed.run_forward(*residuals, *(zeros(var.aval) for var in adjoint.seeds))
    return outputs, transposed.reverse, saved, traced.wanted


def _closed(program: Program, residuals: Sequence[Any]) -> tuple[Program, list[Any]]:
    """Turn the arrays and tracers that a program closes over into residuals, so that the pytree shows them."""
    consts = [c for c in program.consts() if isinstance(c.value, jax.Array) and not _compat.is_ref(c.aval)]
    return program.hoisted(consts), [*(const.value for const in consts), *residuals]


def _seeds(given: Any, tree: Any, avals: Sequence[_compat.Aval], role: str) -> list[Any]:
    # JAX lets anything of the right shape stand for the cotangent of an integer, which is never read.
    leaves, given_tree = jax.tree.flatten(given)
    if given_tree == tree:
        given = tree.unflatten([x if is_differentiable(aval) else zeros(aval) for x, aval in zip(leaves, avals)])
    leaves = arguments.require_like(given, tree, avals, role, (ValueError,) * 3)
    return [vary_like(leaf, aval) for leaf, aval in zip(leaves, avals) if is_differentiable(aval)]
