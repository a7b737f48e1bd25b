"""What differentiating a program, or a single op, produces."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from ..ir.program import Atom, Op, Program, Var, free_variables, nbytes, prune
from .cotangents import Cotangent


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """How one op was differentiated."""

    rule: str
    notes: tuple[str, ...] = ()  # why earlier rules declined, or what strategy this one took
    inner: tuple[Step, ...] = ()  # the steps of the programs inside it
    asked_platform: bool = False  # whether another platform might have got something else
    ran_user_code: bool = False  # whether it, or a step inside it, traced a rule that may read changing globals


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One op of a sweep and how it was differentiated, for ``explain`` and for checkpoint policies."""

    op: Op
    choice: Choice
    saved_bytes: int = 0  # of what its pullback reads from the forward pass
    results: Sequence[Atom] = ()  # what stands for its outputs in the forward program
    rewritten_for_platform: bool = False  # whether another platform would have swept another program


def asked_platform(steps: Sequence[Step]) -> bool:
    return any(step.choice.asked_platform or step.rewritten_for_platform for step in steps)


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
    steps: Sequence[Step] = ()

    @staticmethod
    def assemble(
        forward: Program, seeds: Sequence[Var], ops: Sequence[Op], cotangents: Sequence[Any], steps: Sequence[Step] = ()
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
            steps,
        )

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
    steps: Sequence[Step] = ()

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
