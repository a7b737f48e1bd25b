"""Rewrites of the finished forward and reverse programs, which steer how XLA compiles them."""
