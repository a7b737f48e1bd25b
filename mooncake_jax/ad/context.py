"""What a derivative is built under, and the caches that keep building linear in the size of the program."""

from __future__ import annotations

import collections
import dataclasses
import functools
import threading
from collections.abc import Hashable
from typing import Any

from .. import _compat
from ..config import Config
from ..ir.program import Op
from . import registry


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    config: Config
    platform: str | None = None  # None under a trace, where the program may be lowered for any
    eager: bool = False  # the result will be replayed op by op
    linear: bool = False  # the program is linear in its active inputs, and is being transposed
    enclosing: tuple[tuple[Op, registry.Rule], ...] = ()  # the rules being built, outermost first
    suspended: frozenset[registry.Rule] = frozenset()  # overlays whose own bodies are being differentiated
    built: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # shared by one whole derivative

    def replace(self, **changes: Any) -> Context:
        return dataclasses.replace(self, **changes)

    @property
    def fast(self) -> bool:
        # A fast rule may mix its arguments in ways that would hide that it is linear in one of them.
        return self.config.fast_rules and not self.linear

    @functools.cached_property
    def key(self) -> Hashable:
        """Everything here, bar the platform, that can change what is built."""
        return self.config, self.eager, self.linear, self.suspended, registry.generation()

    def locate(self, op: Op) -> str:
        """`` at file:line (function)`` for the user's code nearest to ``op``, or nothing."""
        for candidate in (op, *(outer for outer, _ in reversed(self.enclosing))):
            if line := _compat.user_line(candidate.source):
                return f" at {line}"
        return ""


class RecentCache:
    """The most recently used entries, safe from several threads."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            value = self._entries.get(key)
            if value is not None:
                self._entries.move_to_end(key)
            return value

    def put(self, key: Hashable, value: Any) -> None:
        with self._lock:
            self._entries[key] = value
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
