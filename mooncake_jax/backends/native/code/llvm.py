"""The loop-level IR as LLVM's assembly language. Nothing else in the package knows how LLVM spells an instruction."""

import functools
import itertools
import struct
from collections.abc import Sequence

import numpy as np

from .instructions import BOOL, POINTER, Block, Function, Value, walk

# By op: for floats, for signed integers, and for the rest.
_BINARY = {
    **{op: (f"f{op}", op, op) for op in ("add", "sub", "mul")},
    **{op: (op, op, op) for op in ("and", "or", "xor", "shl")},
    **{op: (f"f{op}", f"s{op}", f"u{op}") for op in ("div", "rem")},
    **{op: (f"fcmp o{op}", f"icmp s{op}", f"icmp u{op}") for op in ("lt", "le")},
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {
    **{op: (op, op, op) for op in ("fma", "sqrt", "floor", "ceil", "trunc", "round", "roundeven", "copysign", "ctpop")},
    **{"min": ("minimum", "smin", "umin"), "max": ("maximum", "smax", "umax")},
    **{"abs": ("fabs", "abs", ""), "ctlz": ("", "ctlz", "ctlz")},
}
_KINDS = {"f": 0, "i": 1, "u": 2, "b": 2}


@functools.cache
def _type(dtype: np.dtype, lanes: int = 1) -> str:
    if lanes > 1:
        return f"<{lanes} x {_type(dtype)}>"
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "ptr" if dtype == POINTER else "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def _suffix(dtype: np.dtype, lanes: int) -> str:
    """How a type is written in the name of an intrinsic."""
    scalar = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else "p0" if dtype == POINTER else _type(dtype)
    return f"v{lanes}{scalar}" if lanes > 1 else scalar


def _vector(element: str, items: Sequence[object]) -> str:
    return f"<{', '.join(f'{element} {item}' for item in items)}>"


def _literal(value: Value) -> str:
    return f"0x{struct.pack('>d', value.detail).hex()}" if value.dtype.kind == "f" else str(int(value.detail))


class Module:
    """``text`` defines ``ptr @kernel(ptr %frame)``, which returns null or an error. It calls on ``runtime/ffi.py``."""

    def __init__(self, root: Block, scratch: int, margin: int, borrowed: int) -> None:
        """``scratch`` is the number of that result. ``borrowed`` is its size, if the runtime is to stand in for it."""
        self.margin = margin
        self.tasks: dict[tuple[str, ...], str] = {}
        self.functions: dict[Function, str] = {}
        self.definitions: dict[str, str] = {}
        body, kernel = _Function(self), _Function(self)
        body.block(root)
        body.define("ptr @body(ptr %frame, ptr %scratch)", "ret ptr null")
        given = used = "ptr " + kernel._let(f"call ptr @result(ptr %frame, i64 {scratch})")
        if borrowed:
            used = "ptr " + kernel._let(kernel._call("ptr", "mooncake_borrow", [given, f"i64 {borrowed}"]))
        error = kernel._let(f"call ptr @body(ptr %frame, {used})")
        if borrowed:
            kernel._lines.append(kernel._call("void", "mooncake_give_back", [given, used, f"i64 {borrowed}"]))
        kernel.define("ptr @kernel(ptr %frame)", f"ret ptr {error}")
        # A processor's own tuning may add a second scheduler, which takes a tenth of the time and gains nothing.
        self.definitions["#0"] = 'attributes #0 = {"tune-cpu"="generic"}'
        self.text = "\n".join(self.definitions.values())


class _Function:
    def __init__(self, module: Module, frame: str = "ptr %frame") -> None:
        """A task has no ``frame`` of XLA's, and calls only functions that need none."""
        self._module, self._frame, self._numbers = module, frame, itertools.count()
        self._names: dict[Value, str] = {}
        self._records: dict[str, str] = {}
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._exits: list[str] = []  # of the enclosing `repeat`s

    def define(self, head: str, last: str) -> None:
        lines = [f"define internal {head} nounwind #0 {{", *self._slots, *self._lines, last, "}"]
        self._module.definitions[head] = "\n".join(lines)

    def name(self, value: Value) -> str:
        if (name := self._names.get(value)) is None:
            name = self._names[value] = _literal(value) if value.op == "const" else self._fresh()
        return name

    def typed(self, value: Value) -> str:
        return f"{_type(value.dtype, value.lanes)} {self.name(value)}"

    def _fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def _let(self, text: str) -> str:
        self._lines.append(f"{(name := self._fresh())} = {text}")
        return name

    def _slot(self, kind: str) -> str:
        self._slots.append(f"{(name := self._fresh())} = alloca {kind}")
        return name

    def _label(self, name: str, before: str | None = None) -> None:
        self._lines += [before or f"br label {name}", f"{name[1:]}:"]

    def _call(self, result: str, function: str, args: Sequence[str]) -> str:
        kinds = (arg[: arg.index(">") + 1] if arg[0] == "<" else arg.partition(" ")[0] for arg in args)
        if function not in self._module.definitions:
            self._module.definitions[function] = f"declare {result} @{function}({', '.join(kinds)})"
        return f"call {result} @{function}({', '.join(args)})"

    def block(self, block: Block) -> None:
        for value in block.instructions:
            if value.op in _BINARY:
                a, b = value.args
                text = f"{_BINARY[value.op][_KINDS[a.dtype.kind]]} {self.typed(a)}, {self.name(b)}"
            elif value.op in _INTRINSICS:
                text = self._intrinsic(value)
            elif (text := getattr(self, f"_{value.op}")(value, *value.args)) is None:
                continue
            self._lines.append(text if value.dtype is None else f"{self.name(value)} = {text}")

    # ---- arithmetic. Each method returns the instruction, or None if it has written all that is needed.

    def _intrinsic(self, value: Value) -> str:
        name = _INTRINSICS[value.op][_KINDS[value.dtype.kind]]
        args = [*map(self.typed, value.args), *["i1 false"] * (name in ("abs", "ctlz"))]  # defined for every operand
        return self._call(_type(value.dtype, value.lanes), f"llvm.{name}.{_suffix(value.dtype, value.lanes)}", args)

    def _pairs(self, value: Value, *args: Value) -> str:
        """The sums and both factors come as floats. Arm's instruction takes four at a time."""
        part = value.lanes if value.detail == "x86" else 4
        name = f"x86.avx512bf16.dpbf16ps.{32 * part}" if value.detail == "x86" else "aarch64.neon.bfdot.v4f32.v8bf16"
        sums, halves, pieces = _type(value.dtype, part), f"<{2 * part} x bfloat>", []
        for start in range(0, value.lanes, part):
            picks = f"<{part} x i32> {_vector('i32', range(start, start + part))}"
            total, *factors = (self._let(f"shufflevector {self.typed(x)}, {self.typed(x)}, {picks}") for x in args)
            factors = [f"{halves} " + self._let(f"bitcast {sums} {x} to {halves}") for x in factors]
            pieces.append(self._let(self._call(sums, f"llvm.{name}", [f"{sums} {total}", *factors])))
        while len(pieces) > 1:
            kind, part = _type(value.dtype, part), 2 * part
            both = f"<{part} x i32> {_vector('i32', range(part))}"
            each = zip(pieces[::2], pieces[1::2])
            pieces = [self._let(f"shufflevector {kind} {a}, {kind} {b}, {both}") for a, b in each]
        return f"bitcast {_type(value.dtype, part)} {pieces[0]} to {_type(value.dtype, part)}"

    def _neg(self, value: Value, x: Value) -> str:
        is_float = x.dtype.kind == "f"
        return f"fneg {self.typed(x)}" if is_float else f"sub {_type(x.dtype, x.lanes)} zeroinitializer, {self.name(x)}"

    def _select(self, value: Value, *args: Value) -> str:
        return f"select {', '.join(map(self.typed, args))}"

    def _convert(self, value: Value, x: Value) -> str:
        old, new = x.dtype, value.dtype
        if old.kind == "f":
            op = ("fpext" if new.itemsize > old.itemsize else "fptrunc", "fptosi", "fptoui")[_KINDS[new.kind]]
        elif new.kind == "f":
            op = "sitofp" if old.kind == "i" else "uitofp"
        elif old == BOOL or new.itemsize > old.itemsize:
            op = "sext" if old.kind == "i" else "zext"
        else:
            op = "trunc" if new.itemsize < old.itemsize else "bitcast"
        return f"{op} {self.typed(x)} to {_type(new, value.lanes)}"

    def _bitcast(self, value: Value, x: Value) -> str:
        return f"bitcast {self.typed(x)} to {_type(value.dtype, value.lanes)}"

    def _copy(self, value: Value, x: Value) -> None:
        self._names[value] = self.name(x)

    def _library(self, value: Value, *args: Value) -> str:
        """A function of the C library, lane by lane."""
        scalar, kind = _type(value.dtype), _type(value.dtype, value.lanes)
        function = value.detail + "f" * (value.dtype.itemsize == 4)
        if value.lanes == 1:
            return self._call(scalar, function, [*map(self.typed, args)])
        head = f"{kind} @{function}.{value.lanes}({', '.join(f'{kind} %x{i}' for i in range(len(args)))}) noinline"
        if head not in self._module.definitions:
            each, result = _Function(self._module), "poison"
            for lane in range(value.lanes):
                picked = [
                    f"{scalar} " + each._let(f"extractelement {kind} %x{i}, i32 {lane}") for i in range(len(args))
                ]
                found = each._let(each._call(scalar, function, picked))
                result = each._let(f"insertelement {kind} {result}, {scalar} {found}, i32 {lane}")
            each.define(head, f"ret {kind} {result}")
        return f"call {kind} @{function}.{value.lanes}({', '.join(map(self.typed, args))})"

    def _rarely(self, value: Value, test: Value, usual: Value, *args: Value) -> str:
        """``library(*args)`` where the test holds, and ``usual`` elsewhere. The call is made only if it is needed."""
        before, rare, after = self._fresh(), self._fresh(), self._fresh()
        self._label(before)
        anywhere = self.name(test) if test.lanes == 1 else self._let(self._across_lanes("or", test))
        self._label(rare, f"br i1 {anywhere}, label {rare}, label {after}, !prof !0")
        self._module.definitions["!0"] = '!0 = !{!"branch_weights", i32 1, i32 2000}'
        kind, exact = _type(value.dtype, value.lanes), self._let(self._library(value, *args))
        chosen = self._let(f"select {self.typed(test)}, {kind} {exact}, {self.typed(usual)}")
        self._label(after)
        return f"phi {kind} [{self.name(usual)}, {before}], [{chosen}, {rare}]"

    # ---- vectors

    def _lane(self, value: Value) -> None:
        self._names[value] = _vector("i64", range(value.lanes))

    def _splat(self, value: Value, x: Value) -> str | None:
        if x.op == "const":
            self._names[value] = _vector(_type(x.dtype), [self.name(x)] * value.lanes)
            return None
        kind = _type(x.dtype, value.lanes)
        first = self._let(f"insertelement {kind} poison, {self.typed(x)}, i32 0")
        return f"shufflevector {kind} {first}, {kind} poison, <{value.lanes} x i32> zeroinitializer"

    def _shuffle(self, value: Value, x: Value, *others: Value) -> str:
        second = self.typed(others[0] if others else x)
        return f"shufflevector {self.typed(x)}, {second}, <{value.lanes} x i32> {_vector('i32', value.detail)}"

    def _extract(self, value: Value, x: Value) -> str:
        return f"extractelement {self.typed(x)}, i32 {value.detail}"

    def _across_lanes(self, op: str, x: Value) -> str:
        return self._call(_type(x.dtype), f"llvm.vector.reduce.{op}.{_suffix(x.dtype, x.lanes)}", [self.typed(x)])

    # ---- memory

    def _argument(self, value: Value) -> str:
        return f"call ptr @argument(ptr %frame, i64 {value.detail})"

    def _result(self, value: Value) -> str:
        return f"call ptr @result(ptr %frame, i64 {value.detail})"

    def _scratch(self, value: Value) -> str:
        return f"getelementptr i8, ptr %scratch, i64 {self._module.margin}"

    def _offset(self, value: Value, pointer: Value, count: Value) -> str:
        steps = self.name(count)
        if value.detail < 0:
            steps = self._let(f"sub {_type(count.dtype, count.lanes)} zeroinitializer, {steps}")
        kind = _type(count.dtype, count.lanes)
        return f"getelementptr [{abs(value.detail)} x i8], {self.typed(pointer)}, {kind} {steps}"

    def _displaced(self, value: Value, pointer: Value) -> str:
        moved = self._let(f"getelementptr i8, {self.typed(pointer)}, i64 {value.detail}") if value.detail else None
        return f"{_type(POINTER, pointer.lanes)} {moved or self.name(pointer)}"

    def _hidden(self, mask: Value, like: np.dtype) -> str:
        """The mask, where LLVM can prove nothing about it. Version 22 may drop one of which a part is constant."""
        element = f"i{8 * like.itemsize}"
        kind = f"<{mask.lanes} x {element}>"
        self._module.definitions["@zeros"] = "@zeros = hidden global [512 x i8] zeroinitializer, align 64"
        zeros, wide = self._let(f"load {kind}, ptr @zeros, align 64"), self._let(f"sext {self.typed(mask)} to {kind}")
        mixed = self._let(f"xor {kind} {wide}, {zeros}")
        return f"<{mask.lanes} x i1> " + self._let(f"icmp slt {kind} {mixed}, zeroinitializer")

    def _masked(self, op: str, data: Value, pointer: Value, mask: Sequence[Value], args: Sequence[str]) -> str:
        every = f"<{data.lanes} x i1> {_vector('i1', [1] * data.lanes)}"
        name = f"llvm.masked.{op}.{_suffix(data.dtype, data.lanes)}.{_suffix(POINTER, pointer.lanes)}"
        args, kind = (
            [*args, "i32 1", self._hidden(mask[0], data.dtype) if mask else every],
            _type(data.dtype, data.lanes),
        )
        if op in ("store", "scatter"):
            return self._call("void", name, args)
        return self._call(kind, name, [*args, f"{kind} zeroinitializer"])

    def _load(self, value: Value, pointer: Value, *mask: Value) -> str:
        address = self._displaced(value, pointer)
        if mask or value.op == "gather":
            return self._masked(value.op, value, pointer, mask, [address])
        return f"load {_type(value.dtype, value.lanes)}, {address}, align 1"

    def _store(self, value: Value, pointer: Value, data: Value, *mask: Value) -> str | None:
        address = self._displaced(value, pointer)
        if value.op == "scatter" or any(each.lanes > 1 for each in mask):
            return self._masked(value.op, data, pointer, mask, [self.typed(data), address])
        if not mask:
            return f"store {self.typed(data)}, {address}, align 1"
        taken, after = self._fresh(), self._fresh()
        self._label(taken, f"br {self.typed(mask[0])}, label {taken}, label {after}")
        self._lines.append(f"store {self.typed(data)}, {address}, align 1")
        self._label(after)
        return None

    _gather, _scatter = _load, _store

    def _prefetch(self, value: Value, pointer: Value) -> str:
        to_read, into_second_level, data = "i32 0", "i32 2", "i32 1"
        return self._call(
            "void", "llvm.prefetch.p0", [self._displaced(value, pointer), to_read, into_second_level, data]
        )

    def _huge_pages(self, value: Value, pointer: Value) -> str:
        return self._call("void", "mooncake_huge_pages", [self.typed(pointer), f"i64 {value.detail}"])

    def _variable(self, value: Value) -> None:
        self._names[value] = self._slot(_type(value.dtype, value.lanes))

    def _get(self, value: Value, variable: Value) -> str:
        return f"load {_type(value.dtype, value.lanes)}, ptr {self.name(variable)}"

    def _set(self, value: Value, variable: Value, x: Value) -> str:
        return f"store {self.typed(x)}, ptr {self.name(variable)}"

    # ---- control

    def _for(self, value: Value, counter: Value, start: Value, stop: Value) -> None:
        before, body, latch, after, following = (self._fresh() for _ in range(5))
        self._label(before)
        is_entered = self._let(f"icmp slt {self.typed(start)}, {self.name(stop)}")
        self._label(body, f"br i1 {is_entered}, label {body}, label {after}")
        self._lines.append(f"{self.name(counter)} = phi i64 [{self.name(start)}, {before}], [{following}, {latch}]")
        self.block(value.blocks[0])
        self._label(latch)
        self._lines.append(f"{following} = add nsw {self.typed(counter)}, 1")
        goes_on = self._let(f"icmp slt i64 {following}, {self.name(stop)}")
        self._label(after, f"br i1 {goes_on}, label {body}, label {after}")

    def _repeat(self, value: Value) -> None:
        self._label(body := self._fresh())
        self._exits.append(self._fresh())
        self.block(value.blocks[0])
        self._label(self._exits.pop(), f"br label {body}")

    def _leave(self, value: Value, test: Value) -> None:
        self._label(rest := self._fresh(), f"br {self.typed(test)}, label {self._exits[-1]}, label {rest}")

    def _switch(self, value: Value, index: Value) -> None:
        *cases, after = (self._fresh() for _ in range(len(value.blocks) + 1))
        table = " ".join(f"i64 {number}, label {case}" for number, case in enumerate(cases[:-1]))
        jump = f"switch {self.typed(index)}, label {cases[-1]} [{table}]"
        for case, block in zip(cases, value.blocks):
            self._label(case, jump)
            self.block(block)
            jump = f"br label {after}"
        self._label(after)

    def _parallel(self, value: Value, counter: Value, worker: Value, count: Value, workers: Value) -> None:
        """The body becomes a function, which gets what it reads from outside in a record. Equal bodies share one."""
        inner = walk(value.blocks[0])
        own = {counter, worker, *inner, *(each.args[0] for each in inner if each.op == "for")}
        own.update(parameter for each in inner if each.op == "called" for parameter in each.detail.parameters)
        read = dict.fromkeys(arg for each in inner for arg in each.args if arg not in own)
        outer, task = [x for x in read if self.name(x)[0] == "%"], _Function(self._module, "ptr null")
        task._names.update({x: self.name(x) for x in read if self.name(x)[0] != "%"})
        record = f"{{{', '.join(_type(x.dtype, x.lanes) for x in outer)}}}"
        slot = self._records.get(record) or self._records.setdefault(record, self._slot(record))
        for number, x in enumerate(outer):
            here = self._let(f"getelementptr {record}, ptr {slot}, i32 0, i32 {number}")
            self._lines.append(f"store {self.typed(x)}, ptr {here}")
            there = task._let(f"getelementptr {record}, ptr %record, i32 0, i32 {number}")
            task._names[x] = task._let(f"load {_type(x.dtype, x.lanes)}, ptr {there}")
        parameters = f"(ptr %record, {task.typed(counter)}, {task.typed(worker)})"
        task.block(value.blocks[0])
        name = self._module.tasks.setdefault(
            (parameters, *task._slots, *task._lines), f"@task{len(self._module.tasks)}"
        )
        task.define(f"void {name}{parameters}", "ret void")
        args = ["ptr %frame", f"ptr {name}", f"ptr {slot}", self.typed(count), self.typed(workers)]
        alone = f"call void {name}(ptr {slot}, i64 0, i64 0)"
        self._lines.append(alone if count.is_constant(1) else self._call("void", "mooncake_parallel", args))

    def _called(self, value: Value, *args: Value) -> str:
        function, names = value.detail, self._module.functions
        if function not in names:
            names[function], callee = f"@function{len(names)}", _Function(self._module)
            parameters = ", ".join(["ptr %frame", *map(callee.typed, function.parameters)])
            callee.block(function.block)
            callee.define(f"void {names[function]}({parameters}) noinline", "ret void")
        return f"call void {names[function]}({', '.join([self._frame, *map(self.typed, args)])})"

    def _host(self, value: Value, key: Value, data: Value) -> None:
        error = self._let(self._call("ptr", "mooncake_host", ["ptr %frame", self.typed(key), self.typed(data)]))
        failed, fine, is_fine = self._fresh(), self._fresh(), self._let(f"icmp eq ptr {error}, null")
        self._label(failed, f"br i1 {is_fine}, label {fine}, label {failed}")
        self._label(fine, f"ret ptr {error}")
