"""The bodies of the loops that the rules emit."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from ....engine.cotangents import is_differentiable
from ....program.ir import Atom, Op, Program, free_variables, prune
from ....program.stage import stage
from .in_place import sequenced


class Body:
    """``function(invariants, carry, xs) -> (carry, ys)`` on pytrees, traced once on avals.

    What depends only on ``invariants`` is computed before the loop, and writes to arrays stay in place. A loop that
    ``may_be_empty`` keeps its inner loops, which need not end if it never starts.
    """

    def __init__(self, function: Callable[..., Any], invariants: Any, carry: Any, xs: Any, may_be_empty: bool) -> None:
        program, self._out_tree = stage(function, invariants, carry, xs, inline=False)
        count, self._carry_count = (len(jax.tree.leaves(tree)) for tree in (invariants, carry))
        fixed = invariant_ops(program, program.inputs[:count], lambda op: not (may_be_empty and op.has_jaxprs))
        hoisted = {op for op in fixed if not is_free(op)}
        ops = prune([op for op in program.ops if op not in hoisted], program.outputs)
        varying = program.inputs[count:]
        given = set(varying)
        needed = [var for var in free_variables(ops, program.outputs) if var not in given]
        self._before = Program(program.inputs[:count], prune(fixed, needed), needed)
        self._step = sequenced(Program([*needed, *varying], ops, program.outputs))

    def given(self, invariants: Any) -> Callable[..., Any]:
        """The function of ``carry`` and ``xs``. Call this outside the loop."""
        ready = self._before.run(*jax.tree.leaves(invariants))
        return lambda carry, xs=(): self._out_tree.unflatten(self._step.run(*ready, *jax.tree.leaves((carry, xs))))

    def scan(self, invariants: Any, carry: Any, xs: Any, **options: Any) -> Any:
        """``lax.scan``, which takes only the ``xs`` that are read and stacks nothing that is stacked already."""
        ready, step, count = self._before.run(*jax.tree.leaves(invariants)), self._step, self._carry_count
        stacks: dict[Atom, Any] = dict(zip(step.inputs[len(ready) + count :], jax.tree.leaves(xs), strict=True))
        new = [atom for atom in dict.fromkeys(step.outputs[count:]) if atom not in stacks]
        outputs = [*step.outputs[:count], *new]
        read = [var for var in free_variables(step.ops, outputs) if var in stacks]
        lean = Program([*step.inputs[: len(ready) + count], *read], step.ops, outputs)

        def body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            results = lean.run(*ready, *carry, *xs)
            return results[:count], results[count:]

        carry, ys = lax.scan(body, jax.tree.leaves(carry), [stacks[var] for var in read], **options)
        stacks.update(zip(new, ys))
        return self._out_tree.unflatten([*carry, *(stacks[atom] for atom in step.outputs[count:])])


def invariant_ops(program: Program, invariants: Any, allowed: Callable[[Op], bool] = lambda op: True) -> list[Op]:
    """The pure ops that depend on no input but ``invariants``, among those ``allowed``."""
    varying: set[Atom] = set(program.inputs).difference(invariants)
    found = []
    for op in program.ops:
        if varying.isdisjoint(op.inputs) and not op.has_effects and allowed(op):
            found.append(op)
        else:
            varying.update(op.outputs)
    return found


def is_free(op: Op) -> bool:
    """Whether ``op`` costs less inside a loop, where XLA fuses it away, than its result would in memory."""
    is_index = all(not var.aval.shape and not is_differentiable(var.aval) for var in op.outputs)
    return op.name in ("broadcast_in_dim", "iota") or (is_index and all(not atom.aval.shape for atom in op.inputs))
