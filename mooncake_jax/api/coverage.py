"""How much of a function's arithmetic the fast rules cover, read from the log of its derivative."""

import collections
import math
from collections.abc import Iterator
from typing import Any

from ..ad.derivatives import SWEPT, Choice, Decision, Log, Snapshot, decisions
from ..ir.nests import HOLDERS
from ..ir.program import Op, Program
from ..ir.read import inner_programs
from ..ir.rewriter import Remark
from ..ir.traits import MOVES
from ..ops.kernel import KERNEL_OPS, definition


def every_log(log: Log) -> Iterator[tuple[Op | None, Log]]:
    """``log``, and then once each, those of the programs inside its ops, with the op."""
    pending: collections.deque[tuple[Op | None, Log]] = collections.deque([(None, log)])
    seen = set()
    while pending:
        yield pending[0]
        for entry in pending.popleft()[1]:
            if not isinstance(entry, Snapshot) and (inner := _inner(entry)) and id(inner) not in seen:
                seen.add(id(inner))
                pending.append((entry.op, inner))


def _inner(entry: Decision | Remark) -> Log:
    return entry.choice.inner if isinstance(entry, Decision) else entry.inner


def coverage(log: Log) -> dict[str, float]:
    work = _Work().of_log(log)
    return {kind: work[kind] / (work.total() or 1) for kind in ("fast rules", "matrix products", "the rest")}


class _Work:
    """Counts a multiplication or an element as 1. A ``while`` is taken to run once, and a ``cond`` every branch."""

    def __init__(self) -> None:
        self._known: dict[Any, collections.Counter[str]] = {}

    def of_log(self, log: Log) -> collections.Counter[str]:
        if id(log) not in self._known:
            swept = {each.op: each.choice for each in decisions(log)}
            programs = [entry.program for entry in log if isinstance(entry, Snapshot) and entry.stage == SWEPT]
            parts = (self._of_op(op, swept.get(op)) for program in programs for op in program.ops)
            self._known[id(log)] = sum(parts, collections.Counter())
        return self._known[id(log)]

    def _of_program(self, program: Program) -> collections.Counter[str]:
        if program not in self._known:
            self._known[program] = sum((self._of_op(op, None) for op in program.ops), collections.Counter())
        return self._known[program]

    def _of_op(self, op: Op, choice: Choice | None) -> collections.Counter[str]:
        body = definition(op)
        bodies = inner_programs(op) if op.name in HOLDERS else [] if body is None else [body]
        if not bodies:
            return collections.Counter({"matrix products" if op.name == "dot_general" else "the rest": _arithmetic(op)})
        inner = sum(map(self._of_program, bodies), collections.Counter())
        if (choice is not None and choice.is_fast) or (choice is None and _is_kernel(op)):
            return collections.Counter({"fast rules": inner.total()})
        if choice is not None and op.name in HOLDERS and not op.name.startswith("custom_"):
            inner = self.of_log(choice.inner) or inner
        steps = op.params["length"] if op.name == "scan" and isinstance(op.params["length"], int) else 1
        return collections.Counter({kind: steps * amount for kind, amount in inner.items()})


def _is_kernel(op: Op) -> bool:
    return op.name in KERNEL_OPS or (op.body is not None and not op.body.names.isdisjoint(KERNEL_OPS))


def _arithmetic(op: Op) -> int:
    sizes = [getattr(atom.aval, "size", 0) for atom in (*op.outputs, *op.inputs)]
    if op.name in MOVES or not op.outputs or not all(isinstance(size, int) for size in sizes):
        return 0
    if op.name == "dot_general":
        return sizes[0] * math.prod(op.inputs[0].aval.shape[axis] for axis in op.params["dimension_numbers"][0][0])
    if op.name == "conv_general_dilated":
        return sizes[0] * sizes[2] // max(op.inputs[1].aval.shape[op.params["dimension_numbers"].rhs_spec[0]], 1)
    return max(sizes)
