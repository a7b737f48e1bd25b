"""Applying a function, or a rule, that was written for one example to all those of a ``jax.vmap``."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from .. import _compat

Dims = tuple[int | None, ...]
Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Batching:
    """One ``vmap`` around a flat function: the mapped axis of each input and output, or ``None`` if it has none."""

    axis: Any  # JAX's record of the axis: its name, its size and how it is sharded
    in_dims: Dims
    out_dims: Dims

    def function(self, function: Function) -> Function:
        def batched(*args: Any) -> list[Any]:
            tag = _compat.TraceTag()
            return self._outputs(_compat.under_vmap(function, self.axis, tag, args, self.in_dims), tag)

        return batched

    def forward_rule(self, rule: Function) -> Function:
        def batched(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            tag, count = _compat.TraceTag(), len(primals)
            flat = lambda *args: rule(args[:count], args[count:])
            outputs, pushed = _compat.under_vmap(flat, self.axis, tag, [*primals, *tangents], self.in_dims * 2)
            return self._outputs(outputs, tag), self._outputs(pushed, tag)

        return batched

    def reverse_rule(self, rule: Function) -> Function:
        def batched(*args: Any) -> tuple[list[Any], Function]:
            tag = _compat.TraceTag()
            outputs, pullback = _compat.under_vmap(rule, self.axis, tag, args, self.in_dims)
            return self._outputs(outputs, tag), lambda cotangents: self._pull(pullback, cotangents, tag)

        return batched

    def _pull(self, pullback: Function, cotangents: Sequence[Any], tag: Any) -> list[Any]:
        # An output that the examples share has one cotangent, which must count once.
        given = [
            c if c is None or dim is not None else self._first_only(c) for c, dim in zip(cotangents, self.out_dims)
        ]
        dims = [dim or 0 for dim in self.out_dims]
        pulled = _compat.under_vmap(lambda *each: pullback(list(each)), self.axis, tag, given, dims)
        stacked = [self._along(c, tag, dim or 0) for c, dim in zip(pulled, self.in_dims)]
        return [c if c is None or dim is not None else c.sum(0) for c, dim in zip(stacked, self.in_dims)]

    def _first_only(self, value: Any) -> Any:
        is_first = jnp.expand_dims(jnp.arange(self.axis.size) == 0, range(1, value.ndim + 1))
        return jnp.where(is_first, _compat.move_batch_axis(value, self.axis, None, 0), 0)

    def _outputs(self, values: Sequence[Any], tag: Any) -> list[Any]:
        def shared(value: Any) -> Any:
            value, dim = _compat.unmapped(value, tag)
            return value if dim is None else jnp.take(value, 0, dim)

        return [shared(x) if dim is None else self._along(x, tag, dim) for x, dim in zip(values, self.out_dims)]

    def _along(self, value: Any, tag: Any, dim: int) -> Any:
        if value is None:
            return None
        value, source = _compat.unmapped(value, tag)
        return _compat.move_batch_axis(value, self.axis, source, dim)


def ignores_axis(axis: Any, dims: Sequence[int | None], effects: Any) -> bool:
    """Whether a ``vmap`` means nothing to an op: no operand is mapped, and no collective names the axis."""
    return all(dim is None for dim in dims) and all(getattr(effect, "name", ()) != axis.name for effect in effects)
