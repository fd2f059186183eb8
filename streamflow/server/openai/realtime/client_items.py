"""Reads the items that a client sends, and checks them so that none spoils every later reply."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from ....errors import RequestError
from ....media import vad
from ....model.messages import decode_data
from ...ids import new_id
from ...media_urls import MediaFetcher
from .call_context import CallContext
from .conversation import as_messages
from .input_buffer import InputBuffer, decode_audio
from .items import Item, Part, Recording
from .settings import TurnDetection, validate_fields

_MAX_PARTS = 64


class _Content(BaseModel):
    type: Literal["input_text", "output_text", "text", "input_audio", "output_audio", "input_image"]
    text: str | None = None
    audio: str | None = None
    transcript: str | None = None
    image_url: str | None = None


class _ItemHeader(BaseModel):
    type: Literal["message", "function_call", "function_call_output"] = "message"
    id: str = Field("", max_length=256)


class _Message(BaseModel):
    role: Literal["user", "assistant", "system", "developer"]
    content: list[_Content] = Field(max_length=_MAX_PARTS)


class _FunctionCall(BaseModel):
    call_id: str = Field(default_factory=lambda: new_id("call"))
    name: str
    arguments: str


class _FunctionCallOutput(BaseModel):
    call_id: str
    output: str = ""


def has_media(item: object) -> bool:
    """Whether reading an item, as yet unchecked, may take long."""
    content = item.get("content") if isinstance(item, dict) else None
    parts = content[:_MAX_PARTS] if isinstance(content, list) else ()
    return any(
        isinstance(part, dict) and part.get("type") in ("input_audio", "input_image")
        for part in parts
    )


async def read_item(
    call: CallContext, fields: Mapping[str, Any], where: str, media_hosts: Sequence[str]
) -> Item:
    header = validate_fields(_ItemHeader, fields, where)
    if header.type == "message":
        message = validate_fields(_Message, fields, where)
        fetcher = MediaFetcher(media_hosts)
        parts = [
            await _read_part(call, message.role, content, f"{where}.content.{index}", fetcher)
            for index, content in enumerate(message.content)
        ]
        item = Item(message.role.replace("developer", "system"), parts)
    elif call.served.facts.get("calls_tools"):
        schema = _FunctionCall if header.type == "function_call" else _FunctionCallOutput
        item = Item(header.type, fields=validate_fields(schema, fields, where).model_dump())
    else:
        raise RequestError(
            "This model cannot call tools: its chat template has none.", f"{where}.type"
        )
    item.id = header.id or item.id
    if task := call.served.tasks.get(call.settings.task):
        intake = task.inputs["messages"].intake("messages", call.served.facts)
        try:
            await asyncio.to_thread(intake.accept, as_messages([item], call.uses_transcripts))
        except RequestError as error:
            problem = str(error).partition(": ")[2] or error
            raise RequestError(f"{where}: {problem}", where, error.code) from None
    return item


async def _read_part(
    call: CallContext, role: str, content: _Content, where: str, fetcher: MediaFetcher
) -> Part:
    if content.type not in ("input_audio", "input_image"):
        text = content.transcript if content.type == "output_audio" else content.text
        return text or ""
    if role != "user":
        raise RequestError(f"{where}: Only a user's message may hold media.", where)
    if content.type == "input_audio":
        if content.audio:
            return await _read_recording(call, await decode_audio(content.audio, where), where)
        return content.transcript or ""
    image = await fetcher.resolve(content.image_url or "", where)
    if isinstance(image, bytes):
        return image
    try:
        return await asyncio.to_thread(decode_data, image)
    except RequestError as error:
        raise RequestError(f"{where}: {error}", where) from None


async def _read_recording(call: CallContext, data: bytes, where: str) -> Recording:
    buffer = InputBuffer(call.settings.audio.input.format.name)
    utterance = vad.Utterance()
    buffer.require_room(data)
    for probabilities in await asyncio.to_thread(list, buffer.extend(data)):
        for probability in probabilities:
            utterance.advance(probability, TurnDetection().threshold)
    if buffer.is_empty:
        raise RequestError(f"{where}: The audio is empty.", where)
    audio = await buffer.between(0, None)
    return call.record(await call.denoised(audio), utterance.speech >= vad.MIN_SPEECH_MS)
