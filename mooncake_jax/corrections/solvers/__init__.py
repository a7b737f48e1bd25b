"""Iterative solvers and eigenvalue searches, differentiated by what they solve."""
