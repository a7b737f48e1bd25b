"""Our small intermediate representation. Nothing here knows about derivatives."""
