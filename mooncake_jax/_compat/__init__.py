"""Every private JAX import, and the differences between the JAX versions in how programs are held and compiled."""

import jax

OLDEST_JAX = (0, 10, 2)
if jax.__version_info__ < OLDEST_JAX:
    raise ImportError(
        f"mooncake_jax needs jax {'.'.join(map(str, OLDEST_JAX))} or later, but found {jax.__version__}. "
        "Upgrade it with: pip install --upgrade jax"
    )

# ruff: noqa: E402, F403
from .custom_rules import *
from .effects import *
from .hi_primitives import *
from .jaxprs import *
from .leaks import *
from .lowerings import *
from .mapping import *
from .placement import *
from .pullbacks import *
from .sources import *
from .traces import *
from .types import *
from .x64 import *
from .xla import *
