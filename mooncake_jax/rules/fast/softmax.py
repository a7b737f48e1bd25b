"""Softmax and its logarithm."""

from ...program.ir import Atom
from ...program.patterns import Graph, jax_function
from ...program.read import program_of
from .views import View


def softmax_logits(graph: Graph, weights: View) -> tuple[View, frozenset[int]] | None:
    """The logits, and the axes of the frame that are normalised, if ``weights`` is a softmax."""
    op = graph.producer(weights.atom, "div", "custom_jvp_call")
    if op is None:
        return None
    if op.name == "custom_jvp_call":
        if jax_function(op) != "nn/functions.py:_softmax":
            return None
        body = program_of(op.params["call_jaxpr"])
        found = softmax_logits(Graph(body, body.inputs[:1]), View(body.outputs[0], weights.axes))
        is_plain = found is not None and found[0] == View(body.inputs[0], weights.axes)
        return (View(op.inputs[0], weights.axes), found[1]) if found is not None and is_plain else None

    terms, total = (view.source(graph) for view in weights.operands(op))
    exp, summation = graph.producer(terms.atom, "exp"), graph.producer(_unconverted(graph, total).atom, "reduce_sum")
    if exp is None or summation is None or terms.span != weights.span:
        return None
    summed = [i for i in summation.params["axes"]]
    kept = [axis for i, axis in enumerate(terms.axes) if i not in summed]
    if _unconverted(graph, View.of(summation.inputs[0], terms.axes)) != terms:
        return None
    if _unconverted(graph, total).axes != tuple(kept):
        return None
    axes = terms.span - total.span
    # Subtracting anything that is constant along those axes, as their maximum is, changes nothing.
    (logits,) = terms.operands(exp)
    if (shift := graph.producer(logits.atom, "sub")) is not None:
        unshifted, peak = logits.operands(shift)
        if unshifted.span == logits.span and peak.source(graph).span.isdisjoint(axes):
            logits = unshifted
    return logits, axes


def _unconverted(graph: Graph, view: View) -> View:
    """Half-precision sums are taken in float32 and converted back."""
    view = view.source(graph)
    while (
        (op := graph.producer(view.atom, "convert_element_type")) is not None
        and is_float(op.inputs[0])
        and is_float(view.atom)
    ):
        view = view.operands(op)[0].source(graph)
    return view


def is_float(atom: Atom) -> bool:
    return atom.aval.dtype.name in ("float16", "bfloat16", "float32", "float64")
