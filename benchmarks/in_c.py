"""The functions of ``by_hand.c``, compiled for this processor."""

import ctypes
import functools
import subprocess
from pathlib import Path

import numpy as np

from .harness import RESULTS
from .science import normal


@functools.cache
def library():
    RESULTS.mkdir(exist_ok=True)
    # Sums may be reordered, as ours are. `-ffast-math` itself would change the whole process's rounding of denormals.
    options = "-O3 -march=native -fassociative-math -fno-signed-zeros -fno-trapping-math -shared -fPIC"
    subprocess.run(
        ["cc", *options.split(), Path(__file__).with_name("by_hand.c"), "-o", RESULTS / "by_hand.so"], check=True
    )
    return ctypes.CDLL(RESULTS / "by_hand.so")


def _bound(name, inputs, *more):
    arrays = [*map(np.ascontiguousarray, inputs), gradient := np.empty(inputs[0].shape), *more]
    pointers, function = [array.ctypes for array in arrays], getattr(library(), name)
    return lambda: (function(*pointers), gradient)[1]


# By problem, from its argument to a call that gives the gradient.
GRADIENTS = {
    "lorenz": lambda p: _bound("lorenz", [p, normal(2000, 3)]),
    "lennard_jones": lambda x: _bound("lennard_jones", [x], np.empty(1)),
    "wave": lambda speed: _bound("wave", [speed, np.exp(-(((np.arange(300) - 30) / 8) ** 2))]),
}
