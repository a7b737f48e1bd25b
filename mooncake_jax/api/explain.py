"""``mj.explain``: which rule each operation got, why not a faster one, and where the memory goes."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from .. import _compat
from ..ad.bridge import BORROWED
from ..ad.context import Context
from ..ad.derivatives import SWEPT, Adjoint, Choice, Log, Snapshot, decisions
from ..ad.registry import label
from ..config import Config, resolve
from ..debug.solvers import Solvers
from ..ir.printing import printed
from ..ir.program import Op, Program
from ..ir.rewriter import Remark
from ..ir.types import nbytes
from ..target import compiling_for, target_of
from . import arguments
from .arguments import Argnums
from .compiled import in_units
from .coverage import coverage, every_log
from .patterns import Derivative, Sparsity
from .regions import native_regions
from .signatures import of_dynamic_leaves
from .traced import Traced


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
        rewrites: by the name of each pattern, how many times it was applied.
        near_misses: for code that a pattern almost took, ``"pattern at file:line: reason"``.
        coverage: the shares of the function's arithmetic in ``"fast rules"``, ``"matrix products"`` and ``"the rest"``.
        regions: the parts that are compiled natively, each with its ``operations``, ``loops`` and ``ended_by``.
        solvers: a note for each loop that looks like a solver, whose derivative may not be that of its answer.
        sparsity: with ``sparse``, the ``pattern``, its ``passes``, and the ``guesses`` that may have made it dense.
        stages: the names that ``after`` takes.
        forward: a jaxpr from the arrays that it reads, differentiated ones last, to the outputs and what is saved.
        reverse: a jaxpr from what the reverse pass reads, ending with the outputs' cotangents, to the gradients.
    """

    def __init__(self, name: str, adjoint: Adjoint, context: Context, solvers: list[str]) -> None:
        self.solvers = solvers
        self.sparsity: Sparsity | None = None
        self._name, self._target, self._config, self._adjoint = name, context.target, context.config, adjoint
        self.regions = native_regions(adjoint, context, _line)
        self.rows = list(_rows(adjoint.log, 0, set()))
        entries = [entry for _, log in every_log(adjoint.log) for entry in log]
        self.borrowed = sorted({label(each.op) for each in decisions(entries) if each.choice.rule == BORROWED})
        self.saved_bytes = sum(nbytes(var.aval) for var in adjoint.saved)
        self._remarks = [entry for entry in entries if isinstance(entry, Remark) and not entry.inner]
        self.rewrites = dict(collections.Counter(each.pattern.name for each in self._remarks if each.is_applied))
        self.near_misses = self._notes(is_applied=False)
        self.coverage = coverage(adjoint.log)
        self.stages = list(dict.fromkeys(entry.stage for entry in adjoint.log if isinstance(entry, Snapshot)))
        self.stages.remove(SWEPT)

    def after(self, stage: str) -> str:
        """The program as one of the ``stages`` left it, and then those of its loops, branches and calls."""
        if stage not in self.stages:
            raise ValueError(f"There is no stage {stage!r}. This function went through: {', '.join(self.stages)}.")
        parts = []
        for op, log in every_log(self._adjoint.log):
            found = [entry.program for entry in log if isinstance(entry, Snapshot) and entry.stage == stage]
            if op is None and len(found) == 2:
                parts += [f"# the {which} pass\n{printed(each)}" for which, each in zip(("forward", "reverse"), found)]
            else:
                title = self._name if op is None else f"inside {label(op)} at {_line(op)}"
                parts += [f"# {title}\n{printed(program)}" for program in found]
        return "\n\n".join(parts)

    def _notes(self, is_applied: bool) -> list[str]:
        found = (each for each in self._remarks if each.note and each.is_applied == is_applied)
        return list(dict.fromkeys(f"{each.pattern.name} at {_line(each.op)}: {each.note}" for each in found))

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
            f"Reverse mode of {self._name}, for {self._target}"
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
        applied = (f"{name} ({count})" if count > 1 else name for name, count in self.rewrites.items())
        lines += [
            f"Rewrites: {', '.join(applied) or 'none'}.",
            *(f"  - {note}" for note in self._notes(is_applied=True)),
        ]
        lines.append(f"Arithmetic: {', '.join(f'{share:.0%} in {kind}' for kind, share in self.coverage.items())}.")
        lines.append(f"Native code:{'' if self.regions else ' none.'}")
        for region in self.regions:
            lines += [f"  - {region}", *(f"    ended by {end}" for end in region.ended_by)]
        lines += [f"Near misses:{'' if self.near_misses else ' none.'}", *(f"  - {miss}" for miss in self.near_misses)]
        lines += ["Solvers:", *(f"  - {note}" for note in self.solvers)] if self.solvers else []
        lines += [f"Sparsity: {self.sparsity}"] if self.sparsity else []
        return "\n".join(lines)


@_compat.api_boundary
def explain(
    f: Callable[..., Any],
    *args: Any,
    argnums: Argnums = 0,
    has_aux: bool = False,
    config: Config | None = None,
    kwargs: Mapping[str, Any] | None = None,
    sparse: bool = False,
) -> Report:
    """Report how ``f(*args, **kwargs)`` would be differentiated in reverse under ``jit``, where the arguments are.

    Nothing is compiled or run, so the arrays among the arguments may be ``jax.ShapeDtypeStruct``s.

    ``sparse`` adds the sparsity of its Jacobian, or of its Hessian if it gives a scalar. So does an ``f`` that came
    from ``sparse_jacobian`` or ``sparse_hessian``.
    """
    arguments.require_callable(f)
    if (matrix := getattr(f, "_mooncake_sparse", None)) is not None:
        f, argnums, has_aux, config = matrix.fun, matrix.argnums, matrix.has_aux, matrix.config
    chosen, options = arguments.as_argnums(argnums), resolve(config)
    leaves, tree = jax.tree.flatten((args, arguments.keywords(kwargs)))
    arrays = {
        i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, (jax.Array, np.ndarray, jax.ShapeDtypeStruct))
    }
    target, reports = target_of(list(arrays.values())), []

    def derive(traced_arrays: dict[int, Any]) -> None:
        given = tree.unflatten([traced_arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        function, primals = of_dynamic_leaves(*arguments.choose(f, chosen, *given))
        with compiling_for(target):
            traced = Traced(function, primals, has_aux, dataclasses.replace(options, debug=False))
            traced.context = traced.context.replace(config=options)
            solvers = Solvers(traced.context, warns=False)
            solvers.checked(traced.program, traced.active, traced.wanted)
            traced.context = traced.context.replace(explains=True)
            reports.append(Report(arguments.name_of(f), traced.fresh_adjoint(), traced.context, solvers.notes))
        if sparse or matrix:
            is_scalar = [aval.shape for aval in traced.out_avals] == [()]
            reports[0].sparsity = (matrix or Derivative(f, chosen, has_aux, options, is_scalar)).sparsity(*given)

    jax.eval_shape(derive, arrays)
    return reports[0]


def _rows(log: Log, depth: int, shown: set[Choice]) -> Iterator[Row]:
    for decision in decisions(log):
        op, choice = decision.op, decision.choice
        # Under a custom rule, the inner ops are those of the rule rather than of the user's code.
        is_custom = op.name.startswith("custom_") or (op.name == "mooncake_call" and choice.rule != "body")
        inner = decisions(choice.inner) if (op.has_jaxprs and not is_custom) or choice.rule == "body" else ()
        notes = (
            *dict.fromkeys(choice.notes),
            *(["its operations are listed above"] if inner and choice in shown else []),
        )
        types = [var.aval.str_short(short_dtypes=True) for var in op.outputs]
        result = " ".join(types if len(types) <= 2 else [types[0], f"and {len(types) - 1} more"])
        yield Row(label(op), result, _compat.user_line(op.source), choice.rule, decision.saved_bytes, notes, depth)
        if choice not in shown:
            shown.add(choice)
            yield from _rows(inner, depth + 1, shown)


def _cells(row: Row) -> tuple[str, ...]:
    saved = in_units(row.saved_bytes) if row.saved_bytes else ""
    return "  " * row.depth + row.operation, row.result, _short(row.source), row.rule, saved


def _line(op: Op) -> str:
    return _short(_compat.user_line(op.source))


def _short(source: str | None) -> str:
    return os.path.basename((source or "?").rpartition(" (")[0]) or "?"


def _as_jaxpr(program: Program) -> _compat.Jaxpr:
    """The arguments that are not differentiated are traced constants of the program, and become its first inputs."""
    program = program.hoisted([const for const in program.consts() if const.is_traced])
    return _compat.close_over_constants(*_compat.trace_to_jaxpr(program.run, program.in_avals))[0]
