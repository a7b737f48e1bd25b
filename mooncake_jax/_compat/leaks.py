"""``jax.check_tracer_leaks`` for a trace of ours."""

import gc
from collections.abc import Callable
from typing import Any

from jax._src import config, core


def require_no_leaks(trace: Any, counts: Callable[[Any], bool]) -> None:
    """If JAX is asked to look for leaks, raise its error for a tracer that ``counts`` and outlives ``trace``."""
    if not config.check_tracer_leaks.value:
        return
    alive = core.maybe_find_leaked_tracers(trace)
    # A tracer holds on to those that it was made from, which is no leak of theirs.
    ours = {id(alive), *(id(tracer.parent.in_tracers) for tracer in alive if tracer.parent is not None)}
    leaked = []
    while alive:
        tracer = alive.pop()
        if counts(tracer) and not ours.issuperset(map(id, gc.get_referrers(tracer))):
            leaked.append(tracer)
    if leaked:
        del tracer
        raise core.leaked_tracer_error("trace", trace, leaked)
