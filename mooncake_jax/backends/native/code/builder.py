"""Writing a kernel. An instruction is made once, folded if it can be, and placed as far out of loops as it can go."""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .instructions import BOOL, I64, Block, Function, Value

_COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg, "abs": abs},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "shl": operator.lshift, "shr": operator.rshift},
    **{"min": min, "max": max},
}
# By op, the operand that leaves the other as it is. XLA too takes `x + 0` for `x`, although -0 + 0 is 0.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0, "xor": 0, "shl": 0, "shr": 0}
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq", "ne"})


class Code:
    """One kernel. Its loops take ``lanes`` elements at a time, which fill a cache line on any processor.

    Where registers have fewer than 512 ``vector_bits``, the parts of a vector hide each other's latency.
    """

    def __init__(self, lanes: int, vector_bits: int) -> None:
        self.lanes, self.vector_bits = lanes, vector_bits
        self.root = self.block = Block(self, None, True)
        self.cuts: dict[Value, set[tuple[int, int]]] = {}  # by loop counter, the spans where a test on it turns
        self._known: dict[Any, Value] = {}
        self._numbers = itertools.count()

    def register_lanes(self, dtype: np.dtype, most: int) -> int:
        return min(most, self.vector_bits // 8 // max(dtype.itemsize, 4))

    # ---- values

    def constant(self, number: Any, dtype: np.dtype) -> Value:
        if dtype.kind == "f":
            number = float(dtype.type(number))
        elif dtype.kind == "b":
            number = bool(number)
        else:
            half = 1 << (8 * dtype.itemsize - 1) if dtype.kind == "i" else 0
            number = (int(number) + half) % (1 << 8 * dtype.itemsize) - half
        key = dtype, repr(number)  # which tells -0.0 from 0.0
        if (found := self._known.get(key)) is None:
            found = self._known[key] = Value("const", (), dtype, 1, number, self.root, next(self._numbers))
        return found

    def pure(
        self, op: str, args: Sequence[Value], dtype: Any, detail: Any = None, lanes: int = 0, since: Any = None
    ) -> Value:
        """An instruction with no effect. For a load, ``since`` is the buffer, which says from where on it is valid."""
        key = op, dtype, detail, lanes, since, *args
        found = self._known.get(key)
        if found is None or not found.block.is_open:
            block, widest = self.block.fence, 1
            for arg in args:
                block = arg.block if arg.block.depth > block.depth else block
                widest = arg.lanes if arg.lanes > widest else widest
            block = since.block if since is not None and since.block.depth > block.depth else block
            found = self._known[key] = Value(op, args, dtype, lanes or widest, detail, block, next(self._numbers))
            block.instructions.append(found)
        return found

    def here(self, op: str, args: Sequence[Value], dtype: Any = None, detail: Any = None, lanes: int = 1) -> Value:
        """An instruction that stays where it is written."""
        self.block.instructions.append(value := Value(op, args, dtype, lanes, detail, self.block, next(self._numbers)))
        return value

    def splat(self, value: Value, lanes: int) -> Value:
        return value if value.lanes == lanes else self.pure("splat", (value,), value.dtype, lanes=lanes)

    def lane(self, lanes: int) -> Value:
        """The vector 0, 1, 2 and so on."""
        value = self.pure("lane", (), I64, lanes=lanes)
        value.bounds = 0, lanes - 1
        return value

    def alike(self, *args: Any) -> list[Value]:
        """Values and Python numbers, as values of one dtype."""
        dtype = next(arg.dtype for arg in args if type(arg) is Value)
        return [arg if type(arg) is Value else self.constant(arg, dtype) for arg in args]

    def lanewise(self, op: str, args: Sequence[Value], dtype: Any, detail: Any = None) -> Value:
        lanes = max(arg.lanes for arg in args)
        return self.pure(op, args if lanes == 1 else [self.splat(arg, lanes) for arg in args], dtype, detail)

    def apply(self, op: str, *operands: Any) -> Value:
        """Arithmetic as the processor does it. The caller sees to it that a shift or an integer divisor is valid."""
        args = self.alike(*operands)
        dtype = args[0].dtype
        if op in _COMMUTATIVE and (
            args[0].op == "const" or (args[0].number > args[1].number and args[1].op != "const")
        ):
            args.reverse()
        if args[-1].op == "const" and (folded := self._folded(op, args, dtype)) is not None:
            return folded
        return self.lanewise(op, args, BOOL if op in _COMPARISONS else dtype)

    def _folded(self, op: str, args: Sequence[Value], dtype: np.dtype) -> Value | None:
        last = args[-1].detail
        if all(arg.op == "const" for arg in args):
            if op in _COMPARISONS:
                return self.constant(_COMPARISONS[op](args[0].detail, last), BOOL)
            if op in _ON_INTEGERS and dtype.kind != "f":  # arithmetic on floats is left to LLVM, which rounds it
                return self.constant(_ON_INTEGERS[op](*(arg.detail for arg in args)), dtype)
        if _NEUTRAL.get(op) == last:
            return args[0]
        if dtype == BOOL and op in ("and", "or"):
            return args[0] if last == (op == "and") else args[1]
        if op == "div" and dtype.kind != "f" and args[0].op == "const" and min(args[0].detail, last - 1) >= 0:
            return self.constant(args[0].detail // last, dtype)
        if op == "div" and dtype.kind == "f" and abs(math.frexp(last)[0]) == 0.5 and 2**-100 < abs(last) < 2**100:
            return args[0] * (1 / last)
        return None

    def fma(self, *operands: Any) -> Value:
        """``a * b + c``, rounded once."""
        a, b, c = args = self.alike(*operands)
        if a.dtype.kind != "f" or a.is_constant(1) or b.is_constant(1) or c.is_constant(0):
            return a * b + c
        return self.lanewise("fma", args, a.dtype)

    def select(self, test: Value, if_true: Any, if_false: Any) -> Value:
        a, b = self.alike(if_true, if_false)
        if test.op == "const" or a is b:
            return a if a is b or test.detail else b
        if a.dtype == BOOL and (b.is_constant(False) or a.is_constant(True)):
            return test & a if b.is_constant(False) else test | b
        return self.lanewise("select", (test, a, b), a.dtype)

    def convert(self, value: Value, dtype: np.dtype) -> Value:
        if value.dtype == dtype:
            return value
        if dtype == BOOL:
            return value.ne(0)
        if value.op == "const" and value.dtype.kind != "f" and abs(value.detail) < 2**53:
            return self.constant(value.detail, dtype)
        return self.pure("convert", (value,), dtype)

    # ---- variables

    def variable(self, first: Value, lanes: int = 1) -> Value:
        variable = self.here("variable", (), first.dtype, lanes=lanes)
        self.set(variable, first)
        return variable

    def get(self, variable: Value) -> Value:
        return self.here("get", (variable,), variable.dtype, lanes=variable.lanes)

    def set(self, variable: Value, value: Value) -> None:
        self.here("set", (variable, self.splat(value, variable.lanes)))

    # ---- statements that hold blocks

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Write into an enclosing block, ahead of the statement that is being written there."""
        current, self.block = self.block, block
        yield block
        self.block = current

    @contextlib.contextmanager
    def nested(self, is_fence: bool = False) -> Iterator[Block]:
        with self.inside(Block(self, self.block, is_fence)) as block:
            yield block
        block.is_open = False

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, bounds: tuple[int, int] | None = None) -> Iterator[Value]:
        """Gives the counter, which must stay within ``bounds``, both included."""
        ends = [end if type(end) is Value else self.constant(end, I64) for end in (start, stop)]
        if ends[0].op == ends[1].op == "const" and ends[1].detail == ends[0].detail + 1:
            yield ends[0]
            return
        with self.nested() as block:
            counter = Value("counter", (), I64, 1, None, block, next(self._numbers))
            counter.bounds = bounds or (start, stop - 1)
            yield counter
        self.here("for", (counter, *ends)).blocks = [block]

    @contextlib.contextmanager
    def parallel(self, count: int, workers: Callable[[], int]) -> Iterator[tuple[Value, Value]]:
        """Steps that may run at once, and use no variable from outside. Gives a step's number, and its worker's.

        No two steps that overlap in time have the same worker, whose number is below ``workers()``.
        """
        with self.nested(is_fence=True) as block:
            counter, worker = (Value("counter", (), I64, 1, None, block, next(self._numbers)) for _ in range(2))
            counter.bounds = 0, count - 1
            yield counter, worker
        ends = self.constant(count, I64), self.constant(workers(), I64)
        self.here("parallel", (counter, worker, *ends)).blocks = [block]

    @contextlib.contextmanager
    def function(self, dtypes: Sequence[np.dtype]) -> Iterator[Function]:
        """Code that can be called from many places. It reads nothing from outside but its parameters."""
        outer, self._known = (self.root, self._known), {}
        with self.nested(is_fence=True) as self.root:
            yield Function(
                self.root, [Value("counter", (), x, 1, None, self.root, next(self._numbers)) for x in dtypes]
            )
        self.root, self._known = outer

    def call(self, function: Function, args: Sequence[Value]) -> None:
        """The first call holds the function's block."""
        self.here("called", args, detail=function).blocks = [] if function.is_called else [function.block]
        function.is_called = True

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[[Value], Any]]:
        """An endless loop. Gives the function that leaves it unless its argument is true."""
        with self.nested() as block:
            yield lambda goes_on: self.here("leave", (~goes_on,))
        self.here("repeat", ()).blocks = [block]

    def switch(self, index: Value, cases: Sequence[Block]) -> None:
        """Run one of the blocks, which were written with ``nested``: the last, for an index that is out of range."""
        if len(cases) == 1:
            self.block.instructions += cases[0].instructions
        else:
            self.here("switch", (index.to(I64),)).blocks = cases

    @contextlib.contextmanager
    def only_if(self, test: Value) -> Iterator[None]:
        if test.is_constant(True):
            yield
            return
        with self.nested() as block:
            yield
        self.switch(test, [Block(self, self.block, False), block])

    def pinned(self, value: Value, bounds: tuple[int, int]) -> Value:
        """An integer that has these bounds in the current block, which nothing computed from it can then leave."""
        copy = self.here("copy", (value,), value.dtype)
        copy.bounds = bounds
        return copy
