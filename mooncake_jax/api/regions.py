"""For ``mj.explain``: the parts of a derivative that are compiled natively, and what ends each."""

import dataclasses
from collections.abc import Callable

from .. import pipeline
from ..ad.context import Context
from ..ad.derivatives import Adjoint
from ..ad.registry import label
from ..ir.nests import names_inside
from ..ir.program import Op, Program, splice
from ..ir.stage import x64_for
from ..ir.traits import LOOPS


@dataclasses.dataclass(frozen=True)
class NativeRegion:
    """Operations of the forward and the reverse pass that are compiled together."""

    operations: int  # a loop counts as one
    loops: int
    source: str  # of the first operation
    ended_by: tuple[str, ...]  # ``"operation at file:line: reason"``, for each neighbour that stays with XLA

    def __str__(self) -> str:
        loops = f", {self.loops} of them {'loops' if self.loops > 1 else 'a loop'}," if self.loops else ""
        return f"{self.operations} operation{'s' * (self.operations > 1)}{loops} from {self.source}"


def native_regions(adjoint: Adjoint, context: Context, line: Callable[[Op], str]) -> list[NativeRegion]:
    ops: list[Op] = []
    results = splice(ops, adjoint.forward, inputs := adjoint.forward.inputs)
    residuals = [*(inputs[index] for index in adjoint.kept), *results[adjoint.output_count :]]
    gradients = splice(ops, adjoint.reverse, [*residuals, *adjoint.seeds])
    both = Program([*inputs, *adjoint.seeds], ops, [*results[: adjoint.output_count], *gradients]).pruned()
    with x64_for(both):
        regions = pipeline.regions_in(both.hoisted([const for const in both.consts() if const.is_traced]), context)
    return [
        NativeRegion(
            len(region.ops),
            sum(op.name in LOOPS or not LOOPS.isdisjoint(names_inside(op)) for op in region.ops),
            line(region.ops[0]),
            tuple(dict.fromkeys(f"{label(end.op)} at {line(end.op)}: {end.reason}" for end in region.ended_by)),
        )
        for region in regions
    ]
