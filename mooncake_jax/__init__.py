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
from .api.fixed_points import fixed_point
from .api.jacobians import hessian, jacfwd, jacrev
from .api.laplacians import hessian_diagonal, laplacian, value_grad_and_laplacian
from .api.patterns import hessian_sparsity, jacobian_sparsity
from .api.primitive import primitive
from .api.rules import Signature, from_jax, frule, overlay, rrule, staged_frule, staged_rrule, zero_derivative
from .api.sparse import sparse_hessian, sparse_jacobian
from .api.transforms import grad, jvp, linearize, value_and_grad, vjp
from .config import Config, RuleSet
from .errors import (
    CacheMismatchError,
    ConvergenceError,
    LoopMemoryError,
    MissingRuleError,
    MooncakeError,
    NonFiniteError,
    RuleError,
    SparsityError,
)

_compat.lower_with_x64_if_needed("mooncake_")  # last, when all our primitives are defined

__version__ = "0.1.0"

__all__ = [
    "CacheMismatchError",
    "Config",
    "ConvergenceError",
    "LoopMemoryError",
    "MissingRuleError",
    "MooncakeError",
    "NonFiniteError",
    "RuleError",
    "RuleSet",
    "Signature",
    "SparsityError",
    "differentiable",
    "explain",
    "fixed_point",
    "from_jax",
    "frule",
    "grad",
    "hessian",
    "hessian_diagonal",
    "hessian_sparsity",
    "jacfwd",
    "jacobian_sparsity",
    "jacrev",
    "jit",
    "jvp",
    "laplacian",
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
    "sparse_hessian",
    "sparse_jacobian",
    "staged_frule",
    "staged_rrule",
    "testing",
    "value_and_grad",
    "value_grad_and_laplacian",
    "vjp",
    "zero_derivative",
]
