"""How activity flows round a loop."""

import functools

from ....ad.activity import bits, dependencies, union
from ....ad.context import Context
from ....ad.site import Site
from ....ir.loops import PASSES, Loop
from ....ir.program import Op
from ....ir.traits import LOOPS


def loop_sources(loop: Loop, context: Context) -> tuple[list[int], list[int]]:
    """The operands that can reach each input of the body, and each output, after any number of steps."""
    library_call = dependencies(loop.body, context)
    inputs = [1 << index for index in range(len(loop.body.inputs))]
    while True:
        outputs = list(map(functools.cache(functools.partial(union, inputs)), library_call))
        if all(found | inputs[index] == inputs[index] for index, found in zip(loop.carried, outputs)):
            return inputs, outputs
        for index, found in zip(loop.carried, outputs):
            inputs[index] |= found


def loop_activity(loop: Loop, site: Site) -> list[bool]:
    """The inputs of the body that lie between an active operand and a wanted output."""
    inputs, outputs = loop_sources(loop, site.context)
    carry, ys = loop.split_outputs(site.wanted)
    active, wanted = bits(site.active), union(inputs, bits(carry) << loop.const_count)
    wanted |= union(outputs, bits([*carry, *ys]))
    return [bool(found & active and wanted >> index & 1) for index, found in enumerate(inputs)]


def tests_tangent(loop: Loop, site: Site) -> bool:
    """Whether, in a program that should be linear, the number of steps depends on the tangent."""
    return bool(_test_sources(loop, site.context) & bits(site.active))


def _test_sources(loop: Loop, context: Context) -> int:
    if loop.test is None or not context.linear:
        return 0
    return union(loop_sources(loop, context)[0], dependencies(loop.test, context)[0])


def loop_dependencies(op: Op, context: Context) -> list[int]:
    loop = Loop.of(op)
    inputs, outputs = loop_sources(loop, context)
    if loop.may_be_empty:
        outputs[: loop.carry_count] = loop.split(inputs)[1]
    deciding = _test_sources(loop, context)
    return [*(found | deciding for found in outputs), *(1 << index for index in op.params.get(PASSES, ()))]


def is_nested(site: Site) -> bool:
    """Whether the op is in the body of a loop, which will keep once for each of its steps whatever this keeps."""
    return any(op.name in LOOPS for op, _ in site.context.enclosing[:-1])
