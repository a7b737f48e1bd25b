"""Save or recompute: which values the reverse pass computes again."""
