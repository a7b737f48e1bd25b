"""Kernel ops. Each has a reference body for its meaning, batches, and picks its implementation when it is lowered."""
