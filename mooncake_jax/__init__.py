"""Faster gradients for JAX, from staged rules."""

from . import _compat  # refuses an old JAX before anything else trips over it

# isort: split
from . import pipeline as _pipeline  # noqa: F401  (registers the built-in rules, ahead of any other)

# isort: split
from . import nn, testing
from .api.caches import (
    prepare_derivative_cache,
    prepare_gradient_cache,
    prepare_hessian_cache,
    prepare_hvp_cache,
    prepare_jacobian_cache,
    prepare_pullback_cache,
)
from .api.differentiable import differentiable, jit
from .api.explain import explain
from .api.jacobians import hessian, jacfwd, jacrev
from .api.primitive import primitive
from .api.rules import Signature, from_jax, frule, overlay, rrule, staged_frule, staged_rrule, zero_derivative
from .api.transforms import grad, jvp, linearize, value_and_grad, vjp
from .config import Config, RuleSet
from .errors import CacheMismatchError, LoopMemoryError, MissingRuleError, MooncakeError, NonFiniteError, RuleError

_compat.lower_with_x64_if_needed("mooncake_")  # last, when all our primitives are defined

__version__ = "0.1.0"

__all__ = [
    "CacheMismatchError",
    "Config",
    "LoopMemoryError",
    "MissingRuleError",
    "MooncakeError",
    "NonFiniteError",
    "RuleError",
    "RuleSet",
    "Signature",
    "differentiable",
    "explain",
    "from_jax",
    "frule",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "linearize",
    "nn",
    "overlay",
    "prepare_derivative_cache",
    "prepare_gradient_cache",
    "prepare_hessian_cache",
    "prepare_hvp_cache",
    "prepare_jacobian_cache",
    "prepare_pullback_cache",
    "primitive",
    "rrule",
    "staged_frule",
    "staged_rrule",
    "testing",
    "value_and_grad",
    "vjp",
    "zero_derivative",
]
