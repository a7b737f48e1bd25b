"""The most multiply-adds that this machine can do, and how many a program asks for."""

import concurrent.futures
import ctypes
import math
import os
import time

from jax.extend.core import jaxprs_in_params

from .in_c import library


def multiply_adds_per_second():
    """In float32, on every core."""
    spin, best = library().spin, math.inf
    spin.restype = ctypes.c_double
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for _ in range(50):
            start = time.perf_counter()
            count = sum(pool.map(lambda _: spin(10_000_000), range(os.cpu_count())))
            best = min(best, time.perf_counter() - start)
    return count / best


def multiply_adds(jaxpr):
    """Those of its products and convolutions."""
    total = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            (summed, _), _ = eqn.params["dimension_numbers"]
            total += eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[axis] for axis in summed)
        elif eqn.primitive.name == "conv_general_dilated":
            weights = eqn.invars[1].aval
            terms = weights.size // weights.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
            total += eqn.outvars[0].aval.size * terms // math.prod(eqn.params["lhs_dilation"])
        total += eqn.params.get("length", 1) * sum(map(multiply_adds, jaxprs_in_params(eqn.params)))
    return total
