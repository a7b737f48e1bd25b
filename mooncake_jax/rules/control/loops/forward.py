"""Forward mode for either kind of loop: tangents are carried beside their values."""

from collections.abc import Sequence
from typing import Any

from ....ad.cotangents import is_differentiable, zero_tangent
from ....ad.site import Site
from ....ir.loops import Loop
from .body import Body


class PushedLoop:
    """``body`` takes and gives a list of ``(value, tangent or None)`` wherever the loop has a list of values."""

    def __init__(self, site: Site, loop: Loop) -> None:
        self._loop, self._avals = loop, loop.body.in_avals
        self._active = [flag and is_differentiable(aval) for flag, aval in zip(loop.activity(site), self._avals)]
        wanted = [*loop.split(self._active)[1], *loop.split_outputs(site.wanted)[1]]
        pushforward = site.pushforward(loop.body, self._active, wanted)

        def step(consts: Any, carry: Any, xs: Any) -> Any:
            inputs = [*consts, *carry, *xs]
            results = pushforward.run([x for x, _ in inputs], [tangent for _, tangent in inputs])
            carry, ys = loop.split_outputs(list(zip(*results)))
            return [(x, self._filled(index, tangent)) for index, (x, tangent) in zip(loop.carried, carry)], ys

        pairs = [(aval, aval.to_tangent_aval() if flag else None) for aval, flag in zip(self._avals, self._active)]
        self.body = Body(site, step, *loop.split(pairs), loop.may_be_empty)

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
