"""Forward mode for either kind of loop: tangents are carried beside their values."""

from collections.abc import Sequence
from typing import Any

from ....ad.cotangents import zero_tangent
from ....ad.site import Site
from ....ir.loops import Loop
from ....ir.types import is_differentiable
from .activity import loop_activity


class PushedLoop:
    """``step`` takes and gives a list of ``(value, tangent or None)`` wherever the loop has a list of values."""

    def __init__(self, site: Site, loop: Loop) -> None:
        self._loop, self._avals = loop, loop.body.in_avals
        self._active = [flag and is_differentiable(aval) for flag, aval in zip(loop_activity(loop, site), self._avals)]
        wanted = [*loop.split(self._active)[1], *loop.split_outputs(site.wanted)[1]]
        self._pushforward = site.pushforward(loop.body, self._active, wanted)

    def step(self, consts: Any, carry: Any, xs: Any = ()) -> Any:
        inputs = [*consts, *carry, *xs]
        results = self._pushforward.run([x for x, _ in inputs], [tangent for _, tangent in inputs])
        carry, ys = self._loop.split_outputs(list(zip(*results)))
        return [(x, self._filled(index, tangent)) for index, (x, tangent) in zip(self._loop.carried, carry)], ys

    def _filled(self, index: int, tangent: Any) -> Any:
        if not self._active[index]:
            return None
        return zero_tangent(self._avals[index]) if tangent is None else tangent

    def arguments(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any, Any]:
        return self._loop.split([(x, self._filled(i, t)) for i, (x, t) in enumerate(zip(primals, tangents))])

    @staticmethod
    def results(carry: Any, ys: Any = ()) -> tuple[list[Any], list[Any]]:
        pairs = [*carry, *ys]
        return [x for x, _ in pairs], [tangent for _, tangent in pairs]
