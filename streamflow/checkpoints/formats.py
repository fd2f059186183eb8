"""Turning a topology's name for a checkpoint into files on this machine."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import tqdm, validate_repo_id

from ..errors import CheckpointError


class CheckpointFormat(ABC):
    """How one kind of checkpoint is named and fetched. A location that is a local path arrives absolute."""

    builds_without_weights = False
    """Whether its components can be built with random weights, from what `fetch` gives without the real ones."""

    @abstractmethod
    def check(self, location: str) -> None:
        """Raise CheckpointError if the location cannot be right. Uses no network."""

    @abstractmethod
    def fetch(self, location: str, *, weights: bool = True) -> Path:
        """Download what is missing. Without `weights`, only the small files, from which memory can be estimated."""


@contextlib.contextmanager
def hub_errors(location: str) -> Iterator[None]:
    """Rewords what a download from the Hugging Face Hub raises."""
    try:
        yield
    except GatedRepoError as error:
        raise CheckpointError(
            f"{location} is gated: accept its terms on huggingface.co, then `hf auth login`."
        ) from error
    except RepositoryNotFoundError as error:
        raise CheckpointError(
            f"huggingface.co has no {location}. Check the name; if private, `hf auth login`."
        ) from error
    except Exception as error:  # the HTTP client's own errors have no common base with the hub's
        raise CheckpointError(f"Could not download {location}: {str(error).strip() or repr(error)}") from error


class TransformersFolder(CheckpointFormat):
    """A folder or Hub repository with a config and weights, by default in transformers' layout."""

    builds_without_weights = True
    _SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")

    def __init__(
        self,
        *,
        config: str = "config.json",
        weights: Sequence[str] = ("model.safetensors", "model-*.safetensors"),
        extras: Sequence[str] = (),
    ) -> None:
        """`weights` are globs for the large files. `extras` are for more small ones, in any subfolder."""
        self._config, self._weights, self._extras = config, weights, extras

    def check(self, location: str) -> None:
        if Path(location).is_absolute():
            if not (Path(location) / self._config).is_file():
                raise CheckpointError(f"{location} is not a folder with a {self._config}.")
            return
        try:
            validate_repo_id(location)
        except HFValidationError:
            raise CheckpointError(f"{location!r} is neither a folder nor a Hub id such as 'owner/name'.") from None

    def fetch(self, location: str, *, weights: bool = True) -> Path:
        if Path(location).is_absolute():
            return Path(location)
        options: dict[str, Any] = {
            "allow_patterns": [*self._SMALL_FILES, *self._extras, *(self._weights if weights else ())],
            "ignore_patterns": None if self._extras else "*/*",
            "tqdm_class": None if weights else _NoBar,
        }
        with hub_errors(location):
            return Path(huggingface_hub.snapshot_download(location, **options))


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})
