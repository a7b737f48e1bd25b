"""Primitives for which XLA calls a library, in terms of the basic ones that the generator knows."""
