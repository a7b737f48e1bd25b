"""A program as patterns see it: who computes each value, who reads it, and which are known constants."""

import collections
import functools
from collections.abc import Collection, Iterator, Sequence, Set
from typing import Any

import numpy as np

from .. import _compat
from .program import Atom, Const, Op, Program, rename

# These depend on no input, yet have no value until the program runs.
_NOT_CONSTANT = ("pure_callback", "dim_as_value")


class Graph:
    def __init__(self, program: Program, active: Set[Atom] = frozenset(), context: Any = None) -> None:
        self.program = program
        self.context = context  # what the derivative is built under: the config, the target, the mode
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

    def number(self, atom: Atom) -> int:
        """Its place in the order in which the program's ops define their results."""
        return self._numbers[atom]

    @functools.cached_property
    def _numbers(self) -> dict[Atom, int]:
        return {atom: number for number, atom in enumerate(self._producers)}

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
