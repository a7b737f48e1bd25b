"""``scan``: the tape is stacked beside the results, or, if that would pass ``loop_memory``, made a block at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .... import _compat
from ....engine.cotangents import Cotangent, Masked, zeros
from ....engine.registry import built_in
from ....engine.site import Site
from ....program.stage import stage
from .checkpoints import describe_bytes, out_of_memory
from .effects import NotRepeatableError
from .forward import PushedLoop
from .loop import PASSES, Loop, loop_dependencies
from .passing import passing
from .step import Step, step_number


@built_in("forward", "scan", dependencies=loop_dependencies)
def scan_forward(site: Site) -> Callable[..., Any]:
    pushed = PushedLoop(site, Loop.of(site.op))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return pushed.results(*pushed.body.scan(*pushed.arguments(primals, tangents), **_options(site)))

    return rule


@built_in("reverse", "scan", masks=True, dependencies=loop_dependencies)
def scan_reverse(site: Site) -> Callable[..., Any]:
    loop = Loop.of(site.op)
    step, length, budget = Step(site, loop), loop.length, site.config.loop_memory
    if not isinstance(length, int) or length <= 1 or length * step.taped_bytes <= budget:
        deferred = f"; {len(step.deferred)} weight gradient(s) after the loop" if step.deferred else ""
        site.note(f"tapes all {length} steps, {describe_bytes(step.taped_bytes)} each{deferred}")
        return _Sweeps(site, step, block=None).rule
    try:
        block = _block_length(length, step.snapshot_bytes, step.taped_bytes, budget)
    except NotRepeatableError as effect:
        raise out_of_memory(site, length * step.taped_bytes, f"as {effect} in it cannot be run again") from None
    if block is None:
        site.inner.clear()
        return _as_while(site, loop)
    site.note(
        f"checkpoints {length} steps in blocks of {block}: {describe_bytes(step.snapshot_bytes)} for each block, "
        f"{describe_bytes(step.taped_bytes)} for each step of one"
    )
    return _Sweeps(site, step, block).rule


def _options(site: Site, length: Any = None, backwards: bool = False) -> dict[str, Any]:
    length = site.params["length"] if length is None else length
    return {"length": length, "reverse": site.params["reverse"] != backwards, "unroll": site.params["unroll"]}


def _block_length(length: int, snapshot: int, taped: int, budget: int) -> int | None:
    """A number of steps to run again at a time that fits the budget, dividing ``length`` if one near the best does."""

    def memory(block: int) -> int:  # the steps left over are taped as they run
        return length // block * snapshot + (block + length % block) * taped

    best = max(math.isqrt(length * max(snapshot, taped // 16) // taped), 1)
    near = range(min(max(best // 2, 1), length), min(2 * best, length) + 1)
    fitting = [block for block in near if memory(block) <= budget]
    return min(fitting, key=lambda block: (length % block != 0, memory(block)), default=None)


class _Sweeps:
    """The first steps run in whole blocks, each of which saves only where it started. The rest are taped."""

    def __init__(self, site: Site, step: Step, block: int | None) -> None:
        self.site, self.step, self.block = site, step, block
        self.length = step.loop.length
        self.early = 0 if block is None else self.length // block * block
        self.has_late = block is None or self.early < self.length
        self.backward = step.reverse()

    def rule(self, *operands: Any) -> Any:
        consts, carry, xs = self.step.loop.split(operands)
        early_xs, late_xs = self._cut(xs)
        early_ys = late_ys = snapshots = tape = None
        if self.early:
            carry, (early_ys, snapshots) = self._run_blocks(consts, carry, early_xs)
        if self.has_late:
            options = _options(self.site, self.length - self.early)
            spare = self.step.unread(late_xs) if self.site.context.fast else ()
            carry, (late_ys, tape) = self.step.forward(taping=True).scan(consts, carry, late_xs, spare, **options)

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
        options = _options(self.site, length, backwards=True)
        spare = given[1] if self.site.context.fast else ()
        (number, totals), (dxs, factors) = self.backward.scan(invariants, state, given, spare, **options)
        return (number, self.step.with_deferred(totals, factors)), dxs

    def _run_blocks(self, consts: Any, carry: Any, xs: Any) -> Any:
        body = self.step.forward(taping=False)

        def run(carry: Any, xs: Any) -> Any:
            after, (ys, _) = body.scan(consts, carry, xs, **_options(self.site, self.block))
            return after, (ys, self.step.snapshot(carry))

        return lax.scan(run, carry, xs, self.early // self.block, self.site.params["reverse"])

    def _pull_blocks(self, invariants: Any, state: Any, given: Any) -> Any:
        replay = self.step.replay(taping=True)

        def pull(state: Any, given: Any) -> Any:
            xs, snapshot, dys = given
            _, tape = replay.scan(invariants, (state[0] - self.block, snapshot), xs, **_options(self.site, self.block))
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


def _as_while(site: Site, loop: Loop) -> Callable[..., Any]:
    """For a budget too small for one level of checkpoints: a ``while`` has as many levels as it needs."""
    length = loop.length

    def restated(*operands: Any) -> list[Any]:
        consts, carry, xs = loop.split(operands)

        def step(state: Any) -> Any:
            number, carry, ys = state
            at = length - 1 - number if site.params["reverse"] else number
            layers = (lax.dynamic_index_in_dim(x, at, keepdims=False, allow_negative_indices=False) for x in xs)
            carry, new = loop.split_outputs(loop.body.run(*consts, *carry, *layers))
            return number + 1, carry, [lax.dynamic_update_index_in_dim(y, v, at, 0) for y, v in zip(ys, new)]

        ys = [zeros(_compat.stacked_aval(aval, length)) for aval in loop.split_outputs(loop.body.out_avals)[1]]
        # With `<` for its test, it would be recognised as a scan again.
        _, carry, ys = lax.while_loop(lambda state: state[0] != length, step, (step_number(), carry, ys))
        return [*carry, *ys]

    site.note("too long for one level of checkpoints, so it runs as a while loop")
    program = passing(stage(restated, *site.avals)[0], site.params.get(PASSES, ()))
    return site.adjoint(program, site.active, site.cotangents or ()).as_rule()
