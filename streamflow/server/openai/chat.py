"""OpenAI's POST /v1/chat/completions, for a model with a task `chat` or `converse`."""

from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from ...client.wire import MAX_MESSAGE_BYTES
from ...errors import RequestError
from ...media.audio_encoder import AudioWriter
from ...model.messages import MAX_PARTS
from ...model.validation import Oversized, validate_request
from ..http import Body, StreamedResponse, VoiceName, read_object, refuse_unless_neutral
from ..media_urls import MediaFetcher
from ..served import ServedModel
from .chat_reply import ChatReply
from .tools import tool_params

router = APIRouter()

_PASSED_ON = (
    "seed",
    "temperature",
    "top_p",
    "top_k",
    "repetition_penalty",
    "max_tokens",
    "ignore_eos",
    "stop",
)
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "logit_bias": ({},),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "response_format": ({"type": "text"},),
    "verbosity": ("medium",),
    "store": (False,),
    "web_search_options": (),
}


class _AudioOptions(BaseModel):
    voice: VoiceName = None
    format: Literal["wav", "pcm16", "mp3", "opus", "aac", "flac"] | None = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Body(BaseModel):
    """The fields that the route reads. Unknown fields are ignored.

    The task checks the messages, and the fields in `_PASSED_ON`.
    """

    model: str = Field("", max_length=4096)  # every chunk repeats it
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    modalities: list[Literal["text", "audio"]] | None = None
    audio: _AudioOptions | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] = "none"
    top_logprobs: int = Field(0, ge=0, le=20)


@router.post("/v1/chat/completions")
async def chat(request: Request) -> StreamedResponse:
    state = request.app.state
    served: ServedModel = state.served
    fields = await read_object(request, MAX_MESSAGE_BYTES)
    messages = _pop_messages(fields)
    body: _Body = validate_request(_Body, {"model": served.name} | fields)
    refuse_unless_neutral(fields, _NEUTRAL)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")

    aloud = "audio" in body.modalities if body.modalities else body.audio is not None
    task = "converse" if aloud else "chat"
    can_reply = "chat" in served.tasks or "converse" in served.tasks
    served.task(task, "modalities" if can_reply else None)

    params = _task_params(served, task, body, fields)
    renamed = {"voice": "audio.voice"}
    if fields.get("max_completion_tokens") is not None:
        params["max_tokens"] = fields["max_completion_tokens"]
        renamed["max_tokens"] = "max_completion_tokens"
    writer = None
    if aloud:
        options = body.audio or _AudioOptions()
        params["voice"] = options.voice
        audio_format = options.format or ("pcm" if body.stream else "wav")
        writer = AudioWriter(audio_format.removesuffix("16"), served.rate_of(task))

    for index, message in enumerate(messages[:MAX_PARTS]):  # the task refuses more
        messages[index] = state.spoken_replies.resolve(index, message)
    reply = ChatReply(body.model, writer, body.logprobs, body.parallel_tool_calls)

    async def pieces() -> Body:
        await MediaFetcher(state.access.media_hosts).fill_in("messages", messages)
        inputs = {"messages": messages}
        async with served.request(task, params, inputs, live=body.stream) as session:
            with_usage = bool(body.stream_options.include_usage)
            encoded = reply.events(session, with_usage) if body.stream else reply.whole(session)
            try:
                async for piece in encoded:
                    yield piece
            finally:
                if aloud:  # a client that interrupts a reply still refers to it
                    state.spoken_replies.remember(reply.audio_id, reply.text)

    media_type = "text/event-stream" if body.stream else "application/json"
    return StreamedResponse(pieces(), media_type, renamed)


def _pop_messages(fields: dict[str, Any]) -> list[object]:
    """Takes the messages out of the body. They may be large, so a thread checks them later."""
    messages = fields.pop("messages", None)
    if isinstance(messages, Oversized):
        raise messages.refusal()
    if not isinstance(messages, list):
        raise RequestError("messages: A list of messages is required.", "messages")
    return messages


def _task_params(
    served: ServedModel, task: str, body: _Body, fields: dict[str, Any]
) -> dict[str, Any]:
    params = {name: fields.get(name) for name in _PASSED_ON}
    params |= tool_params(served, body.tools, body.tool_choice)
    params["logprobs"] = body.top_logprobs if body.logprobs else None
    if body.reasoning_effort not in ("none", "minimal"):
        if not served.has_param(task, "think"):
            raise RequestError(
                "This model does not reason; leave `reasoning_effort` out.", "reasoning_effort"
            )
        params["think"] = True
    return params
