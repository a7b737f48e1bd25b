"""What a built-in rule is told about the op that it is being built for."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from .._compat import Aval
from ..config import Config
from ..ir.program import Op, Program
from .context import Context
from .cotangents import Cotangent
from .derivatives import Adjoint, Choice, Pushforward, Step, asked_platform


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
    inner: list[Step] = dataclasses.field(default_factory=list)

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
    def platform(self) -> str:
        """Under a trace, reading this makes the rule be built twice: for ``"cpu"``, and for ``"default"``."""
        self.asked_platform = True
        return self.context.platform or "cpu"

    @property
    def is_tuned_for_cpu(self) -> bool:
        """Whether to do what is only faster on a CPU. As with ``platform``, ask only if the answer matters."""
        return self.context.fast and self.platform == "cpu"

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
        from .reverse import derive_adjoint  # the sweeps build rules, and some rules sweep

        adjoint = derive_adjoint(program, active, cotangents, self._inner_context(linear))
        self.swept = True
        self.inner.extend(adjoint.steps)
        return adjoint

    def pushforward(self, program: Program, active: Sequence[bool], wanted: Sequence[bool]) -> Pushforward:
        """Differentiate a program inside the op forwards, for the tangents of the ``wanted`` outputs."""
        from .forward import derive_pushforward

        pushforward = derive_pushforward(program, active, wanted, self._inner_context(False))
        self.inner.extend(pushforward.steps)
        return pushforward

    def choice(self, rule: str) -> Choice:
        asked = self.asked_platform or asked_platform(self.inner)
        ran_user_code = self.ran_user_code or any(step.choice.ran_user_code for step in self.inner)
        return Choice(rule, tuple(self.notes), tuple(self.inner), asked, ran_user_code)

    def _inner_context(self, linear: bool) -> Context:
        return self.context.replace(eager=False, linear=linear or self.context.linear)
