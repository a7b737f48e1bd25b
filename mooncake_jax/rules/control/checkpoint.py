"""``jax.checkpoint``: the reverse pass computes again what the policy does not let the forward pass save."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax

from ... import _compat
from ...ad.activity import active_variables
from ...ad.context import Context
from ...ad.derivatives import Adjoint, decisions
from ...ad.registry import built_in
from ...ad.site import Site
from ...ir.program import Atom, Op, Program, rename, splice
from ...ir.read import program_of
from ...ir.stage import stage
from ...ir.types import zeros
from ..builders import derived_from, through
from .policies import CHECKPOINT, Policy, holds_checkpoint, in_force, under_policy, verdict
from .splitting import Split, Splitter


def _body(op: Op) -> Program:
    return program_of(op.params["jaxpr"])


@built_in("reverse", CHECKPOINT, masks=True, dependencies=through(_body))
def checkpoint_reverse(site: Site) -> Callable[..., Any]:
    body, policy = _body(site.op), in_force(site.params["policy"], site.context)
    if policy is not None and any(map(holds_checkpoint, body.ops)):
        site.context = under_policy(site.context, policy)
    adjoint = site.adjoint(body, site.active, site.cotangents or ())
    # On a tangent, recomputing would tie the residuals to it.
    if site.context.linear or policy is jax.checkpoint_policies.everything_saveable:
        return adjoint.as_rule()
    split = _split(adjoint, policy, site.context)
    held = _behind_barrier(split, site.params["prevent_cse"])

    def rule(*args: Any) -> Any:
        outputs, saved = split.run_first(*args)

        def pullback(cotangents: Any) -> Any:
            given, seeds = [*(args[index] for index in split.reads), *saved], jax.tree.leaves(cotangents)
            if held:
                values = _compat.optimization_barrier([*(given[index] for index in held), *seeds])
                replaced, seeds = dict(zip(held, values)), values[len(held) :]
                given = [replaced.get(index, value) for index, value in enumerate(given)]
            return adjoint.run_reverse(split.replay.run(*given), seeds)

        return outputs[: adjoint.output_count], pullback

    return rule


def _split(adjoint: Adjoint, policy: Policy | None, context: Context) -> Split:
    """The forward pass, and a replay that gives the residuals."""
    # The policy knows the user's ops, and not what a fast rule has put in their place.
    verdicts = ((each, verdict(policy, each.op)) for each in decisions(adjoint.log) if not each.op.has_jaxprs)
    chosen = {result: found for each, found in verdicts if found for result in each.results}
    program = Program(adjoint.forward.inputs, adjoint.forward.ops, [*adjoint.outputs, *adjoint.residuals])
    wanted = [index >= adjoint.output_count for index in range(len(program.outputs))]
    return Splitter(policy, context).program(program, wanted, chosen=chosen)


def _behind_barrier(split: Split, prevent_cse: bool | Sequence[bool]) -> list[int]:
    """The inputs of the replay that wait for the cotangents, so that XLA cannot merge it with the first pass."""
    read = {atom for op in split.replay.ops for atom in op.inputs}
    if isinstance(prevent_cse, bool):
        flags = [prevent_cse] * len(split.replay.inputs)
    else:
        flags = [*(prevent_cse[index] for index in split.reads), *[True] * len(split.saved)]
    return [index for index, (var, flag) in enumerate(zip(split.replay.inputs, flags)) if flag and var in read]


@built_in("forward", CHECKPOINT, dependencies=through(_body))
def checkpoint_forward(site: Site) -> Callable[..., Any]:
    """Still a checkpoint, for the sake of a reverse pass over this one."""
    rule = derived_from(site, _body(site.op))
    prevent_cse = site.params["prevent_cse"]
    flags = prevent_cse if isinstance(prevent_cse, bool) else (tuple(prevent_cse), True)
    return jax.checkpoint(rule, policy=site.params["policy"], prevent_cse=flags)


def with_policies_applied(program: Program, primal_count: int, context: Context) -> Program:
    """A pushforward in which each op that holds a policy is two: one that reads no tangent, and saves for the other."""
    chosen = {op for op in program.ops if not op.has_effects and holds_checkpoint(op, with_policy=True)}
    if not chosen:
        return program
    is_tangent = [index >= primal_count for index in range(len(program.inputs))]
    tangents = active_variables(program, is_tangent, context.replace(linear=True))
    splitter = Splitter(None, context, takes_policies=True)
    ops: list[Op] = []
    names: dict[Atom, Atom] = {}
    for op in program.ops:
        late, used = (tuple(atom in tangents for atom in atoms) for atoms in (op.inputs, op.outputs))
        split = splitter.op(op, used, late) if op in chosen and any(used) else None
        if split is None:
            ops.extend(rename([op], names))
            continue

        def both(*args: Any, split: Split = split, late: Sequence[bool] = late) -> Any:
            outputs, saved = split.run_first(*(zeros(jax.typeof(x)) if flag else x for x, flag in zip(args, late)))
            return outputs, split.run_replay(args, saved)

        with op.eqn.ctx.manager:
            halves, _ = stage(both, *(atom.aval for atom in op.inputs), inline=False)
        results = splice(ops, halves, [names.get(atom, atom) for atom in op.inputs])
        names.update(zip([*op.outputs, *compress(op.outputs, used)], results))
    return Program(program.inputs, ops, [names.get(atom, atom) for atom in program.outputs]).pruned()
