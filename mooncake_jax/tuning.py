"""The sizes at which one formulation starts to beat another, under the benchmark that sets them.

None changes a result by more than rounding. Read them as ``tuning.NAME``, at the time of use, so that ``overridden``
can send a small test down the path of a large array.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

# ---- reading and replaying: `python -m benchmarks overheads`

# A call is inlined, so that patterns see through it, if it has no more ops than this.
INLINE_SHARED_OPS = 64
# The same for a call that is made once, which cannot unfold exponentially.
INLINE_SINGLE_OPS = 2000
# The same outside `jit`, where an inlined call is replayed op by op: `jnp.where`, `jnp.var`.
INLINE_EAGER_OPS = 24
# Outside `jit`, the ops of one call are compiled together if there are this many.
GROUP_LEAST_OPS = 4

# ---- sums, softmax and normalisation: `python -m benchmarks.ops norm softmax`

# XLA fuses a smaller sum like any other loop, and needs no help with it.
SUM_LEAST_SIZE = 4096
# A sum runs along the last axis, and is several times slower if that is shorter than this.
SUM_LEAST_ROW = 16
# Partial sums are worth keeping in memory when they are at least this many times smaller than the whole.
SUM_LEAST_SHRINKAGE = 8
# On fewer elements, a polynomial for `exp` or `tanh` saves less time than it takes to compile.
POLYNOMIAL_LEAST_SIZE = 1024

# ---- attention: `python -m benchmarks.ops attention`, `python -m benchmarks.models transformer`

# Tiles pay once the scores outgrow the cache. With no mask or bias to pass over, that takes 8 times as many.
ATTENTION_LEAST_SCORES = 2**18
# Within these, computing a score again costs less than keeping it.
ATTENTION_LEAST_QUERIES, ATTENTION_LEAST_KEYS, ATTENTION_MOST_DEPTH = 16, 64, 256
TILE_SCORES = 2**18  # a megabyte in float32, the size of a core's second-level cache
TILE_QUERIES = 128  # fewer make the matrix products slow; more skip less of a causal mask
TILE_MOST_WIDTHS = 4  # each step of a causal staircase is compiled apart

# ---- convolution, whose cost model is `backends/xla_cpu/conv/costs.py`: `python -m benchmarks conv_sweep`

DIRECT_MOST_TERMS = 81  # in one loop of the output; compile time grows with it
DIRECT_MOST_POSITIONS = 32  # the same for the filter gradient
CONV_CHUNK_BYTES = 6 << 20  # a piece's temporary arrays: a share of the last-level cache
CONV_LOOP_BYTES = 20 << 20  # below this the copies that a loop makes are not worth it
CONV_LEAST_ROWS = 4  # in a band, as neighbouring bands overlap

# ---- pooling and the rest of `mj.nn`: `python -m benchmarks ops`

# A window with more taps than this is pooled one axis at a time: 5 + 5 slices in place of 25.
POOL_MOST_TAPS = 9
# Every tap is unrolled, so a longer side costs more to compile than it saves.
POOL_LONGEST_SIDE = 32
# A frame that spans more hops than this is read by index, as a slice for each would be slow to compile.
FRAME_MOST_SLICES = 16
# A window with more taps than this is folded one axis at a time.
FOLD_MOST_TERMS = 27
# Up to this many taps are written out one by one, which XLA fuses into a single loop.
RESAMPLE_MOST_UNROLLED = 8
# The pullback of a great enlargement of at most this many pixels is quickest as a dense matrix product.
RESAMPLE_MOST_DENSE = 32

# ---- products, and the passes over a whole gradient: `python -m benchmarks models`

FEED_FORWARD_LEAST_BYTES = 6 * 2**20  # of one wide value
FEED_FORWARD_CHUNK_BYTES = 2**21
FEED_FORWARD_MOST_TERMS = 192  # multiplications spent again on each wide element
LOOKUP_LEAST_PRODUCTS = 2**20
# Looking up one number and adding its cotangent back take as long as the products with this many.
LOOKUP_COST = 48
ROWS_LEAST_SIZE = 2**15  # elements of an array that is worth computing only in part
# Beyond this, a vocabulary head's logits are computed twice, in blocks, and never held whole.
LOGITS_LEAST_BYTES, LOGITS_BLOCK_BYTES = 2**28, 3 * 2**24
SWAP_LEAST_GAIN = 2**18  # elements that need not be transposed
# XLA fuses a smaller sum well by itself.
BARRIER_LEAST_BYTES = 2**19
REMAT_LEAST_BYTES = 2**17  # bytes; smaller values are saved without a thought
REMAT_LEAST_TOTAL = 2**23  # bytes saved in all, below which the memory is not mapped afresh
REMAT_MOST_OPS = 48
REMAT_MOST_SOURCES = 2  # large arrays read by one recomputation, which keeps a residual stream from being replayed

# ---- products in loops: `python -m benchmarks.models lstm`

# Masking or transposing a matrix of this many bytes at every step would show.
LOOP_LARGE_WEIGHTS = 4096
# A product repacks its right operand, which takes a fifth of its time for weights of this many bytes. So those go on
# the left, if the step has one of these numbers of rows, which fill the vectors just as well from the right.
LOOP_SLOW_TO_PACK, LOOP_WHOLE_VECTORS = 2**19, (16, 32)
# A fresh array of this many bytes shows in the time, through the page faults that it takes.
LOOP_REUSE_BYTES = 2**17

# ---- loops, indexing and linear algebra: `python -m benchmarks classic`

# Copying an array smaller than this costs no more than avoiding it would.
IN_PLACE_LEAST_BYTES = 512
# Saving an array of this many bytes costs about as much as flattening adds to a few inner steps.
FLATTEN_LEAST_BYTES = 4096
# A call to a function such as `sin` on so few elements costs more than storing them.
REMAT_FEW_ELEMENTS = 4
# A loop that is one kernel is vectorised less well, and cannot hold the library calls made for large arrays.
ONE_KERNEL_MOST_ELEMENTS = 128
ONE_KERNEL_MOST_FILLED = 2**14
# More static slices than this, none with more elements than that, are added by one scatter.
SCATTER_LEAST_SLICES = 16
SCATTER_MOST_SLICE_SIZE = 32
# Up to this many windows, comparing every pair is quicker than sorting.
SCATTER_MOST_PAIRWISE = 128
# Smaller blocks save little arithmetic, and more of them than this take long to compile.
CHOLESKY_LEAST_BLOCK = 32
CHOLESKY_MOST_BLOCKS = 8

# ---- the native back end, whose cost model is `backends/native/costs.py`: `python -m benchmarks simulations`

# An array with no longer side, and no more elements, is held as separate numbers. So are the short axes of a larger.
NATIVE_TINY_SIDE, NATIVE_MOST_UNROLLED = 4, 64
NATIVE_SHORT_SIDE = 12  # or with no longer side than this, in a kernel that mostly writes parts of such arrays
NATIVE_MOST_UNROLLED_OPS = 600  # in all the steps of a short loop over small arrays
# An array of pairs of this many bytes would leave the cache. It is computed up to so many times, and never stored.
NATIVE_LEAST_RECOMPUTED, NATIVE_MOST_RECOMPUTED = 2**18, 8
# LLVM's time grows faster than the length of a loop's body, in instructions.
NATIVE_LONGEST_NEST = 3000
# The instructions in a thread's piece of a loop. With fewer, waking the thread takes longer than the piece.
NATIVE_CHUNK_WORK = 25_000
# What all the workers of one loop may have of their own, unless they are only two.
NATIVE_WORKERS_BYTES = 2**26
# On an array of so many bytes, up to so many instructions are repeated to save storing their result.
NATIVE_LEAST_CHAINED, NATIVE_MOST_REPEATED = 2**19, 12
NATIVE_BOX_TERMS = 256  # that a product's tile sums at a time
NATIVE_BAND_ROWS = 48  # of a product's left operand, which stay in the second-level cache with a block of the right
NATIVE_TASK_BYTES = 2**20  # of the blocks that a thread holds for a product
NATIVE_LEAST_FETCHED = 2**21  # bytes of an array whose lines are fetched ahead of their use
NATIVE_TILE_QUERIES = 64  # of attention, under a mask that skips scores; twice as many without
NATIVE_LEAST_MAPPED = 2**22  # bytes of scratch memory that are worth keeping from call to call
# In nanoseconds for each call, the least estimated gain that is worth compiling a kernel for.
NATIVE_LEAST_GAIN: float = 5000
NATIVE_LEAST_ASYNCHRONOUS = 2**28  # operations of a kernel, beside which waking another thread is nothing
NATIVE_USUAL_OPS = 200  # a longer kernel takes longer to compile, and must gain more in proportion
NATIVE_MOST_PHASES = 16  # of a convolution over a dilated input, each of which has code of its own
# Larger matrices go to LAPACK, as do batches of this size. Longer rows go to XLA's sort.
NATIVE_LARGEST_MATRIX, NATIVE_LONGEST_SORT = 16, 64

# ---- structured derivatives: `python -m benchmarks structured`

JACOBIAN_LEAST_BLOCK, JACOBIAN_MOST_BLOCKS = 16, 8  # a dense Jacobian's rows or columns at a time, and so many times
SPARSE_MOST_ENTRIES = 2**27  # of a pattern, and links of its graph. At 16 bytes an entry, such a matrix takes 2 GB
SPARSE_MOST_OVERLAPPED = 2**14  # entries. With more, changing threads costs more than overlapping with Python gains
SPARSE_MOST_LINKS = 2**25  # for one product or loop. Beyond that, it is taken for dense in what it could touch
SPARSE_MOST_STEPPED = 2**22  # ops, in all the steps of a loop that is followed step by step: about a minute
LAPLACIAN_DENSE_SHARE = 0.6  # where an element depends on this share of the inputs, all get a slot for every one
LAPLACIAN_MOST_SELECTED = 3  # up to so many slots, selections move them faster than a gather does

overrides: tuple[tuple[str, Any], ...] = ()  # those in force, for the keys of caches


@contextlib.contextmanager
def overridden(**values: Any) -> Iterator[None]:
    """Other values for some thresholds. What was built or compiled with the usual ones is not reused."""
    usual = {name: globals()[name] for name in (*values, "overrides")}
    globals().update(values, overrides=(*overrides, *values.items()))
    jax.clear_caches()
    try:
        yield
    finally:
        globals().update(usual)
        jax.clear_caches()
