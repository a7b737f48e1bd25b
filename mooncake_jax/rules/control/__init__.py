"""Rules for ops that hold programs: calls, custom rules, checkpoints, branches and loops."""

# ruff: noqa: F401, I001
from . import calls
from . import checkpoint
from . import custom
from . import high_level
from . import wrappers
from . import shard_map
from . import cond
from . import loops
from . import retyping
