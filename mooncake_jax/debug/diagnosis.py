"""Putting into words where a NaN or infinity in a result began."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from .. import _compat
from ..ad import registry
from ..ad.context import Context
from ..ad.cotangents import dense_form
from ..config import Config
from ..errors import NonFiniteError
from ..ir.program import Atom, Const, Op, Program, dependents, prune
from ..ir.traits import is_cheap_elementwise
from ..pipeline import SWEEPS
from ..target import Target
from .blame import Element, Origin, is_non_finite, trace_back
from .tape import CannotReplayError, Tape

Pass = Literal["forward", "reverse", "tangent"]

# How every message starts, by which it is found again inside one of JAX's.
HEADLINE = "A result is not finite: "
_PASSES = {"forward": "the forward pass", "reverse": "the reverse pass", "tangent": "the forward-mode tangent pass"}


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """A program being differentiated, which closes over no traced value, and what to call its parts."""

    program: Program
    active: Sequence[bool]
    wanted: Sequence[bool]
    config: Config
    input_names: Sequence[str]
    output_names: Sequence[str]

    def result_names(self, which: Pass) -> list[str]:
        """The results of a pass: the wanted outputs, their tangents, or the cotangents of the active inputs."""
        if which == "reverse":
            return [f"the gradient by {name}" for name, flag in zip(self.input_names, self.active) if flag]
        prefix = "the tangent of " if which == "tangent" else ""
        return [prefix + name for name, flag in zip(self.output_names, self.wanted) if flag]


def diagnose(subject: Subject, which: Pass, args: Sequence[Any], seeds: Sequence[Any], results: Sequence[Any]) -> str:
    """The message for a pass that gave these results, some of them non-finite."""
    position, found = next((i, bad[0]) for i, x in enumerate(results) if (bad := np.flatnonzero(is_non_finite(x))).size)
    headline = f"{HEADLINE}{subject.result_names(which)[position]} is {_shown(results[position], found)}."
    try:
        return f"{headline} {_Replay(subject, which, args, seeds).story(position, int(found))}"
    except NonFiniteError:  # from a derivative inside this one, which knows better
        raise
    except Exception as error:  # collectives and shardings, for one, mean nothing on the host
        reason = error if isinstance(error, CannotReplayError) else f"replaying it on one device raised {error!r}"
        return f"{headline} That is a result of {_PASSES[which]}. Where it began cannot be found, because {reason}."


class _Replay:
    def __init__(self, subject: Subject, which: Pass, args: Sequence[Any], seeds: Sequence[Any]) -> None:
        self.subject, self.which, self.seeds = subject, which, seeds
        self.tape = Tape(subject.program, args, subject.config)
        self.primal_ops: set[Op] = set()  # those that compute the value, as against its derivative

    def _run_pass(self) -> tuple[Sequence[Op], Sequence[Any]]:
        """Differentiate the tape and evaluate that. Gives the ops of both, and the pass's results."""
        subject, program = self.subject, self.tape.program
        context = Context(subject.config, Target("cpu"), SWEEPS)
        if self.which == "forward":
            self.primal_ops = set(program.ops)
            return program.ops, [atom for atom, flag in zip(program.outputs, subject.wanted) if flag]
        ops: Sequence[Op]
        if self.which == "reverse":
            forms = [dense_form(aval) if flag else None for aval, flag in zip(program.out_avals, subject.wanted)]
            adjoint = SWEEPS.adjoint(program, subject.active, forms, context, dense=True)
            ops, results = [*adjoint.forward.ops, *adjoint.reverse.ops], adjoint.reverse.outputs
            given, outputs = adjoint.seeds, adjoint.outputs
        else:
            pushforward = SWEEPS.pushforward(program, subject.active, subject.wanted, context)
            outputs, pushed = pushforward.split(pushforward.program.outputs)
            ops, results = pushforward.program.ops, [t for t, flag in zip(pushed, subject.wanted) if flag]
            given = pushforward.program.inputs[len(program.inputs) :]
        self.tape.values.update(zip(given, self.seeds, strict=True))
        self.tape.evaluate([op for op in ops if not all(var in self.tape.values for var in op.outputs)])
        from_seeds = dependents(ops, given)
        self.primal_ops = {op for op in prune(ops, outputs) if from_seeds.isdisjoint(op.inputs)}
        return ops, results

    def _origin(self, position: int, index: int) -> Origin:
        while True:
            ops, results = self._run_pass()
            if results[position] is None or np.isfinite(np.ravel(self.tape.value(results[position]))[index]):
                raise CannotReplayError("it is finite when computed op by op, so it comes from how they were compiled")
            origin = trace_back(ops, self.tape.value, Element(results[position], index))
            places = (self.tape.place(op) for op in (origin.op, origin.turned_nan) if op is not None)
            stretch = next((place.stretch for place in places if place and place.stretch), None)
            if stretch is None:
                return origin
            self.tape.open(stretch)

    def story(self, position: int, index: int) -> str:
        origin = self._origin(position, index)
        number = _shown(self.tape.value(origin.element.atom), origin.element.index)
        if origin.is_given:
            text = f"It began in {self._given(origin.element.atom)}, which is {number}"
            text += f", and was first used in {self._where(origin.op)}." if origin.op else "."
        else:
            text = f"It began in {self._where(origin.op)}{self._outcome(origin)}."
        if origin.turned_nan is not None:
            text += f" That infinity became NaN in {self._where(origin.turned_nan)}."
        return f"{text} {self._advice(origin)}"

    def _given(self, atom: Atom) -> str:
        names: dict[Atom, str] = dict(zip(self.subject.program.inputs, self.subject.input_names))
        seed = "cotangent" if self.which == "reverse" else "tangent"
        return "a constant" if isinstance(atom, Const) else names.get(atom, f"the {seed} that was given")

    def _where(self, op: Any) -> str:
        text = _PASSES["forward" if op in self.primal_ops else self.which]
        place = self.tape.place(op)
        if place is None:
            return f"{text}, at {op.name}"
        text += f", at {_named(place.op)}"
        for loop, number in reversed(place.iterations):
            text += f", in iteration {number} (from 0) of the {_named(loop)}"
        return text

    def _outcome(self, origin: Origin) -> str:
        """What the op gave, and if it is elementwise, from what."""
        atom, index = origin.element.atom, origin.element.index
        text = f", {'which' if origin.op in self.primal_ops else 'whose derivative'} gave "
        text += _shown(self.tape.value(atom), index)
        place = self.tape.place(origin.op) if origin.op else None
        if place is None or not is_cheap_elementwise(place.op) or place.op.outputs[0].aval.shape != atom.aval.shape:
            return text
        operands = (np.broadcast_to(self.tape.value(operand), atom.aval.shape) for operand in place.op.inputs)
        return f"{text} for the operands ({', '.join(str(operand.flat[index]) for operand in operands)})"

    def _advice(self, origin: Origin) -> str:
        if origin.is_given:
            return "Make that finite, or discard what is computed from it with jnp.where."
        if origin.op in self.primal_ops:
            return "Keep the operands within its domain and range, or discard its result there with jnp.where."
        return "Keep the operands where its slope is finite, or give the expression a rule with mj.primitive."


def _named(op: Op) -> str:
    line = _compat.user_line(op.source)
    return f"{registry.label(op)} at {line}" if line else registry.label(op)


def _shown(array: Any, index: Any) -> str:
    position = [int(i) for i in np.unravel_index(index, np.shape(array))]
    return str(np.ravel(array)[index]).replace("nan", "NaN") + (f" at {position}" if position else "")
