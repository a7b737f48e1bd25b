"""Reading part of an array. The pullback gives an update for that part, and never an array of zeros around it."""

from collections.abc import Sequence
from typing import Any

from ...ad.cotangents import Cotangent
from ...ad.define import linear
from ...ad.places import Indexed, Slice, Window, pending
from ...ad.site import Site
from ..builders import direct_pair


def _slice(site: Site, cotangent: Cotangent) -> list[Cotangent]:
    starts = tuple(site.params["start_indices"])
    return [pending(Slice(starts, tuple(site.params["strides"] or (1,) * len(starts))), cotangent)]


def _dynamic_slice(site: Site, cotangent: Cotangent, *starts: Any) -> list[Cotangent]:
    return [pending(Window(starts, site.out_avals[0].shape), cotangent)]


linear("slice", _slice, masks=True)
linear("dynamic_slice", _dynamic_slice, operands=1, masks=True)


def _gather_reverse(site: Site, x: Any, indices: Any) -> Any:
    return site.bind(x, indices), lambda ct: [pending(Indexed.of_gather(indices, site.params), ct), None]


def _gather_forward(site: Site, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    # Not the op itself: what it fills in for an index out of bounds is a constant, whose tangent is zero.
    return site.bind(*primals), Indexed.of_gather(primals[1], site.params).read(tangents[0], site.out_avals[0])


direct_pair("gather", _gather_reverse, _gather_forward)
