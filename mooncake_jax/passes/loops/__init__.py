"""Changing the structure of a loop before it is differentiated."""
