"""Small rewrites that spell the same value more cheaply, or so that a later stage can recognise it."""
