"""Recognising groups of ops by their structure, and rewriting them in terms of fused ops.

A pattern looks at one op and, through a ``Graph``, at what surrounds it. It may answer with a ``Rewrite``:
another way to compute that op's outputs. Ops that nothing needs afterwards are pruned, and shared ones stay.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .. import _compat
from .program import Atom, Const, Op, Program, Var, prune, rename, splice
from .read import FUSED, program_of
from .stage import stage

# These depend on no input, yet have no value until the program runs.
_NOT_CONSTANT = ("pure_callback", "dim_as_value")

_fused_p = _compat.Primitive(FUSED)
_fused_p.multiple_results = True
_fused_p.def_abstract_eval(lambda *avals, name, params, body: body.out_avals)


def fused(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make ``function(*arrays, **hashable_params)`` one op called ``name``, for use inside a ``Rewrite``.

    Rules are registered for it by that name. Where they all decline, the function itself is differentiated.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.lru_cache(maxsize=512)
        def body_for(avals: tuple[Any, ...], params: tuple[Any, ...], _: Any) -> tuple[Program, Any]:
            return stage(functools.partial(function, **dict(params)), *avals)

        @functools.wraps(function)
        def call(*arrays: Any, **params: Any) -> Any:
            items = tuple(sorted(params.items()))
            body, tree = body_for(tuple(map(jax.typeof, arrays)), items, _compat.trace_context())
            return tree.unflatten(_fused_p.bind(*arrays, name=name, params=items, body=body))

        return call

    return decorate


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """``function(*inputs)`` equals the outputs of the op that was matched."""

    inputs: Sequence[Atom]
    function: Callable[..., Any]


class Graph:
    """A program, as patterns see it."""

    def __init__(self, program: Program, active: Collection[Atom], context: Any = None) -> None:
        self.program = program
        self.context = context  # the engine's, for a pattern that looks inside an op
        self.active = active  # the variables that depend on what is being differentiated

    @functools.cached_property
    def _producers(self) -> dict[Atom, Op]:
        return {var: op for op in self.program.ops for var in op.outputs}

    @functools.cached_property
    def _users(self) -> dict[Atom, list[Op]]:
        users = collections.defaultdict(list)
        for op in self.program.ops:
            for atom in dict.fromkeys(op.inputs):
                users[atom].append(op)
        return users

    def producer(self, atom: Atom, *names: str) -> Op | None:
        """The op that computes ``atom``, provided that it has one of ``names`` if any are given."""
        op = self._producers.get(atom)
        return op if op is not None and (not names or op.name in names) else None

    def users(self, atom: Atom) -> Sequence[Op]:
        return self._users.get(atom, ())

    def is_output(self, atom: Atom) -> bool:
        return atom in self.program.outputs

    def between(self, inputs: Collection[Atom], outputs: Sequence[Atom]) -> Iterator[Op]:
        """The ops that compute ``outputs`` from ``inputs``, in no particular order."""
        stack, seen = list(outputs), set()
        while stack:
            atom = stack.pop()
            op = None if atom in inputs else self.producer(atom)
            if op is not None and op not in seen:
                seen.add(op)
                stack.extend(op.inputs)
                yield op

    def constant(self, atom: Atom, max_ops: int = 24) -> np.ndarray | None:
        """The value of ``atom``, if a few pure ops compute it from known constants."""
        if isinstance(atom, Const):
            return None if atom.is_traced else np.asarray(atom.value)
        if atom in self.active or self.producer(atom) is None:
            return None
        found: set[Op] = set()
        for op in self.between((), [atom]):
            known = (self.producer(a) is not None or (isinstance(a, Const) and not a.is_traced) for a in op.inputs)
            if op.eqn.effects or not all(known) or len(found) == max_ops or op.name in _NOT_CONSTANT:
                return None
            if not all(isinstance(size, int) for var in op.outputs for size in var.aval.shape):
                return None
            found.add(op)
        # `pvary` only changes a type, and cannot be run outside its `shard_map`.
        ops: list[Op] = []
        names: dict[Atom, Atom] = {}
        for op in filter(found.__contains__, self.program.ops):
            if op.name == "pvary":
                names[op.outputs[0]] = names.get(op.inputs[0], op.inputs[0])
            else:
                ops.extend(rename([op], names))
        with _compat.eval_context():
            return np.asarray(Program([], ops, [names.get(atom, atom)]).run()[0])


def rewrite(
    program: Program, active: Collection[Atom], match: Callable[[Op, Graph], Rewrite | None], context: Any = None
) -> Program:
    """Apply ``match`` to each active op that is still needed, last first, so that the largest group wins."""
    graph, needed = Graph(program, active, context), set(program.outputs)
    rewrites: dict[Op, Rewrite] = {}
    for op in reversed(program.ops):
        if op.has_effects or not needed.isdisjoint(op.outputs):
            found = match(op, graph) if any(var in active for var in op.outputs) else None
            if found is not None:
                rewrites[op] = found
            needed.update((found or op).inputs)
    if not rewrites:
        return program

    ops: list[Op] = []
    names: dict[Var, Atom] = {}
    for op in program.ops:
        if op in rewrites:
            inputs = [names.get(atom, atom) for atom in rewrites[op].inputs]  # type: ignore[arg-type]
            names.update(zip(op.outputs, splice(ops, _replacement(op, rewrites[op]), inputs, op.source)))
        else:
            ops.extend(rename([op], names))
    outputs = [names.get(atom, atom) for atom in program.outputs]  # type: ignore[arg-type]
    return Program(program.inputs, prune(ops, outputs), outputs)


def _replacement(op: Op, found: Rewrite) -> Program:
    with op.eqn.ctx.manager:
        program, _ = stage(found.function, *(atom.aval for atom in found.inputs))
    before, after = ([(atom.aval.shape, atom.aval.dtype) for atom in atoms] for atoms in (op.outputs, program.outputs))
    if before != after:
        raise AssertionError(f"A pattern rewrote {op.name}, whose results are {before}, to something giving {after}.")
    return program


def jax_function(op: Op) -> str | None:
    """``"nn/functions.py:relu"`` and the like, if ``op`` calls a ``custom_jvp`` that is JAX's in body and rule."""
    if op.name != "custom_jvp_call":
        return None
    body = _compat.defined_in_jax(_compat.open_jaxpr(op.params["call_jaxpr"]).debug_info)
    if not body or not _compat.defined_in_jax(op.params["jvp_jaxpr_fun"].debug_info):
        return None
    # A user's `custom_jvp(relu)` with `defjvps` seems JAX's in body and rule too. It differs in calling relu.
    return None if any(jax_function(inner) == body for inner in program_of(op.params["call_jaxpr"]).ops) else body
