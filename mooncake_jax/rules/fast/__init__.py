"""Rules that exist only for speed. Without them every result is the same, to rounding."""

