"""The files of a transformers checkpoint, in a folder or on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors import SafetensorError, safe_open

_CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Checkpoint:
    """Reads `config` at once, and the other files only after `open`, which may download them."""

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name_or_folder)
        self._folder = Path(self.name).expanduser()
        self._is_local = self._folder.is_dir()
        if self._is_local:
            self.config = _read_json(self._folder / _CONFIG)
        elif self._folder.exists():
            raise NotADirectoryError(f"{self.name} is a file; expected the checkpoint's folder")
        elif isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(self.name):
            self.config = _read_json(Path(hf_hub_download(self.name, _CONFIG)))
        else:
            raise FileNotFoundError(f"there is no folder {self.name}")
        self.generation_config: dict[str, Any] | None = None
        self._tensors: dict[str, tuple[Any, str]] = {}

    def open(self) -> None:
        if not self._is_local:
            wanted = [_GENERATION_CONFIG, _WEIGHTS, _INDEX, "model-*-of-*.safetensors"]
            self._folder = Path(snapshot_download(self.name, allow_patterns=wanted))
        if (self._folder / _GENERATION_CONFIG).exists():
            self.generation_config = _read_json(self._folder / _GENERATION_CONFIG)
        for path in self._weight_files():
            try:
                file = safe_open(path, framework="numpy")
            except SafetensorError as error:
                raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
            stored_names = file.keys()
            self._tensors |= {_bare(name): (file, name) for name in stored_names}

    def __contains__(self, name: str) -> bool:
        return _bare(name) in self._tensors

    def tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self:
            raise ValueError(f"{self.name} has no tensor {name}")
        file, stored_name = self._tensors[_bare(name)]
        stored = file.get_slice(stored_name)
        if stored.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise ValueError(
                f"{name} in {self.name} is {stored.get_dtype()}; quantised weights are unsupported"
            )
        if tuple(stored.get_shape()) != shape:
            raise ValueError(
                f"{name} in {self.name} has shape {stored.get_shape()}; its config implies "
                f"{list(shape)}"
            )
        return file.get_tensor(stored_name)

    def _weight_files(self) -> list[Path]:
        if (self._folder / _WEIGHTS).exists():
            return [self._folder / _WEIGHTS]
        if (self._folder / _INDEX).exists():
            shards = _read_json(self._folder / _INDEX)["weight_map"].values()
            return [self._folder / shard for shard in sorted(set(shards))]
        raise FileNotFoundError(
            f"{self.name} has neither {_WEIGHTS} nor {_INDEX}. Only safetensors weights load; "
            "transformers' save_pretrained writes them"
        )


def _bare(name: str) -> str:
    """A model saved without its head lacks the prefix."""
    return name.removeprefix("model.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; expected a JSON object")
    return content
