"""An op that calls Python when its program is run, for a backward rule that has to see its arguments' values."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from .. import _compat


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    function: Callable[..., Sequence[Any]]
    out_avals: Sequence[_compat.Aval]
    transient = True


class _Deferred(_compat.Primitive):
    multiple_results = True

    def get_bind_params(self, params: Any) -> dict[str, Any]:
        return {**params, "is_replayed": True}

    def bind(self, *args: Any, call: _Call, is_replayed: bool = False) -> Any:
        return call.function(*args) if is_replayed else super().bind(*args, call=call)


_deferred_p = _Deferred("mooncake_deferred")
_deferred_p.def_abstract_eval(lambda *avals, call: list(call.out_avals))


def deferred(function: Callable[..., Sequence[Any]], args: Sequence[Any], out_avals: Sequence[_compat.Aval]) -> Any:
    """Record ``function(*args)`` without tracing it. Replaying the op calls it, in whatever trace is current then."""
    return _deferred_p.bind(*args, call=_Call(function, out_avals))
