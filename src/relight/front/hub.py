"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from relight.config.files import read_json, weight_files
from relight.config.model import GenerationDefaults, ModelConfig, read_generation_defaults, read_model_config
from relight.errors import StartupError

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "model.safetensors.index.json",
]


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    config: ModelConfig
    defaults: GenerationDefaults


def locate_model(name: str, revision: str | None) -> ModelFiles:
    # Unlike Path's methods, these don't raise on an unknown user or an overlong name.
    folder = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.isfile(folder):  # noqa: PTH113
        raise StartupError(f"{name} is a file. Give the folder that holds config.json and the safetensors weights.")
    if not name or not os.path.isdir(folder):  # noqa: PTH112
        if not _HUB_NAME.fullmatch(name):
            raise StartupError(f"There is no folder {name!r}.")
        folder = _cached(name, revision) or _download(name, revision)
    if not (folder / "config.json").exists():
        raise StartupError(f"{name} has no config.json, so it is not a model in the Hugging Face format.")
    config = read_model_config(folder)
    if not (folder / "tokenizer.json").exists():
        raise StartupError(f"{name} has no tokenizer.json. Transformers writes one with tokenizer.save_pretrained().")
    if not any(folder.glob("*.safetensors")):
        raise StartupError(
            f"{name} has no safetensors weights. Pickled weights can run code, so relight doesn't read them; "
            "Transformers converts them with model.save_pretrained()."
        )
    return ModelFiles(folder.absolute(), config, read_generation_defaults(folder))


def discard_partial_downloads() -> None:
    """For a process that is about to exit in mid-download. The hub's client would never use these files again."""
    import psutil

    with contextlib.suppress(OSError, psutil.Error):
        for file in psutil.Process().open_files():
            if file.path.endswith(".incomplete"):
                Path(file.path).unlink()


def _cached(name: str, revision: str | None) -> Path | None:
    """A complete copy is used without asking the hub, so a start is quick and needs no network.

    This follows the cache's documented layout, because importing the hub's client would delay the engine's start.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    repository, revision = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--")), revision or "main"
    reference = repository / "refs" / revision
    folder = repository / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
    needed = [folder / "config.json", folder / "tokenizer.json", *weight_files(folder)]
    if not all(path.exists() for path in needed):
        return None
    # Another tool may have fetched only what it needed. Or the model has no more, which only the hub can say.
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    has_template = "chat_template" in settings or (folder / "chat_template.jinja").exists()
    if not (settings and has_template and (folder / "generation_config.json").exists()):
        with contextlib.suppress(StartupError):
            _fetch(name, folder.name, _SMALL_FILES)
    return folder


def _download(name: str, revision: str | None) -> Path:
    folder = _fetch(name, revision, _SMALL_FILES)
    if not ((folder / "config.json").exists() and (folder / "tokenizer.json").exists()):
        return folder
    read_model_config(folder)  # refuses a model that can't be served before its gigabytes are fetched
    weights = weight_files(folder)
    indexed = (folder / "model.safetensors.index.json").exists()
    folder = _fetch(name, revision, [path.name for path in weights] if indexed else ["model.safetensors"])
    if not any(folder.glob("*.safetensors")):
        folder = _fetch(name, revision, ["*.safetensors"])
    if indexed and not all(path.exists() for path in weights):
        raise StartupError(f"The copy of {name} in {folder} lacks some weights. Start once with the hub in reach.")
    return folder


def _fetch(name: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except errors.GatedRepoError:
        problem = f"{name} is gated. Accept its terms on huggingface.co, and set HF_TOKEN."
    except errors.RevisionNotFoundError:
        problem = f"{name} has no revision {revision!r} on the hub."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = f"{name} is neither a folder nor a model on the hub. Check the name; a private model needs HF_TOKEN."
    except Exception as error:  # the client passes on errors from its HTTP library, its downloader and the disk
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        wanted = f"{name} at revision {revision!r}" if revision else name
        problem = (
            f"{wanted} is not a folder, is not in the Hugging Face cache, and could not be downloaded.\n{cause}\n"
            "Check the name, the network and HF_HUB_OFFLINE."
        )
    raise StartupError(problem)
