"""``scan``: the tape is stacked beside the results, or, if that would pass ``loop_memory``, made a block at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .... import _compat
from ....ad.cotangents import Cotangent, Masked
from ....ad.registry import built_in
from ....ad.site import Site
from ....config import DefaultLoopMemory
from ....ir.effects import NotRepeatableError
from ....ir.loops import PASSES, RESERVED, Loop, as_while, step_number
from ....ir.program import Atom, Program, free_variables
from ....ir.scans import scan
from ....ir.stage import stage
from ....ir.types import describe_bytes
from ....passes.loops.passing import passing
from .activity import loop_dependencies
from .checkpoints import budget_for, out_of_memory
from .forward import PushedLoop
from .step import StepAdjoint


@built_in("forward", "scan", dependencies=loop_dependencies)
def scan_forward(site: Site) -> Callable[..., Any]:
    pushed = PushedLoop(site, Loop.of(site.op))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return pushed.results(*_scan(site, pushed.step, site.params["length"], *pushed.arguments(primals, tangents)))

    return rule


@built_in("reverse", "scan", masks=True, dependencies=loop_dependencies)
def scan_reverse(site: Site) -> Callable[..., Any]:
    loop, limit = Loop.of(site.op), site.config.loop_memory
    if reserved := site.params.get(RESERVED):
        config = dataclasses.replace(site.config, loop_memory=type(limit)(limit - reserved))
        site.context = site.context.replace(config=config)
    step, length = StepAdjoint(site, loop), loop.length
    if _tapes_every_step(site, step):
        deferred = f"; {len(step.deferred)} weight gradient(s) after the loop" if step.deferred else ""
        site.note(f"tapes all {length} steps, {describe_bytes(step.taped_bytes)} each{deferred}")
        return _Sweeps(site, step, block=0).rule
    block = _block_length(length, step.snapshot_bytes, step.taped_bytes, budget_for(site, step.snapshot_bytes))
    if block is None:
        site.inner.clear()
        site.note("too long for one level of checkpoints, so it runs as a while loop, which has as many as it needs")
        program = passing(as_while(site.op, loop), site.params.get(PASSES, ()))
        return site.adjoint(program, site.active, site.cotangents or ()).as_rule()
    site.note(
        f"checkpoints {length} steps in blocks of {block}: {describe_bytes(step.snapshot_bytes)} for each block, "
        f"{describe_bytes(step.taped_bytes)} for each step of one"
    )
    return _Sweeps(site, step, block).rule


def _tapes_every_step(site: Site, step: StepAdjoint) -> bool:
    """JAX always does. So unless the user has set a budget, only a CPU recomputes, and no scan is refused."""
    length, limit = step.loop.length, site.config.loop_memory
    if not isinstance(length, int) or length <= 1 or length * step.taped_bytes <= limit:
        return True
    is_default = isinstance(limit, DefaultLoopMemory)
    if is_default and not site.target.is_cpu:
        return True
    try:
        return length * step.taped_bytes <= budget_for(site, step.snapshot_bytes)
    except NotRepeatableError as effect:
        if is_default:
            return True
        raise out_of_memory(site, length * step.taped_bytes, f"as {effect} in it cannot be run again") from None


def _scan(site: Site, step: Any, length: Any, invariants: Any, carry: Any, xs: Any, backwards: bool = False) -> Any:
    """A scan of ``step(invariants, carry, xs)``, in the order of the op's own steps or the opposite one.

    It takes only the ``xs`` that are read and stacks nothing twice, or an outer loop would tape the rest too.
    """
    types = jax.tree.map(jax.typeof, (carry, xs))
    types = types[0], jax.tree.map(_compat.layer_aval, types[1])
    program, tree = stage(functools.partial(step, invariants), *types, inline=False)
    count = len(jax.tree.leaves(carry))
    stacks: dict[Atom, Any] = dict(zip(program.inputs[count:], jax.tree.leaves(xs), strict=True))
    new = [atom for atom in dict.fromkeys(program.outputs[count:]) if atom not in stacks]
    outputs = [*program.outputs[:count], *new]
    read = [var for var in free_variables(program.ops, outputs) if var in stacks]
    lean = Program([*program.inputs[:count], *read], program.ops, outputs)

    def body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = lean.run(*carry, *xs)
        return results[:count], results[count:]

    options = {"length": length, "reverse": site.params["reverse"] != backwards, "unroll": site.params["unroll"]}
    carry, ys = scan(body, jax.tree.leaves(carry), [stacks[var] for var in read], **options)
    stacks.update(zip(new, ys))
    return tree.unflatten([*carry, *(stacks[atom] for atom in program.outputs[count:])])


def _block_length(length: int, snapshot: int, taped: int, budget: int) -> int | None:
    """A number of steps to run again at a time that fits the budget, dividing ``length`` if one near the best does."""

    def memory(block: int) -> int:
        # The steps left over are taped as they run. One step's own values are needed in any case.
        return length // block * snapshot + (block + length % block) * taped * (block > 1)

    best = max(math.isqrt(length * max(snapshot, taped // 16) // taped), 1)
    near = range(min(max(best // 2, 1), length), min(2 * best, length) + 1)
    fitting = [block for block in (*near, 1) if memory(block) <= budget]
    return min(fitting, key=lambda block: (block not in near, length % block != 0, memory(block)), default=None)


class _Sweeps:
    """The first steps run in whole blocks, each of which saves only where it started. The rest are taped.

    With a ``block`` of 0 all are taped.
    """

    def __init__(self, site: Site, step: StepAdjoint, block: int) -> None:
        self.site, self.step, self.block = site, step, block
        self.length = step.loop.length
        self.early = block and self.length // block * block
        self.has_late = not block or self.early < self.length

    def rule(self, *operands: Any) -> Any:
        consts, carry, xs = self.step.loop.split(operands)
        early_xs, late_xs = self._cut(xs)
        early_ys = late_ys = snapshots = tape = None
        if self.early:
            carry, (early_ys, snapshots) = self._run_blocks(consts, carry, early_xs)
        if self.has_late:
            body = functools.partial(self.step.forward, True)
            carry, (late_ys, tape) = _scan(self.site, body, self.length - self.early, consts, carry, late_xs)

        def pullback(given: Sequence[Cotangent]) -> list[Cotangent]:
            invariants, totals = self.step.invariants(operands), self.step.first_totals(given)
            early_dys, late_dys = self._cut([self._per_step(dy) for dy in self.step.loop.split_outputs(given)[1]])
            state, early_dxs, late_dxs = (step_number(self.length), totals), None, None
            if self.has_late:
                state, late_dxs = self._pull(invariants, state, (late_xs, tape, late_dys), self.length - self.early)
            if self.early:
                state, early_dxs = self._pull_blocks(invariants, state, (early_xs, snapshots, early_dys))
            dxs = self._join(early_dxs, late_dxs)
            if self.length == 0:  # no step has used the constants
                state = None, {index: total for index, total in state[1].items() if index in self.step.loop.carried}
            return [*self.step.results(given, state[1]), *dxs]

        passed = [operands[index] for index in self.site.params.get(PASSES, ())]
        return [*carry, *self._join(early_ys, late_ys), *passed], pullback

    def _pull(self, invariants: Any, state: Any, given: Any, length: Any) -> Any:
        state, (dxs, factors) = _scan(self.site, self.step.reverse, length, invariants, state, given, backwards=True)
        return (state[0], self.step.with_deferred(state[1], factors)), dxs

    def _run_blocks(self, consts: Any, carry: Any, xs: Any) -> Any:
        body = functools.partial(self.step.forward, False)

        def run(carry: Any, xs: Any) -> Any:
            after, (ys, _) = _scan(self.site, body, self.block, consts, carry, xs)
            return after, (ys, self.step.snapshot(carry))

        return lax.scan(run, carry, xs, self.early // self.block, self.site.params["reverse"])

    def _pull_blocks(self, invariants: Any, state: Any, given: Any) -> Any:
        replay = functools.partial(self.step.replay, True)

        def pull(state: Any, given: Any) -> Any:
            xs, snapshot, dys = given
            _, tape = _scan(self.site, replay, self.block, invariants, (state[0] - self.block, snapshot), xs)
            return self._pull(invariants, state, (xs, tape, dys), self.block)

        return lax.scan(pull, state, given, self.early // self.block, not self.site.params["reverse"])

    def _per_step(self, cotangent: Cotangent) -> Cotangent:
        if not isinstance(cotangent, Masked):
            return cotangent
        return Masked(cotangent.value, jnp.broadcast_to(cotangent.live, (self.length, *cotangent.live.shape[1:])))

    def _cut(self, stacks: Any) -> tuple[Any, Any]:
        """Arrays with an entry for each step, as those of the blocks and those of the rest."""
        if not self.early:
            return None, stacks
        edge = self.length - self.early if self.site.params["reverse"] else self.early
        early, late = [slice(edge), slice(edge, None)][:: -1 if self.site.params["reverse"] else 1]
        blocks = jax.tree.map(lambda x: x[early].reshape(self.early // self.block, self.block, *x.shape[1:]), stacks)
        return blocks, jax.tree.map(lambda x: x[late], stacks)

    def _join(self, blocks: Any, late: Any) -> Any:
        if blocks is None:
            return late
        early = jax.tree.map(lambda x: x.reshape(self.early, *x.shape[2:]), blocks)
        if late is None:
            return early
        parts = (late, early) if self.site.params["reverse"] else (early, late)
        return jax.tree.map(lambda *pair: lax.concatenate(pair, 0), *parts)
