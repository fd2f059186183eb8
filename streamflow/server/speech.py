"""OpenAI's POST /v1/audio/speech, for any model with a task `speak` from `text` to `audio`."""

from collections.abc import AsyncIterator
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel

from ..errors import RequestError, StreamflowError
from ..model.validation import validate_request
from ..partitions.session import Session
from .audio_formats import MEDIA_TYPES, AudioWriter
from .http import SessionResponse, VoiceName, read_object

router = APIRouter()

_MAX_BODY_BYTES = 1 << 20


class _Body(BaseModel):
    """Unknown fields, `model` among them, are ignored. The task checks the values of those that it is passed."""

    input: str
    voice: VoiceName = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "wav"
    stream_format: Literal["audio"] = "audio"
    instructions: str = ""
    speed: Any = None
    seed: Any = None
    temperature: Any = None


@router.post("/v1/audio/speech")
async def speech(request: Request) -> SessionResponse:
    body: _Body = validate_request(_Body, await read_object(request, _MAX_BODY_BYTES))
    supervisor = request.app.state.supervisor
    if "speak" not in supervisor.topology.tasks:
        raise RequestError("The topology that is being served does not speak.")
    task = supervisor.topology.model.tasks["speak"]
    params = body.model_dump(include={"voice", "speed", "seed", "temperature"})
    if body.instructions:
        if "instructions" not in task.params.model_fields:
            raise RequestError("This model cannot follow `instructions`; leave them out.", "instructions")
        params["instructions"] = body.instructions
    try:
        session = await supervisor.open("speak", params, {"text": body.input})
    except RequestError as error:
        raise _in_route_terms(error) from None
    writer = AudioWriter(body.response_format, task.outputs["audio"].rate)
    return SessionResponse(session, _encode(session, writer), MEDIA_TYPES[body.response_format], _in_route_terms)


def _in_route_terms(error: StreamflowError) -> StreamflowError:
    return RequestError(str(error), "input") if error.param == "text" else error


async def _encode(session: Session, writer: AudioWriter) -> AsyncIterator[bytes]:
    async for name, audio in session:
        if name == "audio" and (encoded := await writer.write(audio)):
            yield encoded
    yield writer.close()
