"""Turning mutation through ``jax.Ref`` into values, so that no derivative has to know about it.

The jaxpr is traced again with a cell in place of each reference, and loops and branches carry the cells' contents.
JAX has a pass like this, but it drops the custom rules of any function called beside a reference.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from .. import _compat
from .._compat import Eqn, Jaxpr
from ..errors import MissingRuleError
from .scans import scan_like


@dataclasses.dataclass(eq=False)
class _Cell:
    value: Any
    home: Any = None  # the real reference, for one that came from outside
    stored: Any = None  # what `home` is known to hold
    written: bool = False

    def store(self) -> None:
        if self.value is not self.stored:
            self.home[...] = self.value
            self.stored = self.value


def without_refs(jaxpr: Jaxpr, consts: Sequence[Any]) -> tuple[Jaxpr, Sequence[Any]]:
    """An equivalent jaxpr and its constants. A reference from outside is read once, first, and written once, last."""
    if not _compat.uses_refs(jaxpr):
        return jaxpr, consts
    avals = [binder.aval for binder in _compat.binders(jaxpr)[len(consts) :]]
    return _compat.trace_to_jaxpr(lambda *args: _replay(jaxpr, [*consts, *args]), avals)


def without_ref_arguments(jaxpr: Jaxpr, consts: Sequence[Any], args: Sequence[Any]) -> tuple[Jaxpr, Any, list[int]]:
    """As ``without_refs``, but for each reference among ``args`` the jaxpr takes its contents.

    After its results it gives the new contents of those that it writes, whose positions are returned too.
    """
    refs = [x for x in (*consts, *args) if _compat.is_ref(jax.typeof(x))]
    if len({id(_compat.referent(ref)) for ref in refs}) < len(refs):  # a write to one cell would not reach the other
        raise ValueError("A Ref that is differentiated must be given only once, and not be closed over as well.")
    avals = [jax.typeof(arg) for arg in args]
    written: list[int] = []

    def replay(*values: Any) -> list[Any]:
        operands = [_Cell(x, arg, x) if _compat.is_ref(aval) else x for x, arg, aval in zip(values, args, avals)]
        results, changes = _replay(jaxpr, [*consts, *operands]), _changes(operands)
        written.extend(index for index, value in enumerate(changes) if value is not None)
        return [*results, *(changes[index] for index in written)]

    return *_compat.trace_to_jaxpr(replay, [a.inner_aval if _compat.is_ref(a) else a for a in avals]), written


def _replay(jaxpr: Jaxpr, given: Sequence[Any]) -> list[Any]:
    """Run a jaxpr with a cell for each real reference among its operands, and store what it wrote to those."""
    opened = {}
    for index, x in enumerate(given):
        if not isinstance(x, _Cell) and _compat.is_ref(jax.typeof(x)):
            opened[index] = _Cell(value := x[...], x, value)
    results = _evaluate(_compat.open_jaxpr(jaxpr), [opened.get(index, x) for index, x in enumerate(given)])
    for cell in opened.values():
        if cell.written:
            cell.store()
    for cell in _cells(results):
        if cell.home is None:
            cell.home = jax.new_ref(cell.value)
    return [result.home if isinstance(result, _Cell) else result for result in results]


def run_on_values(jaxpr: Jaxpr, operands: Sequence[Any], values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Run a jaxpr as if each reference among its operands held its value. Gives its results, and what it wrote."""
    if _needs_real_refs(jaxpr):  # a backward rule would write to a copy, long after the caller has taken the changes
        raise MissingRuleError(
            "A function that uses a Ref from outside, and gives a Ref to a function with a custom rule, cannot be made "
            "one op by mj.differentiable. Differentiate it with mj.grad or mj.vjp instead."
        )
    pieces = [_Cell(value) if _compat.is_ref(jax.typeof(x)) else x for x, value in zip(operands, values)]
    return _evaluate(jaxpr, pieces), _changes(pieces)


def final_contents(jaxpr: Jaxpr, initial: Sequence[Any]) -> list[Any]:
    """Run a jaxpr that takes only references on their initial values, and return what they hold afterwards."""
    cells = [_Cell(value) for value in initial]
    _evaluate(jaxpr, cells)
    return _contents(cells)


def _evaluate(jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    binders = _compat.binders(jaxpr)
    values = dict(zip(binders, [*_compat.attached_consts(jaxpr)[: len(binders) - len(operands)], *operands]))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, _compat.Literal) else values[variable]

    for eqn in jaxpr.eqns:
        args = [read(variable) for variable in eqn.invars]
        with _compat.at_source(eqn.source_info), eqn.ctx.manager:
            values.update(zip(eqn.outvars, _apply(eqn, args)))
    return [read(variable) for variable in _compat.open_jaxpr(jaxpr).outvars]


def _apply(eqn: Eqn, args: Sequence[Any]) -> Sequence[Any]:
    takes_refs = bool(_cells(args))
    if takes_refs or _compat.uses_refs(eqn):
        if eqn.primitive.name in _HANDLERS:
            return _HANDLERS[eqn.primitive.name](eqn, *args)
        if (classic := _compat.classic_form(eqn)) is not None:
            return _evaluate(classic, args)
    return _through_real_refs(eqn, args) if takes_refs else _bind(eqn, args)


def _bind(eqn: Eqn, args: Sequence[Any]) -> Sequence[Any]:
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _cells(operands: Sequence[Any]) -> list[_Cell]:
    return list(dict.fromkeys(operand for operand in operands if isinstance(operand, _Cell)))


def _contents(operands: Sequence[Any]) -> list[Any]:
    return [operand.value if isinstance(operand, _Cell) else operand for operand in operands]


def _fill(cells: Sequence[_Cell], contents: Sequence[Any]) -> None:
    for cell, value in zip(cells, contents, strict=True):
        cell.value, cell.stored = value, None


# ---- reading and writing


def _accepted(value: Any, ref_aval: _compat.Aval) -> Any:
    """``value`` as a reference of this type takes it in."""
    if getattr(ref_aval, "kind", None) == "no_grad_no_remat":
        value = lax.stop_gradient(value)
    # A Python number would otherwise stay one, and change the type of a loop that carries it.
    is_plain = isinstance(value, jax.Array) and not jax.typeof(value).weak_type
    return value if is_plain else _compat.convert(value, ref_aval.dtype, False)


def _swap(eqn: Eqn, cell: _Cell, value: Any, *indices: Any) -> list[Any]:
    old, new = _compat.swap_in_array(cell.value, value, indices, eqn.params["tree"])
    cell.value, cell.written = _accepted(new, eqn.invars[0].aval), True
    return [old]


def _add(eqn: Eqn, cell: _Cell, value: Any, *indices: Any) -> list[Any]:
    new = _compat.add_in_array(cell.value, value, indices, eqn.params["tree"])
    cell.value, cell.written = _accepted(new, eqn.invars[0].aval), True
    return []


def _barrier(eqn: Eqn, *args: Any) -> list[Any]:
    held = lax.optimization_barrier(_contents(args))
    for arg, value in zip(args, held):
        if isinstance(arg, _Cell):
            arg.value = value
    return [value for arg, value in zip(args, held) if not isinstance(arg, _Cell)]


# ---- calls, branches and loops


def _run(jaxpr: Jaxpr, operands: Sequence[Any], contents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The jaxpr as a pure function of what the cells among ``operands`` hold: its results, and their new contents."""
    cells = _cells(operands)
    _fill(cells, contents)
    return _evaluate(jaxpr, operands), _contents(cells)


def _threaded(operands: Sequence[Any], function: Callable[[list[Any]], Any]) -> Any:
    """Apply a function from the cells' contents to ``(results, new contents)``."""
    cells = _cells(operands)
    results, contents = function(_contents(cells))
    _fill(cells, contents)
    return results


def _call(eqn: Eqn, *args: Any) -> Sequence[Any]:
    (jaxpr,) = _compat.inner_jaxprs(eqn)
    if eqn.primitive.name != "jit" or not _compat.has_placement(eqn.params):
        return _evaluate(jaxpr, args)

    def pure(*values: Any) -> list[Any]:
        operands = [arg if isinstance(arg, _Cell) else value for arg, value in zip(args, values)]
        results, contents = _run(jaxpr, operands, [v for arg, v in zip(args, values) if isinstance(arg, _Cell)])
        return [*results, *contents]

    results = _compat.call_placed(eqn, pure, _contents(args), eqn.params["in_shardings"], eqn.params["out_shardings"])
    _fill(_cells(args), results[len(eqn.outvars) :])
    return results[: len(eqn.outvars)]


def _checkpoint(eqn: Eqn, *args: Any) -> Sequence[Any]:
    options = {"policy": eqn.params["policy"], "prevent_cse": eqn.params["prevent_cse"] is not False}
    return _threaded(args, jax.checkpoint(lambda contents: _run(eqn.params["jaxpr"], args, contents), **options))


def _cond(eqn: Eqn, index: Any, *args: Any) -> Sequence[Any]:
    def switch(contents: Sequence[Any]) -> Any:
        branches = [functools.partial(_run, jaxpr, args, contents) for jaxpr in eqn.params["branches"]]
        return _compat.switch(index, branches, eqn.params.get("branches_platforms"))

    return _threaded(args, switch)


def _while(eqn: Eqn, *args: Any) -> Sequence[Any]:
    first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    test, body, cells = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"], _cells(args)

    def run(jaxpr: Jaxpr, consts: Sequence[Any], state: Sequence[Any], contents: Sequence[Any]) -> Any:
        _fill(cells, contents)
        return _evaluate(jaxpr, [*consts, *state]), _contents(cells)

    check, step = functools.partial(run, test, args[:first]), functools.partial(run, body, args[first:second])
    start = list(args[second:])
    if not _compat.writes_refs(test):
        return _threaded(args, lambda now: lax.while_loop(lambda c: check(*c)[0][0], lambda c: step(*c), (start, now)))

    # A test that writes is moved to the end of the body, whose results can be carried.
    def checked(state: Sequence[Any], contents: Sequence[Any]) -> Any:
        (go_on,), contents = check(state, contents)
        return go_on, (state, contents)

    return _threaded(
        args, lambda now: lax.while_loop(lambda c: c[0], lambda c: checked(*step(*c[1])), checked(start, now))[1]
    )


def _scan(eqn: Eqn, *args: Any) -> Sequence[Any]:
    body, (const_count, count) = eqn.params["jaxpr"], _compat.scan_counts(eqn.params)
    consts, start, xs = args[:const_count], args[const_count : const_count + count], args[const_count + count :]
    shared = _cells(consts)

    def step(carry: Any, rows: Sequence[Any]) -> Any:
        _fill(shared, carry[1])
        pieces = _pieces(xs, rows)
        results = _evaluate(body, [*consts, *carry[0], *pieces])
        return (results[:count], _contents(shared)), (results[count:], _changes(pieces))

    (state, contents), (ys, changes) = scan_like(eqn.params, step, (list(start), _contents(shared)), _wholes(xs, body))
    _fill(shared, contents)
    _commit(xs, changes)
    return [*state, *ys]


def _shard_map(eqn: Eqn, *args: Any) -> Sequence[Any]:
    body, specs = eqn.params["jaxpr"], list(eqn.params["in_specs"])

    def local(shards: Sequence[Any]) -> Any:
        pieces = _pieces(args, shards)
        return _evaluate(body, pieces), _changes(pieces)

    mapped = _compat.shard_map_like(eqn.params, local, (specs,), (list(eqn.params["out_specs"]), specs))
    results, changes = mapped(_wholes(args, body))
    _commit(args, changes)
    return results


# A scan's rows and a shard_map's shards are pieces of a reference, and get cells of their own.


def _wholes(operands: Sequence[Any], body: Jaxpr) -> list[Any]:
    with_homes = _needs_real_refs(body)
    return [(x.value, x.home if with_homes else None) if isinstance(x, _Cell) else x for x in operands]


def _pieces(operands: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    return [_Cell(*piece) if isinstance(whole, _Cell) else piece for whole, piece in zip(operands, given)]


def _changes(pieces: Sequence[Any]) -> list[Any]:
    return [piece.value if isinstance(piece, _Cell) and piece.written else None for piece in pieces]


def _commit(operands: Sequence[Any], changes: Sequence[Any]) -> None:
    for cell, value in zip(operands, changes):
        if value is not None:
            cell.value, cell.stored, cell.written = value, None, True


# ---- functions with custom rules, and other ops that cannot be looked into


def _needs_real_refs(jaxpr: Jaxpr) -> bool:
    for eqn in jaxpr.eqns:
        if any(_compat.is_ref(variable.aval) for variable in eqn.invars):
            inner = _compat.inner_jaxprs(eqn) if eqn.primitive.name in _HANDLERS else [_compat.classic_form(eqn)]
            if any(body is None or _needs_real_refs(body) for body in inner):
                return True
    return False


def _through_real_refs(eqn: Eqn, args: Sequence[Any]) -> Sequence[Any]:
    """Hand the op real references, as a custom rule that stashes its cotangent needs.

    A ``custom_vjp`` gives cotangents for the references that it reads. Otherwise no rule says how a derivative would
    pass through them, so what comes out is guarded against being asked for one.
    """
    cells, sources = _cells(args), _contents(args)
    real = {cell: jax.new_ref(lax.stop_gradient(cell.value)) if cell.home is None else cell.home for cell in cells}
    for cell in cells:
        if cell.home is not None:
            cell.store()
    operands = [real[arg] if isinstance(arg, _Cell) else arg for arg in args]
    held = {index: arg.value for index, arg in enumerate(args) if isinstance(arg, _Cell)}
    writes = _compat.writes_refs(eqn)
    line = _compat.user_line(eqn.source_info)
    refuse = functools.partial(_refuse, f"{eqn.primitive.name} at {line}" if line else eqn.primitive.name)
    guard = _guard(refuse)
    if eqn.primitive.name == "custom_vjp_call" and not writes and min(held) >= eqn.params["num_consts"]:
        results = _compat.bind_with_ref_contents(
            eqn, operands, held, refuse if _compat.uses_refs(eqn) else lambda: None
        )
    else:
        results = _bind(eqn, operands)
        if _compat.uses_refs(eqn):
            results = [guard(result, _contents(cells)) for result in results]
    for cell in cells:  # a forward rule may write where the function does not, but that has no derivative
        now = real[cell][...]
        cell.value = cell.stored = guard(now, sources) if writes else with_tangent_of(now, cell.value)
        cell.written = True
    return results


@jax.custom_jvp
def with_tangent_of(value: Any, other: Any) -> Any:
    """``value``, with the derivatives of ``other``."""
    return value


with_tangent_of.defjvp(lambda primals, tangents: (with_tangent_of(*primals), tangents[1]))


def _refuse(culprit: str) -> None:
    raise MissingRuleError(
        f"The derivative would have to pass through a Ref that is given to {culprit}, whose rule does not "
        "cover it. Pass the Ref's value in, and return the new one; or apply jax.lax.stop_gradient to what "
        "is written to the Ref."
    )


def _guard(refuse: Callable[[], None]) -> Callable[[Any, Sequence[Any]], Any]:
    """An identity function of its first argument, which refuses to be differentiated by any of the others."""

    @jax.custom_jvp
    def through_a_ref(value: Any, sources: Sequence[Any]) -> Any:
        return value

    def rule(primals: Any, tangents: Any) -> Any:
        if any(not isinstance(t, _compat.SymbolicZero) and t.dtype != jax.dtypes.float0 for t in tangents[1]):
            refuse()
        return through_a_ref(*primals), tangents[0]

    through_a_ref.defjvp(rule, symbolic_zeros=True)
    return through_a_ref


_HANDLERS: dict[str, Callable[..., Sequence[Any]]] = {
    "new_ref": lambda eqn, value: [_Cell(_accepted(value, eqn.outvars[0].aval))],
    "empty_ref": lambda eqn: [_Cell(_compat.zeros_like_aval(eqn.outvars[0].aval.inner_aval))],
    "free_ref": lambda eqn, cell: [],
    "freeze": lambda eqn, cell: [cell.value],
    "get": lambda eqn, cell, *indices: [_compat.get_in_array(cell.value, indices, eqn.params["tree"])],
    "swap": _swap,
    "addupdate": _add,
    "optimization_barrier": _barrier,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "shard_map": _shard_map,
    **dict.fromkeys(("checkpoint", "remat2"), _checkpoint),
    **dict.fromkeys(("jit", "closed_call", "call", "eval_jaxpr", "custom_vmap_call", "program_order"), _call),
    **dict.fromkeys(("debug_callback", "debug_print"), lambda eqn, *args: _bind(eqn, _contents(args))),
}
