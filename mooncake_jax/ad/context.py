"""What a derivative is built under."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from .. import _compat, tuning
from ..config import Config
from ..ir.fingerprint import Key
from ..ir.program import Atom, Op, Program
from ..target import Target, has_native
from . import registry
from .derivatives import Adjoint, Log, Pushforward


class Derivers(Protocol):
    """The sweeps build rules, and the rule of a loop or a call sweeps its body. It finds the sweeps here."""

    def prepare(self, program: Program, active: Sequence[bool], context: Context) -> tuple[Program, set[Atom], Log]: ...

    def adjoint(self, program: Program, active: Sequence[bool], forms: Sequence[Any], context: Context) -> Adjoint: ...

    def pushforward(
        self, program: Program, active: Sequence[bool], wanted: Sequence[bool], context: Context
    ) -> Pushforward: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    config: Config
    target: Target
    sweeps: Derivers
    eager: bool = False  # the result will be replayed op by op
    linear: bool = False  # the program is linear in its active inputs, and is being transposed
    mode: registry.Mode | None = None  # of the sweep that the program is being prepared for, if any
    explains: bool = False  # the log gets a snapshot after each stage
    enclosing: tuple[tuple[Op, registry.Rule], ...] = ()  # the rules being built, outermost first
    suspended: frozenset[registry.Rule] = frozenset()  # overlays whose own bodies are being differentiated
    built: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # shared by one whole derivative

    def replace(self, **changes: Any) -> Context:
        return dataclasses.replace(self, **changes)

    @property
    def fast(self) -> bool:
        # A fast rule may mix its arguments in ways that would hide that it is linear in one of them.
        return self.config.fast_rules and not self.linear

    @property
    def native(self) -> bool:
        """Whether what is built may be compiled natively, if it is lowered for one CPU."""
        is_wanted = self.config.native and self.config.fast_rules and not self.config.debug
        return is_wanted and not self.eager and self.target.platform in (None, "cpu") and has_native()

    @functools.cached_property
    def key(self) -> Hashable:
        """Everything here, bar the platform and the mode, that can change what is built."""
        settings = self.config, self.target.on(None), self.sweeps, tuning.overrides, registry.generation()
        return Key(*settings, self.eager, self.linear, self.explains, self.suspended, has_native())

    def locate(self, op: Op) -> str:
        """`` at file:line (function)`` for the user's code nearest to ``op``, or nothing."""
        for candidate in (op, *(outer for outer, _ in reversed(self.enclosing))):
            if line := _compat.user_line(candidate.source):
                return f" at {line}"
        return ""
