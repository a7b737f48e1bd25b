"""Asking a ``jax.checkpoint`` policy about the ops of our programs."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax
from jax.ad_checkpoint import Offloadable, Recompute

from ...ad.context import Context
from ...ir.program import Op, Program
from ...ir.read import inner_programs
from ...ops.kernel import definition

CHECKPOINT = "remat2"

Policy = Callable[..., Any]
Verdict: TypeAlias = bool | Offloadable  # whether a value is saved, or the memory to which it is moved


def verdict(policy: Policy | None, op: Op) -> Verdict:
    """What becomes of the results of ``op``. One that stands for several ops is saved if any of them would be."""
    # An extreme is compared with its operand, which may round differently if only that is computed again.
    if policy is None or op.name in ("reduce_max", "reduce_min"):
        return False
    if (body := definition(op)) is not None:
        return next(filter(None, (verdict(policy, inner) for inner in body.ops)), False)
    return _read(policy(op.eqn.primitive, *(atom.aval for atom in op.inputs), **op.params))


def _read(answer: Any) -> Verdict:
    return answer if isinstance(answer, Offloadable) else bool(answer) and not isinstance(answer, type(Recompute))


def memory_space(kind: str) -> Any:
    return jax.memory.Space.Host if kind == "pinned_host" else jax.memory.Space.Device


def holds_checkpoint(op: Op, with_policy: bool = False) -> bool:
    """Whether ``op`` is a checkpoint, or has one at any depth."""
    if op.name == CHECKPOINT:
        return not with_policy or op.params["policy"] is not None
    return op.has_jaxprs and any(_has_checkpoint(program, with_policy) for program in inner_programs(op))


def _has_checkpoint(program: Program, with_policy: bool) -> bool:
    key = ("has checkpoint", with_policy)
    if key not in program.memo:
        program.memo[key] = any(holds_checkpoint(op, with_policy) for op in program.ops)
    return program.memo[key]


@dataclasses.dataclass(frozen=True, eq=False)
class _UnderPolicy(Context):
    """The context inside a checkpoint that has a policy, and holds other checkpoints."""

    policy: Policy | None = None

    @functools.cached_property
    def key(self) -> Hashable:
        return super().key, self.policy


def under_policy(context: Context, policy: Policy) -> Context:
    fields = {field.name: getattr(context, field.name) for field in dataclasses.fields(Context)}
    return _UnderPolicy(**fields, policy=policy)


def in_force(policy: Policy | None, context: Context) -> Policy | None:
    """An inner checkpoint does not compute again what an outer one is going to save."""
    if not isinstance(context, _UnderPolicy):
        return policy
    return _Either(policy, context.policy)


@dataclasses.dataclass(frozen=True)
class _Either:
    inner: Any
    outer: Any

    def __call__(self, *args: Any, **params: Any) -> Verdict:
        # Where the outer policy offloads, the outer checkpoint is the one to move the value.
        return bool(_read(self.outer(*args, **params))) or (bool(self.inner) and _read(self.inner(*args, **params)))
