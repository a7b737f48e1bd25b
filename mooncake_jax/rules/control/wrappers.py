"""Ops that wrap a program to say how it is batched, partitioned, transposed or compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ... import _compat
from ...ad import contract
from ...ad.cotangents import Cotangent, dense, dense_form, zero_tangent
from ...ad.registry import built_in
from ...ad.site import Site
from ...ir.program import Op, Program
from ...ir.read import program_of
from ...ir.refs import final_contents
from ...ir.stage import stage
from ..builders import derived_from, through
from .custom import as_dtype, call_backward, plus_body

# These say something about the function that need not hold for its derivative, which is therefore its body's.
_TRANSPARENT = ("composite", "custom_partitioning", "program_order", "remat_opt", "run_state", "xla_metadata_call")


def _body(op: Op) -> Program:
    (jaxpr,) = _compat.inner_jaxprs(op)
    if op.name == "run_state":
        return stage(lambda *values: final_contents(jaxpr, values), *(atom.aval for atom in op.inputs))[0]
    return program_of(jaxpr)


@built_in("forward", *_TRANSPARENT, "custom_vmap_call", dependencies=through(_body))
@built_in("reverse", *_TRANSPARENT, "custom_vmap_call", masks=True, dependencies=through(_body))
def wrapped_body(site: Site) -> Callable[..., Any]:
    return derived_from(site, _body(site.op))


# ---- custom_vmap: under `vmap`, the derivative is that of the batching rule


def _batched_by_rule(site: Site, derivative: Callable[..., Any]) -> Any:
    """``derivative(program, args, seeds)`` for the op's body, which under ``vmap`` is called for its batched form."""
    plain = jax.custom_batching.custom_vmap(lambda args, seeds: derivative(_body(site.op), args, seeds))

    @plain.def_vmap
    def batched(size: int, is_batched: Any, args: Sequence[Any], seeds: Sequence[Any]) -> Any:
        def spread(x: Any, already: bool) -> Any:
            return x if already else jnp.broadcast_to(x, (size, *jnp.shape(x)))

        seeds = jax.tree.map(spread, seeds, is_batched[1])
        if any(is_batched[0]):
            # Each example has its own derivative, even by an argument that they share.
            axes = [0 if flag or active else None for flag, active in zip(is_batched[0], site.active)]
            args = [x if axis is None else spread(x, flag) for x, axis, flag in zip(args, axes, is_batched[0])]
            program, _ = stage(jax.vmap(site.bind, axes), *map(jax.typeof, args))
            results = derivative(program, args, seeds)
        else:
            results = jax.vmap(lambda one: derivative(_body(site.op), args, one))(seeds)
        return results, jax.tree.map(lambda _: True, results)

    return plain


@built_in("reverse", "custom_vmap_call", dependencies=through(_body))
def custom_vmap_reverse(site: Site) -> Callable[..., Any] | None:
    if site.op.has_effects or site.context.linear:
        return None

    def pull(program: Program, args: Sequence[Any], seeds: Sequence[Any]) -> list[Any]:
        forms = [dense_form(aval) if wanted else None for aval, wanted in zip(program.out_avals, site.wanted)]
        adjoint = site.adjoint(program, site.active, forms)
        pulled = adjoint.run_reverse(adjoint.run_forward(*args)[1], seeds)
        return [dense(c, aval) if on else None for c, aval, on in zip(pulled, program.in_avals, site.active)]

    return lambda *args: (site.bind(*args), lambda seeds: _batched_by_rule(site, pull)(list(args), list(seeds)))


@built_in("forward", "custom_vmap_call", dependencies=through(_body))
def custom_vmap_forward(site: Site) -> Callable[..., Any] | None:
    if site.op.has_effects:
        return None

    count = len(site.out_avals)

    def push(program: Program, args: Sequence[Any], seeds: Sequence[Any]) -> list[Any]:
        outputs, pushed = site.pushforward(program, site.active, site.wanted).run(args, seeds)
        tangents = [zero_tangent(aval) if t is None else t for t, aval in zip(pushed, program.out_avals)]
        return [*outputs, *(tangent if wanted else None for tangent, wanted in zip(tangents, site.wanted))]

    plain = jax.custom_batching.custom_vmap(lambda args, seeds: push(_body(site.op), args, seeds))

    @plain.def_vmap
    def batched(size: int, is_batched: Any, args: Sequence[Any], seeds: Sequence[Any]) -> Any:
        """As in JAX, the rule is given what is mapped along with its tangent, and ``vmap`` sees to the rest."""
        both = [mapped and also is not False for mapped, also in zip(*is_batched)]
        axes = [[0 if flag and not joint else None for flag, joint in zip(flags, both)] for flags in is_batched]
        out_batched: list[bool] = []

        def by_rule(*values: Any) -> list[Any]:
            results, flags = _compat.call_vmap_rule(site.params, size, both, values)
            out_batched[:] = flags
            return results

        def one(args: Sequence[Any], seeds: Sequence[Any]) -> list[Any]:
            program, _ = stage(by_rule, *map(jax.typeof, args))
            each = zip(program.out_avals, site.out_avals, out_batched)
            if not all(both) and any(got.shape != (*[size] * flag, *aval.shape) for got, aval, flag in each):
                raise ValueError("The rule takes an argument for mapped that is not.")
            return push(program, args, seeds)

        if not jax.tree.leaves(axes):
            results = one(args, seeds)
            return results, [None if x is None else flag for x, flag in zip(results, out_batched * 2)]
        try:
            results, mapped = _compat.vmap_where_needed(one, axes, size, list(args), list(seeds))
        except Exception:  # not every rule copes with that, so it gets the arguments as they were mapped
            results = _batched_by_rule(site, push).vmap_rule(size, is_batched, args, seeds)[0]
            return results, jax.tree.map(lambda _: True, results)
        # What both have mapped has an example on its diagonal.
        each = list(zip(results, mapped, out_batched * 2))
        results = [x[jnp.arange(size), jnp.arange(size)] if outer and inner else x for x, outer, inner in each]
        return results, [None if x is None else outer or inner for x, outer, inner in each]

    def rule(args: Sequence[Any], seeds: Sequence[Any]) -> Any:
        results = plain(list(args), list(seeds))
        return results[:count], results[count:]

    return rule


# ---- linear maps that come with their transposes


def _fixed_count(site: Site) -> int:
    """How many leading operands of a ``linear_call`` it is not linear in."""
    return site.params["num_callee_consts"] + site.params["num_res"]


@built_in("forward", "linear_call")
def linear_call_forward(site: Site) -> Callable[..., Any]:
    count = _fixed_count(site)
    varied = [active and index < count for index, active in enumerate(site.active)]
    body = site.pushforward(_body(site.op), varied, site.wanted) if any(varied) else None

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        pushed: Sequence[Any] = [None] * len(site.wanted)
        if any(site.active[count:]):
            given = [zero_tangent(aval) if t is None else t for t, aval in zip(tangents[count:], site.avals[count:])]
            pushed = site.bind(*primals[:count], *given)
        pushed = plus_body(pushed, body, varied, primals, tangents)
        return site.bind(*primals), pushed

    return rule


@built_in("reverse", "linear_call")
def linear_call_reverse(site: Site) -> Callable[..., Any] | None:
    const_count, count = site.params["num_callee_consts"], _fixed_count(site)
    if any(site.active[:count]):
        return None
    transposed, consts = site.params["transpose_thunk"]()

    def rule(*args: Any) -> Any:
        def pullback(cotangents: Sequence[Any]) -> list[Cotangent]:
            # Still a linear_call, with the two maps swapped, so that transposing twice gives back the first.
            swapped = {
                "callee": transposed,
                "transpose_thunk": lambda: (site.params["callee"], args[:const_count]),
                "num_callee_consts": len(consts),
            }
            operands = [*consts, *args[const_count:count], *map(dense, cotangents, site.out_avals)]
            return [*[None] * count, *site.op.eqn.primitive.bind(*operands, **{**site.params, **swapped})]

        return site.bind(*args), pullback

    return rule


@built_in("reverse", "custom_lin")
def custom_vjp_on_tangent(site: Site) -> Callable[..., Any]:
    """What ``jax.jvp`` makes of a ``custom_vjp`` function, when a custom rule calls it."""
    count, is_zero = site.params["num_res"], site.params["in_zeros"]
    if any(site.active[:count]):
        raise contract.not_linear(site)

    def rule(*args: Any) -> Any:
        def pullback(cotangents: Sequence[Any]) -> list[Cotangent]:
            each = zip(call_backward(site, args[:count], cotangents), is_zero)
            return [*[None] * count, *map(as_dtype, (c for c, zero in each if not zero), site.avals[count:])]

        return site.bind(*args), pullback

    return rule
