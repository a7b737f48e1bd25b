"""Training a Keras 3 model on this engine."""

import functools
from typing import Any, TypeVar

from ..api.differentiable import differentiable
from ..config import Config
from . import require

keras: Any = require("keras", "keras")

__all__ = ["use_mooncake"]

Model = TypeVar("Model")


def use_mooncake(model: Model, config: Config | None = None) -> Model:
    """Make ``model.fit`` and ``model.train_on_batch`` differentiate with this engine, and return the model.

    Only this model is changed, and not what is saved of it: call this again on one that has been loaded. A custom
    ``train_step`` is covered if it differentiates ``self.compute_loss_and_updates``, as Keras's own does.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"use_mooncake takes a keras.Model, but got {model!r}.")
    if (backend := keras.backend.backend()) != "jax":
        raise ValueError(
            f"use_mooncake needs Keras's JAX back end, but it is running on {backend}. "
            "Set the environment variable KERAS_BACKEND=jax before importing keras."
        )
    # The class's method, so that a second call replaces the first one's config and does not nest inside it.
    method = type(model).compute_loss_and_updates
    model.compute_loss_and_updates = differentiable(functools.wraps(method)(functools.partial(method, model)), config)
    model.train_function = None  # Keras keeps the compiled step
    return model
