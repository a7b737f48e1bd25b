"""Convolution by direct loops, im2col, Winograd or a library call, and the choice among them."""
