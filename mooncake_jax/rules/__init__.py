"""The built-in rules, one family to a file. Importing a family registers it; later rules are tried first."""

# ruff: noqa: F401, I001
from . import identities
from . import arithmetic
from . import elementary
from . import special
from . import incomplete
from . import selection
from . import shapes
from . import reductions
from . import folds
from . import ordering
from . import fourier
from . import products
from . import ragged
from . import indexing
from . import convolution
from . import windows
from . import linalg
from . import sparse
from . import placement
from . import collectives
from . import control
