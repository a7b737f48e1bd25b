"""``while``: the first pass counts the steps, and the reverse pass tapes them a block at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from .... import _compat
from ....ad import contract
from ....ad.cotangents import Cotangent
from ....ad.registry import built_in
from ....ad.site import Site
from ....errors import LoopMemoryError
from ....ir.effects import NotRepeatableError
from ....ir.loops import PASSES, Loop, allocate, step_number, store
from ....ir.types import describe_bytes
from ..divergence import divergent_axes, require_no_shared_cotangent
from .activity import is_nested, loop_dependencies, tests_tangent
from .checkpoints import Plan, Reversal, out_of_memory, run_with_ring
from .forward import PushedLoop
from .step import StepAdjoint


@built_in("forward", "while", dependencies=loop_dependencies)
def while_forward(site: Site) -> Callable[..., Any]:
    loop = Loop.of(site.op)
    pushed = PushedLoop(site, loop)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        consts, carry, _ = pushed.arguments(primals, tangents)

        def test(carry: Any) -> Any:
            return loop.goes_on(primals[: loop.const_count], [x for x, _ in carry])

        return pushed.results(lax.while_loop(test, lambda carry: pushed.step(consts, carry)[0], carry))

    return rule


@built_in("reverse", "while", masks=True, dependencies=loop_dependencies)
def while_reverse(site: Site) -> Callable[..., Any]:
    loop = Loop.of(site.op)
    if tests_tangent(loop, site):
        raise contract.not_linear(site)
    step = StepAdjoint(site, loop)
    require_no_shared_cotangent(site, [*map(step.forms.get, range(len(site.avals)))])
    try:
        strategy = _checkpointed(site, step) if step.taped else _counted(site, step)
    except NotRepeatableError as effect:
        strategy = _taped(site, step, str(effect))

    def rule(*operands: Any) -> Any:
        carry, pull = strategy(operands)

        def pullback(given: Sequence[Cotangent]) -> list[Cotangent]:
            return step.results(given, pull(step.first_totals(given)))

        return [*carry, *(operands[index] for index in site.params.get(PASSES, ()))], pullback

    return rule


# From the operands to the final carry, and a function from the totals after the last step to those before the first.
Strategy = Callable[[Sequence[Any]], tuple[Sequence[Any], Callable[[Any], Any]]]


def _first_pass(step: StepAdjoint, operands: Sequence[Any]) -> tuple[Callable[..., Any], Any]:
    """``run_until(count or None, state)``, and the first state. The test is carried, as it may have effects."""
    consts, carry, _ = step.loop.split(operands)
    body = functools.partial(step.forward, False, consts)

    def run_one(state: Any) -> Any:
        carry, _ = body(state[2])
        return state[0] + 1, step.loop.goes_on(consts, carry), carry

    def run_until(stop: Any, state: Any) -> Any:
        goes_on = lambda state: state[1] if stop is None else state[1] & (state[0] < stop)
        return lax.while_loop(goes_on, run_one, state)

    return run_until, (step_number(), step.loop.goes_on(consts, carry), carry)


def _saved_count(site: Site, count: Any) -> Callable[[], Any]:
    """Keep the number of steps for the reverse pass, each device's own if they differ.

    It is saved as varying, but the counters computed from it must be typed as shared, as they were in the loop.
    JAX has no cast in that direction, so a second loop counts up to it.
    """
    if not (axes := divergent_axes(site.op)):
        return lambda: count
    own = _compat.pvary(count, tuple(axes - jax.typeof(count).mat.varying))
    return lambda: lax.while_loop(lambda number: number < own, lambda number: number + 1, step_number())


def _counted(site: Site, step: StepAdjoint) -> Strategy:
    site.note("keeps only the number of steps")

    def strategy(operands: Sequence[Any]) -> Any:
        run_until, state = _first_pass(step, operands)
        count, _, carry = run_until(None, state)
        saved = _saved_count(site, count)
        return carry, lambda totals: _pull_from_tape(step, operands, saved(), [], totals)

    return strategy


def _pull_from_tape(step: StepAdjoint, operands: Sequence[Any], count: Any, tape: Sequence[Any], totals: Any) -> Any:
    reversal = Reversal(step, step.invariants(operands), count)
    return reversal.pull(0, reversal.steps, tape, totals)


def _checkpointed(site: Site, step: StepAdjoint) -> Strategy:
    # Each device would fill a ring in its own way, whatever the types of the snapshots say.
    plan = Plan.choose(site, step.snapshot_bytes, step.taped_bytes, is_nested(site) or bool(divergent_axes(site.op)))
    site.note(
        f"checkpoints: tapes {plan.block} steps at a time, {describe_bytes(step.taped_bytes)} each, from "
        f"{plan.ring + plan.stack} snapshots of {describe_bytes(step.snapshot_bytes)}"
    )

    def strategy(operands: Sequence[Any]) -> Any:
        run_until, state = _first_pass(step, operands)
        (count, _, carry), ring = (
            run_with_ring(step, plan, run_until, state) if plan.ring else (run_until(None, state), None)
        )
        saved = _saved_count(site, count)

        def pull(totals: Any) -> Any:
            reversal = Reversal(step, step.invariants(operands), saved())
            return reversal.pull_all(plan, step.snapshot(state[2]), ring, totals)

        return carry, pull

    return strategy


def _taped(site: Site, step: StepAdjoint, effect: str) -> Strategy:
    """A step that needs the result of an effect cannot run again, so all of them must fit on the tape."""
    budget, each = site.config.loop_memory, max(step.taped_bytes, 1)
    # The whole tape is filled with zeros at every call, so very short entries do not get all of a large budget.
    capacity = min(budget // each, max(budget // 1024, 2**16))
    if not capacity:
        raise out_of_memory(site, each, f"for each step, as {effect} in it cannot be run again")
    site.note(f"tapes up to {capacity} steps, {describe_bytes(each)} each, as {effect} cannot be run again")
    where = site.where

    def checked(count: Any) -> Any:
        if count.max(initial=0) > capacity:
            raise LoopMemoryError(
                f"The while loop{where} took {count.max()} steps, but with loop_memory={budget} its tape holds "
                f"{capacity}, and as {effect} in it cannot be run again it cannot be checkpointed. "
                "Raise Config.loop_memory, or use forward mode, which keeps nothing."
            )
        return count

    def strategy(operands: Sequence[Any]) -> Any:
        consts, carry, _ = step.loop.split(operands)
        body = functools.partial(step.forward, True, consts)

        def run_one(state: Any) -> Any:
            count, carry, tape = state
            carry, (_, taped) = body(carry)
            return count + 1, carry, store(tape, count, taped)

        state = step_number(), carry, allocate([var.aval for var in step.taped], capacity)
        count, carry, tape = lax.while_loop(lambda state: step.loop.goes_on(consts, state[1]), run_one, state)
        saved = _saved_count(site, count)

        def pull(totals: Any) -> Any:
            like = jax.ShapeDtypeStruct((), count.dtype)
            fitting = jax.pure_callback(checked, like, saved(), vmap_method="expand_dims")
            return _pull_from_tape(step, operands, fitting, tape, totals)

        return carry, pull

    return strategy
