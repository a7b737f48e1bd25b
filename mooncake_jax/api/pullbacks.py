"""The function that ``vjp`` returns."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.tree_util import Partial, PyTreeDef

from .. import _compat, pipeline
from .._compat import Aval, NotNeeded, NotSaveable
from ..ad.context import Context
from ..debug.watch import Watch
from ..ir.logs import run_with_logs
from ..ir.program import Program
from ..ir.types import is_differentiable, vary_like, zeros
from . import arguments
from .residuals import with_consts_as_residuals
from .traced import Traced, as_cotangents
from .zero_seeds import without_zero_terms

_is_marker = lambda x: isinstance(x, (NotNeeded, NotSaveable))
_is_ref = lambda x: isinstance(x, jax.Ref)


@dataclasses.dataclass(frozen=True, eq=False)
class ReversePass:
    """All of a pullback that is not an array."""

    program: Program  # from (*kept arguments, *other residuals, *seeds) to the leaves of `tree`
    tree: PyTreeDef  # a cotangent or None for each argument
    kept: Sequence[int]
    in_tree: PyTreeDef
    out_tree: PyTreeDef
    in_avals: Sequence[Aval]  # for a Ref, of what it holds
    out_avals: Sequence[Aval]
    refs: Sequence[int]  # the arguments that are Refs
    written: Sequence[int]  # those of them whose final contents are results, with seeds after the others
    context: Context
    x64: bool

    def __call__(
        self, want_logs: bool, residuals: Sequence[Any], watch: Watch, sinks: Sequence[Any], *given: Any
    ) -> Any:
        if len(given) != 1:
            raise TypeError(
                f"A pullback takes one argument, a cotangent with the structure of the function's result, but got "
                f"{len(given)}. If that result is a tuple, pass one tuple."
            )
        seeds = [*self._seeds(given[0]), *(_contents(sinks[index]) for index in self.written)]
        with _compat.x64_if(self.x64), _compat.transform_scope("transpose"):
            program = self._trimmed([seed is None for seed in seeds], sinks, want_logs)
            seeds = [zeros(var.aval) if x is None else x for x, var in zip(seeds, program.inputs[len(residuals) :])]
            operands = [*residuals, *seeds]
            run = pipeline.runner(program, self.context)
            pulled, logs = run_with_logs(program, operands) if want_logs else (run(*operands), None)
            found = iter(pulled)
            each = zip(self.tree.children(), sinks)
            cotangents = [next(found) if slot.num_leaves and _is_wanted(sink) else None for slot, sink in each]
            cotangents = watch.cotangents(cotangents, seeds)
            results = self.in_tree.unflatten(map(self._deliver, range(len(sinks)), cotangents, sinks))
        return (results, logs) if want_logs else results

    def _seeds(self, given: Any) -> list[Any]:
        """Those of the floating-point results, with ``None`` for a symbolic zero."""
        expected = [aval.to_ct_aval() for aval in self.out_avals]
        leaves, tree = jax.tree.flatten(given, is_leaf=lambda x: isinstance(x, _compat.Zero))
        if tree != self.out_tree:
            raise ValueError(f"The cotangent must have the tree structure {self.out_tree}, but got {tree}.")

        def checked(leaf: Any, aval: Aval) -> Any:
            # JAX lets anything of the right shape stand for the cotangent of an integer, which is never read.
            is_unread = not is_differentiable(aval) and getattr(leaf, "shape", ()) == aval.shape
            return jax.ShapeDtypeStruct(aval.shape, aval.dtype) if is_unread or isinstance(leaf, _compat.Zero) else leaf

        stand_ins = tree.unflatten(map(checked, leaves, expected))
        arguments.require_like(stand_ins, tree, expected, "cotangent", (ValueError,) * 3)
        each = [(leaf, aval) for leaf, aval in zip(leaves, expected) if is_differentiable(aval)]
        return [None if isinstance(x, _compat.Zero) else vary_like(_compat.canonicalize_value(x), a) for x, a in each]

    def _trimmed(self, is_zero: Sequence[bool], sinks: Sequence[Any], want_logs: bool) -> Program:
        """The program without the work for zero seeds, and without the cotangents that are not wanted."""
        program = self.program
        if any(is_zero) and not want_logs:
            residuals = [False] * (len(program.inputs) - len(is_zero))
            nonzero = [*residuals, *(not flag for flag in is_zero)]
            program = without_zero_terms(program, [*residuals, *is_zero], nonzero, self.context)
        if all(map(_is_wanted, sinks)):
            return program
        outputs = [atom for atom, sink in zip(self.tree.unflatten(program.outputs), sinks) if _is_wanted(sink)]
        program = Program(program.inputs, program.ops, jax.tree.leaves(outputs))
        return program if want_logs else program.pruned()

    def _deliver(self, index: int, cotangent: Any, sink: Any) -> Any:
        """Put an argument's cotangent where ``with_refs`` said, and give what stands for it in the result."""
        if not _is_wanted(sink):
            return jax.ad.DidntWant()
        if isinstance(sink, _compat.Accumulator):
            sink.accum(cotangent)
            cotangent = None if isinstance(total := sink.freeze(), _compat.Zero) else total
        elif isinstance(sink, _compat.AnyAccumulator) or _is_ref(sink):
            ref = sink if _is_ref(sink) else sink.inst().ref
            if index in self.written:  # it held the cotangent of the final contents, which has been pulled back
                ref[...] = cotangent
            elif cotangent is not None:
                jax.ref.addupdate(ref, ..., cotangent)
            return jax.ad.GradRef()
        return as_cotangents([cotangent], [self.in_avals[index]])[0]

    def require_sinks(self, sinks: Sequence[Any]) -> None:
        for index, (sink, aval) in enumerate(zip(sinks, self.in_avals)):
            if _is_ref(sink):
                got, expected = jax.typeof(sink).inner_aval, aval.to_ct_aval()
                if got.shape != expected.shape or (is_differentiable(aval) and got.dtype != expected.dtype):
                    raise ValueError(
                        f"The gradient ref given to with_refs for {self.name(index)} must hold a "
                        f"{expected.str_short()}, but holds a {got.str_short()}."
                    )
            elif index in self.refs and _is_wanted(sink) and not isinstance(sink, _compat.AnyAccumulator):
                raise ValueError(
                    f"The gradient for {self.name(index)}, which is Ref-typed, can't be returned as a value. Call "
                    "pullback.with_refs(...)(cotangent), with a Ref for it to be added into, or jax.ad.DontWant()."
                )

    def name(self, index: int) -> str:
        return f"args{jax.tree_util.keystr(arguments.paths(self.in_tree)[index])}"


def _is_wanted(sink: Any) -> bool:
    return not isinstance(sink, (jax.ad.DontWant, _compat.NullAccumulator))


def _contents(sink: Any) -> Any:
    return (sink if _is_ref(sink) else sink.inst().ref)[...] if _is_wanted(sink) else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Pullback:
    """Maps a cotangent of a function's result to those of its arguments. Its leaves are the values that it keeps.

    ``args_res`` mirrors the arguments, with those that it keeps as they are. They may be taken out to free their
    memory, and put back before it is called. ``opaque_residuals`` lists the other values.
    """

    args_res: list[Any]
    opaque_residuals: list[Any]
    structured_residuals: list[Any]  # always empty: what a rule saves is among the opaque ones
    watch: Watch = dataclasses.field(repr=False)
    fun: ReversePass = dataclasses.field(metadata={"static": True}, repr=False)
    want_logs: bool = dataclasses.field(default=False, metadata={"static": True})

    replace = dataclasses.replace

    @_compat.api_boundary
    def __call__(self, *cotangent: Any) -> Any:
        return self.with_refs()(*cotangent)

    @_compat.api_boundary
    def with_refs(self, *refs: Any) -> Callable[..., Any]:
        """A pullback that adds the cotangent of each argument into the ``Ref`` given in its place.

        ``jax.ad.GradValue()`` in a place has that cotangent returned, and ``jax.ad.DontWant()`` has it left out.
        """
        sinks, tree = jax.tree.flatten(refs) if refs else ([None] * self.in_tree.num_leaves, self.in_tree)
        if tree != self.in_tree:
            raise ValueError(
                f"The arguments of with_refs must have the tree structure of the function's, {self.in_tree}, but got "
                f"{tree}. Give a Ref, jax.ad.GradValue() or jax.ad.DontWant() for each array; None is not a leaf."
            )
        if refs or self.fun.refs:
            self.fun.require_sinks(sinks)
        residuals = [*self._kept_arguments(), *self.opaque_residuals]
        return Partial(functools.partial(self.fun, self.want_logs), residuals, self.watch, sinks)

    @property
    def with_logs(self) -> "Pullback":
        """A pullback that gives ``(cotangents, logs)``, with a dict of what the backward rules logged."""
        return dataclasses.replace(self, want_logs=True)

    @property
    def in_tree(self) -> PyTreeDef:
        return self.fun.in_tree

    @property
    def out_tree(self) -> PyTreeDef:
        return self.fun.out_tree

    @property
    def out_nzs(self) -> Any:
        """For each of the function's results, whether its cotangent matters."""
        program = self.fun.program
        read = {*program.outputs, *(atom for op in program.ops for atom in op.inputs)}
        seeds = iter(program.inputs[len(self.fun.kept) + len(self.opaque_residuals) :])
        flags = [is_differentiable(aval) and next(seeds) in read for aval in self.fun.out_avals]
        return _compat.mirrored(self.out_tree, flags)

    @property
    def jaxpr(self) -> _compat.Jaxpr:
        """The reverse pass, from the residuals and the results' cotangents to the arguments' cotangents."""
        with _compat.x64_if(self.fun.x64):
            return _compat.trace_to_jaxpr(self.fun.program.run, self.fun.program.in_avals)[0]

    def _kept_arguments(self) -> list[Any]:
        leaves = jax.tree.leaves(self.args_res, is_leaf=_is_marker)
        if len(leaves) != self.in_tree.num_leaves:
            is_entry = lambda x: x is None or jax.tree_util.all_leaves([x], _is_marker)
            leaves = arguments.for_each_leaf(self.args_res, self.in_tree, is_entry, "args_res")
        if missing := [index for index in self.fun.kept if leaves[index] is None or _is_marker(leaves[index])]:
            raise ValueError(
                "The pullback was applied before restoring its not-saveable residuals. Put these back in its "
                f"args_res: {', '.join(map(self.fun.name, missing))}."
            )
        return [leaves[index] for index in self.fun.kept]


def pulled_back(traced: Traced, saveable: Sequence[bool]) -> tuple[Sequence[Any], Pullback]:
    """The outputs and their pullback. ``saveable`` says which arguments it may hold."""
    adjoint = traced.adjoint(for_pullback=True)
    outputs, residuals = adjoint.run_forward(*traced.args, run=pipeline.runner(adjoint.forward, traced.context))
    outputs, watch = traced.watch().outputs(outputs)
    program, others = with_consts_as_residuals(adjoint.reverse, residuals[len(adjoint.kept) :], len(adjoint.kept))
    # What a Ref held is no argument that the caller could put back.
    kept = [index for index in adjoint.kept if index not in traced.refs]
    if len(kept) < len(adjoint.kept):
        order = sorted(range(len(adjoint.kept)), key=lambda place: adjoint.kept[place] in traced.refs)
        inputs = [*(program.inputs[place] for place in order), *program.inputs[len(order) :]]
        program = Program(inputs, program.ops, program.outputs)
        others = [*(traced.args[index] for index in adjoint.kept if index in traced.refs), *others]

    held: list[Any] = [NotNeeded()] * len(traced.args)
    for index in kept:
        held[index] = traced.args[index] if saveable[index] else NotSaveable()
    reverse = ReversePass(
        program,
        adjoint.tree,
        kept,
        traced.in_tree,
        traced.out_tree,
        traced.in_avals,
        traced.out_avals,
        list(traced.refs),
        traced.written,
        traced.context.replace(built={}),
        traced.x64,
    )
    return outputs, Pullback(list(_compat.mirrored(traced.in_tree, held)), others, [], watch, reverse)
