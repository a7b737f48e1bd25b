"""Compiling a kernel in this process, and having XLA call it."""
