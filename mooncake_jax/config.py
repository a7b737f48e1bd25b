"""The options that every transform and cache takes."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any


class RuleSet:
    """A collection of rules. Register into it with ``rules=``, and use it with ``Config(rules=...)``."""

    def __init__(self) -> None:
        self._rules: dict[Any, list[Any]] = {}

    def __repr__(self) -> str:
        return f"<RuleSet at {id(self):#x}>"


class DefaultLoopMemory(int):
    """A ``loop_memory`` that the user did not choose, which gives way wherever JAX would simply run the loop."""


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    """How a derivative is built. Frozen and hashable.

    Attributes:
        debug: raise ``NonFiniteError``, naming where it began, when a result is NaN or infinite.
        reuse_buffers: each call of a prepared cache takes back the arrays that it last returned.
        fast_rules: ``False`` leaves only the plain rules, which are the reference for the fast ones.
        strict: refuse to borrow any rule from JAX.
        loop_memory: bytes that one loop may keep for its reverse pass; beyond it, the loop recomputes. The
            default refuses no loop, and off the CPU leaves every ``scan`` its whole tape.
        chunk_size: rows or columns of a Jacobian or Hessian computed at a time; by default, many or all.
        rules: a ``RuleSet`` consulted before the global rules.
        native: ``False`` leaves all code generation to XLA. So does ``MOONCAKE_NATIVE=0`` in the environment.
    """

    debug: bool = False
    reuse_buffers: bool = False
    fast_rules: bool = True
    strict: bool = False
    loop_memory: int = DefaultLoopMemory(2**30)
    chunk_size: int | None = None
    rules: RuleSet | None = None
    native: bool = True

    def __post_init__(self) -> None:
        for name in ("debug", "reuse_buffers", "fast_rules", "strict", "native"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"Config.{name} must be True or False, but got {getattr(self, name)!r}.")
        if not isinstance(self.loop_memory, DefaultLoopMemory):
            self._require_count("loop_memory")
        if self.chunk_size is not None:
            self._require_count("chunk_size")
        if self.rules is not None and not isinstance(self.rules, RuleSet):
            raise TypeError(f"Config.rules must be a RuleSet or None, but got {self.rules!r}.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> tuple[object, ...]:
        return *vars(self).values(), type(self.loop_memory)

    def _require_count(self, name: str) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
            raise TypeError(f"Config.{name} must be a whole number, but got {value!r}.")
        if value <= 0:
            raise ValueError(f"Config.{name} must be positive, but got {value!r}.")
        object.__setattr__(self, name, int(value))  # type: ignore[call-overload]


def resolve(config: Config | None) -> Config:
    """The config to use for a ``config=`` argument."""
    if config is None:
        return Config()
    if not isinstance(config, Config):
        raise TypeError(f"config must be a mooncake_jax.Config or None, but got {config!r}.")
    return config
