"""Small questions about a program's structure, for patterns."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _compat
from .graph import Graph
from .program import Atom, Const, Op, Program
from .read import program_of
from .rewriter import Rewrite


def behind(atom: Atom, graph: Graph, *names: str) -> Atom:
    """What ``atom`` is made from by any run of ops with these names, each through its first operand."""
    while (op := graph.producer(atom, *names)) is not None:
        atom = op.inputs[0]
    return atom


def operands(atom: Atom | None, graph: Graph, name: str) -> Sequence[Any]:
    """The operands of the op called ``name`` that computes ``atom``, or else ``None``s, so that calls can nest."""
    producer = graph.producer(atom, name) if atom else None
    return [None] * 3 if producer is None else producer.inputs


def is_same(first: Atom, second: Atom, graph: Graph) -> bool:
    """Whether two atoms are one value, which ``vmap`` may have rearranged afresh for each use."""
    while first is not second:
        a, b = (graph.producer(atom, "broadcast_in_dim", "transpose") for atom in (first, second))
        if a is None or b is None or a.params != b.params:
            return False
        first, second = a.inputs[0], b.inputs[0]
    return True


def scalar_constant(atom: Atom, graph: Graph) -> Any:
    """The number that fills ``atom``, if it is known while tracing."""
    dtypes = []
    while (op := graph.producer(atom, "broadcast_in_dim", "convert_element_type", "pvary")) is not None:
        dtypes.append(atom.aval.dtype)
        atom = op.inputs[0]
    if not isinstance(atom, Const) or atom.is_traced or atom.aval.shape:
        return None
    number = np.asarray(atom.value).item()
    return number if all(_survives(number, dtype) for dtype in set(dtypes) - {atom.aval.dtype}) else None


def _survives(number: Any, dtype: Any) -> bool:
    """Whether a conversion to ``dtype`` at most rounds the number, rather than truncating it or leaving the range."""
    if isinstance(number, complex):
        return jnp.issubdtype(dtype, jnp.complexfloating)
    with np.errstate(all="ignore"):
        converted = np.asarray(number).astype(dtype).item()
    return converted == number or (jnp.issubdtype(dtype, jnp.inexact) and abs(converted - number) < abs(number) / 128)


def as_power(op: Op, graph: Graph) -> float | None:
    """The exponent, if ``op`` raises its first operand to a known real one."""
    if op.name == "square" or (op.name == "mul" and op.inputs[0] is op.inputs[1]):
        return 2
    if op.name == "pow":
        exponent = scalar_constant(op.inputs[1], graph)
        return None if isinstance(exponent, complex) else exponent
    return op.params["y"] if op.name == "integer_pow" else {"sqrt": 1 / 2, "cbrt": 1 / 3}.get(op.name)


def axes_in_result(body: Program, operand: Atom) -> Sequence[int] | None:
    """The axis of an elementwise program's first result on which each axis of ``operand`` ends up."""
    places: dict[Atom, Sequence[int]] = {operand: range(operand.aval.ndim)}
    for op in body.ops:
        source = next((atom for atom in op.inputs if atom in places), None)
        if source is None:
            continue
        axes = places[source]
        if op.name == "broadcast_in_dim":
            axes = [op.params["broadcast_dimensions"][axis] for axis in axes]
        elif op.name == "transpose":
            axes = [op.params["permutation"].index(axis) for axis in axes]
        elif op.has_jaxprs or source.aval.ndim not in (0, op.outputs[0].aval.ndim):
            continue
        places.update(dict.fromkeys(op.outputs, axes))
    return places.get(body.outputs[0])


def placed(x: Any, axes: Sequence[int | None], rank: int) -> Any:
    """``x`` with its axes at ``axes`` among ``rank``, and size 1 elsewhere. ``None`` drops an axis of size 1."""
    kept = [axis for axis in axes if axis is not None]
    x = lax.squeeze(x, [index for index, axis in enumerate(axes) if axis is None])
    x = lax.transpose(x, np.argsort(kept).tolist())
    return lax.expand_dims(x, [axis for axis in range(rank) if axis not in kept])


def on_aligned_operands(op: Op, function: Callable[..., Any]) -> Rewrite | None:
    """Rewrite a call of an elementwise ``custom_jvp`` function as ``function`` of operands with the result's rank.

    Under ``vmap`` the call's operands do not broadcast against each other: its body is what lines them up.
    """
    body, rank = program_of(op.params["call_jaxpr"]), op.outputs[0].aval.ndim
    count = op.params["num_consts"]  # tables of coefficients, which ``function`` has for itself
    places = [axes for var in body.inputs[count:] if (axes := axes_in_result(body, var)) is not None]
    if count + len(places) < len(op.inputs):
        return None
    return Rewrite(op.inputs[count:], lambda *xs: function(*(placed(x, axes, rank) for x, axes in zip(xs, places))))


def replayed_on_aligned(op: Op) -> Callable[[Any], Any]:
    """A call with one operand, as a function of that operand once ``on_aligned_operands`` has moved its axes."""
    body = program_of(op.params["call_jaxpr"])
    axes: Any = axes_in_result(body, body.inputs[0])
    return lambda x: op.bind(lax.transpose(x, list(axes)))


def jax_function(op: Op) -> str | None:
    """``"nn/functions.py:relu"`` and the like, if ``op`` calls a ``custom_jvp`` that is JAX's in body and rule."""
    if op.name != "custom_jvp_call":
        return None
    body = _compat.defined_in_jax(_compat.open_jaxpr(op.params["call_jaxpr"]).debug_info)
    if not body or not _compat.defined_in_jax(op.params["jvp_jaxpr_fun"].debug_info):
        return None
    # A user's `custom_jvp(relu)` with `defjvps` seems JAX's in body and rule too. It differs in calling relu.
    return None if any(jax_function(inner) == body for inner in program_of(op.params["call_jaxpr"]).ops) else body
