"""Rules for ``scan`` and ``while``.

``loop`` describes either; ``step`` differentiates one pass through its body; ``scan`` and ``while_loop`` run those
passes forwards and backwards. ``forward`` is forward mode, and ``checkpoints`` reverses a loop in bounded memory.
The *tape* holds what each step saves for its pullback. Most of the other modules keep one cost down, and say which.
"""
