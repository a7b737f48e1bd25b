"""What differentiating a program, or a single op, produces."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from ..ir.program import Atom, Op, Program, Var, free_variables, prune
from ..ir.rewriter import Remark
from ..ir.types import nbytes
from .cotangents import Cotangent


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """How one op was differentiated."""

    rule: str
    notes: tuple[str, ...] = ()  # why earlier rules declined, or what strategy this one took
    inner: Log = ()  # of the programs inside it
    is_fast: bool = False
    asked_platform: bool = False  # whether another platform might have got something else
    ran_user_code: bool = False  # whether it, or an op inside it, traced a rule that may read changing globals


@dataclasses.dataclass(frozen=True, eq=False)
class Decision:
    """One op of a sweep and how it was differentiated, for ``explain`` and for checkpoint policies."""

    op: Op
    choice: Choice
    saved_bytes: int = 0  # of what its pullback reads from the forward pass
    results: Sequence[Atom] = ()  # what stands for its outputs in the forward program

    @property
    def asked_platform(self) -> bool:
        return self.choice.asked_platform


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """A program as a stage of the pipeline left it. These are kept only for ``explain``."""

    stage: str
    program: Program
    asked_platform = False


SWEPT = "swept"  # the name of the last snapshot before derivation, whichever stage that follows

# What happened to a program on its way through the pipeline, in order.
Log = Sequence[Decision | Remark | Snapshot]


def decisions(log: Log) -> list[Decision]:
    return [entry for entry in log if isinstance(entry, Decision)]


def asked_platform(log: Log) -> bool:
    return any(entry.asked_platform for entry in log)


def ran_user_code(log: Log) -> bool:
    return any(decision.choice.ran_user_code for decision in decisions(log))


@dataclasses.dataclass(frozen=True, eq=False)
class Adjoint:
    """A forward pass and its reverse pass. The two programs share their variables.

    ``forward`` maps the inputs to ``(*outputs, *saved)``. ``reverse`` maps ``(*kept inputs, *saved, *seeds)`` to
    the leaves of ``tree``: a list of cotangents, one per input. The seeds are the leaves of the outputs' cotangents.
    """

    forward: Program
    reverse: Program
    output_count: int
    kept: Sequence[int]
    tree: PyTreeDef
    log: Log = ()

    @staticmethod
    def assemble(
        forward: Program, seeds: Sequence[Var], ops: Sequence[Op], cotangents: Sequence[Any], log: Log = ()
    ) -> Adjoint:
        """Join ``forward`` to reverse ``ops`` that read its variables freely, saving exactly those they need."""
        results, tree = jax.tree.flatten(list(cotangents))
        ops = prune(ops, results)
        read = free_variables(ops, results)
        given, wanted = {*forward.inputs, *seeds}, set(read)
        kept = [index for index, var in enumerate(forward.inputs) if var in wanted]
        saved = [var for var in read if var not in given]
        return Adjoint(
            Program(forward.inputs, forward.ops, [*forward.outputs, *saved]).pruned(),
            Program([*(forward.inputs[index] for index in kept), *saved, *seeds], ops, results),
            len(forward.outputs),
            kept,
            tree,
            log,
        )

    def with_programs(self, forward: Program, reverse: Program, log: Log) -> Adjoint:
        """This with each pass replaced by one that takes and gives the same values."""
        if forward is self.forward and reverse is self.reverse:
            return dataclasses.replace(self, log=log)
        reverse = reverse.renamed(dict(zip(self.saved, forward.outputs[self.output_count :])))
        forward = Program(forward.inputs, forward.ops, forward.outputs[: self.output_count])
        return Adjoint.assemble(forward, self.seeds, reverse.ops, self.tree.unflatten(reverse.outputs), log)

    @property
    def outputs(self) -> Sequence[Atom]:
        return self.forward.outputs[: self.output_count]

    @property
    def saved(self) -> Sequence[Var]:
        return self.forward.outputs[self.output_count :]  # type: ignore[return-value]

    @property
    def residuals(self) -> Sequence[Var]:
        """All that the reverse pass reads of the forward pass: the kept inputs, then the saved values."""
        return self.reverse.inputs[: len(self.kept) + len(self.saved)]

    @property
    def seeds(self) -> Sequence[Var]:
        return self.reverse.inputs[len(self.kept) + len(self.saved) :]

    @property
    def cotangents(self) -> list[Cotangent]:
        """The inputs' cotangents, with the reverse program's atoms for leaves."""
        return self.tree.unflatten(self.reverse.outputs)

    @property
    def forms(self) -> list[Cotangent]:
        return self.tree.unflatten(self.reverse.out_avals)

    @functools.cached_property
    def residual_bytes(self) -> int:
        return sum(nbytes(var.aval) for var in self.residuals)

    def run_forward(self, *args: Any, run: Callable[..., Sequence[Any]] | None = None) -> tuple[list[Any], list[Any]]:
        """The outputs and the residuals. ``run`` stands in for ``forward.run``."""
        results = list((run or self.forward.run)(*args))
        return results[: self.output_count], [*(args[index] for index in self.kept), *results[self.output_count :]]

    def run_reverse(
        self, residuals: Sequence[Any], cotangents: Any, run: Callable[..., Sequence[Any]] | None = None
    ) -> list[Cotangent]:
        """The inputs' cotangents, from the outputs' in the forms that this was derived for."""
        return self.tree.unflatten((run or self.reverse.run)(*residuals, *jax.tree.leaves(cotangents)))

    def as_rule(self, multiple_results: bool = True, compiled: bool = False) -> Callable[..., Any]:
        """This as a reverse rule; ``compiled`` makes each pass one ``jit`` call."""
        forward, reverse = (_compile(program) if compiled else None for program in (self.forward, self.reverse))

        def rule(*args: Any) -> tuple[Any, Callable[[Any], list[Cotangent]]]:
            outputs, residuals = self.run_forward(*args, run=forward)
            return outputs if multiple_results else outputs[0], lambda ct: self.run_reverse(residuals, ct, reverse)

        return rule


@dataclasses.dataclass(frozen=True, eq=False)
class Pushforward:
    """A forward-mode derivative. ``program`` maps ``(*inputs, *tangents)`` to ``(*outputs, *tangents)``.

    Only the active inputs and outputs have tangents.
    """

    program: Program
    active: Sequence[bool]  # which outputs have a tangent
    log: Log = ()

    def split(self, results: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The program's results as outputs and tangents, with ``None`` for a zero tangent."""
        tangents = iter(results[len(self.active) :])
        return list(results[: len(self.active)]), [next(tangents) if flag else None for flag in self.active]

    def run(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """``tangents`` has ``None`` for exactly the inactive inputs."""
        return self.split(self.program.run(*primals, *jax.tree.leaves(list(tangents))))

    def as_rule(self, multiple_results: bool = True, compiled: bool = False) -> Callable[..., Any]:
        """This as a forward rule; ``compiled`` makes it one ``jit`` call."""
        run = _compile(self.program) if compiled else self.program.run

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            outputs, pushed = self.split(run(*primals, *jax.tree.leaves(list(tangents))))
            return (outputs, pushed) if multiple_results else (outputs[0], pushed[0])

        return rule


def _compile(program: Program) -> Callable[..., Sequence[Any]]:
    def derivative(*args: Any) -> list[Any]:
        return program.run(*args)

    return jax.jit(derivative)
