"""OpenAI's POST /v1/audio/speech, for any model with a task `speak` from `text` to `audio`."""

from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from ..model.validation import validate_request
from .audio_formats import MEDIA_TYPES, AudioWriter
from .http import Body, StreamedResponse, VoiceName, read_object, sse_event, to_base64
from .served import Served

router = APIRouter()

_MAX_BODY_BYTES = 1 << 20
_USAGE_UNITS_PER_SECOND = 20


class _Body(BaseModel):
    """Unknown fields, `model` among them, are ignored. The task checks the values of those that it is passed."""

    input: str
    voice: VoiceName = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    instructions: str = ""
    speed: float = Field(1, ge=0.25, le=4)
    seed: Any = None
    temperature: Any = None


@router.post("/v1/audio/speech")
async def speech(request: Request) -> StreamedResponse:
    body: _Body = validate_request(_Body, await read_object(request, _MAX_BODY_BYTES))
    media_type = "text/event-stream" if body.stream_format == "sse" else MEDIA_TYPES[body.response_format]
    return StreamedResponse(_speak(request.app.state.served, body), media_type, {"text": "input"})


async def _speak(served: Served, body: _Body) -> Body:
    def framed(audio: bytes) -> bytes:
        as_event = audio and body.stream_format == "sse"
        return sse_event({"type": "speech.audio.delta", "audio": to_base64(audio)}) if as_event else audio

    writer = AudioWriter(body.response_format, served.rate_of("speak"), body.speed)
    params = body.model_dump(include={"voice", "instructions", "seed", "temperature"})
    async with served.request("speak", params, {"text": body.input}) as session:
        async for name, audio in session:
            if name == "audio" and (encoded := await writer.write(audio)):
                yield framed(encoded)
    yield framed(writer.close())
    if body.stream_format == "sse":
        read, spoken = len(body.input), round(writer.seconds * _USAGE_UNITS_PER_SECOND)
        usage = {"input_tokens": read, "output_tokens": spoken, "total_tokens": read + spoken}
        yield sse_event({"type": "speech.audio.done", "usage": usage})
