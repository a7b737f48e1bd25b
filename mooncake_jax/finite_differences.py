"""Comparing a claimed slope with central differences over a ladder of steps.

No one step suits every function: a long one meets curvature and kinks, and a short one meets rounding. So a slope is
confirmed, element by element, when two neighbouring rungs of the ladder both agree with it.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

Arrays = Sequence[np.ndarray]

_LONGEST_STEP = 1e-2
_RATIO = 4
_RUNGS = 12
_EPSILON = float(np.finfo(np.float64).eps)


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """The element at which a slope is furthest from the differences."""

    index: tuple[int, ...]
    claimed: complex
    measured: complex
    settled: bool  # whether the differences agree among themselves there


class Ladder:
    """The slope at 0 of a function from a step to a list of arrays. Rungs are evaluated as they are needed."""

    def __init__(self, function: Callable[[float], Arrays]) -> None:
        self._function = function
        self._sizes = [largest(value) for value in function(0.0)]
        self._differences: list[Arrays] = []

    def _difference(self, rung: int, output: int) -> np.ndarray:
        while len(self._differences) <= rung:
            step = _LONGEST_STEP / _RATIO ** len(self._differences)
            pairs = zip(self._function(step), self._function(-step))
            self._differences.append([(_widened(up) - _widened(down)) / (2 * step) for up, down in pairs])
        return self._differences[rung][output]

    def _estimates(self, output: int) -> Iterator[np.ndarray]:
        """Richardson's extrapolation of each pair of rungs, which cancels their error of second order."""
        for rung in range(_RUNGS - 1):
            long, short = self._difference(rung, output), self._difference(rung + 1, output)
            yield short + (short - long) / (_RATIO**2 - 1)

    def resolution(self, output: int, measured: bool = False) -> float:
        """The least slope that stands out from rounding, which must be ``measured`` if large terms cancel."""
        noise = _EPSILON * self._sizes[output]
        if measured:
            last, before = (self._difference(rung, output) for rung in (_RUNGS - 1, _RUNGS - 2))
            shortest = _LONGEST_STEP / _RATIO ** (_RUNGS - 1)
            seen = largest(last - before) * shortest if last.any() else _EPSILON / 100
            noise = max(noise, min(4 * seen, 1e-12 * max(self._sizes[output], 1)))
        return 100 * noise / _LONGEST_STEP

    @np.errstate(invalid="ignore", over="ignore")  # a long step may leave the function's domain
    def compare(self, output: int, claimed: np.ndarray, rtol: float) -> Mismatch | None:
        """``None`` if ``claimed`` is the slope of that output."""
        for measured in (False, True):
            tolerance = rtol * (np.abs(claimed) + 0.01 * largest(claimed)) + self.resolution(output, measured)
            confirmed = agreed = np.zeros(claimed.shape, bool)
            for estimate in self._estimates(output):
                agrees = np.abs(estimate - claimed) <= tolerance
                confirmed, agreed = confirmed | (agreed & agrees), agrees
                if confirmed.all():
                    return None

        estimates = np.stack(list(self._estimates(output)))
        spreads = np.nan_to_num(np.abs(np.diff(estimates, axis=0)), nan=np.inf)
        best = np.take_along_axis(estimates, spreads.argmin(0)[None], 0)[0]
        errors = np.where(confirmed, -1, np.nan_to_num(np.abs(best - claimed), nan=np.inf))
        index = tuple(map(int, np.unravel_index(errors.argmax(), claimed.shape)))
        settled = bool(spreads.min(0)[index] < 0.1 * errors[index])
        return Mismatch(index, claimed[index].item(), best[index].item(), settled)


def largest(values: np.ndarray) -> float:
    """The greatest finite magnitude, or 0."""
    magnitudes = np.abs(_widened(values))
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))


def _widened(values: np.ndarray) -> np.ndarray:
    return np.asarray(values, np.complex128 if np.iscomplexobj(values) else np.float64)
