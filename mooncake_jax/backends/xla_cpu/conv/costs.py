"""The cost model: seconds for the three kinds of step that a formulation is made of.

The constants are for float32 on two cores, but only their ratios matter. ``benchmarks/conv_sweep.py``
checks the choices that they lead to.
"""

from ....numerics.geometry import ceil_div
from ....target import Target

STEP = 4e-6  # starting any compiled loop or library call
ELEMENT = 1e-10  # reading or writing one element outside the nearest caches
LOOP_PRODUCT = 2.5e-11  # one multiply-add in a vectorised loop
WINDOW_READ = 1e-9  # the library's convolution finding one pixel of one window
CAUTION = 0.8  # the discount on the library's convolution, so that a near tie goes to it
FRESH_BYTE = 1e-10  # a quarter of what the page faults cost, as the layers of a model share them
WARM_BYTES = 12 << 20
LOOP_LANES = 8
MATMUL_LANES = 16


def setup(target: Target) -> float:
    """The least saving that is worth loops of our own, which take time to compile and to start."""
    return 1e-4 if target.vector_bits >= 512 else 2e-4


def library_slowdown(target: Target) -> float:
    """Of the library's convolution, over a matrix product of its size."""
    return (1.125 if target.vector_bits >= 512 else 1.35) * target.xla.convolution_slowdown


def loop(elements: float, terms: float = 1, inner: int = LOOP_LANES) -> float:
    """A fused loop that writes ``elements`` sums of ``terms`` products, with an innermost axis of size ``inner``."""
    return STEP + elements * (ELEMENT + terms * LOOP_PRODUCT * _idle(inner, LOOP_LANES))


def copy(elements: float, inner: int = LOOP_LANES) -> float:
    """Padding, gathering or transposing, in contiguous runs of ``inner`` elements."""
    return STEP + 2 * elements * ELEMENT * _idle(inner, LOOP_LANES) ** 0.5


def matmul(target: Target, count: int, rows: int, depth: int, columns: int) -> float:
    """``count`` products of a ``(rows, depth)`` and a ``(depth, columns)`` matrix."""
    products = rows * depth * columns * _idle(columns, MATMUL_LANES)
    traffic = rows * depth + 2 * depth * columns + rows * columns  # the right operand is repacked
    each = 7e-12 if target.vector_bits >= 512 else 1.4e-11  # wide vectors halve the time of this and of little else
    return 2 * STEP + count * (STEP / 4 + products * each + traffic * ELEMENT)


def transposed_matmul(target: Target, count: int, rows: int, depth: int, columns: int) -> float:
    """As ``matmul``, with the left operand stored as ``(depth, rows)``."""
    return 1.3 * matmul(target, count, min(rows, columns), depth, max(rows, columns))


def memory(size: int) -> float:
    """Temporary arrays of ``size`` bytes. Small ones reuse memory that other layers have already touched."""
    return max(size - WARM_BYTES, 0) * FRESH_BYTE


def _idle(size: int, lanes: int) -> float:
    """The factor by which partly filled vectors slow an axis down."""
    return ceil_div(size, lanes) * lanes / size
