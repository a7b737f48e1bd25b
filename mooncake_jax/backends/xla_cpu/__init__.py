"""Formulations in plain ``lax`` that XLA's CPU back end runs well. They know nothing of derivatives."""
