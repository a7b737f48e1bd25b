"""The loop-level IR in which kernels are written, and its translation for LLVM."""
