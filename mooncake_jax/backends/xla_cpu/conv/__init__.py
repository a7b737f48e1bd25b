"""Convolution and its gradients by library_call loops, im2col, Winograd or a library call, and the choice among them."""
