"""Faster gradients for JAX, from staged rules."""

from . import nn, testing
from . import rules as _rules  # noqa: F401  (registers the built-in rules)
from .api.transforms import grad, jvp, linearize, value_and_grad, vjp
from .config import Config
from .engine.registry import RuleSet
from .errors import CacheMismatchError, MissingRuleError, MooncakeError, NonFiniteError, RuleError

__version__ = "0.1.0"

__all__ = [
    "CacheMismatchError",
    "Config",
    "MissingRuleError",
    "MooncakeError",
    "NonFiniteError",
    "RuleError",
    "RuleSet",
    "grad",
    "jvp",
    "linearize",
    "nn",
    "testing",
    "value_and_grad",
    "vjp",
]
