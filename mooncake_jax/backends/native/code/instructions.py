"""The loop-level IR: blocks of instructions on scalars and short vectors, and the statements that nest them.

Every instruction is total. None traps or is undefined for any operand, and ``buffers`` keeps each access in bounds.
So an instruction may run where its result is not needed, which is what lets a ``select`` stand in for a branch.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

BOOL, BYTE, I32, I64, U16, U32, U64, F32, F64 = map(np.dtype, ("?", "u1", "i4", "i8", "u2", "u4", "u8", "f4", "f8"))
POINTER = np.dtype("V8")

# These do something, where all other instructions only give a value. Those from `for` on hold blocks.
STATEMENTS = frozenset(
    {"store", "scatter", "prefetch", "huge_pages", "leave", "host", "for", "repeat", "switch", "parallel", "called"}
)


class Block:
    """Instructions in order. One that is made inside ``fence`` is never placed further out than that."""

    __slots__ = ("code", "depth", "fence", "instructions", "is_open")

    def __init__(self, code: Any, parent: Block | None, is_fence: bool) -> None:
        self.code, self.is_open = code, True
        self.instructions: list[Value] = []
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.fence: Block = self if is_fence or parent is None else parent.fence


@dataclasses.dataclass(eq=False, repr=False)
class Function:
    block: Block
    parameters: Sequence[Value]
    is_called: bool = False

    def __repr__(self) -> str:
        return f"function of {', '.join(f'v{value.number}' for value in self.parameters)}"


def _binary(op: str, is_reflected: bool = False) -> Any:
    def method(self: Value, other: Any) -> Value:
        return self.block.code.apply(op, *((other, self) if is_reflected else (self, other)))

    return method


class Value:
    """An instruction, which stands for its result. ``==`` is identity; the comparison is ``eq``."""

    __slots__ = ("args", "block", "blocks", "bounds", "detail", "dtype", "lanes", "number", "op")

    def __init__(
        self, op: str, args: Sequence[Value], dtype: Any, lanes: int, detail: Any, block: Block, number: int
    ) -> None:
        self.op, self.args, self.dtype, self.lanes, self.detail = op, args, dtype, lanes, detail
        self.block, self.number = block, number
        self.blocks: Sequence[Block] = ()
        self.bounds: tuple[int, int] = (-(2**63), 2**63 - 1)  # of an integer in an `Index`, both included

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_binary(op, True) for op in ("add", "sub", "mul", "div"))
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_binary, ("and", "or", "xor", "shl", "shr"))
    __lt__, __le__, eq, ne = map(_binary, ("lt", "le", "eq", "ne"))
    __gt__, __ge__ = _binary("lt", True), _binary("le", True)
    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operator to us

    def __neg__(self) -> Value:
        return self.block.code.apply("neg", self)

    def __abs__(self) -> Value:
        return self.block.code.apply("abs", self)

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == BOOL else -1)

    def __bool__(self) -> bool:
        raise TypeError("A value of generated code is not known while it is generated.")

    def where(self, if_true: Any, if_false: Any) -> Value:
        return self.block.code.select(self, if_true, if_false)

    def to(self, dtype: np.dtype) -> Value:
        """Converted. A float must be within the range of an integer ``dtype``."""
        return self.block.code.convert(self, dtype)

    def bits_as(self, dtype: np.dtype) -> Value:
        return self if dtype == self.dtype else self.block.code.pure("bitcast", (self,), dtype)

    def is_constant(self, number: Any) -> bool:
        return self.op == "const" and self.detail == number


def blocks_in(root: Block) -> list[Block]:
    found = [root]
    for block in found:
        found += [inner for value in block.instructions if value.blocks for inner in value.blocks]
    return found


def walk(root: Block) -> list[Value]:
    """Every instruction, at any depth."""
    return [value for block in blocks_in(root) for value in block.instructions]


def remove_dead(root: Block) -> None:
    """Drop what no statement needs. A variable that is never read goes, with the values that were put in it."""
    assignments: dict[Value, list[Value]] = {}
    pending = []
    for value in walk(root):
        if value.op == "set":
            assignments.setdefault(value.args[0], []).append(value)
        elif value.op in STATEMENTS:
            pending.append(value)
    live = set(pending)
    while pending:
        value = pending.pop()
        for needed in assignments.get(value, value.args):
            if needed not in live:
                live.add(needed)
                pending.append(needed)
    for block in blocks_in(root):
        block.instructions = [value for value in block.instructions if value in live]


def printed(block: Block, indent: str = "") -> Iterator[str]:
    def name(value: Value) -> str:
        return repr(value.detail) if value.op == "const" else f"v{value.number}"

    for value in block.instructions:
        args = [*map(name, value.args), *([] if value.detail is None else [repr(value.detail)])]
        if value.op == "for":
            yield f"{indent}for {args[0]} in range({args[1]}, {args[2]}):"
        elif value.op == "parallel":
            yield f"{indent}parallel for {args[0]} in range({args[2]}), by worker {args[1]} of {args[3]}:"
        elif value.dtype is None:
            yield f"{indent}{value.op}({', '.join(args)}){':' if value.blocks else ''}"
        else:
            kind = ("pointer" if value.dtype == POINTER else value.dtype.name) + f"x{value.lanes}" * (value.lanes > 1)
            yield f"{indent}{name(value)}: {kind} = {value.op}({', '.join(args)})"
        for number, inner in enumerate(value.blocks):
            yield from [f"{indent}  case {number}:"] if value.op == "switch" else ()
            yield from printed(inner, f"{indent}    ")
