"""Probabilities at the ends of their range, where a logarithm of 0, an overflow or a special case hides a slope."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...ir.graph import Graph
from ...ir.program import Atom, Op
from ...ir.rewriter import Rewrite, pattern
from ...ir.structure import jax_function
from ...numerics.polynomials import horner
from .expressions import Node, call_arguments, match
from .replacing import WITH_SLOPES, differentiated_as, replace_slopes, rewritten

# The functions that take the logarithm of their last argument plus this.
_OFFSETS = {"log": 0, "log1p": 1, "scipy/special.py:xlogy": 0, "scipy/special.py:xlog1py": 1}
_DEPTH = 12  # of the sums and selections through which a term is looked for
_HIGHEST_ORDER = 8  # a higher power of 0 is taken for a constant, as its other factors may overflow


def _function_name(node: Node) -> Any:
    return node.op and (jax_function(node.op) or node.name)


def _is_real(op: Op) -> bool:
    return jnp.issubdtype(op.outputs[0].aval.dtype, jnp.floating)


def _moving_case(atom: Atom, graph: Graph) -> Node:
    """``atom`` from before any selections between it and constants."""
    node = Node.result(atom, graph).source()
    while node.name == "select_n" and len(moving := [case for case in node.operands() if case.is_active]) == 1:
        node = moving[0]
    return node


# ---- exp(k * log(p) + ...) at p = 0


class _LogDensity:
    """A sum, some of whose terms are logarithms. Where the argument of one is 0, it is moved out as a power."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.powers: dict[Atom, tuple[int, list[Node]]] = {}  # a term's offset, then its base and any exponent
        self.steps: dict[Atom, Op] = {}  # the ops between the terms and the sum
        self.inputs: dict[Atom, None] = {}
        self._seen: set[Atom] = set()

    def collect(self, atom: Atom, depth: int = _DEPTH) -> bool:
        """Whether ``atom`` has such a term."""
        op = self.graph.producer(atom)
        if op is not None and atom in self.graph.active and atom not in self._seen and depth:
            self._seen.add(atom)
            if (power := self._as_power(op)) is not None:
                self.powers[atom] = power
                self.inputs.update(dict.fromkeys(node.atom for node in power[1]))
            elif any([self.collect(op.inputs[index], depth - 1) for index in _summands(op)]):
                self.steps[atom] = op
                self.inputs.update(dict.fromkeys(op.inputs))
        return atom in self.powers or atom in self.steps

    def _as_power(self, op: Op) -> tuple[int, list[Node]] | None:
        if op.name not in ("log", "log1p", "mul", "custom_jvp_call"):
            return None
        term = Node.result(op.outputs[0], self.graph)
        if op.name == "mul":
            factors = term.operands()
            pairs = (pair for pair in (factors, factors[::-1]) if pair[0].name in ("log", "log1p"))
            logarithm, exponent = next(pairs, (None, None))
            return logarithm and (_OFFSETS[logarithm.name], [*logarithm.operands(), exponent])  # type: ignore[index, list-item, return-value]
        if (name := _function_name(term)) not in _OFFSETS:
            return None
        arguments = call_arguments(term) if op.name == "custom_jvp_call" else term.operands()
        return (_OFFSETS[name], arguments[::-1]) if arguments else None

    @property
    def is_worthwhile(self) -> bool:
        """Not if plain logarithms are only added up, as in ``exp(x + logsumexp(y))``, which networks are full of."""
        has_exponent = any(len(nodes) > 1 for _, nodes in self.powers.values())
        return has_exponent or not any(op.name in ("add", "sub", "reduce_sum") for op in self.steps.values())

    def split(self, atom: Atom, values: Mapping[Atom, Any]) -> tuple[Any, Any]:
        """``(rest, factor)``, such that ``exp(atom)`` is ``exp(rest) * factor``."""

        @functools.cache
        def parts(atom: Atom) -> tuple[Any, Any]:
            if atom in self.powers:
                return self._split_term(atom, values)
            if atom not in self.steps:
                return values[atom], jnp.ones_like(values[atom])
            op = self.steps[atom]
            indices = _summands(op)
            rests, factors = zip(*(parts(op.inputs[index]) for index in indices))
            if op.name == WITH_SLOPES:
                return rests[0], factors[0]

            def applied(summands: Any) -> Any:
                given = dict(zip(indices, summands))
                return op.bind(*(given[i] if i in given else values[x] for i, x in enumerate(op.inputs)))

            rest = applied(rests)
            if op.name in ("add", "sub"):
                return rest, jnp.broadcast_to(functools.reduce(jnp.multiply, factors), rest.shape)
            return rest, jnp.prod(factors[0], op.params["axes"]) if op.name == "reduce_sum" else applied(factors)

        return parts(atom)

    def _split_term(self, atom: Atom, values: Mapping[Atom, Any]) -> tuple[Any, Any]:
        (offset, nodes), aval = self.powers[atom], atom.aval
        base, *exponent = (node.aligned(values[node.atom], aval.ndim).astype(aval.dtype) for node in nodes)
        base, k = (jnp.broadcast_to(x, aval.shape) for x in (base + offset, *(exponent or [jnp.ones_like(base)])))
        vanishes = (base == 0) & (k > 0)
        is_power = vanishes & (k <= _HIGHEST_ORDER)
        rest = jnp.where(is_power, 0, jnp.where(vanishes, -jnp.inf, values[atom]))
        return rest, lax.pow(jnp.where(is_power, base, 1), jnp.where(is_power, k, 1))


def _summands(op: Op) -> range:
    """The positions of the operands that reach the result with a coefficient of 1, or not at all."""
    if op.name == "add":
        return range(2)
    if op.name == "select_n" or (op.name == WITH_SLOPES and op.params["slopes"] == (None,)):
        return range(1, len(op.inputs))
    passes = op.name in ("sub", "reduce_sum", "broadcast_in_dim", "transpose", "reshape", "convert_element_type")
    return range(passes and jnp.issubdtype(op.inputs[0].aval.dtype, jnp.floating))


@pattern("exp", "expm1")
def vanishing_density(op: Op, graph: Graph) -> Rewrite | None:
    """``poisson.pmf(1, 0)`` and the like are exponentials of ``-inf``, but powers of 0, and have a slope as such."""
    density, (total,) = _LogDensity(graph), op.inputs
    if not _is_real(op) or not density.collect(total) or not density.is_worthwhile:
        return None
    inputs = list(dict.fromkeys([total, *density.inputs, *density.powers]))

    def function(*values: Any) -> Any:
        rest, factor = density.split(total, dict(zip(inputs, values)))
        return differentiated_as(op.bind(values[0]), lax.exp(rest) * factor)

    return Rewrite(inputs, function)


@pattern("select_n")
def certain_binomial(op: Op, graph: Graph) -> Rewrite | None:
    """``binom.logpmf`` is replaced by a constant 0 where the outcome is certain, though it has a slope by ``p``."""
    if len(op.inputs) != 3 or graph.producer(op.inputs[1], "add") is None:
        return None
    condition, smooth, constant = Node.result(op.outputs[0], graph).operands()
    if condition.name != "or" or constant.number != 0:
        return None
    (is_empty, is_certain), powers = condition.operands(), smooth.operands()[1]
    if is_certain.name != "eq" or is_certain.operands()[0] != powers or is_certain.operands()[1].number != 0:
        return None
    if powers.name != "add" or [_OFFSETS.get(_function_name(node)) for node in powers.operands()] != [0, 1]:
        return None
    return rewritten(op, [is_empty, smooth], lambda y, is_empty, x: differentiated_as(y, jnp.where(is_empty, 0, x)))


# ---- tails


def _subtracted_exponential(node: Node, sign: int, depth: int) -> Node | None:
    if not node.is_active or not depth:
        return None
    if node.name == "exp":
        return node if sign < 0 else None
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "select_n": (0, 1, 1)}.get(node.name or "", ())
    each = zip(node.operands() if signs else (), signs)
    return next(filter(None, (_subtracted_exponential(x, sign * s, depth - 1) for x, s in each if s)), None)


@pattern("exp", "expm1")
def double_exponential(op: Op, graph: Graph) -> Rewrite | None:
    """``exp(-exp(z))``, as in the Gumbel distribution, is flat long before the inner exponential overflows."""
    inner = _subtracted_exponential(Node.result(op.inputs[0], graph).source(), 1, 6) if _is_real(op) else None
    if inner is None:
        return None

    def function(x: Any, exponential: Any) -> Any:
        has_overflowed = (inner.aligned(exponential, x.ndim) == jnp.inf) & (x == -jnp.inf)
        return op.bind(jnp.where(has_overflowed, lax.stop_gradient(x), x))

    return Rewrite([op.inputs[0], inner.atom], function)


@pattern("expm1")
def power_of_zero_datum(op: Op, graph: Graph) -> Rewrite | None:
    """``boxcox`` of a datum of 0, whose logarithm was taken out of sight, and stays ``-inf`` under any power."""
    product = Node.result(op.inputs[0], graph).source()
    data = [node for node in product.operands() if not node.is_active] if product.name == "mul" else []
    if not data or data[0].number is not None or not _is_real(op):
        return None

    def function(x: Any, datum: Any) -> Any:
        is_fixed = (x == -jnp.inf) & (data[0].aligned(datum, x.ndim) == -jnp.inf)
        return op.bind(jnp.where(is_fixed, lax.stop_gradient(x), x))

    return Rewrite([op.inputs[0], data[0].atom], function)


# The older JAX divides by `expm1(x)`, whose overflow makes the second derivative NaN.
replace_slopes(["nn/functions.py:log1mexp"], lambda y, x: lax.exp(-x) / jnp.where(x < 0, jnp.nan, -lax.expm1(-x)))


@pattern("custom_jvp_call")
def entropy_of_underflow(op: Op, graph: Graph) -> Rewrite | None:
    """``entr(exp(x))``, as in ``poisson.entropy``: where the exponential underflows, so do all the derivatives."""
    if len(op.inputs) != 1 or jax_function(op) != "scipy/special.py:_xlogx":
        return None
    node = _moving_case(op.inputs[0], graph)
    if node.name != "exp":
        return None
    (exponent,) = node.operands()

    def function(p: Any, x: Any) -> Any:
        return op.bind(jnp.where((p == 0) & (exponent.aligned(x, p.ndim) > -jnp.inf), lax.stop_gradient(p), p))

    return Rewrite([op.inputs[0], exponent.atom], function)


# ---- incomplete gamma functions at 0


@pattern("igamma", "igammac")
def limit_fixed_at_zero(op: Op, graph: Graph) -> Rewrite | None:
    """A datum of 0 stays 0 under any scale or positive power, so the infinite density there does not count."""
    limit = _moving_case(op.inputs[1], graph)
    if not limit.is_active or limit.name not in ("div", "mul", "pow"):
        return None
    fixed = [node for node in limit.operands()[: 2 if limit.name == "mul" else 1] if not node.is_active]
    if not fixed or fixed[0].number:
        return None

    def function(a: Any, x: Any, datum: Any) -> Any:
        return op.bind(a, jnp.where((x == 0) & (fixed[0].aligned(datum, x.ndim) == 0), lax.stop_gradient(x), x))

    return Rewrite([*op.inputs, fixed[0].atom], function)


_CENTRE_TERMS = 13  # exact in float64 while abs(x)**beta < 1/4


def _signed_mass(x: Any, a: Any, beta: Any) -> Any:
    return lax.sign(x) * lax.igamma(a, lax.pow(abs(x), beta))


@pattern("mul")
def generalised_normal_centre(op: Op, graph: Graph) -> Rewrite | None:
    """``gennorm.cdf`` is ``x`` times a series in ``abs(x)**beta``, but is spelled with a sign, which has no slope."""
    if graph.producer(op.inputs[1], "igamma") is None:
        return None
    arguments = match(_signed_mass, 3, Node.result(op.outputs[0], graph))
    if arguments is None:
        return None
    _, shape, power = arguments
    is_reciprocal = shape.name == "div" and shape.operands()[0].number == 1 and shape.operands()[1] == power
    if not is_reciprocal and (shape.is_active or power.is_active):
        return None

    def function(y: Any, x: Any, a: Any, beta: Any) -> Any:
        x, a, beta = jnp.broadcast_arrays(x, a, beta)
        u = jnp.where((x == 0) & (beta < 1), 0, lax.pow(abs(x), beta))
        series = horner(-jnp.where(u < 0.25, u, 0), [1 / math.factorial(k) / (a + k) for k in range(_CENTRE_TERMS)])
        is_near = (u < 0.25) & (beta > 0) & (abs(a * beta - 1) < 4 * jnp.finfo(y.dtype).eps)
        return differentiated_as(y, jnp.where(is_near, x * series * lax.exp(-lax.lgamma(a)), y))

    return rewritten(op, arguments, function)
