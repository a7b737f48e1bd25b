"""``jax.scipy.optimize.minimize`` has no reverse mode in JAX, and gets none here.

Its steps stop when the value has settled, whether or not their derivative has. From a good start that is zero.
"""

from ...ad.registry import built_in
from ...ad.site import Site
from ...errors import MissingRuleError
from ...rules.control.loops.activity import loop_dependencies
from .searches import loop_origin


@built_in("reverse", "while", masks=True, dependencies=loop_dependencies)
def minimisation(site: Site) -> None:
    if loop_origin(site.op) in ("scipy/optimize/bfgs.py:body_fun", "scipy/optimize/_lbfgs.py:body_fun"):
        raise MissingRuleError(
            f"jax.scipy.optimize.minimize{site.where} has no reverse mode, because the derivative of its steps is not "
            "that of the minimum. Call it as the solver of jax.lax.custom_root, with the gradient as the function."
        )
