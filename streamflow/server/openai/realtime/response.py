"""One response, as the events that a client sees."""

import logging
import time
from collections.abc import Callable
from typing import Any

from ....errors import StreamflowError, error_to_json
from ....media.audio_encoder import AudioWriter
from ...http import to_base64
from ...served import new_id
from .generation import Generation
from .items import Item, Speech
from .line import Line
from .settings import Settings

_UNSENT_BYTES = 256 << 10
_AUDIO_BYTES_PER_EVENT = 48_000

log = logging.getLogger(__name__)


class Response:
    def __init__(
        self,
        line: Line,
        settings: Settings,
        generation: Generation,
        in_conversation: bool,
        metadata: dict[str, Any] | None,
        ended: Callable[["Response"], None],
    ) -> None:
        self.id = new_id("resp")
        self.settings = settings
        self.in_conversation = in_conversation
        self.status = "in_progress"
        self.output: list[Item] = []
        self.speech = Speech()
        self._line = line
        self._generation = generation
        self._metadata = metadata
        self._ended = ended
        self._writer: AudioWriter | None = None
        self._calls: list[dict[str, str]] = []
        self._counts: dict[str, Any] = {}
        self._runs_dry_at = 0.0
        self._task: Any = None
        line.emit("response.created", response=self._to_json(None))

    @property
    def active(self) -> bool:
        return self.status == "in_progress"

    @property
    def seconds_unplayed(self) -> float:
        """For a listener who plays the audio as it comes."""
        return 0 if self.speech.cut_at is not None else max(self._runs_dry_at - time.monotonic(), 0)

    @property
    def total_tokens(self) -> int:
        """Those of its prompt and its reply, once the model has counted them."""
        return int(self._counts.get("prompt_tokens", 0) + self._counts.get("completion_tokens", 0))

    @property
    def started(self) -> bool:
        return self._task is not None

    def start(self) -> None:
        self._task = self._line.spawn(self._run())

    def cancel(self, reason: str) -> None:
        """Nothing more of it is sent, and the conversation keeps what can have been heard."""
        self._line.outbox.withdraw(self)
        if self.active:
            if self._task:
                self._task.cancel()
            self._generation.cancel()
            if self.speech.cut_at is None:
                self.speech.cut_at = self.speech.seconds - self.seconds_unplayed
            self._finish("cancelled", {"reason": reason})
        self._runs_dry_at = 0

    async def _run(self) -> None:
        try:
            async for name, value in self._generation.outputs():
                await self._take(name, value)
                await self._line.outbox.drained_to(_UNSENT_BYTES)
            if self._writer:
                self._send_audio(self._writer.close(), self._writer.seconds)
        except Exception as error:
            if not isinstance(error, StreamflowError):
                log.exception("a response failed")
                error = StreamflowError(f"{type(error).__name__}: {error}")
            self._generation.cancel()
            self.speech.cut_at = (
                self.speech.seconds if self.speech.cut_at is None else self.speech.cut_at
            )
            return self._finish("failed", {"error": error_to_json(error)})
        self.speech.complete = True
        if self._counts.get("finish_reason") == "length":
            return self._finish("incomplete", {"reason": "max_output_tokens"})
        self._finish("completed", None)

    async def _take(self, name: str, value: Any) -> None:
        output = self.settings.audio.output
        if name == "text":
            fields = self._content_fields()
            self.speech.text += value
            if not self.settings.aloud:
                self.output[0].parts = [self.speech.text]
            kind = "audio_transcript" if self.settings.aloud else "text"
            self._line.emit(f"response.output_{kind}.delta", **fields, delta=value)
        elif name == "audio":
            self._writer = self._writer or AudioWriter(output.format.name, value.rate, output.speed)
            self._send_audio(await self._writer.write(value), self._writer.seconds)
        elif name == "marks":
            self.speech.marks.append((value["seconds"] / output.speed, value["characters"]))
        elif name == "tool_calls" and (self.settings.parallel_tool_calls or not self._calls):
            self._calls.append(value)
        elif name == "usage":
            self._counts = value

    def _send_audio(self, data: bytes, seconds_so_far: float) -> None:
        for start in range(0, len(data), _AUDIO_BYTES_PER_EVENT):
            delta = to_base64(data[start : start + _AUDIO_BYTES_PER_EVENT])
            self._line.emit(
                "response.output_audio.delta", self, **self._content_fields(), delta=delta
            )
        self._runs_dry_at = (
            max(self._runs_dry_at, time.monotonic()) + seconds_so_far - self.speech.seconds
        )
        self.speech.seconds = seconds_so_far

    def _content_fields(self) -> dict[str, Any]:
        """The message is announced when it first has something in it, so a reply that only calls a
        tool has none.
        """
        is_new = not self.output
        if is_new:
            self._open(Item("assistant"))
            self.output[0].parts = [self.speech if self.settings.aloud else ""]
        fields = {
            "response_id": self.id,
            "item_id": self.output[0].id,
            "output_index": 0,
            "content_index": 0,
        }
        if is_new:
            self._line.emit("response.content_part.added", **fields, part=self._part())
        return fields

    def _part(self) -> dict[str, str]:
        aloud = self.settings.aloud
        return (
            {"type": "audio", "transcript": self.speech.heard}
            if aloud
            else {"type": "text", "text": self.speech.text}
        )

    def _open(self, item: Item) -> None:
        item.status = "in_progress"
        self.output.append(item)
        self._announce("added", item)
        if self.in_conversation:
            self._line.conversation.add(item)

    def _close(self, item: Item, status: str) -> None:
        item.status = status
        self._announce("done", item)
        if self.in_conversation:
            self._line.conversation.announce("done", item)

    def _announce(self, what: str, item: Item) -> None:
        fields = {
            "response_id": self.id,
            "output_index": self.output.index(item),
            "item": item.to_json(),
        }
        self._line.emit(f"response.output_item.{what}", **fields)

    def _finish(self, status: str, details: dict[str, Any] | None) -> None:
        emit = self._line.emit
        self.status = status
        if self.output:
            fields = self._content_fields()
            if self.settings.aloud:
                emit("response.output_audio.done", **fields)
                emit(
                    "response.output_audio_transcript.done", **fields, transcript=self.speech.heard
                )
            else:
                emit("response.output_text.done", **fields, text=self.speech.text)
            emit("response.content_part.done", **fields, part=self._part())
            self._close(self.output[0], "completed" if status == "completed" else "incomplete")
        for call in self._calls if status in ("completed", "incomplete") else ():
            self._send_call(call)
        emit("response.done", response=self._to_json(details and {"type": status, **details}))
        self._ended(self)

    def _send_call(self, call: dict[str, str]) -> None:
        item = Item(
            "function_call",
            fields={"call_id": new_id("call"), "name": call["name"], "arguments": ""},
        )
        self._open(item)
        item.fields |= call
        where = {"response_id": self.id, "item_id": item.id, "output_index": len(self.output) - 1}
        event = "response.function_call_arguments"
        self._line.emit(
            f"{event}.delta", **where, call_id=item.fields["call_id"], delta=call["arguments"]
        )
        self._line.emit(f"{event}.done", **where, **item.fields)
        self._close(item, "completed")

    def _to_json(self, details: dict[str, Any] | None) -> dict[str, Any]:
        read, cached, written = (
            self._counts.get(f"{what}_tokens", 0) for what in ("prompt", "cached", "completion")
        )
        usage = {
            "total_tokens": read + written,
            "input_tokens": read,
            "output_tokens": written,
            "input_token_details": {"cached_tokens": cached},
            "output_token_details": {"text_tokens": written},
        }
        output = self.settings.audio.output
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": self.status,
            "status_details": details,
            "output": [item.to_json() for item in self.output],
            "output_modalities": ["audio" if self.settings.aloud else "text"],
            "max_output_tokens": self.settings.max_output_tokens,
            "audio": {"output": {"format": output.format.to_json(), "voice": output.voice}},
            "usage": None if self.active else usage,
            "metadata": self._metadata,
        }
