"""Model families. Each module has a `build(config)`; config/model/families.py maps architectures to modules."""

from importlib import import_module

from relight.backends.ops import Model
from relight.config.model.families import FAMILIES
from relight.config.model.shape import ModelConfig


def build_model(config: ModelConfig) -> Model:
    model: Model = import_module(f"relight.models.{FAMILIES[config.family].module}").build(config)
    return model
