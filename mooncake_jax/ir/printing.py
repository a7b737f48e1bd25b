"""A program as text, for ``explain``."""

import collections
import itertools
from collections.abc import Iterator, Sequence

from .program import Atom, Const, Program
from .read import inner_programs
from .traits import LOOPS

_LONGEST_PARAMETER = 40


def printed(program: Program) -> str:
    numbers = itertools.count()
    return "\n".join(_lines(program, collections.defaultdict(lambda: f"v{next(numbers)}")))


def _lines(program: Program, names: dict[Atom, str]) -> Iterator[str]:
    def shown(atoms: Sequence[Atom], typed: bool = False) -> str:
        return ", ".join(
            _constant(x) if isinstance(x, Const) else f"{names[x]}: {_type(x)}" if typed else names[x] for x in atoms
        )

    yield f"def ({shown(program.inputs, typed=True)}):"
    for op in program.ops:
        texts = ((name, str(value)) for name, value in op.params.items() if value is not None)
        params = "".join(f", {name}={text}" for name, text in texts if len(text) <= _LONGEST_PARAMETER)
        yield f"    {shown(op.outputs, typed=True)} = {op.name}({(shown(op.inputs) + params).removeprefix(', ')})"
        for inner in inner_programs(op) if op.name in (*LOOPS, "cond") else ():
            yield from (f"        {line}" for line in _lines(inner, names))
    yield f"    return {shown(program.outputs)}"


def _type(atom: Atom) -> str:
    return atom.aval.str_short(short_dtypes=True)


def _constant(const: Const) -> str:
    return f"<{_type(const)}>" if const.is_traced or const.aval.shape else str(const.value)
