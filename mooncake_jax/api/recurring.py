"""Reusing the derivative of a program that keeps coming back outside ``jit``.

The function is still traced on every call, so nothing that it closes over is ever stale. What is reused is the
derivative of an equal program, and only if the constants that were looked at in deriving it are equal too.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from .. import _compat
from ..ad.context import Context
from ..ad.derivatives import Adjoint, Pushforward, ran_user_code
from ..ir.caches import RecentCache
from ..ir.fingerprint import IncomparableError, Key, contents, fingerprint
from ..ir.groups import grouped
from ..ir.program import Atom, Const, Program, Var

D = TypeVar("D", bound=Adjoint | Pushforward)

# Each entry keeps its ops alive, and the compiled code of its loops.
_recent = RecentCache(32)
_MOST_OPS = 5000


@dataclasses.dataclass(frozen=True)
class _Entry:
    derivative: Any  # reads the `slots`, so that it keeps none of the user's arrays
    slots: Sequence[Var]  # one for each constant of the program
    inspected: Sequence[int]  # the constants on whose values the derivative may depend
    values: Sequence[bytes]


def reused(derive: Callable[[Program], D], program: Program, context: Context, request: Hashable) -> D:
    """``derive(program)``, fit only to be run. ``request`` tells apart the derivatives of one program."""
    # An enclosing transform would differentiate the result again, through rules that were not compared.
    if not _compat.is_top_level():
        return derive(program)
    try:
        if len(program.ops) > _MOST_OPS:
            raise IncomparableError
        structure, consts = fingerprint(program)
        key = Key(structure, request, context.key, context.target.platform, _compat.trace_context())
    except (IncomparableError, TypeError):  # another library's primitive may have unhashable parameters
        return _changed(derive(program), grouped)

    entry = _recent.get(key)
    if entry is not None and contents([consts[index] for index in entry.inspected]) == entry.values:
        return _renamed(entry.derivative, dict(zip(entry.slots, consts)))

    # The constants of an inlined function, such as `jnp.isinf`, are the same objects in every rule that calls it.
    # Only the program's own may be swapped for the next call's, so it gets copies.
    copies = {const: Const(const.aval, const.value) for const in consts}
    derived, consts = derive(program.renamed(copies)), list(copies.values())
    derivative = _changed(derived, grouped)
    if ran_user_code(derived.log):  # it may read globals, which change
        return derivative
    inspected = [index for index, const in enumerate(consts) if const.was_read]
    try:
        values = contents([consts[index] for index in inspected])
    except IncomparableError:
        return derivative
    slots = [Var(const.aval) for const in consts]
    _recent.put(key, _Entry(_renamed(derivative, dict(zip(consts, slots))), slots, inspected, values))
    return derivative


def _renamed(derivative: D, names: Mapping[Any, Atom]) -> D:
    return _changed(derivative, lambda program: program.renamed(names))


def _changed(derivative: Adjoint | Pushforward, change: Callable[[Program], Program]) -> Any:
    if isinstance(derivative, Pushforward):
        return Pushforward(change(derivative.program), derivative.active)
    forward, reverse = change(derivative.forward), change(derivative.reverse)
    return dataclasses.replace(derivative, forward=forward, reverse=reverse, log=())
