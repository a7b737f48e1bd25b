"""``mj.explain``: which rule each operation got, why not a faster one, and where the memory goes."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .. import _compat
from ..ad.bridge import BORROWED
from ..ad.derivatives import Adjoint, Choice, Step
from ..ad.registry import label
from ..config import Config, resolve
from ..ir.program import Program, nbytes
from . import arguments
from .arguments import Argnums
from .compiled import in_units
from .signatures import of_dynamic_leaves
from .traced import Traced, for_platform, platform_of


@dataclasses.dataclass(frozen=True)
class Row:
    """One operation that the derivative passes through."""

    operation: str
    result: str  # its types
    source: str | None  # ``file:line (function)``
    rule: str
    saved_bytes: int  # of what its pullback reads; inside a loop, for each iteration
    notes: tuple[str, ...]  # why earlier rules declined, and what strategy a loop took
    depth: int  # how many loops, branches and calls it is inside


class Report:
    """How a function is differentiated in reverse. Print it.

    Attributes:
        rows: a ``Row`` for each operation, in the order of the forward pass.
        borrowed: the names of the primitives whose rule came from JAX.
        saved_bytes: what the forward pass keeps for the reverse pass, beyond the arguments.
        forward: a jaxpr from the arrays that it reads, differentiated ones last, to the outputs and what is saved.
        reverse: a jaxpr from what the reverse pass reads, ending with the outputs' cotangents, to the gradients.
    """

    def __init__(self, name: str, adjoint: Adjoint, platform: str, config: Config) -> None:
        self._name, self._platform, self._config = name, platform, config
        self.rows = list(_rows(adjoint.steps, 0, set()))
        self.borrowed = sorted({label(step.op) for step in _every_step(adjoint.steps) if step.choice.rule == BORROWED})
        self.saved_bytes = sum(nbytes(var.aval) for var in adjoint.saved)
        self._adjoint = adjoint

    @functools.cached_property
    def forward(self) -> _compat.Jaxpr:
        return _as_jaxpr(self._adjoint.forward)

    @functools.cached_property
    def reverse(self) -> _compat.Jaxpr:
        return _as_jaxpr(self._adjoint.reverse)

    def __repr__(self) -> str:
        table = [("operation", "result", "source", "rule", "saved"), *map(_cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = [
            f"Reverse mode of {self._name}, for {self._platform}"
            + ("" if self._config.fast_rules else ", with fast rules off"),
            "",
        ]
        for cells, row in zip(table, [None, *self.rows]):
            lines.append("  ".join([*map(str.ljust, cells[:-1], widths), cells[-1].rjust(widths[-1])]).rstrip())
            lines += [f"{'  ' * row.depth}  - {note}" for note in row.notes] if row else []
        lines += ["", f"Saved for the reverse pass, beyond the arguments: {in_units(self.saved_bytes)}."]
        if most := [row for row in self.rows if row.depth == 0 and row.saved_bytes]:
            largest = sorted(most, key=lambda row: -row.saved_bytes)[:3]
            each = (f"{row.operation} at {_short(row.source)} ({in_units(row.saved_bytes)})" for row in largest)
            lines.append(f"Reading the most: {', '.join(each)}.")
        lines.append(f"Borrowed from JAX: {', '.join(self.borrowed) or 'nothing'}.")
        return "\n".join(lines)


@_compat.api_boundary
def explain(
    f: Callable[..., Any], *args: Any, argnums: Argnums = 0, has_aux: bool = False, config: Config | None = None
) -> Report:
    """Report how ``f`` would be differentiated in reverse under ``jit``, on the platform that ``args`` are on.

    Nothing is compiled or run, so the arrays among ``args`` may be ``jax.ShapeDtypeStruct``s.
    """
    arguments.require_callable(f)
    chosen, options = arguments.as_argnums(argnums), resolve(config)
    leaves, tree = jax.tree.flatten(args)
    arrays = {
        i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, (jax.Array, np.ndarray, jax.ShapeDtypeStruct))
    }
    platform, reports = platform_of(list(arrays.values())), []

    def derive(traced_arrays: dict[int, Any]) -> None:
        given = tree.unflatten([traced_arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        function, primals = of_dynamic_leaves(*arguments.choose(f, chosen, given, {}))
        with for_platform(platform):
            adjoint = Traced(function, primals, has_aux, options).fresh_adjoint(whole=True)
        reports.append(Report(arguments.name_of(f), adjoint, platform, options))

    jax.eval_shape(derive, arrays)
    return reports[0]


def _rows(steps: Sequence[Step], depth: int, shown: set[Choice]) -> Iterator[Row]:
    for step in steps:
        op, choice = step.op, step.choice
        # Under a custom rule, the inner steps are those of the rule rather than of the user's code.
        is_custom = op.name.startswith("custom_") or (op.name == "mooncake_call" and choice.rule != "body")
        inner = choice.inner if (op.has_jaxprs and not is_custom) or choice.rule == "body" else ()
        notes = (
            *dict.fromkeys(choice.notes),
            *(["its operations are listed above"] if inner and choice in shown else []),
        )
        types = [var.aval.str_short(short_dtypes=True) for var in op.outputs]
        result = " ".join(types if len(types) <= 2 else [types[0], f"and {len(types) - 1} more"])
        yield Row(label(op), result, _compat.user_line(op.source), choice.rule, step.saved_bytes, notes, depth)
        if choice not in shown:
            shown.add(choice)
            yield from _rows(inner, depth + 1, shown)


def _every_step(steps: Sequence[Step]) -> Iterator[Step]:
    pending, seen = list(steps), set()
    while pending:
        step = pending.pop()
        yield step
        if step.choice not in seen:
            seen.add(step.choice)
            pending.extend(step.choice.inner)


def _cells(row: Row) -> tuple[str, ...]:
    saved = in_units(row.saved_bytes) if row.saved_bytes else ""
    return "  " * row.depth + row.operation, row.result, _short(row.source), row.rule, saved


def _short(source: str | None) -> str:
    return os.path.basename((source or "?").rpartition(" (")[0]) or "?"


def _as_jaxpr(program: Program) -> _compat.Jaxpr:
    """The arguments that are not differentiated are traced constants of the program, and become its first inputs."""
    program = program.hoisted([const for const in program.consts() if const.is_traced])
    return _compat.close_over_constants(*_compat.trace_to_jaxpr(program.run, program.in_avals))[0]
