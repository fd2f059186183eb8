"""What a request for a reply may set. A value of None leaves the choice to the node's settings."""

from pydantic import Field

from streamflow import RequestError
from streamflow.model import Params, Request, suggest


class ChatParams(Params):
    system: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    top_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    ignore_eos: bool = False


def check_voice(request: Request) -> None:
    voice, voices = request.params.voice, request.facts["voices"]
    if voice is not None and voice not in voices:
        raise RequestError(f"There is no voice {voice!r}. {suggest(voice, voices)}", "voice")
