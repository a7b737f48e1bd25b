"""The axes of a ``dot_general``."""

import dataclasses
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Side:
    """The part that each axis of one operand plays, and where the result has its free axes."""

    batch: Sequence[int]
    contracted: Sequence[int]
    free: Sequence[int]
    in_result: Sequence[int]


def sides(dimension_numbers: Any, ranks: Sequence[int]) -> list[Side]:
    contracted, batch = dimension_numbers
    found, start = [], len(batch[0])
    for rank, its_contracted, its_batch in zip(ranks, contracted, batch):
        free = [axis for axis in range(rank) if axis not in (*its_contracted, *its_batch)]
        found.append(Side(its_batch, its_contracted, free, range(start, start + len(free))))
        start += len(free)
    return found
