"""Every error that streamflow raises on purpose."""

import difflib
from collections.abc import Iterable
from typing import Any


class StreamflowError(Exception):
    """Base class. The message is written for the user and needs no traceback."""

    code = "server_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class RequestError(StreamflowError):
    """The request itself is at fault; `param` names the input or parameter, when known."""

    code = "invalid_request_error"


class UnavailableError(StreamflowError):
    """The server cannot be reached, is not ready, or has lost a worker."""

    code = "unavailable_error"


class TopologyError(StreamflowError):
    """A topology file, or a flag that overrides it, is wrong."""


class CheckpointError(StreamflowError):
    """A checkpoint is missing, damaged or not of a supported kind."""


class GraphError(StreamflowError):
    """A model's graph is wired wrongly."""


def error_to_json(error: StreamflowError) -> dict[str, Any]:
    """The shape of OpenAI's error object, used between processes as well as towards clients."""
    return {"message": str(error), "type": error.code, "param": error.param, "code": None}


def error_from_json(fields: dict[str, Any]) -> StreamflowError:
    kinds = {kind.code: kind for kind in (RequestError, UnavailableError)}
    return kinds.get(fields["type"], StreamflowError)(fields["message"], fields["param"])


def suggest(wrong: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    choices = list(choices)
    if near := difflib.get_close_matches(str(wrong).lower(), choices, n=1, cutoff=0.7):
        return f"Did you mean {near[0]!r}?"
    if not choices:
        return "There are none to choose from."
    return f"Choose from: {', '.join(choices[:24])}{', ...' if len(choices) > 24 else '.'}"
