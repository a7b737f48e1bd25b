"""Running the ops that stand for one call of the user's as one compiled call, outside ``jit``.

``jnp.std`` and its derivative are some sixty ops, and dispatching each would cost several times what JAX's two calls
do. A whole program is not compiled, since the next may differ; its parts recur as often as the user's calls do.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import _compat, tuning
from .fingerprint import IncomparableError, Key, fingerprint
from .program import Atom, Op, Program


@dataclasses.dataclass(eq=False)
class _Group(Program):
    compiled: Any = None  # shared by all equal groups

    def run(self, *args: Any) -> list[Any]:
        return self.compiled(*args) if _compat.is_top_level() else super().run(*args)


def grouped(program: Program) -> Program:
    """``program``, with each run of ops from one source line's call joined into one op."""
    last_use = {atom: index for index, op in enumerate(program.ops) for atom in op.inputs}
    last_use.update(dict.fromkeys(program.outputs, len(program.ops)))
    ops: list[Op] = []
    end = 0
    for origin, found in itertools.groupby(program.ops, _origin):
        run = list(found)
        end += len(run)
        outputs = [var for op in run for var in op.outputs if last_use.get(var, 0) >= end]
        joined = _joined(run, outputs) if origin is not None and len(run) >= tuning.GROUP_LEAST_OPS else None
        ops.extend(run if joined is None else [joined])
    return Program(program.inputs, ops, program.outputs)


def _origin(op: Op) -> Any:
    # An op that holds a program may be new on every call, and a transfer is not the same inside `jit`.
    is_apart = op.eqn.effects or op.has_jaxprs or op.name == "device_put"
    is_apart = is_apart or (op.body is None and not _compat.can_be_compiled(op.eqn.primitive))
    return None if is_apart or op.source.traceback is None else (id(op.source.traceback), op.eqn.ctx)


def _joined(ops: Sequence[Op], outputs: Sequence[Any]) -> Op | None:
    defined = {var for op in ops for var in op.outputs}
    inputs: list[Atom] = list(dict.fromkeys(atom for op in ops for atom in op.inputs if atom not in defined))
    body = Program([], ops, outputs).hoisted(inputs)  # type: ignore[arg-type]
    try:
        key = _Keyed(fingerprint(body)[0])
    except (IncomparableError, TypeError):
        return None
    key.program = body
    group = _Group(body.inputs, body.ops, body.outputs, compiled=_compiled(key))
    return Op("group", inputs, outputs, {}, ops[0].source, ops[0].eqn, group)


class _Keyed(Key):
    __slots__ = ("program",)
    program: Program


@functools.lru_cache(maxsize=512)
def _compiled(key: _Keyed) -> Callable[..., list[Any]]:
    def derivative(*args: Any) -> list[Any]:
        return key.program.run(*args)

    return jax.jit(derivative)
