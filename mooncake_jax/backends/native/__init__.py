"""The back end that generates machine code for a CPU, which XLA calls. `docs/native.md` describes it."""
