"""The derivative of one step of a loop, as steps for the loops that run it forwards, again, and backwards.

The reverse loop carries *totals*: by input position, the cotangent of each carried value, and for each constant the
sum so far. Each has one form throughout. Steps are numbered from 0 in the order in which they first ran.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from .... import _compat
from ...._compat import Aval
from ....ad import cotangents
from ....ad.cotangents import Cotangent, Masked, common_form, dense_form, to_form
from ....ad.derivatives import Adjoint
from ....ad.recompute import recompute
from ....ad.site import Site
from ....ir.effects import without_effects
from ....ir.loops import PASSES, Loop, invariant_ops, strides
from ....ir.program import Atom, Op, Program, Var, free_variables
from ....ir.traits import CHECKPOINTS, READS
from ....ir.types import device_bytes, is_differentiable, nbytes
from ....passes.loops.passing import passing, read_by_loops
from ....passes.loops.weight_gradients import defer_gradients, product_gradients
from ....passes.loops.weights import with_unmasked_products
from ....passes.remat.min_cut import save_little
from .activity import is_nested, loop_activity


class StepAdjoint:
    """A loop's body, differentiated once. ``taped`` is what a step saves, and ``forms`` are those of the totals."""

    def __init__(self, site: Site, loop: Loop) -> None:
        self.site, self.loop, self.avals = site, loop, loop.body.in_avals
        self.active = loop_activity(loop, site)
        self._is_tuned = site.config.fast_rules
        read = read_by_loops(loop.body) if self._is_tuned else ()
        self._passed = [index for index in read if index < loop.const_count and self.active[index]]
        self._y_forms = [_layer_form(form) for form in loop.split_outputs(site.cotangents or ())[1]]
        self.forms: dict[int, Cotangent] = {}
        adjoint = self._settled_adjoint()
        self._add_constants(adjoint)

        # A counter's value follows from the step's number, so it is never saved.
        self.strides = strides(adjoint.forward, loop)
        adjoint = self._lean(adjoint)
        deferrable = product_gradients(adjoint, self._may_wait())
        self.deferred = deferrable if deferrable and site.is_tuned_for_cpu else {}
        self._adjoint = defer_gradients(adjoint, self.deferred)
        forward, kept = self._adjoint.forward, self._adjoint.kept
        self._kept_carry = [index for index in kept if index in loop.carried and index not in self.strides]
        self.taped: list[Var] = [*(forward.inputs[index] for index in self._kept_carry), *self._adjoint.saved]

    # ---- differentiating the body

    def _given(self, per_output: Sequence[Any]) -> dict[int, Any]:
        """By input position, the cotangents (or forms) of the op's outputs that the totals start from."""
        passed = zip(self.site.params.get(PASSES, ()), per_output[len(self.loop.body.outputs) :])
        return dict([*zip(self.loop.carried, per_output), *passed])

    def _settled_adjoint(self) -> Adjoint:
        """Differentiate the body until the forms that come out of it are those that went in."""
        site, loop, given = self.site, self.loop, self._given(self.site.cotangents or ())
        body = passing(loop.body, self._passed) if self._is_tuned else loop.body
        if site.context.fast:
            body = with_unmasked_products(body, set(body.inputs[: loop.const_count]))
        for index in (*loop.carried, *self._passed):
            if self.active[index] and is_differentiable(aval := self.avals[index]):
                start = given.get(index)
                self.forms[index] = common_form([start, dense_form(aval)], aval)
        explained = len(site.inner)
        while True:
            del site.inner[explained:]
            adjoint = site.adjoint(body, self.active, self._seeds(self.forms, self._y_forms))
            found = adjoint.forms
            widened = {i: common_form([form, found[i]], self.avals[i]) for i, form in self.forms.items()}
            if widened == self.forms:
                return adjoint
            self.forms = widened

    def _seeds(self, totals: Mapping[int, Any], ys: Sequence[Any]) -> list[Any]:
        return [*map(totals.get, self.loop.carried), *ys, *map(totals.get, self._passed)]

    def _add_constants(self, adjoint: Adjoint) -> None:
        given = self._given(self.site.cotangents or ())
        for index, found in enumerate(adjoint.forms[: self.loop.const_count]):
            if found is not None and index not in self.forms:
                start = given.get(index)
                if start is None:  # a loop with no steps discards its constants
                    forms = [found, None] if self.loop.test is not None else [found]
                else:  # what is added to a cotangent with no mask leaves it with none
                    forms = [found, start] if isinstance(start, Masked) else [start]
                self.forms[index] = common_form(forms, self.avals[index])

    def _lean(self, adjoint: Adjoint) -> Adjoint:
        loop, forward = self.loop, adjoint.forward
        consts, _, xs = loop.split(forward.inputs)
        fixed = [*consts, *(forward.inputs[index] for index, stride in self.strides.items() if not stride)]
        always = set(invariant_ops(forward, fixed))
        if not self._is_tuned:
            return recompute(adjoint, always.__contains__, barrier=False)
        at_hand = {*consts, *xs, *(forward.inputs[index] for index in self.strides)}
        at_hand.update(loop.split_outputs(adjoint.outputs)[1])  # type: ignore[arg-type]

        def keeps_too_much(op: Op) -> bool:
            """An outer loop may change the array, and would save all of it for the sake of the elements read."""
            return op.name in READS and nbytes(op.inputs[0].aval) > loop.length * nbytes(op.outputs[0].aval)

        may_be_saved_whole = is_nested(self.site) and isinstance(loop.length, int)
        return save_little(
            adjoint,
            lambda var: 0 if var in at_hand else nbytes(var.aval),
            always,
            lambda op: may_be_saved_whole and keeps_too_much(op) and op.inputs[0] in at_hand,
        )

    def _may_wait(self) -> list[int]:
        """The constants whose gradients may wait. Not under ``jax.checkpoint``, which asks for a short tape."""
        is_checkpointed = any(op.name in CHECKPOINTS for op in self.loop.body.ops)
        if self.loop.test is not None or is_checkpointed:
            return []
        return [index for index in range(self.loop.const_count) if index not in self._passed]

    # ---- sizes

    @property
    def taped_bytes(self) -> int:
        """What each step adds to the tape on one device, beyond the loop's own results."""
        results = self.loop.split_outputs(self._adjoint.outputs)[1]
        factors = jax.tree.leaves(self._adjoint.cotangents[-1])
        stacked = {*self.taped, *factors}.difference(results, self.loop.split(self._adjoint.forward.inputs)[2])
        return sum(device_bytes(atom.aval) for atom in stacked)

    @property
    def snapshot_bytes(self) -> int:
        return sum(device_bytes(self.avals[index]) for index in self.replayed)

    # ---- forwards

    def forward(self, taping: bool, consts: Any, carry: Any, xs: Any = ()) -> Any:
        """``carry, (ys, taped)``: the step with its effects."""
        program, count = self._adjoint.forward, len(self.loop.body.outputs)
        outputs = [*program.outputs[:count], *(self.taped if taping else ())]
        results = Program(program.inputs, program.ops, outputs).pruned().run(*consts, *carry, *xs)
        carry, ys = self.loop.split_outputs(results)
        return carry, (ys, results[count:])

    @functools.cached_property
    def _replay(self) -> tuple[list[int], Program]:
        program, loop = self._adjoint.forward, self.loop
        results: dict[int, Atom] = dict(zip(loop.carried, program.outputs))
        changing = [index for index in loop.carried if index not in self.strides]
        needed: list[int] = []
        while True:
            pure = without_effects(program, [*(results[index] for index in needed), *self.taped])
            read = set(free_variables(pure.ops, pure.outputs))
            found = [index for index in changing if index in needed or program.inputs[index] in read]
            if found == needed:
                return needed, pure
            needed = found

    @property
    def replayed(self) -> list[int]:
        """The positions of the carried values from which the tape follows. May raise ``NotRepeatableError``."""
        return self._replay[0]

    def snapshot(self, carry: Sequence[Any]) -> list[Any]:
        return [carry[index - self.loop.const_count] for index in self.replayed]

    def replay(self, taping: bool, invariants: Any, state: Any, xs: Any = ()) -> Any:
        """From ``(number, snapshot)``, ``(number + 1, snapshot), taped``: the step without its effects."""
        (needed, program), (number, snapshot) = self._replay, state
        outputs = program.outputs if taping else program.outputs[: len(needed)]
        inputs = self._inputs(invariants, number, dict(zip(needed, snapshot)), xs)
        results = Program([program.inputs[i] for i in inputs], program.ops, outputs).pruned().run(*inputs.values())
        return (number + 1, results[: len(needed)]), results[len(needed) :]

    def invariants(self, operands: Sequence[Any]) -> Any:
        """What all the steps share: the constants, and where the counters start."""
        return list(operands[: self.loop.const_count]), {index: operands[index] for index in self.strides}

    def _inputs(self, invariants: Any, number: Any, carry: Mapping[int, Any], xs: Sequence[Any]) -> dict[int, Any]:
        consts, starts = invariants
        inputs = {**dict(enumerate(consts)), **starts, **carry, **dict(enumerate(xs, self.loop.carried.stop))}
        for index, stride in self.strides.items():
            if stride:
                aval = self.avals[index]
                inputs[index] = _compat.convert(
                    starts[index] + number.astype(aval.dtype) * stride, aval.dtype, aval.weak_type
                )
        return inputs

    # ---- backwards

    def reverse(self, invariants: Any, state: Any, given: Any) -> Any:
        """From ``(number + 1, totals)`` and ``(xs, taped, cotangents of ys)``, ``(number, totals), (dxs, factors)``."""
        adjoint, loop, count = self._adjoint, self.loop, len(self._kept_carry)
        (number, totals), (xs, taped, dys) = state, given
        number = number - 1
        inputs = self._inputs(invariants, number, dict(zip(self._kept_carry, taped)), xs)
        residuals = [*(inputs[index] for index in adjoint.kept), *taped[count:]]
        *found, factors = adjoint.run_reverse(residuals, self._seeds(totals, dys))
        for index in totals:
            if index < loop.const_count and index not in self._passed:
                found[index] = cotangents.add(totals[index], found[index])
        each = zip(loop.split(found)[2], loop.split(self.avals)[2])
        return (number, self._conformed(found)), ([cotangents.settle(dx, aval) for dx, aval in each], factors)

    def _conformed(self, found: Any) -> dict[int, Cotangent]:
        return {index: to_form(found[index], form, self.avals[index]) for index, form in self.forms.items()}

    def first_totals(self, per_output: Sequence[Cotangent]) -> dict[int, Cotangent]:
        given = self._given(per_output)
        return self._conformed({index: given.get(index) for index in self.forms})

    def with_deferred(self, totals: Mapping[int, Cotangent], factors: Mapping[int, Any]) -> dict[int, Cotangent]:
        """The totals, with the gradients that waited for the stacked ``factors`` added."""
        sums = {i: cotangents.add(totals[i], self.deferred[i].over_all_steps(stack)) for i, stack in factors.items()}
        return self._conformed({**totals, **sums})

    def results(self, per_output: Sequence[Cotangent], totals: Mapping[int, Cotangent]) -> list[Cotangent]:
        """The cotangents of the constants and of the initial carry."""
        passed = {index: given for index, given in self._given(per_output).items() if index < self.loop.const_count}
        return [{**passed, **totals}.get(index) for index in range(self.loop.carried.stop)]


def _layer_form(form: Cotangent) -> Aval | Masked | None:
    return jax.tree.map(_compat.layer_aval, form)
