"""NNlib's operations under NNlib's names: batch first, channels last, indices from 0."""

# ruff: noqa: F403
from .activations import *
from .attention import *
from .audio import *
from .convolution import *
from .ctc import *
from .dense import *
from .dropouts import *
from .folding import *
from .indexing import *
from .normalisation import *
from .padding import *
from .pooling import *
from .resampling import *
from .sampling import *
from .softmaxes import *

__all__ = sorted(name for name, value in globals().items() if callable(value) and not name.startswith("_"))
