"""Reversing a loop whose number of steps is not known in advance, in a fixed amount of memory.

Steps are grouped in blocks, and only one block is on the tape at a time. To tape a block, the loop runs again from
the nearest *snapshot* of its carry. The first pass leaves evenly spaced snapshots in a ring, and between two of
those a stack of further snapshots follows Griewank's binomial schedule. Any number of steps can be reversed in this
way; the time spent running steps again grows about as its logarithm.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ....ad.site import Site
from ....config import DefaultLoopMemory
from ....errors import LoopMemoryError
from ....ir.loops import allocate, load, step_number, store
from ....ir.types import describe_bytes
from ....ops.loops import batch_max, unless_finished
from .step import StepAdjoint

_KB, _MB = 2**10, 2**20
# With fewer snapshots on the stack, a long loop would take so many passes as to seem stuck.
_LEAST_STACK = 4
_DEFAULT_SNAPSHOTS = 8
# The schedule is optimal up to this many passes over a step, and merely right beyond.
_PASSES = 24


@dataclasses.dataclass(frozen=True)
class Plan:
    block: int  # steps on the tape
    ring: int  # snapshots taken by the first pass: 0, or an odd number from 3
    stack: int  # snapshots taken while reversing

    @staticmethod
    def choose(site: Site, snapshot: int, taped: int, nested: bool) -> Plan:
        """Sizes for a snapshot and a step's tape of these bytes.

        XLA fills a buffer before a loop may write to it, however few steps follow. So the buffers are far smaller
        than ``loop_memory`` would allow: each takes about as long to fill as a few dozen steps take to run.
        """

        def slots(size: int, least: int, usual: int, cheap_bytes: int) -> int:
            size = max(size, 1)
            return max(least, min(usual, 4 * _MB // size), min(cheap_bytes // size, 1024))

        # An inner loop fills its buffers at each outer step, and the outer tape would hold a ring for each.
        cheap = 2 * _KB if nested else 128 * _KB
        # A large array that changes in place is worth copying only once the tape is as large.
        block = max(slots(taped, 4, 32, cheap), snapshot // max(taped, 1))
        sizes = {"block": block, "ring": 0 if nested else slots(snapshot, 7, 15, cheap)}
        sizes["stack"] = slots(snapshot, 8, 12, cheap // 8)
        least = {"block": 1, "ring": 0, "stack": _LEAST_STACK}

        def memory(name: str) -> int:  # one step's values are needed in any case
            return (sizes[name] > 1) * sizes[name] * taped if name == "block" else sizes[name] * snapshot

        while sum(map(memory, sizes)) > budget_for(site, snapshot):
            largest = max((name for name in sizes if sizes[name] > least[name]), key=memory, default=None)
            if largest is None:
                raise out_of_memory(site, _LEAST_STACK * snapshot, f"for {_LEAST_STACK} copies of what it carries")
            sizes[largest] = max(sizes[largest] * 3 // 4, least[largest])
        odd_ring = sizes["ring"] - 1 + sizes["ring"] % 2
        return Plan(sizes["block"], odd_ring if odd_ring >= 3 else 0, sizes["stack"])


def budget_for(site: Site, snapshot: int) -> int:
    """The bytes that a loop may keep, if a snapshot takes these. The default grows rather than refuse a large carry."""
    limit = site.config.loop_memory
    return max(limit, _DEFAULT_SNAPSHOTS * snapshot) if isinstance(limit, DefaultLoopMemory) else limit


def out_of_memory(site: Site, needed: int, reason: str) -> LoopMemoryError:
    return LoopMemoryError(
        f"The {site.op.name} loop{site.where} needs at least {describe_bytes(needed)} for its reverse pass, {reason}, "
        f"but loop_memory is {describe_bytes(site.config.loop_memory)}. Pass config=mj.Config(loop_memory={needed}) "
        "or more, or use forward mode, which keeps nothing."
    )


def run_with_ring(step: StepAdjoint, plan: Plan, run_until: Callable[..., Any], state: Any) -> tuple[Any, Any]:
    """Run a loop whose ``state`` is ``(count, running, carry)``. Also returns the ring and its spacing in blocks.

    Block ``b`` goes to slot ``b % ring``, and the spacing doubles when the ring is full. As its size is odd, the new
    snapshots then land exactly on those at odd multiples of the old spacing, so none ever has to move.
    """

    def segment(outer: Any) -> Any:
        start, spacing, ring, state = outer
        ring = store(ring, lax.rem(start, step_number(plan.ring)), step.snapshot(state[2]))
        spacing = jnp.where(start == (plan.ring - 1) * spacing, 2 * spacing, spacing)
        stop = jnp.minimum(start + spacing, jnp.iinfo(start.dtype).max // plan.block)
        return stop, spacing, ring, run_until(stop * plan.block, state)

    ring = allocate([step.avals[index] for index in step.replayed], plan.ring)
    outer = step_number(0), step_number(1), ring, state
    _, spacing, ring, state = lax.while_loop(lambda outer: batch_max(outer[3][1]), segment, outer)
    return state, (ring, spacing)


class Reversal:
    """The reverse pass of a ``while`` that took ``count`` steps."""

    def __init__(self, step: StepAdjoint, invariants: Any, count: Any) -> None:
        self.step, self.invariants, self.count, self.steps = step, invariants, count, batch_max(count)

    def pull(self, first: Any, stop: Any, tape: Sequence[Any], totals: Any) -> Any:
        """Reverse the steps from ``first`` up to ``stop``, which are on the tape."""

        def pull_one(state: Any) -> Any:
            (number, totals), _ = self.step.reverse(self.invariants, state, ((), load(tape, state[0] - 1 - first), ()))
            return number, unless_finished(number >= self.count, totals, state[1])

        return lax.while_loop(lambda state: state[0] > first, pull_one, (stop, totals))[1]

    def pull_all(self, plan: Plan, initial: Sequence[Any], ring: Any, totals: Any) -> Any:
        """Reverse every step, given the ``ring`` from the first pass, or else only the ``initial`` snapshot."""
        blocks = (self.steps + plan.block - 1) // plan.block
        snapshots, spacing = ring or (None, blocks)
        avals = [self.step.avals[index] for index in self.step.replayed]
        advance, record = (functools.partial(self.step.replay, taping, self.invariants) for taping in (False, True))

        def run(body: Any, start: Any, stop: Any, snapshot: Any, tape: Any) -> Any:
            first, last = start * plan.block, jnp.minimum(stop * plan.block, self.steps)

            def run_one(state: Any) -> Any:
                number, snapshot, tape = state
                (following, new), taped = body((number, snapshot))
                new = unless_finished(number >= self.count, new, snapshot)
                return following, new, store(tape, number - first, taped)

            return lax.while_loop(lambda state: state[0] < last, run_one, (first, snapshot, tape))

        def push(end: Any, state: Any) -> Any:
            depth, starts, stack = state
            start = starts[depth]
            target = start + _hop(end - start, plan.stack - 1 - depth, plan.stack)
            _, snapshot, _ = run(advance, start, target, load(stack, depth), [])
            return depth + 1, starts.at[depth + 1].set(target), store(stack, depth + 1, snapshot)

        def pull_block(state: Any) -> Any:
            end, (depth, starts, stack), tape, totals = state
            is_behind = lambda state: state[1][state[0]] < end - 1
            depth, starts, stack = lax.while_loop(is_behind, functools.partial(push, end), (depth, starts, stack))
            stop, _, tape = run(record, end - 1, end, load(stack, depth), tape)
            return end - 1, (depth - 1, starts, stack), tape, self.pull((end - 1) * plan.block, stop, tape, totals)

        def pull_segment(state: Any) -> Any:
            end, (_, starts, stack), tape, totals = state
            start = step_number(0) if snapshots is None else (end - 1) // spacing * spacing
            snapshot = initial if snapshots is None else load(snapshots, start % plan.ring)
            pushed = step_number(0), starts.at[0].set(start), store(stack, 0, snapshot)
            return lax.while_loop(lambda state: state[0] > start, pull_block, (end, pushed, tape, totals))

        stack = step_number(0), jnp.zeros(plan.stack, blocks.dtype), allocate(avals, plan.stack)
        state = blocks, stack, allocate([var.aval for var in self.step.taped], plan.block), totals
        if snapshots is None:
            return pull_segment(state)[3]
        return lax.while_loop(lambda state: state[0] > 0, pull_segment, state)[3]


def _hop(distance: Any, slots: Any, most_slots: int) -> Any:
    """How many blocks to advance before the next snapshot, to reverse ``distance`` blocks with so many ``slots``.

    With ``s`` slots and ``r`` passes, ``C(s + r, r)`` blocks can be reversed, of which the first ``r / (s + r)`` are
    left for later, when they have had one of their passes.
    """
    reach = [[min(math.comb(s + r, r), 2**31 - 1) for r in range(_PASSES)] for s in range(most_slots)]
    passes = jnp.sum(jnp.asarray(np.array(reach, np.int32))[slots] < distance)
    share = distance // (slots + passes) * passes + distance % (slots + passes) * passes // (slots + passes)
    return jnp.where(slots == 1, distance - 1, jnp.maximum(share, 1))
