"""Laplacians and the diagonals of Hessians, by one forward pass."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _compat, pipeline
from ..ad.context import Context
from ..ad.derivatives import Pushforward
from ..ad.platforms import for_each_platform, join_pushforwards
from ..config import Config, resolve
from ..interpreters.laplacian.jets import Carrier, Jet
from ..interpreters.laplacian.layouts import Layout
from ..ir.stage import any_promotion, stage
from . import arguments
from .arguments import Argnums
from .jacobians import from_columns
from .traced import Traced
from .transforms import require_scalar, wraps

Function = Callable[..., Any]


def laplacian(fun: Function, argnums: Argnums = 0, has_aux: bool = False, *, config: Config | None = None) -> Function:
    """A function that gives the trace of the Hessian of each output of ``fun``, and then the aux with ``has_aux``.

    The trace runs over every element of the arguments at ``argnums``. ``config.chunk_size`` bounds how many of those
    are followed at a time.
    """
    pick = lambda value, _, second: (second, value[1]) if has_aux else second
    return _transform(fun, argnums, has_aux, resolve(config), False, pick, "Laplacian")


def value_grad_and_laplacian(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, *, config: Config | None = None
) -> Function:
    """A function that gives the value, the gradient and the Laplacian of ``fun``.

    For a result that is not a scalar, the gradient is the Jacobian, as from ``jacfwd``. With ``has_aux`` the value is
    ``(value, aux)``.
    """
    return _transform(fun, argnums, has_aux, resolve(config), False, lambda *all: all, "Value, gradient and Laplacian")


def hessian_diagonal(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, *, config: Config | None = None
) -> Function:
    """A function that gives the diagonal of the Hessian of the scalar ``fun``, shaped like its gradient."""
    pick = lambda value, _, second: (second, value[1]) if has_aux else second
    return _transform(fun, argnums, has_aux, resolve(config), True, pick, "Diagonal of the Hessian")


def _transform(
    fun: Function, argnums: Argnums, has_aux: bool, config: Config, is_diagonal: bool, pick: Function, title: str
) -> Function:
    arguments.require_callable(fun)
    chosen = arguments.as_argnums(argnums)

    @_compat.api_boundary
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        function, primals = arguments.choose(fun, chosen, args, kwargs)
        arguments.require_real("hessian_diagonal" if is_diagonal else "A Laplacian", jax.tree.leaves(primals))
        traced = Traced(function, primals, has_aux, config)
        if is_diagonal:
            require_scalar(traced)
        with traced.precision():
            # The fast rules fuse ops, which would hide that they act on each particle apart.
            plain = traced.context.replace(config=dataclasses.replace(config, fast_rules=False), mode="forward")
            derive = functools.partial(_derived, traced, is_diagonal)
            program = for_each_platform(derive, lambda found, _: found, join_pushforwards, plain).program
            results = pipeline.runner(program, traced.context)(*traced.args)
            count, total = len(traced.out_avals), len(traced.program.outputs)
            outputs, _ = traced.watch().outputs(results[:total])
            value, aux = traced.value_and_aux(outputs)
            firsts, seconds = results[total : total + count], results[total + count :]
            first = from_columns(value, primals, chosen, firsts)
            second = (
                from_columns(value, primals, chosen, seconds) if is_diagonal else traced.out_tree.unflatten(seconds)
            )
        return pick((value, aux) if has_aux else value, first, second)

    return wraps(fun, derivatives, title)


def _derived(traced: Traced, is_diagonal: bool, context: Context) -> Pushforward:
    """Its program gives the function's outputs, then the Jacobian of each value, and then its second derivatives."""
    carrier, avals, chunk = Carrier(context, is_diagonal), traced.in_avals, context.config.chunk_size
    starts = [0, *itertools.accumulate(aval.size for aval in avals)]
    numbers = [start + np.arange(aval.size).reshape(aval.shape) for start, aval in zip(starts, avals)]

    def carried(args: Sequence[Any], seeds: Sequence[Jet | None], slots: int) -> tuple[Any, Any, Any]:
        outputs, jets = carrier.run(traced.program, args, seeds, traced.wanted)
        firsts, seconds = [], []
        for aval, jet in zip(traced.out_avals, jets):
            jet = jet and carrier.in_layout(jet, Layout.uniform(np.arange(slots), aval.ndim))
            none = jnp.zeros((slots, *aval.shape), aval.dtype)
            firsts.append(jet.first if jet else none)
            seconds.append(jet.second if jet and jet.second is not None else none)
        return outputs, firsts, seconds

    def at_once(*args: Any) -> Any:
        own = lambda each: Layout(each.reshape(-1, 1), each - each.min())
        seeds = [Jet(own(each), jnp.ones_like(x)[None], None) if each.size else None for x, each in zip(args, numbers)]
        return carried(args, seeds, starts[-1])

    def in_chunks(*args: Any) -> Any:
        def one(wanted: Any) -> Any:
            units = (jax.vmap(jnp.equal, (0, None))(wanted, each).astype(x.dtype) for x, each in zip(args, numbers))
            seeds = [Jet(Layout.uniform(np.arange(len(wanted)), x.ndim - 1), x, None) for x in units]
            return carried(args, seeds, len(wanted))[1:]

        assert chunk is not None
        if traced.program.has_effects:
            raise ValueError("With chunk_size the function is run for each chunk, which would repeat its side effects.")
        found = lax.map(one, jnp.arange(starts[-1] + -starts[-1] % chunk).reshape(-1, chunk))
        return traced.program.run(*args), *jax.tree.map(lambda x: lax.collapse(x, 0, 2)[: starts[-1]], found)

    def whole(*args: Any) -> list[Any]:
        outputs, firsts, seconds = (at_once if chunk is None or chunk >= starts[-1] else in_chunks)(*args)
        return [*outputs, *firsts, *(x if is_diagonal else x.sum(0, dtype=x.dtype) for x in seconds)]

    with any_promotion():
        program, _ = stage(whole, *avals)
    return Pushforward(program, [False] * len(program.outputs), carrier.log)
