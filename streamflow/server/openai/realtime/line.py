"""What the parts of one caller's connection share."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from ....errors import StreamflowError, error_to_json
from ....media.audio import Audio
from ....media.audio_filters import without_noise
from ...served import Served
from ..transcripts import Transcript, hint_params, transcribe
from .conversation import Conversation
from .items import Item, Recording
from .outbox import Outbox
from .settings import Settings, Transcription

_TRANSCRIPTIONS_AT_ONCE = 2
_MAX_UNREPORTED = 16
_SECONDS_TO_TELL_A_LANGUAGE = 1.8


class Line:
    def __init__(self, served: Served, settings: Settings, timeline: bool) -> None:
        self.served = served
        self.settings = settings
        self.outbox = Outbox()
        self.emit = self.outbox.emit
        self.conversation = Conversation(self.outbox)
        self.on_step = self._report_step if timeline else None
        self.can_transcribe = "transcribe" in served.tasks
        replying = [served.tasks[name] for name in ("converse", "chat") if name in served.tasks]
        self.hears_text = self.can_transcribe and all(
            "transcript" in task.outputs for task in replying
        )
        """Whether the model would only transcribe a recording, so that it may as well be given the
        transcript.
        """
        self._tasks: set[asyncio.Task[Any]] = set()
        self._transcribers = asyncio.Semaphore(_TRANSCRIPTIONS_AT_ONCE)
        self._reports: list[asyncio.Task[None]] = []
        self._language: str | None = None

    def spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        """It ends with the connection."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def record(self, audio: Audio, has_speech: bool) -> Recording:
        return Recording(audio, has_speech, lambda audio: self.spawn(self._transcribe(audio)))

    async def denoised(self, audio: Audio) -> Audio:
        reduction = self.settings.audio.input.noise_reduction
        return (
            await asyncio.to_thread(without_noise, audio, reduction.decibels)
            if reduction
            else audio
        )

    async def report_transcripts(self, item: Item) -> None:
        """They go out in the order of their items.

        A caller who is far ahead of them is made to wait.
        """
        for index, recording in item.recordings.items() if self.settings.transcription else ():
            recording.begin()
            self._reports = [report for report in self._reports if not report.done()]
            self._reports.append(
                self.spawn(self._report(self._reports[-1:], item, index, recording))
            )
            if len(self._reports) > _MAX_UNREPORTED:
                await asyncio.wait(self._reports[:1])

    async def _transcribe(self, audio: Audio) -> Transcript | StreamflowError:
        hints = self.settings.transcription or Transcription()
        brief = audio.seconds < _SECONDS_TO_TELL_A_LANGUAGE
        try:
            params = hint_params(self.served, hints) | {
                "logprobs": 0 if self.settings.include else None
            }
            params["language"] = params["language"] or (self._language if brief else None)
            async with self._transcribers:
                hurried = hints.delay not in ("high", "xhigh")
                transcript = await transcribe(self.served, audio, params, hurried, self.on_step)
        except StreamflowError as error:
            return error
        if transcript.text and not brief:
            self._language = transcript.language
        return transcript

    async def _report(
        self, earlier: list["asyncio.Task[None]"], item: Item, index: int, recording: Recording
    ) -> None:
        if earlier:
            await asyncio.wait([earlier.pop()])
        result = await recording.transcript()
        event = "conversation.item.input_audio_transcription"
        fields: dict[str, Any] = {"item_id": item.id, "content_index": index}
        if isinstance(result, StreamflowError):
            return self.emit(f"{event}.failed", **fields, error=error_to_json(result))
        fields |= {"logprobs": result.token_logprobs()} if self.settings.include else {}
        if result.text:
            self.emit(f"{event}.delta", **fields, delta=result.text)
        usage = {"type": "duration", "seconds": recording.audio.seconds}
        self.emit(f"{event}.completed", **fields, transcript=result.text, usage=usage)

    def _report_step(self, node: str, start: float, seconds: float) -> None:
        self.emit(
            "streamflow.step",
            partition=self.served.partition_of[node],
            start=start,
            seconds=seconds,
        )
