"""Finds files by name: on this machine, in the Hugging Face cache, or on the hub."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from relight.config.files import read_json, weight_files
from relight.config.model.gguf import split_names
from relight.config.settings import EngineSettings
from relight.errors import StartupError

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}")
_HUB_GGUF = re.compile(
    r"(?P<name>\w[\w.-]{0,95}/\w[\w.-]{0,95})(/(?P<file>\w[\w.-]*(/\w[\w.-]*)?\.gguf)|:(?P<kind>\w[\w-]*))"
)
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "quant_config.json",
    "quantize_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "model.safetensors.index.json",
]


class Source(NamedTuple):
    """How to ask the hub. None leaves a choice to the hub's client."""

    revision: str | None = None
    cache: str | None = None
    token: str | bool | None = None

    @classmethod
    def of(cls, settings: EngineSettings, revision: str | None) -> "Source":
        cache = os.path.expanduser(settings.download_dir) if settings.download_dir else None  # noqa: PTH111
        return cls(revision, cache, None if settings.hf_token in ("", True) else settings.hf_token)


def local_path(name: str) -> Path | None:
    """None if it should be looked for on the hub."""
    # Unlike Path's methods, these don't raise on an unknown user or an overlong name.
    path = os.path.expanduser(name)  # noqa: PTH111
    if name and os.path.exists(path):  # noqa: PTH110
        return Path(path)
    if not _HUB_NAME.fullmatch(name) or name.endswith(".gguf"):
        raise StartupError(f"There is no {'file' if name.endswith('.gguf') else 'folder'} {name!r}.")
    return None


def fetch_model(name: str, source: Source, before_weights: Callable[[Path], object]) -> Path:
    """`before_weights` can refuse a model before its gigabytes are fetched."""
    return _cached(name, source) or _download(name, source, before_weights)


def fetch_small_files(name: str, source: Source) -> Path:
    return _cached(name, source) or _fetch(name, source, _SMALL_FILES)


def fetch_adapter(name: str, source: Source, files: list[str]) -> Path:
    folder = _snapshot(name, source)
    return folder if all((folder / file).exists() for file in files) else _fetch(name, source, files)


def fetch_gguf(name: str, source: Source) -> Path | None:
    """Takes OWNER/REPOSITORY/FILE.gguf or OWNER/REPOSITORY:Q4_K_M. None for other names, and for local paths."""
    if not (found := _HUB_GGUF.fullmatch(name)) or os.path.exists(name.partition("/")[0]):  # noqa: PTH110
        return None
    kind = "".join(f"[{char.lower()}{char.upper()}]" if char.isalpha() else char for char in found["kind"] or "")
    patterns = split_names(found["file"]) if found["file"] else [f"*[-._]{kind}.gguf", f"*[-._]{kind}-*-of-*.gguf"]

    def first_in(folder: Path) -> Path | None:
        paths = sorted(path for pattern in patterns for path in folder.rglob(pattern) if "mmproj" not in path.name)
        return next(
            (path for path in paths if all(path.with_name(each).exists() for each in split_names(path.name))), None
        )

    if path := first_in(_snapshot(found["name"], source)) or first_in(_fetch(found["name"], source, patterns)):
        return path
    raise StartupError(f"{found['name']} has no GGUF file {found['file'] or 'of the type ' + found['kind']}.")


def commit_of(path: Path) -> str | None:
    """None unless the path is in a cache of the hub."""
    found = re.search(r"/models--[^/]+/snapshots/([0-9a-f]{40})(/|$)", str(path))
    return found[1] if found else None


def discard_partial_downloads() -> None:
    """For a process that is about to exit in mid-download. The hub's client would never use these files again."""
    import psutil

    with contextlib.suppress(OSError, psutil.Error):
        for file in psutil.Process().open_files():
            if file.path.endswith(".incomplete"):
                Path(file.path).unlink()


def _snapshot(name: str, source: Source) -> Path:
    """This follows the cache's documented layout, because importing the hub's client would delay the engine's start."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(source.cache or HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    revision = source.revision or "main"
    reference = repository / "refs" / revision
    return repository / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)


def _cached(name: str, source: Source) -> Path | None:
    """A complete copy is used without asking the hub, so a start is quick and needs no network."""
    folder = _snapshot(name, source)
    needed = [folder / "config.json", folder / "tokenizer.json", *weight_files(folder)]
    if not all(path.exists() for path in needed):
        return None
    # Another tool may have fetched only what it needed. Or the model has no more, which only the hub can say.
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    has_template = "chat_template" in settings or (folder / "chat_template.jinja").exists()
    if not (settings and has_template and (folder / "generation_config.json").exists()):
        with contextlib.suppress(StartupError):
            _fetch(name, source._replace(revision=folder.name), _SMALL_FILES)
    return folder


def _download(name: str, source: Source, before_weights: Callable[[Path], object]) -> Path:
    before_weights(folder := _fetch(name, source, _SMALL_FILES))
    weights = weight_files(folder)
    indexed = (folder / "model.safetensors.index.json").exists()
    folder = _fetch(name, source, [path.name for path in weights] if indexed else ["model.safetensors"])
    if not any(folder.glob("*.safetensors")):
        folder = _fetch(name, source, ["*.safetensors"])
    if indexed and not all(path.exists() for path in weights):
        raise StartupError(f"The copy of {name} in {folder} lacks some weights. Start once with the hub in reach.")
    return folder


def _fetch(name: str, source: Source, files: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    revision, cache, token = source
    try:
        return Path(snapshot_download(name, revision=revision, cache_dir=cache, token=token, allow_patterns=files))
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
