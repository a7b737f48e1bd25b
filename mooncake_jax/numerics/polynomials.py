"""Evaluating a polynomial."""

from collections.abc import Sequence
from typing import Any


def horner(x: Any, coefficients: Sequence[Any]) -> Any:
    """The polynomial with these coefficients, constant term first. ``None`` stands for zero, in the result too."""
    value = None
    for coefficient in reversed(coefficients):
        value = coefficient if value is None else value * x if coefficient is None else value * x + coefficient
    return value
