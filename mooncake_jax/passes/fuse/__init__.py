"""Rules that exist only for speed. Without them every result is the same, to rounding."""

# ruff: noqa: F401, I001
from . import convolution
from . import pooling
from . import normalisation
from . import softmax
from . import attention
from ..remat import activations as saving
from . import feed_forward
from . import linalg
from ..joint import products
from . import lookups
from ..joint import sums as fences
