"""Differentiating a program: prepare it, and then sweep over its ops in one of the two modes."""

from collections.abc import Sequence
from typing import Any

from ..ir.program import Atom, Program
from .activity import active_variables
from .context import Context
from .derivatives import Adjoint, Log, Pushforward
from .forward import sweep_forward
from .reverse import sweep_reverse


class Sweeps:
    """By itself it rewrites nothing. The pipeline gives it its stages."""

    def prepare(self, program: Program, active: Sequence[bool], context: Context) -> tuple[Program, set[Atom], Log]:
        """The program to sweep, its active variables, and what was done to it."""
        return program, active_variables(program, active, context), ()

    def adjoint(
        self, program: Program, active: Sequence[bool], forms: Sequence[Any], context: Context, dense: bool = False
    ) -> Adjoint:
        """Differentiate with respect to the ``active`` inputs, given the form of each output's cotangent.

        The inputs' cotangents are left symbolic, unless ``dense`` asks for an array for each active input.
        """
        return sweep_reverse(*self.prepare(program, active, context.replace(mode="reverse")), forms, context, dense)

    def pushforward(
        self, program: Program, active: Sequence[bool], wanted: Sequence[bool], context: Context
    ) -> Pushforward:
        """Push tangents of the ``active`` inputs to the ``wanted`` outputs. Some of those may turn out to have none."""
        return sweep_forward(*self.prepare(program, active, context.replace(mode="forward")), wanted, context)
