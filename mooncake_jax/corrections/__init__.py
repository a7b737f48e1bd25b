"""Rewrites and rules that change a derivative for the better, where JAX's is NaN or wrong. They are always on."""
