"""A safetensors checkpoint, read one tensor at a time."""

import json
import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors

from relight.backends.interface import Bytes, Dtype
from relight.config.files import weight_files
from relight.errors import StartupError

_DTYPES: dict[str, Dtype] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    file_dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def dtype(self) -> Dtype:
        if self.file_dtype not in _DTYPES:
            raise StartupError(f"{self.name} in {self.path} is {self.file_dtype}. relight reads {', '.join(_DTYPES)}.")
        return _DTYPES[self.file_dtype]

    def read(self, dtype: Dtype) -> Bytes:
        """As stored, or widened to float32. The file is mapped only while the result lives, and nothing is copied."""
        skip = self.start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(), self.end - self.start + skip, prot=mmap.PROT_READ, offset=self.start - skip
            )
        raw = np.frombuffer(pages, np.uint8, offset=skip)
        if dtype == self.dtype:
            return raw
        if self.dtype == "bfloat16":
            return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.uint8)
        return raw.view(np.float16).astype(np.float32).view(np.uint8)


def read_checkpoint(folder: Path, *, tied: bool) -> dict[str, StoredTensor]:
    tensors = {tensor.name: tensor for path in weight_files(folder) for tensor in _read_header(path)}
    if tied and (head := tensors.pop("lm_head.weight", None)):  # a tied matrix is saved under either name, or both
        tensors.setdefault("model.embed_tokens.weight", head)
    return tensors


def _read_header(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file:
            if file.read(32).startswith(b"version https://git-lfs"):
                raise StartupError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
            # The library checks the header against the file, but doesn't tell where a tensor lies.
            safetensors.safe_open(path, framework="numpy")
            file.seek(0)
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except OSError as error:
        raise StartupError(f"Can't read {path}: {error.strerror or error}.") from None
    except safetensors.SafetensorError as error:
        raise StartupError(f"{path} is damaged or cut short ({error}). Delete it and download it again.") from None
    header.pop("__metadata__", None)
    data = 8 + length
    return [
        StoredTensor(name, path, info["dtype"], tuple(info["shape"]), *(data + at for at in info["data_offsets"]))
        for name, info in header.items()
    ]
