"""The bodies of the loops that the rules emit."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from ....ad.cotangents import is_differentiable, is_half
from ....ad.site import Site
from ....ir.program import Atom, Op, Program, Var, free_variables, nbytes, prune, rename, splice
from ....ir.scans import scan
from ....ir.stage import stage
from ....ir.traits import is_elementwise
from ....passes.joint.in_place import is_large, sequenced
from ....passes.loops.weights import with_weights_laid_out
from .hints import in_order

# A fresh array of this many bytes shows in the time, through the page faults that it takes.
_WORTH_REUSING = 2**17


class Body:
    """``function(invariants, carry, xs) -> (carry, ys)`` on pytrees, traced once on avals.

    What depends only on ``invariants`` is computed before the loop, and writes to arrays stay in place.
    """

    def __init__(
        self, site: Site, function: Callable[..., Any], invariants: Any, carry: Any, xs: Any, may_be_empty: bool
    ) -> None:
        self._site = site
        program, self._out_tree = stage(function, invariants, carry, xs, inline=False)
        count, self._carry_count = (len(jax.tree.leaves(tree)) for tree in (invariants, carry))

        def find_fixed() -> list[Op]:
            return invariant_ops(program, program.inputs[:count], lambda op: not may_be_empty or is_harmless(op))

        invariant = {*program.inputs[:count], *(var for op in find_fixed() for var in op.outputs)}
        laid_out = with_weights_laid_out(program, invariant)
        program = laid_out if laid_out.ops != list(program.ops) and site.is_tuned_for_cpu else program
        fixed = find_fixed()
        hoisted = {op for op in fixed if not is_free(op)}
        ops = prune([op for op in program.ops if op not in hoisted], program.outputs)
        varying = program.inputs[count:]
        given = set(varying)
        needed = [var for var in free_variables(ops, program.outputs) if var not in given]
        self._before = Program(program.inputs[:count], prune(fixed, needed), needed)
        step = Program([*needed, *varying], ops, program.outputs)
        self._step = sequenced(_stored_before_slicing(step, varying[self._carry_count :]))

    def given(self, invariants: Any) -> Callable[..., Any]:
        """The function of ``carry`` and ``xs``. Call this outside the loop."""
        ready = self._before.run(*jax.tree.leaves(invariants))
        return lambda carry, xs=(): self._out_tree.unflatten(self._step.run(*ready, *jax.tree.leaves((carry, xs))))

    def scan(self, invariants: Any, carry: Any, xs: Any, spare: Sequence[Any] = (), **options: Any) -> Any:
        """``lax.scan``, which takes only the ``xs`` that are read and stacks nothing that is stacked already.

        Those of the ``xs`` that are also in ``spare`` have no later use, so results may be written over them.
        """
        ready, step, count = self._before.run(*jax.tree.leaves(invariants)), self._step, self._carry_count
        stacks: dict[Atom, Any] = dict(zip(step.inputs[len(ready) + count :], jax.tree.leaves(xs), strict=True))
        new = [atom for atom in dict.fromkeys(step.outputs[count:]) if atom not in stacks]
        outputs = [*step.outputs[:count], *new]
        read = [var for var in free_variables(step.ops, outputs) if var in stacks]
        lean = Program([*step.inputs[: len(ready) + count], *read], step.ops, outputs)

        def body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            results = lean.run(*ready, *carry, *xs)
            return results[:count], results[count:]

        unwanted = set(map(id, spare)).difference(id(stacks.get(atom)) for atom in step.outputs)
        room = [var.aval if id(stacks[var]) in unwanted else None for var in read]
        reused = _reuse(room, [atom.aval for atom in new], options["length"])
        reused = reused if reused and self._site.is_tuned_for_cpu else {}
        carry, ys = _scan(body, jax.tree.leaves(carry), [stacks[var] for var in read], reused, **options)
        stacks.update(zip(new, ys))
        return self._out_tree.unflatten([*carry, *(stacks[atom] for atom in step.outputs[count:])])


def _reuse(room: list[Any], results: Sequence[Any], length: Any) -> dict[int, int]:
    """For each large result that can have one, the position of an argument of the same type to write it over.

    Not in half precision, where a buffer that cotangents are written to would be taken for a sum of them.
    """
    reused = {}
    for index, aval in enumerate(results):
        if isinstance(length, int) and length * nbytes(aval) >= _WORTH_REUSING and aval in room and not is_half(aval):
            reused[index] = room.index(aval)
            room[reused[index]] = None
    return reused


def _scan(body: Callable[..., Any], carry: Any, xs: Sequence[Any], reused: dict[int, int], **options: Any) -> Any:
    if not reused:
        return scan(body, carry, xs, **options)

    def step(state: Any, given: Any) -> Any:
        (carry, buffers), (number, layers) = state, given
        for index, buffer in buffers.items():
            layer = lax.dynamic_index_in_dim(buffer, number, keepdims=False, allow_negative_indices=False)
            buffers[index], layers[reused[index]] = in_order(buffer, layer)
        carry, ys = body(carry, layers)
        for index, buffer in buffers.items():
            buffers[index] = lax.dynamic_update_index_in_dim(buffer, ys[index], number, 0, allow_negative_indices=False)
            ys[index] = None
        return (carry, buffers), ys

    state = carry, {index: xs[position] for index, position in reused.items()}
    others = [None if position in reused.values() else x for position, x in enumerate(xs)]
    (carry, buffers), ys = lax.scan(step, state, (lax.iota(int, options["length"]), others), **options)
    return carry, [buffers.get(index, y) for index, y in enumerate(ys)]


def _stored_before_slicing(program: Program, layers: Sequence[Var]) -> Program:
    """Have a sum, or this step's layer of a stack, stored before it is cut into pieces, as an RNN's gates are.

    Fused into the loops that read the pieces, it would keep them from being vectorised.
    """
    sliced = collections.Counter(
        op.inputs[0] for op in program.ops if op.name in ("slice", "split") for _ in op.outputs
    )
    ops: list[Op] = []
    names: dict[Atom, Atom] = {}

    def store(var: Var) -> None:
        if sliced[var] > 1 and is_large(var):
            (names[var],) = splice(ops, stage(in_order, var.aval)[0], [var])

    for var in layers:
        store(var)
    for op in program.ops:
        ops.extend(rename([op], names))
        if is_elementwise(op) and len(op.outputs) == 1:
            store(op.outputs[0])
    # A layer that is passed on as it came must still be seen to be so.
    passed = {var: stored for var, stored in names.items() if var not in layers}
    return Program(program.inputs, ops, [passed.get(atom, atom) for atom in program.outputs])


def invariant_ops(program: Program, invariants: Any, allowed: Callable[[Op], bool] = lambda op: True) -> list[Op]:
    """The pure ops that depend on no input but ``invariants``, among those ``allowed``."""
    varying: set[Atom] = {*set(program.inputs).difference(invariants)}
    found = []
    for op in program.ops:
        if varying.isdisjoint(op.inputs) and not op.has_effects and allowed(op):
            found.append(op)
        else:
            varying.update(op.outputs)
    return found


def is_harmless(op: Op) -> bool:
    """Whether a pure op may run although the loop that it was in never does: it cannot fail, or go on for ever."""
    return is_elementwise(op) or not (op.has_jaxprs or op.name in ("pure_callback", "ffi_call") or op.body)


def is_free(op: Op) -> bool:
    """Whether ``op`` costs less inside a loop, where XLA fuses it away, than its result would in memory."""
    is_index = all(not var.aval.shape and not is_differentiable(var.aval) for var in op.outputs)
    return op.name in ("broadcast_in_dim", "iota") or (is_index and all(not atom.aval.shape for atom in op.inputs))
