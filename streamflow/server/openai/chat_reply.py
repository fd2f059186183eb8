"""A model's outputs as one of OpenAI's chat completions, whole or in chunks."""

import io
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator
from typing import Any

from ...errors import RequestError
from ...media.audio_encoder import HEADER_BYTES, AudioWriter
from ...model.validation import as_name
from ...partitions.frontend.session import Session
from ..http import sse_event, to_base64
from ..served import new_id
from ..sliced_json import dump_in_pieces

_AUDIO_LIFETIME_SECONDS = 3600
_REMEMBERED_CHARACTERS = 32 << 20

Logprobs = list[dict[str, Any]]


class SpokenReplies:
    """What recent ones said, since a later message may give only a reply's id."""

    def __init__(self) -> None:
        self._texts: OrderedDict[str, str] = OrderedDict()
        self._characters = 0

    def remember(self, audio_id: str, text: str) -> None:
        self._texts[audio_id] = text
        self._characters += len(audio_id) + len(text)
        while self._characters > _REMEMBERED_CHARACTERS:
            self._characters -= sum(map(len, self._texts.popitem(last=False)))

    def resolve(self, index: int, message: Any) -> Any:
        match message:
            case {"role": "assistant", "audio": dict(audio)} if not message.get("content"):
                text = audio.get("transcript")
                if (
                    text := self._texts.get(as_name(audio.get("id"))) if text is None else text
                ) is None:
                    where = f"messages[{index}].audio.id"
                    raise RequestError(
                        f"{where}: No recent reply has this id. Send its text as `content`.", where
                    )
                return message | {"content": text}
        return message


class ChatReply:
    def __init__(
        self, model: str, writer: AudioWriter | None, scored: bool, several_calls: bool
    ) -> None:
        self._writer = writer
        self._scored = scored
        self._several_calls = several_calls
        created = int(time.time())
        self._head = {
            "id": new_id("chatcmpl").replace("_", "-"),
            "created": created,
            "model": model,
        }
        self.audio_id = new_id("audio")
        self._expires_at = created + _AUDIO_LIFETIME_SECONDS
        self.text = ""
        self._calls: list[dict[str, Any]] = []
        self._counts: dict[str, Any] = {}

    async def whole(self, session: Session) -> AsyncIterator[bytes]:
        sound = io.BytesIO()
        scores: Logprobs = []
        async for piece, logprobs in self._pieces(session):
            scores += logprobs
            if isinstance(piece, bytes):
                sound.write(piece)
        text = self.text or (None if self._calls else "")
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if self._writer:
            sound.seek(0)
            sound.write(self._writer.sealed(sound.getbuffer()[:HEADER_BYTES].tobytes()))
            audio = {"data": sound.getbuffer(), "transcript": self.text}
            message |= {
                "content": None,
                "audio": {"id": self.audio_id, "expires_at": self._expires_at, **audio},
            }
        message |= {"tool_calls": self._calls} if self._calls else {}
        choice = self._choice(scores, self._finish_reason())
        reply = {
            "object": "chat.completion",
            "choices": [choice | {"message": message}],
            "usage": self._usage(),
        }
        async for encoded in dump_in_pieces(self._head | reply):
            yield encoded

    async def events(self, session: Session, with_usage: bool) -> AsyncIterator[bytes]:
        opening = self._delta({"role": "assistant", "content": None if self._writer else ""}, [])
        # Nothing goes before it, so an early error has a status.
        async for piece, logprobs in self._pieces(session):
            yield opening + self._delta(self._fields(piece), logprobs)
            opening = b""
        closing = (
            {"audio": {"id": self.audio_id, "expires_at": self._expires_at}} if self._writer else {}
        )
        yield opening + self._delta(closing, [], self._finish_reason())
        if with_usage:
            yield self._chunk([], usage=self._usage())
        yield b"data: [DONE]\n\n"

    async def _pieces(self, session: Session) -> AsyncIterator[tuple[Any, Logprobs]]:
        """Text, encoded audio and calls."""
        unpaired: dict[str, deque[Any]] = {"text": deque(), "logprobs": deque()}
        async for name, value in session:
            if name in unpaired:
                unpaired[name].append(value)
                if unpaired["text"] and (unpaired["logprobs"] or not self._scored):
                    self.text += (text := unpaired["text"].popleft())
                    logprobs = unpaired["logprobs"].popleft() if self._scored else []
                    yield (
                        text,
                        [{key: each[key] for key in each if key != "id"} for each in logprobs],
                    )
            elif name == "audio" and self._writer and (encoded := await self._writer.write(value)):
                yield encoded, []
            elif name == "tool_calls" and (self._several_calls or not self._calls):
                self._calls.append({"id": new_id("call"), "type": "function", "function": value})
                yield {"index": len(self._calls) - 1, **self._calls[-1]}, []
            elif name == "usage":
                self._counts = value
        if self._writer and (encoded := self._writer.close()):
            yield encoded, []

    def _fields(self, piece: Any) -> dict[str, Any]:
        if isinstance(piece, dict):
            return {"tool_calls": [piece]}
        if not self._writer:
            return {"content": piece}
        field = {"transcript": piece} if isinstance(piece, str) else {"data": to_base64(piece)}
        return {"audio": {"id": self.audio_id, **field}}

    def _choice(self, logprobs: Logprobs, finish_reason: str | None) -> dict[str, Any]:
        scores = {"content": logprobs, "refusal": None} if self._scored else None
        return {"index": 0, "logprobs": scores, "finish_reason": finish_reason}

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
        return "tool_calls" if self._calls and reason == "stop" else reason

    def _usage(self) -> dict[str, Any]:
        prompt, completion, cached = (
            self._counts.get(f"{what}_tokens", 0) for what in ("prompt", "completion", "cached")
        )
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}
