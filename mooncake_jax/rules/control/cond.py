"""``cond``: each pass of the derivative branches as the function did."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ... import _compat
from ..._compat import Aval
from ...ad.activity import dependencies
from ...ad.context import Context
from ...ad.cotangents import Cotangent, Pending, common_form, to_form, zero_tangent
from ...ad.derivatives import Adjoint
from ...ad.places import Part
from ...ad.recompute import recompute
from ...ad.registry import built_in
from ...ad.site import Site
from ...ir.loops import PASSES
from ...ir.nests import numbered
from ...ir.program import Op, Program
from ...ir.read import program_of
from ...ir.types import nbytes, placeholder
from ...ir.writes import is_small_part
from ...passes.loops.passing import passing
from ...passes.remat.min_cut import save_little
from .divergence import divergent_axes, require_no_shared_cotangent
from .loops.activity import is_nested


def _branches(op: Op) -> list[Program]:
    return [program_of(jaxpr) for jaxpr in op.params["branches"]]


def _through_branches(op: Op, context: Context) -> list[int]:
    """The index counts too, so that a branch on a tangent is seen, and refused."""
    each = zip(*(dependencies(branch, context) for branch in _branches(op)))
    found = [functools.reduce(int.__or__, inputs) << 1 | 1 for inputs in each]
    return [*found, *(1 << index for index in op.params.get(PASSES, ()))]


def _switch(site: Site, index: Any, function: Callable[..., Any], *args: Any) -> Any:
    """``function(index, *args)``, with a Python integer for the index."""
    branches = [functools.partial(function, number, *args) for number in range(len(site.params["branches"]))]
    return _compat.switch(index, branches, site.params.get("branches_platforms"))


@built_in("forward", "cond", dependencies=_through_branches)
def cond_forward(site: Site) -> Callable[..., Any]:
    pushforwards = [site.pushforward(branch, site.active[1:], site.wanted) for branch in _branches(site.op)]
    active = [any(flags) for flags in zip(*(pushforward.active for pushforward in pushforwards))]

    def push(number: int, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        outputs, pushed = pushforwards[number].run(primals, tangents)
        each = zip(pushed, active, site.out_avals)
        return outputs, [zero_tangent(aval) if flag and t is None else t for t, flag, aval in each]

    return lambda primals, tangents: _switch(site, primals[0], push, primals[1:], tangents[1:])


@built_in("reverse", "cond", masks=True, dependencies=_through_branches)
def cond_reverse(site: Site) -> Callable[..., Any]:
    passes = site.params.get(PASSES, ())
    branches = _branches(site.op)
    if site.config.fast_rules:
        branches = [passing(branch, [index - 1 for index in passes]) for branch in branches]
    adjoints = [site.adjoint(branch, site.active[1:], site.cotangents or ()) for branch in branches]
    if is_nested(site):  # even with fast rules off, or the loop would stack what is the same at every step
        adjoints = [_lean(adjoint) for adjoint in adjoints]
    if axes := divergent_axes(site.op):
        # Where another branch runs its slot holds zeros, so a value that is typed as shared cannot be saved.
        is_shared = lambda op: any(not axes <= var.aval.mat.varying for var in op.outputs)
        adjoints = [recompute(adjoint, is_shared, barrier=False) for adjoint in adjoints]
    for adjoint in adjoints:
        require_no_shared_cotangent(site, [None, *adjoint.forms])
    saved = _Slots([[var.aval for var in adjoint.saved] for adjoint in adjoints])
    joins = [_Join(forms, aval) for *forms, aval in zip(*(adjoint.forms for adjoint in adjoints), site.avals[1:])]
    count = len(site.out_avals) - len(passes)

    def forward(number: int, operands: Sequence[Any]) -> Any:
        outputs, residuals = adjoints[number].run_forward(*operands)
        return outputs[:count], saved.fill(number, residuals[len(adjoints[number].kept) :])

    def reverse(number: int, operands: Sequence[Any], slots: Sequence[Any], given: Any) -> Any:
        adjoint = adjoints[number]
        residuals = [*(operands[index] for index in adjoint.kept), *saved.take(number, slots)]
        return [join.conform(number, found) for join, found in zip(joins, adjoint.run_reverse(residuals, given))]

    def rule(*args: Any) -> Any:
        index, *operands = args
        outputs, slots = _switch(site, index, forward, operands)
        results = [*outputs, *(args[position] for position in passes)]
        return results, lambda given: [None, *_switch(site, index, reverse, operands, slots, given)]

    return rule


def _lean(adjoint: Adjoint) -> Adjoint:
    """In a loop, an operand is the better thing to save: it may be saved anyway, or be the same at every step."""
    operands = set(adjoint.forward.inputs)
    return save_little(adjoint, lambda var: nbytes(var.aval) / (2 if var in operands else 1))


class _Slots:
    """Room for the values of whichever branch runs. Branches share the slots whose types they agree on."""

    def __init__(self, forms: Sequence[Sequence[Any]]) -> None:
        self._forms: dict[Any, Any] = {}
        self._keys = []
        for branch in forms:
            self._keys.append(numbered((jax.tree.structure(form), *jax.tree.leaves(form)) for form in branch))
            self._forms.update(zip(self._keys[-1], branch))

    def __len__(self) -> int:
        return len(self._forms)

    def fill(self, number: int, values: Sequence[Any]) -> list[Any]:
        given = dict(zip(self._keys[number], values, strict=True))
        return [given[key] if key in given else jax.tree.map(placeholder, form) for key, form in self._forms.items()]

    def take(self, number: int, slots: Sequence[Any]) -> list[Any]:
        filled = dict(zip(self._forms, slots))
        return [filled[key] for key in self._keys[number]]


def _size(updates: Sequence[Any]) -> int | None:
    """The number of elements in these updates; ``None`` if a branch that lacks one could not stand zeros in for it."""
    return sum(part.value.size for part in updates) if all(isinstance(part, Part) for part in updates) else None


class _Join:
    """One form for an operand's cotangent from any branch. Updates to small parts of it stay pending."""

    def __init__(self, forms: Sequence[Cotangent], aval: Aval) -> None:
        self._aval, self._slots = aval, None
        updates = [form.updates if isinstance(form, Pending) else () for form in forms]
        if any(updates) and all(is_small_part(_size(each), aval.size) for each in updates):
            self._slots = _Slots(updates)
        # Every branch fills every slot, so if each wrote somewhere else the code would grow with their square.
        if self._slots is not None and len(self._slots) > 4 * max(map(len, updates)) + 8:
            self._slots = None
        if self._slots is not None:
            forms = [form.base if isinstance(form, Pending) else form for form in forms]
        self._form = common_form(forms, aval)

    def conform(self, number: int, cotangent: Cotangent) -> Cotangent:
        if self._slots is None:
            return to_form(cotangent, self._form, self._aval)
        pending = cotangent if isinstance(cotangent, Pending) else Pending(cotangent, ())
        return Pending(to_form(pending.base, self._form, self._aval), tuple(self._slots.fill(number, pending.updates)))
