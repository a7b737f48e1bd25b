"""How JAX's own derivatives of a call are supplied by this engine.

JAX asks for a JVP without saying whether it will evaluate or transpose it. So the JVP runs our forward pass, and
leaves the tangents to a second, linear primitive: evaluated, that is our pushforward, and transposed, our pullback.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
from jax.interpreters import ad, batching, mlir

from .. import _compat, pipeline
from .._compat import Aval
from ..ad.activity import active_variables
from ..ad.context import Context
from ..ad.cotangents import dense_form, unmask, zero_tangent
from ..ad.derivatives import Adjoint
from ..ad.registry import BUILT_IN, OWNER_PARAM, Rule, register
from ..ad.site import Site
from ..config import Config
from ..debug.watch import Watch
from ..errors import MooncakeError
from ..ir.effects import needed_for
from ..ir.lazy import is_eager
from ..ir.program import Program
from ..ir.read import read
from ..ir.stage import stage, x64_for
from ..ir.types import is_differentiable, zeros
from ..rules.builders import derived_from
from ..target import current_target, target_of
from .batching import Batching, ignores_axis
from .call import bind_program, call_p
from .zero_seeds import without_zero_terms

linear_p = _compat.Primitive("mooncake_linear")
linear_p.multiple_results = True


@_compat.cached_weakly
@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """A linear map whose first ``known`` operands are coefficients, and whose others are its arguments."""

    name: str
    known: int
    out_avals: Sequence[Aval]
    effects: frozenset[Any]  # the named axes that it uses
    push: Callable[..., Sequence[Any]]  # operands -> results
    pull: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]  # coefficients, cotangents or None -> cotangents
    config: Config | None
    transient = True

    def __repr__(self) -> str:
        return self.name


class _Derivative:
    """Both modes of a program, for some active inputs. The forward sweep is made only if it is asked for."""

    def __init__(self, name: str, program: Program, active: Sequence[bool], context: Context, whole: bool) -> None:
        self.name, self.program, self.active, self.context = name, program, active, context
        self.whole = whole  # whether higher derivatives are ours too, rather than JAX's of what the rules emit
        reached = active_variables(program, active, context)
        self.wanted = [atom in reached for atom in program.outputs]
        self.out_avals = list(compress(program.out_avals, self.wanted))

    def run(self, program: Program, *args: Any) -> Sequence[Any]:
        if self.whole:
            return bind_program(self.name, program, args, self.context.config)
        return pipeline.runner(program, self.context)(*args)

    @functools.cached_property
    def adjoint(self) -> Adjoint:
        forms = [dense_form(aval) if flag else None for aval, flag in zip(self.program.out_avals, self.wanted)]
        return pipeline.adjoint(self.program, self.active, forms, self.context)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The outputs, and the tangents of the wanted ones from those of the active inputs."""
        if self.context.eager and not any(isinstance(tangent, _compat.Tracer) for tangent in tangents):
            pushforward = pipeline.pushforward(self.program, self.active, self.wanted, self.context)
            outputs, pushed = pushforward.split(self.run(pushforward.program, *primals, *tangents))
            outputs, watch = self._watch(primals).outputs(outputs)
            return outputs, self._filled(watch.tangents(pushed, tangents))
        try:
            run = functools.partial(self.run, self.adjoint.forward)
        except MooncakeError:  # raised again if the pullback turns out to be what JAX wants
            outputs, saved = list(self.run(self.program, *primals)), []
        else:
            outputs, residuals = self.adjoint.run_forward(*primals, run=run)
            saved = residuals[len(self.adjoint.kept) :]
        outputs, _ = self._watch(primals).outputs(outputs)
        effects = frozenset(e for op in self.program.ops for e in op.eqn.effects if not _compat.has_effects([e]))
        avals = [aval.to_tangent_aval() for aval in self.out_avals]
        config = self.context.config if self.whole else None
        push, pull = map(self._in_mode, (self.push, self.pull))
        linear = Linear(self.name, len(primals) + len(saved), avals, effects, push, pull, config)
        return outputs, linear_p.bind(*primals, *saved, *tangents, linear=linear)

    def _in_mode(self, method: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
        def wrapped(*args: Any) -> Sequence[Any]:
            with x64_for(self.program):
                return method(*args)

        return wrapped

    def _watch(self, known: Sequence[Any]) -> Watch:
        def names() -> tuple[list[str], list[str]]:
            inputs = [f"a {aval.str_short()} that {self.name} reads" for aval in self.program.in_avals]
            return inputs, [f"a {aval.str_short()} that {self.name} returns" for aval in self.program.out_avals]

        return Watch.over(self.program, known[: len(self.active)], self.active, self.wanted, self.context.config, names)

    def _filled(self, pushed: Sequence[Any]) -> list[Any]:
        each = zip(compress(pushed, self.wanted), self.out_avals)
        return [zero_tangent(aval) if t is None else t for t, aval in each]

    def _residuals(self, known: Sequence[Any]) -> list[Any]:
        return [*(known[index] for index in self.adjoint.kept), *known[len(self.active) :]]

    def push(self, *operands: Any) -> Sequence[Any]:
        count = len(operands) - sum(self.active)
        pushforward = pipeline.pushforward(self.program, self.active, self.wanted, self.context)
        program = needed_for(pushforward.program, pushforward.program.outputs[len(self.wanted) :])
        if not program.has_effects:
            pushed = iter(pipeline.runner(program, self.context)(*operands[: len(self.active)], *operands[count:]))
            tangents = [next(pushed) if flag else None for flag in pushforward.active]
            return self._filled(self._watch(operands).tangents(tangents, operands[count:]))
        # The forward pass has had its effects already. The transpose of the pullback does not repeat them.
        seeds = [None] * len(self.adjoint.seeds)
        return _transposed(
            self.adjoint.reverse, [*self._residuals(operands[:count]), *seeds], operands[count:], self.context
        )

    def pull(self, known: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
        residuals = [False] * len(self.adjoint.residuals)
        zero, nonzero = ([*residuals, *((c is None) == flag for c in cotangents)] for flag in (True, False))
        reverse = without_zero_terms(self.adjoint.reverse, zero, nonzero, self.context)
        seeds = [zeros(var.aval) if c is None else c for c, var in zip(cotangents, self.adjoint.seeds)]
        pulled = self.adjoint.tree.unflatten(self.run(reverse, *self._residuals(known), *seeds))
        return list(compress(self._watch(known).cotangents(pulled, seeds), self.active))


def _transposed(program: Program, known: Sequence[Any], cotangents: Sequence[Any], context: Context) -> list[Any]:
    """The cotangents of the inputs that are ``None`` in ``known``, in which ``program`` is linear."""
    forms = [None if c is None else dense_form(aval) for c, aval in zip(cotangents, program.out_avals)]
    adjoint = pipeline.adjoint(program, [x is None for x in known], forms, context.replace(linear=True))
    args = [zeros(aval) if x is None else x for x, aval in zip(known, program.in_avals)]
    saved = needed_for(adjoint.forward, adjoint.saved).run(*args)
    return adjoint.reverse.run(*(args[index] for index in adjoint.kept), *saved, *jax.tree.leaves(list(cotangents)))


def _context(config: Config | None, values: Sequence[Any]) -> Context:
    eager = is_eager(_compat.current_trace())
    return Context(
        config or Config(), target_of(values) if eager else current_target().on(None), pipeline.SWEEPS, eager
    )


def _as_program(primitive: Any, avals: Sequence[Aval], params: dict[str, Any], context: Context) -> Program:
    if primitive is call_p and OWNER_PARAM not in params:
        return read(params["jaxpr"], params["jaxpr"].consts, eager=context.eager)
    return stage(lambda *args: primitive.bind(*args, **params), *avals)[0]


def _jvp(primitive: Any, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    about = params["call"] if primitive is call_p else params["linear"]
    avals = [jax.typeof(primal) for primal in primals]
    active = [type(t) is not _compat.Zero and is_differentiable(aval) for t, aval in zip(tangents, avals)]
    context = _context(about.config, primals)
    program = _as_program(primitive, avals, params, context)
    derivative = _Derivative(about.name, program, active, context, whole=OWNER_PARAM not in params)
    if any(derivative.wanted):
        with x64_for(program):
            outputs, pushed = derivative.jvp(primals, list(compress(tangents, active)))
    else:
        outputs, pushed = primitive.bind(*primals, **params), []
    each, found = zip(program.out_avals, derivative.wanted), iter(pushed)
    return outputs, [next(found) if flag else _compat.Zero(aval.to_tangent_aval()) for aval, flag in each]


def _nonzero(cotangents: Sequence[Any]) -> list[Any]:
    return [None if type(cotangent) is _compat.Zero else cotangent for cotangent in cotangents]


def _transpose_call(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    """For a linear function that is applied to a tangent, as in a ``custom_jvp`` rule or an iterative solver."""
    known = [None if ad.is_undefined_primal(operand) else operand for operand in operands]
    context = _context(params["call"].config, known)
    program = _as_program(call_p, params["jaxpr"].in_avals, params, context)
    with x64_for(program):
        pulled = iter(_transposed(program, known, _nonzero(cotangents), context))
    return [next(pulled) if operand is None else None for operand in known]


def _transpose_linear(cotangents: Sequence[Any], *operands: Any, linear: Linear) -> list[Any]:
    given = _nonzero(cotangents)
    if all(cotangent is None for cotangent in given):
        return [None] * len(operands)
    pulled = [*[None] * linear.known, *linear.pull(operands[: linear.known], given)]
    return [cotangent if ad.is_undefined_primal(operand) else None for cotangent, operand in zip(pulled, operands)]


def _as_rule(linear: Linear, evaluate: Callable[..., Any]) -> Callable[..., Any]:
    def rule(*operands: Any) -> tuple[Any, Callable[[Any], list[Any]]]:
        known = operands[: linear.known]
        return evaluate(*operands), lambda given: [*[None] * linear.known, *linear.pull(known, given)]

    return rule


def _batch_linear(axis: Any, args: Sequence[Any], dims: Sequence[Any], *, linear: Linear) -> Any:
    if ignores_axis(axis, dims, linear.effects):
        return linear_p.bind(*args, linear=linear), [None] * len(linear.out_avals)
    mapped = Batching(axis, tuple(dims), (0,) * len(linear.out_avals))
    unused = [None] * (len(args) - linear.known)

    def pull(known: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
        _, pullback = mapped.reverse_rule(_as_rule(linear, lambda *_: []))(*known, *unused)
        return pullback(cotangents)[linear.known :]

    batched = dataclasses.replace(
        linear,
        out_avals=[_compat.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis) for aval in linear.out_avals],
        effects=frozenset(effect for effect in linear.effects if effect.name != axis.name),
        push=mapped.function(linear.push),
        pull=pull,
    )
    return linear_p.bind(*args, linear=batched), mapped.out_dims


linear_p.def_impl(lambda *operands, linear: linear.push(*operands))
linear_p.is_high = lambda *avals, linear: any(aval.is_high for aval in (*avals, *linear.out_avals))
linear_p.to_lojax = linear_p.impl
linear_p.def_effectful_abstract_eval(lambda *avals, linear: (linear.out_avals, linear.effects))
mlir.register_lowering(linear_p, mlir.lower_fun(linear_p.impl))
batching.fancy_primitive_batchers[linear_p] = _batch_linear
ad.primitive_jvps[call_p] = functools.partial(_jvp, call_p)
ad.primitive_jvps[linear_p] = functools.partial(_jvp, linear_p)
ad.primitive_transposes[call_p] = _transpose_call
ad.primitive_transposes[linear_p] = _transpose_linear


# ---- this engine's rules for the linear primitive, which it meets when it differentiates a ``jax.jvp``


def _linear_reverse(site: Site) -> Callable[..., Any]:
    linear = site.params["linear"]
    if any(site.active[: linear.known]):
        forms = [unmask(form)[0] for form in site.cotangents or ()]
        return site.adjoint(stage(linear.push, *site.avals)[0], site.active, forms).as_rule()
    return _as_rule(linear, site.bind)


def _linear_forward(site: Site) -> Callable[..., Any]:
    return derived_from(site, stage(site.params["linear"].push, *site.avals)[0])


register(linear_p, Rule("linearised", _linear_reverse, _linear_forward), BUILT_IN)
