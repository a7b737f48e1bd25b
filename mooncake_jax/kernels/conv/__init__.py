"""Convolution and its gradients: the stock operations, and faster formulations for the CPU."""
