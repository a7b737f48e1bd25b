"""One description for ``scan`` and ``while``, and how activity flows round it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax

from .. import _compat
from ..ad.activity import bits, dependencies, union
from ..ad.context import Context
from ..ad.site import Site
from .program import Atom, Const, Op, Program, Var
from .read import program_of
from .stage import stage

T = TypeVar("T")

LOOPS = ("scan", "while")
# The parameter that lists the operands which a loop or a branch also returns, last. See `passing`.
PASSES = "mooncake_passes"


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """``body`` maps ``(*consts, *carry, *xs)`` to ``(*carry, *ys)``, and its inputs match the op's operands."""

    body: Program
    const_count: int
    carry_count: int
    test: Program | None = None  # for a `while`, from `(*consts, *carry)` to whether to go on
    length: Any = None  # for a `scan`

    @staticmethod
    def of(op: Op) -> Loop:
        if op.name == "scan":
            return Loop(program_of(op.params["jaxpr"]), *_compat.scan_counts(op.params), length=op.params["length"])
        test, body = program_of(op.params["cond_jaxpr"]), program_of(op.params["body_jaxpr"])
        if ("while", test) not in body.memo:
            body.memo["while", test] = _while(test, body, op.params["cond_nconsts"], op.params["body_nconsts"])
        return body.memo["while", test]

    @property
    def carried(self) -> range:
        """The positions of the carry among the inputs."""
        return range(self.const_count, self.const_count + self.carry_count)

    @property
    def may_be_empty(self) -> bool:
        return not (isinstance(self.length, int) and self.length > 0)

    def split(self, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Anything given for each input, as that for the constants, the carry and the ``xs``."""
        start, stop = self.carried.start, self.carried.stop
        return list(inputs[:start]), list(inputs[start:stop]), list(inputs[stop:])

    def split_outputs(self, outputs: Sequence[T]) -> tuple[list[T], list[T]]:
        """Anything given for each output, as that for the carry and the ``ys``."""
        return list(outputs[: self.carry_count]), list(outputs[self.carry_count : len(self.body.outputs)])

    def goes_on(self, consts: Sequence[Any], carry: Sequence[Any]) -> Any:
        assert self.test is not None
        return self.test.run(*consts, *carry)[0]

    def sources(self, context: Context) -> tuple[list[int], list[int]]:
        """The operands that can reach each input of the body, and each output, after any number of steps."""
        library_call = dependencies(self.body, context)
        inputs = [1 << index for index in range(len(self.body.inputs))]
        while True:
            outputs = list(map(functools.cache(functools.partial(union, inputs)), library_call))
            if all(found | inputs[index] == inputs[index] for index, found in zip(self.carried, outputs)):
                return inputs, outputs
            for index, found in zip(self.carried, outputs):
                inputs[index] |= found

    def activity(self, site: Site) -> list[bool]:
        """The inputs of the body that lie between an active operand and a wanted output."""
        inputs, outputs = self.sources(site.context)
        carry, ys = self.split_outputs(site.wanted)
        active, wanted = bits(site.active), union(inputs, bits(carry) << self.const_count)
        wanted |= union(outputs, bits([*carry, *ys]))
        return [bool(found & active and wanted >> index & 1) for index, found in enumerate(inputs)]

    def tests_tangent(self, site: Site) -> bool:
        """Whether, in a program that should be linear, the number of steps depends on the tangent."""
        return bool(self._test_sources(site.context) & bits(site.active))

    def _test_sources(self, context: Context) -> int:
        if self.test is None or not context.linear:
            return 0
        return union(self.sources(context)[0], dependencies(self.test, context)[0])


def loop_dependencies(op: Op, context: Context) -> list[int]:
    loop = Loop.of(op)
    inputs, outputs = loop.sources(context)
    if loop.may_be_empty:
        outputs[: loop.carry_count] = loop.split(inputs)[1]
    deciding = loop._test_sources(context)
    return [*(found | deciding for found in outputs), *(1 << index for index in op.params.get(PASSES, ()))]


def _while(test: Program, body: Program, test_consts: int, body_consts: int) -> Loop:
    def unused(variables: Sequence[Var]) -> list[Var]:
        return [Var(var.aval) for var in variables]

    inputs = [*test.inputs[:test_consts], *unused(body.inputs[:body_consts]), *test.inputs[test_consts:]]
    test = Program(inputs, test.ops, test.outputs)
    body = Program([*unused(inputs[:test_consts]), *body.inputs], body.ops, body.outputs)
    loop = Loop(body, test_consts + body_consts, len(body.outputs), test)
    return _in_lockstep(loop, test) if test.out_avals[0].shape else loop


def _in_lockstep(loop: Loop, test: Program) -> Loop:
    """``vmap`` leaves a loop that has a test for each example. It runs while any goes on, and the rest stand still."""

    def step(*args: Any) -> list[Any]:
        (running,) = test.run(*args)
        pairs = zip(loop.body.run(*args), loop.split(args)[1])
        return [
            lax.select(lax.broadcast_in_dim(running, new.shape, range(running.ndim)), new, old) for new, old in pairs
        ]

    avals = loop.body.in_avals
    any_running, _ = stage(lambda *args: jnp.any(test.run(*args)[0]), *avals, inline=False)
    return dataclasses.replace(loop, body=stage(step, *avals, inline=False)[0], test=any_running)


def strides(body: Program, loop: Loop) -> dict[int, int]:
    """By input position, how much a step adds to each carried integer counter; 0 for anything that never changes."""
    producers: dict[Atom, Op] = {var: op for op in body.ops for var in op.outputs}
    found = {}
    for index, result in zip(loop.carried, body.outputs):
        var, op = body.inputs[index], producers.get(result)
        if result is var:
            found[index] = 0
        elif op is not None and op.name in ("add", "sub") and jnp.issubdtype(var.aval.dtype, jnp.signedinteger):
            old, change = op.inputs[::-1] if op.name == "add" and op.inputs[1] is var else op.inputs
            if old is var and isinstance(change, Const) and not change.is_traced and not change.aval.shape:
                found[index] = int(change.value) * (1 if op.name == "add" else -1)
    return found


def is_nested(site: Site) -> bool:
    """Whether the op is in the body of a loop, which will keep once for each of its steps whatever this keeps."""
    # A fast rule only restates its loop, with other ops around it.
    return any(op.name in LOOPS and not rule.fast for op, rule in site.context.enclosing[:-1])
