"""Drop-in replacements for other libraries' gradient functions. Only the module for a library imports it."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import a library that ``mooncake-jax[extra]`` installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise  # the library is there, but something that it needs is not
        raise ModuleNotFoundError(
            f"mooncake_jax.ext.{extra} needs {extra}, which is not installed. "
            f"Install it with: pip install 'mooncake-jax[{extra}]'",
            name=error.name,
        ) from None
