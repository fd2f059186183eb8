"""What a request to the voice model may set. A value of None leaves the choice to the node's settings."""

from typing import Literal

from pydantic import BaseModel, Field

from streamflow import RequestError
from streamflow.model import Params, Request, suggest


class Message(BaseModel, extra="forbid", frozen=True):
    role: Literal["system", "user", "assistant"]
    content: str


class TranscribeParams(Params):
    language: str | None = None


class ChatParams(Params):
    system: str | None = None
    history: list[Message] = Field(default_factory=list)
    max_tokens: int | None = Field(None, ge=1)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    top_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    ignore_eos: bool = False


class SpeakParams(Params):
    voice: str | None = None
    speed: float = Field(1.0, ge=0.25, le=4)


class ConverseParams(TranscribeParams, ChatParams, SpeakParams):
    system: str | None = "You are a helpful voice assistant. Answer in one to three plain spoken sentences."


def check_voice(request: Request) -> None:
    voice, voices = request.params.voice, request.facts["voices"]
    if voice is not None and voice not in voices:
        raise RequestError(f"There is no voice {voice!r}. {suggest(voice, voices)}", "voice")


def check_language(request: Request) -> None:
    language, languages = request.params.language, request.facts["languages"]
    if language is not None and language not in languages:
        raise RequestError(f"The listener has no language {language!r}. {suggest(language, languages)}", "language")
