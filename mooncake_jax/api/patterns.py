"""Where a Jacobian or a Hessian can be nonzero, found without the values of the arguments."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from scipy import sparse

from .. import _compat
from ..ad.cotangents import zero_tangent
from ..ad.registry import OWNER_PARAM, has_user_rule, label
from ..config import Config, resolve
from ..errors import MissingRuleError, RuleError
from ..interpreters.sparsity.colouring import Colouring, coloured, coloured_by_symmetry
from ..interpreters.sparsity.detection import detected
from ..ir.nests import bodies_of
from ..ir.program import Op, Program
from ..ir.stage import stage
from ..ir.types import is_differentiable
from . import arguments
from .arguments import Argnums
from .signatures import is_dynamic
from .transforms import jvp, value_and_grad, vjp

Function = Callable[..., Any]


@_compat.api_boundary
def jacobian_sparsity(
    fun: Function, *args: Any, argnums: Argnums = 0, static_argnums: Argnums = (), config: Config | None = None
) -> sparse.csr_array:
    """Where the Jacobian of ``fun`` can be nonzero, for any arguments of these types.

    ``fun`` is not run, so they may be ``jax.ShapeDtypeStruct``s. Those at ``static_argnums`` keep their values.
    """
    return Derivative(fun, argnums, False, resolve(config), False).sparsity(args, {}, static_argnums).pattern


@_compat.api_boundary
def hessian_sparsity(
    fun: Function, *args: Any, argnums: Argnums = 0, static_argnums: Argnums = (), config: Config | None = None
) -> sparse.csr_array:
    """As ``jacobian_sparsity``, for the Hessian of the scalar ``fun``."""
    return Derivative(fun, argnums, False, resolve(config), True).sparsity(args, {}, static_argnums).pattern


class Sparsity:
    """The pattern of a derivative, and what it costs.

    Attributes:
        pattern: a boolean ``scipy.sparse.csr_array``.
        guesses: ``"operation at file:line: reason"``, for each that may have made it denser than it is.
        passes: how many it takes forwards, and how many in reverse.
    """

    def __init__(self, pattern: sparse.csr_array, guesses: Mapping[Op, str], colour: Callable[..., Colouring]) -> None:
        each = (f"{label(op)} at {_compat.user_line(op.source) or '?'}: {why}" for op, why in guesses.items())
        self.pattern, self.guesses, self._colour = pattern, list(dict.fromkeys(each)), colour

    @functools.cached_property
    def _colouring(self) -> Colouring:
        return self._colour(self.pattern)

    @property
    def passes(self) -> tuple[int, int]:
        return self._colouring.passes

    def __repr__(self) -> str:
        (rows, columns), (forward, reverse) = self.pattern.shape, self.passes
        size = f"{self.pattern.nnz:,} entries of {rows:,} by {columns:,}"
        notes = (f"\n  - dense in what it could touch: {guess}" for guess in self.guesses)
        return f"{size}, in {forward} forward and {reverse} reverse passes.{''.join(notes)}"


class Derivative:
    """The Jacobian or the Hessian of a function, before there are any arguments. ``pattern`` is the user's own."""

    def __init__(
        self, fun: Function, argnums: Argnums, has_aux: bool, config: Config, is_hessian: bool, pattern: Any = None
    ) -> None:
        arguments.require_callable(fun)
        self.fun, self.argnums, self.has_aux = fun, arguments.as_argnums(argnums), has_aux
        self.config, self.is_hessian, self._pattern = config, is_hessian, pattern

    def differentiated(self, config: Config, args: Sequence[Any], kwargs: Any) -> tuple[Function, Sequence[Any]]:
        """A function that gives what the matrix is the Jacobian of and then ``fun``'s own result; and its arguments."""
        function, primals = arguments.choose(self.fun, self.argnums, args, kwargs)

        def first(*primals: Any) -> tuple[Any, Any]:
            if self.is_hessian:
                return value_and_grad(function, range(len(primals)), self.has_aux, config=config)(*primals)[::-1]
            return arguments.value_and_aux(result := function(*primals), self.has_aux)[0], result

        return first, primals

    def sparsity(self, args: Sequence[Any], kwargs: Any, static_argnums: Argnums | None = None) -> Sparsity:
        """Without ``static_argnums``, Python numbers, and indices and masks that are not traced, keep their values."""
        unknown, restored = _abstracted(args, kwargs, arguments.positions(self.argnums, len(args)), static_argnums)
        plain = dataclasses.replace(self.config, fast_rules=False, debug=False)
        chosen = lambda values: arguments.choose(self.fun, self.argnums, *restored(values))
        inputs = jax.tree.map(_type_of, chosen(unknown)[1])
        arguments.require_real("A sparse derivative", in_avals := jax.tree.leaves(inputs))

        def value(values: Any) -> Any:
            function, primals = chosen(values)
            return arguments.value_and_aux(function(*primals), self.has_aux)[0]

        def pushed(values: Any, tangents: Any) -> Any:
            found = jvp(*self.differentiated(plain, *restored(values)), tangents, True, config=plain)[1]
            return jax.tree.map(as_number, found)

        def pulled(values: Any, cotangents: Sequence[Any]) -> Any:
            function, primals = self.differentiated(plain, *restored(values))
            result, pullback, _ = vjp(function, *primals, has_aux=True, config=plain)
            return pullback(as_seeds(result, cotangents))

        program, _ = stage(value, unknown)
        outputs = in_avals if self.is_hessian else program.out_avals
        forward, reverse = True, all(x.dtype.kind != "c" for x in outputs)
        try:
            linear, count = stage(pushed, unknown, inputs)[0], len(in_avals)
        except (MissingRuleError, RuleError):  # a pullback that is a callback, or is not linear, gives no forward mode
            if not reverse:
                raise
            seeds = [x if is_differentiable(x) else x.update(dtype=np.dtype("f4")) for x in outputs]
            linear, count, forward = stage(pulled, unknown, seeds)[0], len(seeds), False
        guesses: Mapping[Op, str] = {}
        if self._pattern is None:
            found, guesses = detected(linear, count)
            found = found if forward else found.T
        else:
            found = _as_pattern(self._pattern, *(sum(x.size for x in xs) for xs in (outputs, in_avals)))
        found = sparse.csr_array(found + found.T if self.is_hessian else found)
        found.sum_duplicates()
        if self.is_hessian and forward and not _may_be_skew(program, self.config):
            return Sparsity(found, guesses, coloured_by_symmetry)
        return Sparsity(found, guesses, functools.partial(coloured, forward=forward, reverse=reverse))


def as_number(tangent: Any) -> Any:
    return np.zeros(tangent.shape, bool) if tangent.dtype == jax.dtypes.float0 else tangent


def as_seeds(like: Any, arrays: Sequence[Any]) -> Any:
    """A tangent for each leaf of ``like``, from an array of its size."""
    leaves, tree = jax.tree.flatten(like)
    each = zip(arrays, map(jax.typeof, leaves))
    seed = lambda x, aval: jnp.reshape(x, aval.shape).astype(aval.dtype)
    return tree.unflatten([seed(x, aval) if is_differentiable(aval) else zero_tangent(aval) for x, aval in each])


def _type_of(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.core.AbstractValue) else arguments.type_of(leaf, "Each input to differentiate")


def _abstracted(
    args: Sequence[Any], kwargs: Any, chosen: Sequence[int], static_argnums: Argnums | None
) -> tuple[dict[int, Any], Function]:
    """The types of the leaves whose values must not matter, and a function from others like them to the arguments."""
    given = () if static_argnums is None else arguments.as_argnums(static_argnums, "static_argnums")
    static = arguments.positions(given, len(args), "static_argnums")

    def is_unknown(path: KeyPath, leaf: Any) -> bool:
        position = path[1].idx if path[0].idx == 0 else None
        if not is_dynamic(leaf) or isinstance(leaf, jax.Ref) or position in static:
            return False
        is_data = isinstance(leaf, _compat.Tracer) or (
            not isinstance(leaf, float) and is_differentiable(_type_of(leaf))
        )
        return is_data or static_argnums is not None or position in chosen

    leaves, tree = jax.tree.flatten_with_path((tuple(args), kwargs))
    unknown = {number: _type_of(leaf) for number, (path, leaf) in enumerate(leaves) if is_unknown(path, leaf)}
    return unknown, lambda values: tree.unflatten([values.get(n, leaf) for n, (_, leaf) in enumerate(leaves)])


def _as_pattern(given: Any, *shape: int) -> sparse.csr_array:
    """The stored entries of a sparse array count, even those that are zero."""
    if getattr(given, "shape", None) != shape:
        raise ValueError(
            f"sparsity must be an array of shape {shape}, the sizes of all the outputs and of all the inputs, "
            f"but got {getattr(given, 'shape', type(given).__name__)}."
        )
    if any(isinstance(leaf, _compat.Tracer) for leaf in jax.tree.leaves(given)):
        raise TypeError("sparsity must be known when the function is traced. Close over it, rather than passing it in.")
    if (module := sys.modules.get("jax.experimental.sparse")) and isinstance(given, module.BCOO):
        indices = np.asarray(given.indices)
        rows, columns = indices[(indices < shape).all(1)].T
    else:
        rows, columns = sparse.coo_array(given if sparse.issparse(given) else np.asarray(given) != 0).coords
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def _may_be_skew(program: Program, config: Config) -> bool:
    """Whether it has a rule of the user's. That need not be the gradient of anything, so its Hessian may be skew."""

    def is_users(op: Op) -> bool:
        if op.name == "custom_jvp_call":
            return _compat.defined_in_jax(_compat.open_jaxpr(op.params["call_jaxpr"]).debug_info) is None
        return (
            op.name in ("custom_vjp_call", "call_hi_primitive") or OWNER_PARAM in op.params or has_user_rule(op, config)
        )

    seen, pending = {program}, [program]
    while pending:
        for op in pending.pop().ops:
            if is_users(op):
                return True
            pending += (fresh := set(bodies_of(op)) - seen)
            seen |= fresh
    return False
