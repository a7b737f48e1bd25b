"""``kernel_op``: a JAX primitive whose meaning is a plain function, and whose implementation is chosen at lowering.

Only then are the platform and the devices known, and only then has ``vmap`` become part of the shapes.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching, mlir, xla

from .. import _compat
from ..ir.program import Op, Program, replace_ops
from ..ir.stage import any_promotion, stage
from ..ir.types import without_varying
from ..target import Target, lowering_target

# (target, *arrays, **params) -> the results, or None to leave them to the next implementation
Implementation = Callable[..., Any]
# (op, arrays, axes, **params) -> the results and their mapped axes, or None to map the reference body
Batch = Callable[..., Any]

# The parameter by which `Config(fast_rules=False)` rules out every implementation.
REFERENCE_ONLY = "reference_only"


class KernelOp(_compat.Primitive):
    """Call it as ``op(*arrays, **hashable_params)``."""

    reference: Callable[..., Any]
    implementations: Mapping[str, Sequence[Implementation]]

    def __call__(self, *arrays: Any, **params: Any) -> Any:
        return self.bind(*arrays, **params)

    def body(self, avals: Sequence[Any], params: Mapping[str, Any]) -> Program:
        items = tuple(item for item in params.items() if item[0] != REFERENCE_ONLY)
        return _body(self, tuple(avals), items, _compat.trace_context())

    def bind_with_trace(self, trace: Any, arrays: Any, *rest: Any) -> Any:
        """JAX's own differentiation sees the reference body, unless the op has been given a rule for that."""
        if isinstance(trace, _compat.PLAIN_TRACES) or self in ad.primitive_jvps:
            return super().bind_with_trace(trace, arrays, *rest)
        with _compat.set_current_trace(trace):
            return self.unpacked(self.body([*map(jax.typeof, arrays)], rest[-1]).run(*arrays))

    def implemented(self, target: Target, platform: str | None, *arrays: Any, **params: Any) -> Any:
        """By the first of the platform's implementations that accepts, or else by the reference body."""
        is_plain = params.pop(REFERENCE_ONLY, False)
        for implementation in () if is_plain else self.implementations.get(platform or "", ()):
            with any_promotion():
                results = implementation(target, *arrays, **params)
            if results is not None:
                return results
        body = self.body([*map(jax.typeof, arrays)], params)
        return self.unpacked((replace_ops(body, without_implementations) if is_plain else body).run(*arrays))

    def unpacked(self, results: Sequence[Any]) -> Any:
        return results if self.multiple_results else results[0]


KERNEL_OPS: dict[str, KernelOp] = {}


def kernel_op(
    name: str,
    reference: Callable[..., Any],
    batch: Batch | None = None,
    implementations: Mapping[str, Sequence[Implementation]] | None = None,
    multiple_results: bool = False,
) -> KernelOp:
    """The op ``mooncake_NAME``, which means ``reference(*arrays, **params)``.

    ``implementations`` lists, for a platform, those to try in turn. Where none is left, the reference body is lowered.
    Those under ``"native"`` are what the native back end compiles, in a region that it takes.
    Differentiation goes through that body too, unless a rule is registered for the op's name.
    """
    op = KERNEL_OPS[f"mooncake_{name}"] = KernelOp(f"mooncake_{name}")
    op.reference, op.implementations, op.multiple_results = reference, implementations or {}, multiple_results
    op.def_impl(functools.partial(xla.apply_primitive, op))
    op.def_abstract_eval(lambda *avals, **params: op.unpacked(op.body(avals, params).out_avals))
    batching.fancy_primitive_batchers[op] = functools.partial(_batched, op, batch)
    for platform in {None, *op.implementations} - {"native"}:
        mlir.register_lowering(op, functools.partial(_lowered, op, platform), platform=platform)
    return op


def same_axes(op: KernelOp, arrays: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    """The batching rule of an op whose each result is elementwise in one operand."""
    return op(*arrays, **params), op.unpacked(axes)


def definition(op: Op) -> Program | None:
    """The ops that a fused op or a kernel op stands for."""
    kernel = KERNEL_OPS.get(op.name)
    return op.body if kernel is None else kernel.body([atom.aval for atom in op.inputs], op.params)


@functools.lru_cache(maxsize=1024)
def _body(op: KernelOp, avals: tuple[Any, ...], params: tuple[Any, ...], _: Any) -> Program:
    with any_promotion():
        return stage(functools.partial(op.reference, **dict(params)), *avals, inline=False)[0]


def _batched(op: KernelOp, batch: Batch | None, _: Any, arrays: Any, axes: Any, **params: Any) -> Any:
    if all(axis is None for axis in axes):
        results = op(*arrays, **params)
        return results, [None] * len(results) if op.multiple_results else None
    found = None if params.pop(REFERENCE_ONLY, False) or batch is None else batch(op, arrays, axes, **params)
    if found is None:
        with any_promotion():
            results = jax.vmap(functools.partial(op.reference, **params), tuple(axes))(*arrays)
        found = results, [0] * len(results) if op.multiple_results else 0
    return found


def _lowered(op: KernelOp, platform: Any, context: Any, *operands: Any, **params: Any) -> Any:
    compute = functools.partial(op.implemented, lowering_target(context, platform), platform, **params)
    local = [without_varying(aval) for aval in context.avals_in]
    return mlir.lower_fun(compute, op.multiple_results)(context.replace(avals_in=local), *operands)


def without_implementations(op: Op) -> Program | None:
    """A kernel op that will be lowered as its reference body."""
    has_choice = op.name in KERNEL_OPS and KERNEL_OPS[op.name].implementations and REFERENCE_ONLY not in op.params
    return op.alone(**{REFERENCE_ONLY: True}) if has_choice else None
