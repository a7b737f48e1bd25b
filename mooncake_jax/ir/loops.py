"""One description for ``scan`` and ``while``, and the pieces that loops are built from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax

from .. import _compat
from .._compat import Aval
from .program import Atom, Const, Op, Program, Var
from .read import program_of
from .scans import scan
from .stage import stage
from .traits import UNREPEATABLE, is_cheap_elementwise
from .types import is_differentiable, placeholder

T = TypeVar("T")

# Parameters that a pass adds, with `annotated`, for the rule of a loop or a branch to read.
PASSES = "mooncake_passes"  # the positions of operands that it also returns, last: see `passes/loops/passing.py`
RESERVED = "mooncake_reserved"  # the bytes of its `loop_memory` that were spent on what was moved out of it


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
            loop = Loop.as_written(op)
            body.memo["while", test] = _in_lockstep(loop) if test.out_avals[0].shape else loop
        return body.memo["while", test]

    @staticmethod
    def as_written(op: Op) -> Loop:
        """Under ``vmap``, the test of a ``while`` then has an answer for each example."""
        if op.name == "scan":
            return Loop.of(op)
        test, body = program_of(op.params["cond_jaxpr"]), program_of(op.params["body_jaxpr"])
        return _while(test, body, op.params["cond_nconsts"], op.params["body_nconsts"])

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

    def rebuilt(self, op: Op, step: Callable[..., Any], consts: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
        """The final carry and the ``ys`` of a loop like ``op``, whose body is ``step(carry, xs) -> (carry, ys)``."""
        if self.test is None:
            return scan(step, carry, xs, **{name: op.params[name] for name in ("length", "reverse", "unroll")})
        return lax.while_loop(lambda carry: self.goes_on(consts, carry), lambda carry: step(carry, ())[0], carry), ()


def _while(test: Program, body: Program, test_consts: int, body_consts: int) -> Loop:
    def unused(variables: Sequence[Var]) -> list[Var]:
        return [Var(var.aval) for var in variables]

    inputs = [*test.inputs[:test_consts], *unused(body.inputs[:body_consts]), *test.inputs[test_consts:]]
    test = Program(inputs, test.ops, test.outputs)
    body = Program([*unused(inputs[:test_consts]), *body.inputs], body.ops, body.outputs)
    return Loop(body, test_consts + body_consts, len(body.outputs), test)


def _in_lockstep(loop: Loop) -> Loop:
    """``vmap`` leaves a loop that has a test for each example. It runs while any goes on, and the rest stand still."""
    test: Any = loop.test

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


def annotated(op: Op, **params: Any) -> Op:
    """``op`` with parameters that JAX does not know. Its body, which is what runs, is the op without them."""
    body = op.alone()
    body = Program(body.inputs, body.ops, [*body.outputs, *(body.inputs[index] for index in params.get(PASSES, ()))])
    outputs = [*op.outputs, *(Var(op.inputs[index].aval) for index in params.get(PASSES, ()))]
    return dataclasses.replace(op, outputs=outputs, params={**op.params, **params}, body=body)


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
    return is_cheap_elementwise(op) or not (op.has_jaxprs or op.name in UNREPEATABLE or op.body)


def is_free(op: Op) -> bool:
    """Whether ``op`` costs less inside a loop, where XLA fuses it away, than its result would in memory."""
    is_index = all(not var.aval.shape and not is_differentiable(var.aval) for var in op.outputs)
    return op.name in ("broadcast_in_dim", "iota") or (is_index and all(not atom.aval.shape for atom in op.inputs))


def step_number(value: Any = 0) -> Any:
    return jnp.asarray(value, jnp.result_type(int))


def allocate(avals: Sequence[Aval], count: int) -> list[Any]:
    return [placeholder(_compat.stacked_aval(aval.update(weak_type=False), count)) for aval in avals]


def load(buffers: Sequence[Any], slot: Any) -> list[Any]:
    return [lax.dynamic_index_in_dim(x, slot, keepdims=False, allow_negative_indices=False) for x in buffers]


def store(buffers: Sequence[Any], slot: Any, values: Sequence[Any]) -> list[Any]:
    pairs = zip(buffers, values, strict=True)
    return [lax.dynamic_update_index_in_dim(x, value, slot, 0, allow_negative_indices=False) for x, value in pairs]


def as_while(op: Op, loop: Loop) -> Program:
    """A ``scan`` as a ``while`` that carries the ``ys``."""
    length = loop.length

    def restated(*operands: Any) -> list[Any]:
        consts, carry, xs = loop.split(operands)

        def step(state: Any) -> Any:
            number, carry, ys = state
            at = length - 1 - number if op.params["reverse"] else number
            carry, new = loop.split_outputs(loop.body.run(*consts, *carry, *load(xs, at)))
            return number + 1, carry, store(ys, at, new)

        ys = [placeholder(_compat.stacked_aval(aval, length)) for aval in loop.split_outputs(loop.body.out_avals)[1]]
        # With `<` for its test, it would be recognised as a scan again.
        _, carry, ys = lax.while_loop(lambda state: state[0] != length, step, (step_number(), carry, ys))
        return [*carry, *ys]

    return stage(restated, *(atom.aval for atom in op.inputs), inline=False)[0]


def unrolled(loop: Loop, *operands: Any, reverse: bool, **_: Any) -> list[Any]:
    """The results of a ``scan`` of at least one step, with the steps written out."""
    (consts, carry, xs), order = loop.split(operands), slice(None, None, -1 if reverse else 1)
    rows = []
    for step in range(loop.length)[order]:
        slices = (lax.index_in_dim(x, step, keepdims=False) for x in xs)
        carry, ys = loop.split_outputs(loop.body.run(*consts, *carry, *slices))
        rows.append(ys)
    return [*carry, *map(jnp.stack, zip(*rows[order]))]
