"""Model families. Each module has a `build(config)`; config/model.py maps architectures to modules."""

from importlib import import_module

from relight.backends.ops import Model
from relight.config.model import ModelConfig


def build_model(config: ModelConfig) -> Model:
    model: Model = import_module(f"relight.models.{config.family}").build(config)
    return model
