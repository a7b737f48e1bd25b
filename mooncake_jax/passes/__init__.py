"""Rewrites that are only for speed, a folder for each stage of ``pipeline.py``. Results change by rounding alone."""
