"""relight, an LLM inference engine. The names below are the whole public Python API; every submodule is private."""

from importlib import import_module
from typing import TYPE_CHECKING

from relight.version import __version__

if TYPE_CHECKING:
    from relight.config.sampling import SamplingParams
    from relight.errors import EngineError, InvalidRequestError, RelightError, StartupError
    from relight.front.llm import LLM
    from relight.front.results import CompletionOutput, Logprob, RequestOutput

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineError",
    "InvalidRequestError",
    "Logprob",
    "RelightError",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "__version__",
]

# Imported on first use, so that the engine process doesn't load the front.
_HOMES = {
    "config.sampling": ["SamplingParams"],
    "errors": ["EngineError", "InvalidRequestError", "RelightError", "StartupError"],
    "front.llm": ["LLM"],
    "front.results": ["CompletionOutput", "Logprob", "RequestOutput"],
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"relight.{module}"), name)
    raise AttributeError(f"module 'relight' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
