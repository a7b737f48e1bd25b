"""The ways to run a kernel op faster than its reference body, a folder for each back end."""
