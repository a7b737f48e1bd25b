"""The way that every program takes. This file lists each rewrite in the package, in the order in which they happen.

    f --trace--> BLOCKS, CORRECT, SIMPLIFY, LOOPS, FUSE --derive--> forward, reverse --> JOINT --lower--> NATIVE, XLA

CORRECT changes results, for the better, and is always on. The other stages are for speed: they change results by
rounding at most, and ``Config(fast_rules=False)`` leaves them out. To *derive* is to apply a rule from ``rules/`` to
each op, and at lowering each kernel op of ``ops/`` picks its implementation from ``backends/``. NATIVE sees both
passes as one program, and turns the regions that it can into calls of machine code: see ``passes/native``.

The rule of a call, a branch or a loop sends its body through the first five stages too. A loop's rule also asks
``passes/remat`` what a step should save, and ``passes/loops`` which gradients can wait until after the loop.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import rules  # noqa: F401  (registers the built-in rules, ahead of any other)
from .ad import bridge  # noqa: F401  (registers the rules of last resort)
from .ad.build import BY_BODY
from .ad.context import Context
from .ad.derivatives import SWEPT, Adjoint, Log, Pushforward
from .ad.platforms import for_each_platform, join_adjoints, join_pushforwards
from .ad.sweeps import Sweeps
from .ad.widening import with_float32_sums
from .corrections import divergence, jax_functions, norms, selection
from .corrections.edges import infinities, joints, overflow, radial
from .corrections.linalg import determinants, matrix_functions, solves, sqrtm
from .corrections.solvers import lobpcg, minimize, tridiagonal
from .corrections.special import densities, gamma_ratios, integrals, removable, replacing, trigonometric
from .ir.program import Atom, Const, Op, Program, splice
from .ops.native import in_form
from .passes import platforms, reference
from .passes.fuse import (
    attention,
    convolution,
    division,
    elementary,
    feed_forward,
    linalg,
    lookups,
    normalisation,
    pooling,
    softmax,
)
from .passes.joint import in_place, products, small_loops, steps, sums
from .passes.loops import counted, flattening, hoisting
from .passes.native.regions import Partition, Region, with_regions_compiled
from .passes.remat.activations import recompute_activations
from .passes.simplify import orders, pooled, reads, rows, transposes
from .passes.stage import Draft, Stage, at_every_depth, frozen_programs
from .target import Target

# Each list is a round, which sees what the round before has made. In a round, the first pattern to match an op wins.

# It comes first because it moves ops into a loop, whose body is corrected when that is derived.
BLOCKS = Stage("blocks", [rows.logsumexp_of_logits], [rows.shifted_logits], [rows.logits_in_blocks])

CORRECT = Stage(
    "correct",
    [  # whole formulas, before the next round comes between their ops
        removable.special_case_of_smooth_function,
        radial.even_function_of_norm,
        joints.smooth_joint,
        infinities.flat_at_infinity,
        gamma_ratios.log_beta,
        densities.certain_binomial,
        densities.generalised_normal_centre,
        jax_functions.weighted_logsumexp,
        norms.scaled_hypot,
    ],
    [
        # JAX's special functions and densities
        trigonometric.log_cosh,
        trigonometric.sine_from_cosine,
        integrals.exponential_integral,
        integrals.dilogarithm,
        densities.entropy_of_underflow,
        densities.power_of_zero_datum,
        densities.double_exponential,
        densities.vanishing_density,
        densities.limit_fixed_at_zero,
        replacing.special_function,
        jax_functions.known_function,
        # zeros and infinities in ordinary arithmetic
        removable.quotient_of_zeros,
        overflow.over_exponential,
        jax_functions.sine_over_angle,
        jax_functions.unscaled_bessel,
        jax_functions.weighted_exponential,
        jax_functions.log_of_exponentials,
        jax_functions.ldexp_of_zero,
        norms.power_of_root,
        norms.root_of_squares,
        norms.jax_hypot,
        selection.broadcast_selector,
        selection.jax_relu,
        # linear algebra at repeated eigenvalues, and solvers by what they solve
        determinants.jax_determinant,
        sqrtm.jax_sqrtm,
        matrix_functions.matrix_function,
        solves.positive_solve,
        tridiagonal.tridiagonal_eigenproblem,
        lobpcg.rayleigh_quotients,
        minimize.implicit_minimum,
        # branches that differ between devices
        divergence.shared_values_vary_first,
        # last, as the others look for this arithmetic, which its guard would hide
        infinities.scaled_infinity,
    ],
)

SIMPLIFY = Stage(
    "simplify",
    [
        transposes.swapped_product,
        transposes.product_without_sum,
        lookups.product_of_joined_rows,
        softmax.softmax_with_mask,
        reads.narrow_read,
        rows.rows_that_are_read,
        pooled.sum_before_product,
    ],
)

LOOPS = Stage(
    "loops",
    [counted.counted_loop],
    hoisting.hoisting(corrections=CORRECT),
    [flattening.flatten_loops],
)

FUSE = Stage(
    "fuse",
    [
        convolution.convolution,
        pooling.pooling,
        lookups.product_of_rows,
        feed_forward.feed_forward_block,
        attention.attention,
        softmax.whole_softmax,
        softmax.partition_function,
        softmax.picked_log_probabilities,
        normalisation.normalised,
        normalisation.variance,
        normalisation.group_mean,
        division.scalar_divisor,
        elementary.faster_function,
        linalg.cholesky_of_mean_with_transpose,
        linalg.large_cholesky,
    ],
    [frozen_programs],
)

JOINT = Stage(
    "joint",
    [products.narrow_operand_first],
    [sums.barrier_before_sum, sums.store_residual_stream],
    *at_every_depth(products.lay_out_weights),
    *at_every_depth(steps.hoist_from_step),
    *at_every_depth(steps.store_before_slicing),
    *at_every_depth(in_place.write_in_place),
    *at_every_depth(steps.reuse_stacks),
    *at_every_depth(small_loops.help_older_xla),
)

# Before all of those, a derivative that is being differentiated again loses its half for the other platforms.
_THIS_PLATFORM = Stage("trace", [platforms.cpu_branch, platforms.other_branch])
# In place of JOINT, with `fast_rules=False`.
_PLAIN = Stage("joint", *at_every_depth(reference.reference_body))


class _Pipeline(Sweeps):
    def prepare(self, program: Program, active: Sequence[bool], context: Context) -> tuple[Program, set[Atom], Log]:
        """The stages before derivation."""
        traced = Draft(program, None, context)
        if context.mode is not None:
            traced.apply(_THIS_PLATFORM)
        draft = Draft(traced.program, active, context)
        # The body of a fused op is the very thing that its pattern looks for, and a transpose must stay linear.
        if not context.linear and not (context.enclosing and context.enclosing[-1][1] is BY_BODY):
            if context.fast:
                draft.apply(BLOCKS)
            draft.apply(CORRECT)
            if context.fast:
                draft.apply(SIMPLIFY)
                seen = draft.program.ops
                if draft.apply(LOOPS):  # the ops that have left a loop catch up
                    draft.apply(Stage("", *CORRECT.rounds, *SIMPLIFY.rounds), spared=seen)
                draft.apply(FUSE)
        draft.record(SWEPT)
        return draft.program, draft.variables, [*traced.log, *draft.log]


def _finished(program: Program, context: Context) -> tuple[Program, Log]:
    """The stage after derivation."""
    draft = Draft(program, None, context)
    draft.apply(JOINT if context.config.fast_rules else _PLAIN)
    return draft.program, draft.log


# ---- the entry points, which every transform and cache goes through

SWEEPS = _Pipeline()


def adjoint(program: Program, active: Sequence[bool], forms: Sequence[Any], context: Context) -> Adjoint:
    """Reverse mode, with an array for the cotangent of each active input."""

    def derive(context: Context) -> Adjoint:
        return with_float32_sums(SWEEPS.adjoint(program, active, forms, context, dense=True))

    def finish(derived: Adjoint, context: Context) -> Adjoint:
        if context.fast and context.target.is_cpu and not context.eager:
            derived = recompute_activations(derived)
        (forward, first), (reverse, second) = (_finished(p, context) for p in (derived.forward, derived.reverse))
        return derived.with_programs(forward, reverse, [*derived.log, *first, *second])

    return for_each_platform(derive, finish, functools.partial(join_adjoints, forms=forms), context)


def pushforward(program: Program, active: Sequence[bool], wanted: Sequence[bool], context: Context) -> Pushforward:
    """Forward mode."""

    def finish(derived: Pushforward, context: Context) -> Pushforward:
        finished, log = _finished(derived.program, context)
        return Pushforward(finished, derived.active, [*derived.log, *log])

    derive = functools.partial(SWEEPS.pushforward, program, active, wanted)
    return for_each_platform(derive, finish, join_pushforwards, context)


def slope(program: Program, context: Context) -> Program | None:
    """The outputs, and then the derivative of the first, for the programs that gain by finding that forwards."""
    if not context.fast or context.eager or context.config.debug or not orders.suits_forward_mode(program, context):
        return None
    plain = context.replace(config=dataclasses.replace(context.config, fast_rules=False))
    derived = pushforward(program, [True], [True, *[False] * (len(program.outputs) - 1)], plain)
    point, seed = derived.program.inputs
    ops: list[Op] = []
    outputs = splice(ops, derived.program, [point, Const(seed.aval, np.ones((), seed.aval.dtype))])
    return orders.with_values_shared(Program([point], ops, outputs)) if derived.active[0] else None


def optimised(program: Program, context: Context, donated: Mapping[int, int]) -> Program:
    """No derivative, for a target that is known. ``donated`` has, by output, the input whose memory it will get."""
    prepared, _, _ = SWEEPS.prepare(program, [False] * len(program.inputs), context)
    finished, _ = _finished(prepared, context)
    return _with_kernels(finished, context.target, donated) if context.native else finished


def with_kernels(program: Program, context: Context) -> Program:
    """The NATIVE stage, for a target that is known."""
    return _with_kernels(program, context.target) if context.native else program


def natively(context: Context, run: Callable[[], Any], asynchronous: bool = False) -> Any:
    """``run()``, which replays derived programs. The NATIVE stage will see them as one, when they are lowered."""
    return in_form(_with_asynchronous_kernels if asynchronous else _with_kernels, run) if context.native else run()


def runner(program: Program, context: Context) -> Callable[..., Sequence[Any]]:
    """``program.run``, through ``natively``."""
    return lambda *args: natively(context, lambda: program.run(*args))


def regions_in(program: Program, context: Context) -> list[Region]:
    """Those that the NATIVE stage would compile."""
    partition = Partition(context.target, compiles=False)
    if context.native:
        partition(program)
    return partition.regions


def _with_kernels(program: Program, target: Target, donated: Mapping[int, int] = {}) -> Program:
    return program if target.partitioned or target.exported else with_regions_compiled(program, target, donated)


def _with_asynchronous_kernels(program: Program, target: Target) -> Program:
    return _with_kernels(program, dataclasses.replace(target, asynchronous=True))
