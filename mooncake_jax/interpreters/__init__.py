"""Other walks over programs than the two sweeps. They use the same rules, and hold no calculus of their own."""
