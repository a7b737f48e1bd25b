"""Smooth functions at the joints, zeros and infinities of their usual spellings."""
