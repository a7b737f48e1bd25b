"""Differentiation of programs: activity, the rule contract and registry, and the two sweeps."""
