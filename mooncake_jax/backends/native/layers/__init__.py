"""The kernel ops of neural networks, as loops round the product."""
