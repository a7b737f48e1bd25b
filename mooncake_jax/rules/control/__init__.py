"""Rules for ops that hold programs: calls, custom rules, checkpoints, branches and loops."""

# ruff: noqa: F401, I001
from . import calls
from . import checkpoint
from . import custom
