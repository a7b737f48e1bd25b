"""Putting into words where a NaN or infinity in a result began."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from .. import _compat
from ..config import Config
from ..engine import registry
from ..engine.context import Context
from ..engine.cotangents import dense_form
from ..engine.forward import derive_pushforward
from ..engine.reverse import derive_adjoint
from ..errors import NonFiniteError
from ..program.ir import Atom, Const, Op, Program, dependents, prune
from .blame import Element, Origin, is_non_finite, trace_back
from .tape import CannotReplayError, Place, Tape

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
        self.subject, self.which, self.tape = subject, which, Tape(subject.program, args, subject.config)
        program, context = self.tape.program, Context(subject.config, "cpu")
        self.results: Sequence[Any] = [atom for atom, flag in zip(program.outputs, subject.wanted) if flag]
        self.ops, self.primal_ops = program.ops, set(program.ops)
        if which == "forward":
            return
        if which == "reverse":
            forms = [dense_form(aval) if flag else None for aval, flag in zip(program.out_avals, subject.wanted)]
            adjoint = derive_adjoint(program, subject.active, forms, context, dense=True)
            self.ops, self.results = [*adjoint.forward.ops, *adjoint.reverse.ops], adjoint.reverse.outputs
            given, outputs = adjoint.seeds, adjoint.outputs
        else:
            pushforward = derive_pushforward(program, subject.active, subject.wanted, context)
            outputs, pushed = pushforward.split(pushforward.program.outputs)
            self.ops, self.results = pushforward.program.ops, [t for t, flag in zip(pushed, subject.wanted) if flag]
            given = pushforward.program.inputs[len(args) :]
        self.tape.values.update(zip(given, seeds, strict=True))
        self.tape.evaluate([op for op in self.ops if not all(var in self.tape.values for var in op.outputs)])
        from_seeds = dependents(self.ops, given)
        self.primal_ops = {op for op in prune(self.ops, outputs) if from_seeds.isdisjoint(op.inputs)}

    def story(self, position: int, index: int) -> str:
        result = self.results[position]
        if result is None or np.isfinite(np.ravel(self.tape.value(result))[index]):
            raise CannotReplayError("it is finite when computed op by op, so the compiler's rounding made it")
        origin = trace_back(self.ops, self.tape.value, Element(result, index))
        number = _shown(self.tape.value(origin.element.atom), origin.element.index)
        if origin.is_given:
            text = f"It began in {self._given(origin.element.atom)}, which is {number}"
            text += f", and was first used in {self._where(origin.op)}." if origin.op else "."
        else:
            text = f"It began in {self._where(origin.op)}{self._operands(origin)}."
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

    def _operands(self, origin: Origin) -> str:
        """What an elementwise op was applied to."""
        place: Place | None = origin.op and self.tape.place(origin.op)
        shape, index = origin.element.atom.aval.shape, origin.element.index
        gave = f"gave {_shown(self.tape.value(origin.element.atom), index)}"
        subject = "which" if origin.op in self.primal_ops else "whose derivative"
        if (
            place is None
            or not 0 < len(place.op.inputs) <= 3
            or any(a.aval.shape not in ((), shape) for a in place.op.inputs)
        ):
            return f", {subject} {gave}"
        values = (
            np.ravel(self.tape.value(a))[index if a.aval.shape else 0]
            for a in place.op.inputs
            if hasattr(a.aval.dtype, "kind")
        )
        return f", {subject} {gave} where the operands are ({', '.join(map(str, values))})"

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
