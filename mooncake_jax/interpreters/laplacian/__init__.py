"""Carrying a value, its Jacobian and its second derivatives forwards through a program, in one pass."""
