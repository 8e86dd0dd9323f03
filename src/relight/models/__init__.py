"""Model families. Each module has a `build(config)`; config/model/families.py maps architectures to modules."""

from importlib import import_module

from relight.config.model.families import FAMILIES
from relight.config.model.shape import ModelConfig
from relight.config.parallel import Place
from relight.models.decoder import Decoder
from relight.models.sharding import Shard


def build_model(config: ModelConfig, place: Place | None = None) -> Decoder:
    """The whole model, or the part of it at that place."""
    whole: Decoder = import_module(f"relight.models.{FAMILIES[config.family].module}").build(config)
    return Shard(whole, place) if place and place.ranks > 1 else whole
