"""Fused ops and kernel ops in place of the ops that spell them. A file has a pattern and the rules for its op."""
