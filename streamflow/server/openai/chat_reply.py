"""A model's outputs as one of OpenAI's chat completions, whole or in chunks."""

import functools
import io
import json
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from cachetools import LRUCache

from ...errors import RequestError
from ...media.audio_encoder import HEADER_BYTES, AudioWriter
from ...model.validation import as_name
from ...partitions.frontend.session import Session
from ..http import sse_event, to_base64
from ..ids import new_id
from ..sliced_json import dump_in_pieces

_AUDIO_LIFETIME_SECONDS = 3600
_REMEMBERED_CHARACTERS = 32 << 20
_ID_CHARACTERS = len(new_id("audio"))

Logprobs = list[dict[str, Any]]
_Piece = str | bytes | dict[str, Any]
"""Text, encoded audio or a tool call."""


class SpokenReplies:
    """Keeps the text of recent spoken replies, since a later message may give only an id."""

    def __init__(self) -> None:
        self._texts: LRUCache[str, str] = LRUCache(
            _REMEMBERED_CHARACTERS, getsizeof=lambda text: _ID_CHARACTERS + len(text)
        )

    def remember(self, audio_id: str, text: str) -> None:
        if self._texts.getsizeof(text) <= self._texts.maxsize:
            self._texts[audio_id] = text

    def resolve(self, index: int, message: Any) -> Any:
        """Fills in the content of a message that only refers to a spoken reply."""
        match message:
            case {"role": "assistant", "audio": dict(audio)} if not message.get("content"):
                text = audio.get("transcript")
                if text is None:
                    text = self._texts.get(as_name(audio.get("id")))
                if text is None:
                    where = f"messages[{index}].audio.id"
                    raise RequestError(
                        f"{where}: No recent reply has this id. Send its text as `content`.", where
                    )
                return message | {"content": text}
        return message


def _without_id(token: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in token.items() if key != "id"}


class ChatReply:
    """Encodes the outputs of one request, by either `whole` or `events`."""

    def __init__(
        self, model: str, writer: AudioWriter | None, with_logprobs: bool, parallel_tool_calls: bool
    ) -> None:
        self._writer = writer
        self._with_logprobs = with_logprobs
        self._parallel_tool_calls = parallel_tool_calls
        created = int(time.time())
        self._head = {
            "id": new_id("chatcmpl").replace("_", "-"),
            "created": created,
            "model": model,
        }
        self.audio_id = new_id("audio")
        self._expires_at = created + _AUDIO_LIFETIME_SECONDS
        self.text = ""
        self._tool_calls: list[dict[str, Any]] = []
        self._counts: dict[str, Any] = {}

    async def whole(self, session: Session) -> AsyncIterator[bytes]:
        audio_file = io.BytesIO()
        all_logprobs: Logprobs = []
        async for piece, logprobs in self._pieces(session):
            all_logprobs += logprobs
            if isinstance(piece, bytes):
                audio_file.write(piece)

        message: dict[str, Any] = {"role": "assistant", "content": self.text, "refusal": None}
        if self._writer:
            header = audio_file.getbuffer()[:HEADER_BYTES].tobytes()
            audio_file.seek(0)
            audio_file.write(self._writer.finalize_header(header))
            message["content"] = None
            message["audio"] = {
                "id": self.audio_id,
                "expires_at": self._expires_at,
                "data": audio_file.getbuffer(),
                "transcript": self.text,
            }
        if self._tool_calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = self._tool_calls
        choice = self._choice(all_logprobs, self._finish_reason())
        reply = {
            "object": "chat.completion",
            "choices": [choice | {"message": message}],
            "usage": self._usage(),
        }
        async for encoded in dump_in_pieces(self._head | reply):
            yield encoded

    async def events(self, session: Session, with_usage: bool) -> AsyncIterator[bytes]:
        unsent = self._delta({"role": "assistant", "content": None if self._writer else ""}, [])
        # The opening waits for the first piece, so that an early error still gets an HTTP status.
        async for piece, logprobs in self._pieces(session):
            if type(piece) is str and not (self._writer or self._with_logprobs):
                unsent += json.dumps(piece).encode().join(self._around_text)
            else:
                unsent += self._delta(self._delta_fields(piece), logprobs)
            # Texts that are waiting together go in one write.
            if type(piece) is not str or session.next_name != "text" or self._with_logprobs:
                yield unsent
                unsent = b""
        closing = {}
        if self._writer:
            closing["audio"] = {"id": self.audio_id, "expires_at": self._expires_at}
        yield unsent + self._delta(closing, [], self._finish_reason())
        if with_usage:
            yield self._chunk([], usage=self._usage())
        yield b"data: [DONE]\n\n"

    @functools.cached_property
    def _around_text(self) -> tuple[bytes, bytes]:
        """What comes before and after the text of a delta. All else in the event is the same."""
        before, _, after = self._delta({"content": ""}, []).rpartition(b'""')
        return before, after

    async def _pieces(self, session: Session) -> AsyncIterator[tuple[_Piece, Logprobs]]:
        # A text and its logprobs are separate outputs, and either may come first.
        unpaired: dict[str, deque[Any]] = {"text": deque(), "logprobs": deque()}
        async for name, value in session:
            if name == "text" and not self._with_logprobs:
                self.text += value
                yield value, []
            elif name in unpaired:
                unpaired[name].append(value)
                if unpaired["text"] and unpaired["logprobs"]:
                    text = unpaired["text"].popleft()
                    logprobs = unpaired["logprobs"].popleft()
                    self.text += text
                    yield text, [_without_id(token) for token in logprobs]
            elif name == "audio" and self._writer:
                if encoded := await self._writer.write(value):
                    yield encoded, []
            elif name == "tool_calls" and (self._parallel_tool_calls or not self._tool_calls):
                call = {"id": new_id("call"), "type": "function", "function": value}
                self._tool_calls.append(call)
                yield {"index": len(self._tool_calls) - 1, **call}, []
            elif name == "usage":
                self._counts = value
        if self._writer and (encoded := self._writer.close()):
            yield encoded, []

    def _delta_fields(self, piece: _Piece) -> dict[str, Any]:
        if isinstance(piece, dict):
            return {"tool_calls": [piece]}
        if not self._writer:
            return {"content": piece}
        field = {"transcript": piece} if isinstance(piece, str) else {"data": to_base64(piece)}
        return {"audio": {"id": self.audio_id, **field}}

    def _choice(self, logprobs: Logprobs, finish_reason: str | None) -> dict[str, Any]:
        field = {"content": logprobs, "refusal": None} if self._with_logprobs else None
        return {"index": 0, "logprobs": field, "finish_reason": finish_reason}

    def _delta(
        self, delta: dict[str, Any], logprobs: Logprobs, finish_reason: str | None = None
    ) -> bytes:
        return self._chunk([self._choice(logprobs, finish_reason) | {"delta": delta}])

    def _chunk(self, choices: list[Any], **fields: Any) -> bytes:
        return sse_event(
            self._head | {"object": "chat.completion.chunk", "choices": choices, **fields}
        )

    def _finish_reason(self) -> str:
        reason: str = self._counts.get("finish_reason", "stop")
        return "tool_calls" if self._tool_calls and reason == "stop" else reason

    def _usage(self) -> dict[str, Any]:
        prompt = self._counts.get("prompt_tokens", 0)
        completion = self._counts.get("completion_tokens", 0)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._counts.get("cached_tokens", 0)},
        }
