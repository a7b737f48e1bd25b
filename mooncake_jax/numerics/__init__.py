"""Formulas in plain ``lax`` that rules, kernels and back ends share. They are right on every target."""
