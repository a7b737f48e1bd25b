"""Rules for ``scan`` and ``while``.

``step`` differentiates one pass through a loop's body; ``scan`` and ``while_loop`` run those passes forwards and
backwards. ``forward`` is forward mode, and ``checkpoints`` reverses a loop in bounded memory. The *tape* holds what
each step saves for its pullback. These emit plain loops, which the pipeline tunes afterwards.
"""

from . import scan, while_loop  # noqa: F401
