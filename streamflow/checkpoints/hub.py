"""Downloads from the Hugging Face Hub, or from the mirror that HF_ENDPOINT names."""

import contextlib
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from ..errors import CheckpointError

_TIMEOUT_SECONDS = 10


def split_revision(location: str) -> tuple[str, str | None]:
    """`name@revision` pins a branch, a tag or a commit.

    An @ in a local path is part of the path.
    """
    if Path(location).is_absolute() or "@" not in location:
        return location, None
    name, _, revision = location.partition("@")
    is_one_word = revision.split() == [revision]
    if not is_one_word or ".." in revision or revision.startswith("/"):
        raise CheckpointError(f"{location!r} needs a branch, a tag or a commit after its @.")
    return name, revision


@contextlib.contextmanager
def hub_errors(location: str) -> Iterator[None]:
    """Rewords what a download from the Hugging Face Hub raises."""
    try:
        yield
    except CheckpointError:
        raise
    except GatedRepoError as error:
        raise CheckpointError(
            f"{location} is gated: accept its terms on huggingface.co, then `hf auth login`."
        ) from error
    except RepositoryNotFoundError as error:
        raise CheckpointError(
            f"huggingface.co has no {location}. Check the name; if private, `hf auth login`."
        ) from error
    except RevisionNotFoundError as error:
        raise CheckpointError(
            f"Could not download {location}: there is no such branch, tag or commit."
        ) from error
    except Exception as error:  # the HTTP client's own errors have no common base with the hub's
        cause = str(error).strip() or repr(error)
        raise CheckpointError(f"Could not download {location}: {cause}") from error


def lists_files(repository: str, revision: str | None) -> bool:
    """Whether the two questions that `snapshot_download` starts with get answers."""
    try:
        info = huggingface_hub.model_info(repository, revision=revision, timeout=_TIMEOUT_SECONDS)
        commit = info.sha
        return bool(commit and huggingface_hub.list_repo_files(repository, revision=commit))
    except Exception:  # a mirror may refuse, hang up, or send a web page
        return False


def has_file(repository: str, name: str, revision: str | None) -> bool:
    """Whether the server has the file. Raises if the server does not say.

    A file that was wrongly taken to be absent could change the model's results.
    """
    url = huggingface_hub.hf_hub_url(repository, name, revision=revision)
    try:
        huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
    except HfHubHTTPError as error:
        # A bucket that may not be listed answers 403 for what it lacks.
        if error.response.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
            return False
        raise
    return True
