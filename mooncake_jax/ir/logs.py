"""What backward rules log, for ``with_logs``.

A rule's logs ride on its cotangents through an op that passes those on unchanged, so no other rule has to know of
them. When they are asked for, the reverse program is run here, and its calls, loops and branches also give their logs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import ad, batching, mlir

from .. import _compat
from ..errors import MissingRuleError
from .nests import bodies_of
from .program import Atom, Const, Op, Program
from .read import CALLS
from .scans import rescanned

Logs = dict[str, Any]

# Its operands are `count` values, which are its results, and then the leaves of `tree`.
_log_p = _compat.Primitive("mooncake_log")
_log_p.multiple_results = True


def _passed_on(*operands: Any, count: int, tree: Any) -> Sequence[Any]:
    return operands[:count]


def _transpose(cotangents: Sequence[Any], *operands: Any, count: int, tree: Any) -> list[Any]:
    each = zip([*cotangents, *[None] * tree.num_leaves], operands)
    return [cotangent if ad.is_undefined_primal(operand) else None for cotangent, operand in each]


_log_p.def_impl(_passed_on)
_log_p.def_abstract_eval(_passed_on)
mlir.register_lowering(_log_p, mlir.lower_fun(_passed_on))
batching.primitive_batchers[_log_p] = lambda args, dims, *, count, tree: (args[:count], dims[:count])
ad.primitive_jvps[_log_p] = lambda primals, tangents, *, count, tree: (primals[:count], tangents[:count])
ad.primitive_transposes[_log_p] = _transpose


def logged(cotangents: Sequence[Any], logs: Logs | None) -> list[Any]:
    """``cotangents``, which are arrays or ``None``, with ``logs`` attached."""
    if not logs:
        return list(cotangents)
    (arrays, structure), (leaves, tree) = jax.tree.flatten(list(cotangents)), jax.tree.flatten(logs)
    return structure.unflatten(_log_p.bind(*arrays, *leaves, count=len(arrays), tree=tree))


def run_with_logs(program: Program, args: Sequence[Any]) -> tuple[list[Any], Logs]:
    """As ``program.run``, and what was logged. A scan stacks the logs of its steps."""
    values: dict[Atom, Any] = dict(zip(program.inputs, args, strict=True))
    read = lambda atom: atom.value if isinstance(atom, Const) else values[atom]
    logs: Logs = {}
    for op in program.ops:
        operands = [read(atom) for atom in op.inputs]
        if not _has_logs(op):
            values.update(zip(op.outputs, op.run(*operands)))
            continue
        with _compat.at_source(op.source), op.eqn.ctx.manager:
            results, more = _run_op(op, operands)
        if repeated := sorted(logs.keys() & more.keys()):
            raise ValueError(f"Duplicate backward-pass log key {repeated[0]!r}. Give each rule's logs their own keys.")
        logs.update(more)
        values.update(zip(op.outputs, results))
    return [read(atom) for atom in program.outputs], logs


def _has_logs(op: Op) -> bool:
    return op.name == _log_p.name or any(map(_holds_logs, bodies_of(op)))


def _holds_logs(program: Program) -> bool:
    if "logs" not in program.memo:
        program.memo["logs"] = any(map(_has_logs, program.ops))
    return program.memo["logs"]


def _run_op(op: Op, operands: Sequence[Any]) -> tuple[Sequence[Any], Logs]:
    if op.name == _log_p.name:
        return operands[: op.params["count"]], op.params["tree"].unflatten(operands[op.params["count"] :])
    if op.body is not None or op.name in (*CALLS, "remat2"):
        return run_with_logs(bodies_of(op)[0], operands)
    if op.name not in _HOLDERS:
        raise MissingRuleError(
            f"with_logs cannot bring a backward rule's logs out of a {op.name}. Have the rule write them to a Ref."
        )
    return _HOLDERS[op.name](op, *operands)


def _scan(op: Op, *operands: Any) -> tuple[Sequence[Any], Logs]:
    return rescanned(op.params, lambda *values: run_with_logs(bodies_of(op)[0], values), operands)


def _cond(op: Op, index: Any, *operands: Any) -> tuple[Sequence[Any], Logs]:
    runs = [functools.partial(run_with_logs, body, operands) for body in bodies_of(op)]
    types = [jax.tree.map(lambda x: x.update(weak_type=False), jax.eval_shape(run)[1]) for run in runs]
    # What the branches do not all log alike gets a place for each branch.
    uneven = {key for logs in types for key in logs if any(other.get(key) != logs[key] for other in types)}

    def branch(taken: int) -> tuple[list[Any], Logs]:
        results, logs = runs[taken]()
        for key in uneven:
            blanks = [jax.tree.map(lambda x: lax.full(x.shape, 0, x.dtype), other.get(key)) for other in types]
            logs[key] = [*blanks[:taken], logs.get(key), *blanks[taken + 1 :]]
        return results, logs

    branches = [functools.partial(branch, taken) for taken in range(len(runs))]
    results, logs = _compat.switch(index, branches, op.params.get("branches_platforms"))
    return results, {key: _compat.by_branch(index, log) if key in uneven else log for key, log in logs.items()}


def _shard_map(op: Op, *operands: Any) -> tuple[Sequence[Any], Logs]:
    """The devices' logs are joined along their first axis."""
    axes = tuple(axis for axis in op.params["mesh"].axis_names if axis in op.params["newly_manual_axes"])

    def local(*shards: Any) -> tuple[list[Any], Logs]:
        results, logs = run_with_logs(bodies_of(op)[0], shards)
        return results, jax.tree.map(jax.numpy.atleast_1d, logs)

    specs = tuple(op.params["in_specs"]), (list(op.params["out_specs"]), jax.P(axes))
    return _compat.shard_map_like(op.params, local, *specs)(*operands)


_HOLDERS: dict[str, Callable[..., tuple[Sequence[Any], Logs]]] = {"scan": _scan, "cond": _cond, "shard_map": _shard_map}
