"""The items that a client sends, checked now, so that a bad one cannot spoil every later reply."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from ....errors import RequestError
from ....media import vad
from ....model.messages import decode_data
from ...media_urls import MediaFetcher
from ...served import new_id
from .conversation import as_messages
from .input_buffer import InputBuffer, decode_audio
from .items import Item, Part, Recording
from .line import Line
from .settings import TurnDetection, checked

_MAX_PARTS = 64


class _Content(BaseModel):
    type: Literal["input_text", "output_text", "text", "input_audio", "output_audio", "input_image"]
    text: str | None = None
    audio: str | None = None
    transcript: str | None = None
    image_url: str | None = None


class _Identified(BaseModel):
    type: Literal["message", "function_call", "function_call_output"] = "message"
    id: str = Field("", max_length=256)


class _Message(BaseModel):
    role: Literal["user", "assistant", "system", "developer"]
    content: list[_Content] = Field(max_length=_MAX_PARTS)


class _Call(BaseModel):
    call_id: str = Field(default_factory=lambda: new_id("call"))
    name: str
    arguments: str


class _CallOutput(BaseModel):
    call_id: str
    output: str = ""


def has_media(item: Any) -> bool:
    """Whether reading an item, as yet unchecked, may take long."""
    content = item.get("content") if isinstance(item, dict) else None
    parts = content[:_MAX_PARTS] if isinstance(content, list) else ()
    return any(
        isinstance(part, dict) and part.get("type") in ("input_audio", "input_image")
        for part in parts
    )


async def read_item(
    line: Line, fields: Mapping[str, Any], where: str, media_hosts: Sequence[str]
) -> Item:
    head = checked(_Identified, fields, where)
    if head.type == "message":
        message = checked(_Message, fields, where)
        places = {
            f"{where}.content.{index}": content for index, content in enumerate(message.content)
        }
        fetcher = MediaFetcher(media_hosts)
        parts = [
            await _read_part(line, message.role, content, place, fetcher)
            for place, content in places.items()
        ]
        item = Item(message.role.replace("developer", "system"), parts)
    elif line.served.facts.get("calls_tools"):
        schema = _Call if head.type == "function_call" else _CallOutput
        item = Item(head.type, fields=checked(schema, fields, where).model_dump())
    else:
        raise RequestError(
            "This model cannot call tools: its chat template has none.", f"{where}.type"
        )
    item.id = head.id or item.id
    if task := line.served.tasks.get(line.settings.task):
        intake = task.inputs["messages"].intake("messages", line.served.facts)
        try:
            await asyncio.to_thread(intake.accept, as_messages([item], line.hears_text))
        except RequestError as error:
            raise RequestError(
                f"{where}: {str(error).partition(': ')[2] or error}", where, error.code
            ) from None
    return item


async def _read_part(
    line: Line, role: str, content: _Content, where: str, fetcher: MediaFetcher
) -> Part:
    if content.type not in ("input_audio", "input_image"):
        return (content.transcript if content.type == "output_audio" else content.text) or ""
    if role != "user":
        raise RequestError(f"{where}: Only a user's message may hold media.", where)
    if content.type == "input_audio":
        if content.audio:
            return await _read_recording(line, await decode_audio(content.audio, where), where)
        return content.transcript or ""
    if isinstance(image := await fetcher.resolve(content.image_url or "", where), bytes):
        return image
    try:
        return await asyncio.to_thread(decode_data, image)
    except RequestError as error:
        raise RequestError(f"{where}: {error}", where) from None


async def _read_recording(line: Line, data: bytes, where: str) -> Recording:
    buffer = InputBuffer(line.settings.audio.input.format.name)
    utterance = vad.Utterance()
    buffer.require_room(data)
    for probabilities in await asyncio.to_thread(list, buffer.extend(data)):
        for probability in probabilities:
            utterance.advance(probability, TurnDetection().threshold)
    if buffer.is_empty:
        raise RequestError(f"{where}: The audio is empty.", where)
    audio = await buffer.between(0, None)
    return line.record(await line.denoised(audio), utterance.speech >= vad.MIN_SPEECH_MS)
