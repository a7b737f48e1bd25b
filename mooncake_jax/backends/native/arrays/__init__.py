"""A program as a graph of lazy arrays, each of which says how to compute any one of its elements."""
