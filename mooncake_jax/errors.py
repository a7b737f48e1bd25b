"""The errors that the package raises. Each is also the nearest built-in exception."""


class MooncakeError(Exception):
    """The base of every error that is specific to this package."""


class MissingRuleError(MooncakeError, NotImplementedError):
    """A derivative has to pass through an operation that has no rule."""


class CacheMismatchError(MooncakeError, TypeError):
    """A prepared cache was called with arguments unlike those it was prepared for."""


class RuleError(MooncakeError, TypeError):
    """A rule broke its contract."""


class NonFiniteError(MooncakeError, FloatingPointError):
    """With ``Config(debug=True)``, a result was NaN or infinite."""


class LoopMemoryError(MooncakeError, MemoryError):
    """A loop cannot be reversed within ``Config.loop_memory``."""


class ConvergenceError(MooncakeError, ArithmeticError):
    """A fixed point, or its derivative, was not found."""


class SparsityError(MooncakeError, MemoryError):
    """A sparse Jacobian or Hessian would have too many entries."""
