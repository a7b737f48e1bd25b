"""Functions of a matrix that are smooth where the factorisation that computes them is not."""
