"""One record for each op that has a rule. Every module here lists its family's in ``RECORDS``."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable, Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Record:
    covers: str  # the names of the ops whose rules this exercises, separated by spaces
    function: Callable
    samples: Sequence[tuple]  # arguments, away from kinks and ties
    reference: Callable | None = None  # the same function, in NumPy or SciPy
    bad: Sequence[tuple] = ()  # (arguments, the exception that they must raise)
    label: str = ""  # tells apart records that cover the same ops
    jax_differentiates: bool = True  # whether JAX's derivatives can serve as a second reference
    options: dict = dataclasses.field(default_factory=dict)  # for check_rule

    @property
    def name(self):
        return "-".join([*self.covers.split(), *self.label.split()])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def uniform(low, high, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape)


def complex_normal(*shape, seed=0):
    return normal(*shape, seed=seed + 100) + 1j * normal(*shape, seed=seed + 200)


def all_records():
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [record for module in modules for record in module.RECORDS]
