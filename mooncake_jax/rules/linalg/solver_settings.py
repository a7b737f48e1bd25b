"""Reading the arguments of a call to ``cg``, ``gmres`` or ``bicgstab`` back from the traced solver.

Under ``vmap`` the solver's loop carries every value with the mapped axes first, and has a test for each example.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ... import _compat
from ...ir.graph import Graph
from ...ir.program import Atom, Op, Program, Var, dependents, free_variables, prune, splice
from ...ir.read import program_of
from ...ir.structure import behind

_METHODS = {
    "scipy/sparse/linalg.py:_cg_solve": "cg",
    "scipy/sparse/linalg.py:_bicgstab_solve": "bicgstab",
    "scipy/sparse/linalg.py:_solve": "gmres",
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Each program takes first those of the solver's constants that are listed in ``reads``."""

    method: str
    batch: tuple[int, ...]  # the shape over which `vmap` has mapped it
    reads: Sequence[int]
    preconditioner: Program  # then takes a vector
    limits: Program  # gives `maxiter`, and `tol` for gmres or its square for the others
    # Older JAX hands gmres one number, `max(tol * norm(b), atol)`. This finds it among all the constants, and then
    # `limits` gives only `maxiter`.
    threshold: Program | None = None
    restart: int = 0
    is_incremental: bool = False


class _Unexpected(Exception):
    """The solver is not laid out as the versions of JAX that we know lay it out."""


def _method(jaxpr: _compat.Jaxpr) -> str | None:
    return jaxpr and _METHODS.get(_compat.defined_in_jax(_compat.open_jaxpr(jaxpr).debug_info) or "")


def settings_of(jaxprs: Any, count: int) -> Settings | None:
    """For the programs of a ``custom_linear_solve`` on ``count`` arrays. ``None`` unless it is one of those three."""
    method = _method(jaxprs.solve)
    if method is None or method != _method(jaxprs.transpose_solve):
        return None
    solver = program_of(jaxprs.solve)
    if "settings" not in solver.memo:
        try:
            solver.memo["settings"] = _Reader(solver, count).settings(method)
        except _Unexpected:
            solver.memo["settings"] = None
    return solver.memo["settings"]


def _first(ops: Sequence[Op], name: str) -> Op:
    found = next((op for op in ops if op.name == name), None)
    if found is None:
        raise _Unexpected
    return found


def _bounds(loop: Op) -> tuple[Program, list[Atom], list[Atom]]:
    """A loop's test, and the fixed values that it keeps a carried one below, and above. Either may be written first."""
    test = program_of(loop.params["cond_jaxpr"])
    carried = dependents(test.ops, test.inputs[loop.params["cond_nconsts"] :])
    pairs = [op.inputs[:: 1 if op.name == "lt" else -1] for op in test.ops if op.name in ("lt", "gt")]
    return test, [high for _, high in pairs if high not in carried], [low for low, _ in pairs if low not in carried]


class _Reader:
    """The solver up to its main loop, followed by one test and one step, as a single graph."""

    def __init__(self, solver: Program, count: int) -> None:
        self.count, self.consts, self.b = count, list(solver.inputs[:-count]), solver.inputs[-count:]
        loop = _first(solver.ops[::-1], "while")
        test_count, body_count = loop.params["cond_nconsts"], loop.params["body_nconsts"]
        self.start = loop.inputs[test_count + body_count :]
        test, upper, lower = _bounds(loop)
        self.batch = test.out_avals[0].shape
        if not upper or not lower:
            raise _Unexpected
        self.ops = list(solver.ops[: list(solver.ops).index(loop)])
        bounds = Program(test.inputs, test.ops, [upper[0], lower[0]])
        self.maxiter, self.threshold = splice(self.ops, bounds, [*loop.inputs[:test_count], *self.start])
        self.step: list[Op] = []
        self.after = splice(self.step, program_of(loop.params["body_jaxpr"]), loop.inputs[test_count:])
        self.ops.extend(self.step)
        self.graph = Graph(Program(solver.inputs, self.ops, []))

    def settings(self, method: str) -> Settings:
        batch, limits, threshold = self.batch, [self.maxiter], self.threshold
        vector, image = getattr(self, f"_{method}_preconditioner")()
        for atoms in (vector, image):
            if [(x.aval.shape, x.aval.dtype) for x in atoms] != [(x.aval.shape, x.aval.dtype) for x in self.b]:
                raise _Unexpected
        is_handed_in = method == "gmres" and self.graph.producer(self._behind(threshold)) is None
        if not is_handed_in:
            limits.append(self._made_by(self._made_by(threshold, "max").inputs[0], "mul").inputs[0])
        fits = all(x.aval.shape[: len(batch)] == batch for x in self.b) and len(set(vector)) == self.count
        if not fits or any(atom.aval.shape not in ((), batch) for atom in limits):
            raise _Unexpected

        applying = prune([op for op in self.ops if set(op.outputs).isdisjoint(vector)], image, keep_effects=False)
        limiting = prune(self.ops, limits, keep_effects=False)
        read = {*free_variables(applying, image)}.difference(vector).union(free_variables(limiting, limits))
        if not read.issubset(self.consts):
            raise _Unexpected
        reads = [index for index, var in enumerate(self.consts) if var in read]
        given = [self.consts[index] for index in reads]
        return Settings(
            method,
            batch,
            reads,
            Program([*given, *vector], applying, image),
            Program(given, limiting, limits),
            Program(self.consts, prune(self.ops, [threshold], False), [threshold]) if is_handed_in else None,
            *(self._cycle() if method == "gmres" else ()),
        )

    def _behind(self, atom: Atom) -> Atom:
        return behind(atom, self.graph, "convert_element_type", "broadcast_in_dim", "pvary")

    def _made_by(self, atom: Atom, name: str) -> Op:
        op = self.graph.producer(self._behind(atom), name)
        if op is None:
            raise _Unexpected
        return op

    def _cg_preconditioner(self) -> tuple[list[Var], Sequence[Atom]]:
        """It starts from ``x, r, <r, M r>, M r``."""
        n = self.count
        return [self._made_by(r, "sub").outputs[0] for r in self.start[n : 2 * n]], self.start[2 * n + 1 : 3 * n + 1]

    def _bicgstab_preconditioner(self) -> tuple[list[Var], Sequence[Atom]]:
        """A step ends with ``..., p, q, k``, and if it stops early gives ``x + alpha * M p``."""
        n = self.count
        sums = [self._made_by(self._made_by(x, "select_n").inputs[-1], "add") for x in self.after[:n]]
        directions = [self._made_by(p, "add").outputs[0] for p in self.after[-2 * n - 1 : -n - 1]]
        return directions, [self._made_by(op.inputs[1], "mul").inputs[1] for op in sums]

    def _gmres_preconditioner(self) -> tuple[list[Var], Sequence[Atom]]:
        """It starts from ``x, k`` and ``M (b - A x)`` divided by its norm."""
        units = [self._made_by(unit, "select_n").inputs[-1] for unit in self.start[self.count + 1 : 2 * self.count + 1]]
        image = [self._made_by(unit, "div").inputs[0] for unit in units]
        subs = [op for op in self.graph.between((), image) if op.name == "sub"]
        residuals = [_first([op for op in subs if self._behind(op.inputs[0]) is b], "sub") for b in self.b]
        return [op.outputs[0] for op in residuals], image

    def _cycle(self) -> tuple[int, bool]:
        """The length of Arnoldi's iteration, and whether it stops once its residual is small."""
        test, upper, lower = _bounds(_first(self.step, "while"))
        restart = Graph(test).constant(upper[0]) if upper else None
        if restart is None or not restart.size:
            raise _Unexpected
        return int(restart.max()), bool(lower)
