"""What a request to the voice model may set."""

from pydantic import Field

from streamflow import RequestError
from streamflow.model import Params, Request, suggest

from ..common.params import ChatParams


class TranscribeParams(Params):
    language: str | None = None


class ReplyParams(TranscribeParams, ChatParams):
    pass


class SpeakParams(Params):
    voice: str | None = None
    speed: float = Field(1.0, ge=0.25, le=4)


class ConverseParams(ReplyParams, SpeakParams):
    system: str | None = "You are a helpful voice assistant. Answer in one to three plain spoken sentences."


def check_language(request: Request) -> None:
    language, languages = request.params.language, request.facts["languages"]
    if language is not None and language not in languages:
        raise RequestError(f"The listener has no language {language!r}. {suggest(language, languages)}", "language")
