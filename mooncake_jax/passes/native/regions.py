"""Cutting a program into regions, each of which becomes one kernel, and the ops between them, which stay with XLA.

An op's *epoch* counts the changes between the two kinds on the longest path to it. Native ops of one epoch that share
values are judged together by the cost model, and all that it accepts in an epoch are one region. So no path can leave
a region and come back.
"""

import collections
import dataclasses
import gc
import traceback
import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from scipy import sparse

from ...backends.native import availability, costs
from ...backends.native.kernel import generate
from ...ir.nests import HOLDERS, with_bodies
from ...ir.program import Atom, Op, Program, Var, free_variables, prune, rename, replace_ops, splice
from ...ir.stage import stage, x64_for
from ...target import Target
from .basic import Simplifier, Unsupported, cpu_half

# Cheaper to compute again on each side of a boundary than to pass across it.
_FLOATING = ("broadcast_in_dim", "iota")


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """``ended_by`` has the refusal of each neighbouring op."""

    ops: Sequence[Op]
    epoch: int
    ended_by: Sequence[Unsupported]


def with_regions_compiled(program: Program, target: Target, donated: Mapping[int, int] = {}) -> Program:
    """``donated`` has, by output, the input whose memory JAX will give it.

    A fault of the generator's must not cost the user a program that XLA can run.
    """
    was_collecting = gc.isenabled()
    gc.disable()  # the generator makes millions of objects and frees none, so collecting would add a third to its time
    try:
        return Partition(target, donated=donated)(program)
    except Exception as error:
        cause = "".join(traceback.format_exception(error, limit=-3))
        warnings.warn(
            f"mooncake_jax could not generate native code, and leaves this function to XLA.\n{cause}",
            RuntimeWarning,
            stacklevel=2,
        )
        return program
    finally:
        if was_collecting:
            gc.enable()


class Partition:
    """Call it on a program. ``regions`` gathers those found, at any depth. Without ``compiles``, it only looks."""

    def __init__(self, target: Target, compiles: bool = True, donated: Mapping[int, int] = {}) -> None:
        self._donated = donated
        self._target, self._compiles, self._simplifier = target, compiles, Simplifier(target)
        self._done: dict[tuple[Program, bool], Program] = {}
        self.regions: list[Region] = []

    def __call__(self, program: Program, is_nested: bool = False) -> Program:
        """The same object, if nothing in it is worth a kernel."""
        if (program, is_nested) not in self._done:
            self._done[program, is_nested] = self._partitioned(program, is_nested)
        return self._done[program, is_nested]

    def _partitioned(self, given: Program, is_nested: bool) -> Program:
        program = given
        while (opened := replace_ops(program, cpu_half)) is not program:
            program = opened.pruned()
        refusals = {op: refusal for op in program.ops if (refusal := self._refusal(op, is_nested)) is not None}
        layout = _Layout(program, refusals)
        worthwhile: dict[int, list[Op]] = collections.defaultdict(list)
        for group in layout.groups():
            basic = map(self._simplifier.of_op, layout.with_floating(group))
            if costs.is_worthwhile(basic, [var.aval for var in layout.crossing(group)], is_nested):
                worthwhile[layout.epochs[group[0]]] += group
        regions = [_region(layout, group, refusals) for group in worthwhile.values()]
        self.regions += regions
        donors = {} if is_nested else {program.outputs[k]: program.inputs[at] for k, at in self._donated.items()}
        is_compiled = regions and self._compiles and availability.works()
        outside = self._with_kernels(layout, regions, donors) if is_compiled else program
        inner = lambda body: self(body, is_nested=True)
        result = replace_ops(outside, lambda op: with_bodies(op, inner) if self._is_entered(op) else None)
        return given if result is program else result

    def _is_entered(self, op: Op) -> bool:
        """Whether an op that stays with XLA holds programs that may have regions of their own."""
        return op.name in HOLDERS and op.name != "shard_map" and self._refusal(op, is_nested=False) is not None

    def _refusal(self, op: Op, is_nested: bool) -> Unsupported | None:
        try:
            basic = self._simplifier.of_op(op)
        except Unsupported as refusal:
            return refusal
        if is_nested and costs.overwrites_little(basic):
            return Unsupported(op, "XLA writes it in place")
        return None

    def _with_kernels(self, layout: "_Layout", regions: Sequence[Region], donors: Mapping[Atom, Var]) -> Program:
        program = layout.program
        absorbed = {op for region in regions for op in region.ops}.difference(layout.floating)
        inputs = [free_variables(region.ops, ()) for region in regions]
        needed = [*program.outputs, *(var for each in inputs for var in each)]
        kept = prune([op for op in program.ops if op not in absorbed], needed)
        wanted = {*needed, *(atom for op in kept for atom in op.inputs)}
        # Within an epoch, a kernel reads nothing that the other ops give.
        placed: list[tuple[int, bool, list[Op]]] = [(layout.epochs[op], True, [op]) for op in kept]
        names: dict[Atom, Atom] = {}
        for region, args in zip(regions, inputs):
            results = [var for op in region.ops if op in absorbed for var in op.outputs if var in wanted]
            ops: list[Op] = []
            placed.append((region.epoch, False, ops))
            numbers = {var: number for number, var in enumerate(args)}
            overwrites = {k: numbers[donors[var]] for k, var in enumerate(results) if donors.get(var) in numbers}
            call = self._call(Program(args, region.ops, results).pruned(), overwrites)
            names.update(zip(results, splice(ops, call, args, region.ops[-1].source)))
        ordered = [op for *_, ops in sorted(placed, key=lambda each: each[:2]) for op in ops]
        return Program(program.inputs, rename(ordered, names), [names.get(atom, atom) for atom in program.outputs])

    def _call(self, region: Program, overwrites: Mapping[int, int]) -> Program:
        """A call of the region's kernel; or the region itself, if its code turns out worse than was estimated."""
        basic = self._simplifier.basic(region)
        with x64_for(region):
            kernel = generate(basic, self._target, overwrites)
            return region if costs.copies_too_much(basic, kernel.copied) else stage(kernel, *region.in_avals)[0]


def _region(layout: "_Layout", group: list[Op], refusals: dict[Op, Unsupported]) -> Region:
    ops = layout.with_floating(group)
    return Region(ops, layout.epochs[group[0]], [refusals[op] for op in layout.neighbours(ops) if op in refusals])


class _Layout:
    """The epochs of a program's ops: even for the native ones, and odd for those that are ``refused``."""

    def __init__(self, program: Program, refused: Collection[Op]) -> None:
        self.program = program
        self.floating = {op for op in program.ops if op.name in _FLOATING and op not in refused}
        self._numbers = {op: number for number, op in enumerate(program.ops)}
        self._producers: dict[Atom, Op] = {var: op for op in program.ops for var in op.outputs}
        self._readers: dict[Op, list[Op]] = {op: [] for op in program.ops}
        self.epochs: dict[Op, int] = {}
        effects = 0
        for op in program.ops:
            epoch = max(map(self.epochs.__getitem__, self._sources(op)), default=0)
            if op.has_effects:
                epoch = effects = max(epoch | 1, effects)
            self.epochs[op] = epoch if op in self.floating else epoch + (epoch + (op in refused)) % 2
            for source in self._sources(op):
                self._readers[source].append(op)

    def _sources(self, op: Op) -> list[Op]:
        return [self._producers[atom] for atom in op.inputs if atom in self._producers]

    def _beyond_floating(self, op: Op) -> list[Op]:
        return [x for y in self._sources(op) for x in (self._beyond_floating(y) if y in self.floating else [y])]

    def groups(self) -> list[list[Op]]:
        native = [op for op in self.program.ops if self.epochs[op] % 2 == 0 and op not in self.floating]
        pairs = [(op, x) for op in native for x in self._beyond_floating(op) if self.epochs[x] == self.epochs[op]]
        ends = np.array([self._numbers[op] for pair in pairs for op in pair], int).reshape(-1, 2).T
        links = sparse.coo_array((np.ones(len(pairs)), tuple(ends)), shape=(len(self._numbers) + 1,) * 2)
        _, labels = sparse.csgraph.connected_components(links, directed=False)
        groups: dict[int, list[Op]] = {}
        for op in native:
            groups.setdefault(labels[self._numbers[op]], []).append(op)
        return list(groups.values())

    def with_floating(self, group: Sequence[Op]) -> list[Op]:
        found, pending = set(group), list(group)
        while pending:
            fresh = self.floating.intersection(self._sources(pending.pop())) - found
            found |= fresh
            pending += fresh
        return sorted(found, key=self._numbers.__getitem__)

    def neighbours(self, ops: Sequence[Op]) -> list[Op]:
        found = {x for op in ops for x in (*self._sources(op), *(() if op in self.floating else self._readers[op]))}
        return sorted(found, key=self._numbers.__getitem__)

    def crossing(self, group: Sequence[Op]) -> set[Atom]:
        """The values that pass between these ops and others."""
        own = set(self.with_floating(group))
        others = [op for op in self.neighbours(list(own)) if op not in own]
        made, read = ({var for op in ops for var in op.outputs} for ops in (own, others))
        inputs: list[set[Atom]] = [{atom for op in ops for atom in op.inputs} for ops in (own, others)]
        return inputs[0].intersection(read) | inputs[1].intersection(made)
