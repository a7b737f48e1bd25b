"""What a built-in rule is told about the op that it is being built for."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from .._compat import Aval
from ..config import Config
from ..ir.program import Op, Program
from ..target import Target
from .context import Context
from .cotangents import Cotangent
from .derivatives import Adjoint, Choice, Pushforward, asked_platform, ran_user_code
from .registry import Rule


@dataclasses.dataclass(eq=False)
class Site:
    """The signature of one op. What is built for it serves every op with the same one.

    So a builder must not depend on which variables or constants ``op.inputs`` holds.
    """

    op: Op
    active: tuple[bool, ...]  # for each input
    wanted: tuple[bool, ...]  # for each output, whether its derivative is needed
    cotangents: Sequence[Cotangent] | None  # in reverse mode, the form of each output's cotangent
    context: Context
    asked_platform: bool = False
    swept: bool = False  # whether the builder differentiated a program in reverse
    ran_user_code: bool = False  # whether the rule traces Python that a user wrote, and JAX does not remember
    notes: list[str] = dataclasses.field(default_factory=list)
    inner: list[Any] = dataclasses.field(default_factory=list)  # the log of the programs that it swept

    @property
    def params(self) -> Mapping[str, Any]:
        return self.op.params

    @property
    def config(self) -> Config:
        return self.context.config

    @property
    def avals(self) -> list[Aval]:
        return [atom.aval for atom in self.op.inputs]

    @property
    def out_avals(self) -> list[Aval]:
        return [var.aval for var in self.op.outputs]

    @property
    def target(self) -> Target:
        """Under a trace, reading this makes the rule be built twice: for ``"cpu"``, and for ``"default"``."""
        self.asked_platform = True
        return self.context.target

    @property
    def is_tuned_for_cpu(self) -> bool:
        """Whether to do what is only faster on a CPU. As with ``target``, ask only if the answer matters."""
        return self.context.fast and self.target.is_cpu

    @property
    def where(self) -> str:
        """`` at file:line (function)``, for an error message."""
        return self.context.locate(self.op)

    def bind(self, *args: Any) -> Any:
        """The op itself."""
        return self.op.bind(*args)

    def note(self, text: str) -> Any:
        """Say in ``explain`` what strategy was taken, or, as ``return site.note(...)``, why a builder declines."""
        self.notes.append(text)

    def adjoint(
        self, program: Program, active: Sequence[bool], cotangents: Sequence[Cotangent], *, linear: bool = False
    ) -> Adjoint:
        """Differentiate a program inside the op in reverse, for these forms of its outputs' cotangents."""
        adjoint = self.context.sweeps.adjoint(program, active, cotangents, self._inner_context(linear))
        self.swept = True
        self.inner.extend(adjoint.log)
        return adjoint

    def pushforward(self, program: Program, active: Sequence[bool], wanted: Sequence[bool]) -> Pushforward:
        """Differentiate a program inside the op forwards, for the tangents of the ``wanted`` outputs."""
        pushforward = self.context.sweeps.pushforward(program, active, wanted, self._inner_context(False))
        self.inner.extend(pushforward.log)
        return pushforward

    def choice(self, rule: Rule) -> Choice:
        asked = self.asked_platform or asked_platform(self.inner)
        by_user = self.ran_user_code or ran_user_code(self.inner)
        return Choice(rule.name, tuple(self.notes), tuple(self.inner), rule.fast, asked, by_user)

    def _inner_context(self, linear: bool) -> Context:
        return self.context.replace(eager=False, linear=linear or self.context.linear)
