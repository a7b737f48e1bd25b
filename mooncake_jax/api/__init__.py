"""What users call: transforms, prepared caches, and the means to write rules."""
