"""Random programs, differentiated as users do: under ``jit``, with XLA's optimisations on, on one device."""
