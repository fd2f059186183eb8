"""What a request to the voice model may set."""

from pydantic import Field

from streamflow.model import Params

from ..common.params import ChatParams, TranscriptParams


class TranscribeParams(TranscriptParams):
    hurried: bool = False
    """Whether to use a conversation's short windows."""
    likely_language: str | None = Field(None, max_length=16)
    """Without a `language`, the language to assume unless the speech is clearly in another."""


class ReplyParams(ChatParams):
    language: str | None = None


class SpeakParams(Params):
    voice: str | None = None
    speed: float = Field(1.0, ge=0.25, le=4)


class ConverseParams(ReplyParams, SpeakParams):
    system: str | None = (
        "You are a helpful voice assistant. Answer in one to three plain spoken sentences."
    )
