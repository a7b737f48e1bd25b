"""NNlib's operations under NNlib's names: batch first, channels last, indices from 0."""

# ruff: noqa: F401
from .convolution import *
from .folding import *
