"""OpenAI's POST /v1/audio/transcriptions, for any model with a task `transcribe` from `audio` to
`transcript`.
"""

import asyncio
import contextlib
import json
import math
import re
import statistics
import zlib
from collections import Counter
from collections.abc import AsyncGenerator
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile

from ...errors import RequestError
from ...media import vad
from ...media.audio import Audio
from ...model.validation import validate_request
from ..http import Body, StreamedResponse, read_form, refuse_unless_neutral, sse_event
from ..served import ServedModel
from . import subtitles
from .transcripts import Transcript, hint_params, transcribe
from .uploads import PASSAGES_AT_ONCE, Speech, Upload, UploadTurns

router = APIRouter()

_MAX_BODY_BYTES = 128 << 20
_LISTS = ("include", "keywords", "languages", "timestamp_granularities")
# A model hears best with much context, but a passage is also what gets a timestamp.
_FOR_TEXT = vad.Division(threshold=0.35, padding=400, silence=2000, longest=28_000)
_FOR_CUES = vad.Division(threshold=0.35, padding=200, silence=400, longest=9_000)
_MEDIA_TYPES = {
    "json": "application/json",
    "verbose_json": "application/json",
    "vtt": "text/vtt; charset=utf-8",
}
_UNSPACED = re.compile("[\u0e00-\u0eff\u2e80-\u9fff\uff00-\uffef]")


class _Chunking(BaseModel):
    type: Literal["auto", "server_vad"] = "auto"
    threshold: float | None = Field(None, ge=0, le=1)
    padding: int | None = Field(None, ge=0, le=1000, alias="prefix_padding_ms")
    silence: int | None = Field(None, ge=0, alias="silence_duration_ms")


class _Form(BaseModel):
    """Unknown fields, `model` among them, are ignored."""

    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    stream: bool = False
    language: str = ""
    languages: list[str] = []
    prompt: str = ""
    keywords: list[str] = []
    include: list[Literal["logprobs"]] = []
    timestamp_granularities: list[Literal["segment"]] = []
    chunking_strategy: _Chunking = _Chunking()
    temperature: float | None = None
    seed: int | None = None

    @property
    def has_cues(self) -> bool:
        return self.response_format not in ("json", "text")


_Running = tuple[Speech, Audio, asyncio.Task[Transcript]]


class _Transcription:
    def __init__(
        self, served: ServedModel, form: _Form, file: UploadFile, turns: UploadTurns
    ) -> None:
        self._served = served
        self._form = form
        self._turns = turns
        self._has_begun = False
        scored = form.include or form.response_format == "verbose_json"
        self._params = hint_params(served, form) | form.model_dump(include={"temperature", "seed"})
        self._params["logprobs"] = 0 if scored else None
        served.validate_params("transcribe", self._params)
        chosen = form.chunking_strategy.model_dump(exclude={"type"}, exclude_none=True)
        division = _FOR_CUES if form.has_cues else _FOR_TEXT
        self._upload = Upload(file.file, division._replace(**chosen), turns.decoding)
        self._whole = Transcript(language=self._params["language"])
        """Its language is that of the latest passage."""

    async def events(self) -> Body:
        async with contextlib.aclosing(self._passages()) as passages:
            async for _, transcript, delta in passages:
                yield sse_event(
                    {"type": "transcript.text.delta", "delta": delta, **self._logprobs(transcript)}
                )
        yield sse_event(
            {
                "type": "transcript.text.done",
                "text": self._whole.text,
                **self._logprobs(self._whole),
            }
        )

    async def whole(self) -> Body:
        heard = [(speech, transcript) async for speech, transcript, _ in self._passages()]
        reply: dict[str, Any] = {"text": self._whole.text, **self._logprobs(self._whole)}
        reply["usage"] = {"type": "duration", "seconds": math.ceil(self._upload.seconds)}
        match self._form.response_format:
            case "text":
                yield f"{self._whole.text}\n".encode()
            case "srt" | "vtt":
                yield (await asyncio.to_thread(self._subtitles, heard)).encode()
            case "json":
                yield json.dumps(reply).encode()
            case "verbose_json":
                segments = await asyncio.to_thread(self._segments, heard)
                reply |= {"task": "transcribe", "language": self._main_language(heard)}
                yield json.dumps(
                    reply | {"duration": self._upload.seconds, "segments": segments}
                ).encode()

    async def _passages(self) -> AsyncGenerator[tuple[Speech, Transcript, str], None]:
        """Those that have words, in order, each with what it adds to the whole text."""
        running: asyncio.Queue[_Running | None] = asyncio.Queue()
        room = asyncio.Semaphore(1)  # the first passage runs alone, so that its text comes early
        starter = asyncio.create_task(self._start_passages(running, room))
        freed = PASSAGES_AT_ONCE
        try:
            while passage := await running.get():
                speech, audio, task = passage
                transcript = await self._checked_language(await task, audio)
                for _ in range(freed):
                    room.release()
                freed = 1
                if transcript.text:
                    yield speech, transcript, self._append(transcript)
            await starter  # raises what was wrong with the file
        finally:
            tasks: list[asyncio.Task[Any]] = [starter]
            while not running.empty():
                if passage := running.get_nowait():
                    tasks.append(passage[2])
            for each in tasks:
                each.cancel()
            self._upload.close()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _start_passages(
        self, running: asyncio.Queue[_Running | None], room: asyncio.Semaphore
    ) -> None:
        """The file is decoded only when there is `room` for another passage. None marks the end."""
        try:
            while await room.acquire() and (passage := await self._upload.next_passage()):
                speech, audio = passage
                running.put_nowait((speech, audio, asyncio.create_task(self._transcribe(audio))))
        finally:
            running.put_nowait(None)

    async def _transcribe(self, audio: Audio, **params: Any) -> Transcript:
        # A first passage waits for no turn, so a short file does not queue behind long ones.
        turn = self._turns.transcribing if self._has_begun else contextlib.nullcontext()
        self._has_begun = True
        async with turn:
            return await transcribe(
                self._served, audio, self._params | params, hurried=self._form.has_cues
            )

    async def _checked_language(self, transcript: Transcript, audio: Audio) -> Transcript:
        """A few words are easily taken for another language, so a change is put to the model again,
        with a hint.
        """
        previous = self._whole.language
        changed = transcript.text and previous and transcript.language != previous
        if changed and self._served.has_param("transcribe", "likely_language"):
            return await self._transcribe(audio, likely_language=previous)
        return transcript

    def _append(self, transcript: Transcript) -> str:
        whole = self._whole
        spaced = whole.text and not _UNSPACED.search(whole.text[-1] + transcript.text[0])
        delta = f" {transcript.text}" if spaced else transcript.text
        whole.text += delta
        whole.language = transcript.language
        whole.logprobs += transcript.logprobs
        return delta

    def _main_language(self, heard: list[tuple[Speech, Transcript]]) -> str:
        """The name of the one that is spoken longest."""
        spoken: Counter[str | None] = Counter()
        for speech, transcript in heard:
            spoken[transcript.language] += speech.end - speech.start
        code = max(spoken, key=spoken.__getitem__, default=self._params["language"])
        return str(self._served.facts.get("languages", {}).get(code, "unknown"))

    def _subtitles(self, heard: list[tuple[Speech, Transcript]]) -> str:
        cues = [
            cue
            for speech, transcript in heard
            for cue in subtitles.cues_of(speech, transcript.text)
        ]
        return (
            subtitles.to_srt(cues)
            if self._form.response_format == "srt"
            else subtitles.to_vtt(cues)
        )

    def _segments(self, heard: list[tuple[Speech, Transcript]]) -> list[dict[str, Any]]:
        return [
            self._segment(number, speech, transcript)
            for number, (speech, transcript) in enumerate(heard)
        ]

    def _logprobs(self, transcript: Transcript) -> dict[str, Any]:
        return {"logprobs": transcript.token_logprobs()} if self._form.include else {}

    def _segment(self, number: int, speech: Speech, transcript: Transcript) -> dict[str, Any]:
        spelt = transcript.text.encode()
        return {
            "id": number,
            "seek": speech.start // 10,
            "start": speech.start / 1000,
            "end": speech.end / 1000,
            "text": f" {transcript.text}",
            "tokens": [each["id"] for each in transcript.logprobs],
            "temperature": self._form.temperature or 0.0,
            "avg_logprob": statistics.fmean(
                [each["logprob"] for each in transcript.logprobs] or [0]
            ),
            "compression_ratio": len(spelt) / len(zlib.compress(spelt)),
            "no_speech_prob": 1 - max(speech.probabilities),
        }


@router.post("/v1/audio/transcriptions")
async def transcriptions(request: Request) -> StreamedResponse:
    served: ServedModel = request.app.state.served
    served.task("transcribe")
    fields = await read_form(request, _MAX_BODY_BYTES, _LISTS, max_files=1)
    if not isinstance(file := fields.pop("file", None), UploadFile):
        raise RequestError("file: An audio file is required.", "file")
    if isinstance(strategy := fields.get("chunking_strategy"), str):
        fields["chunking_strategy"] = {"type": strategy}
    refuse_unless_neutral(fields, {"known_speaker_names": (), "known_speaker_references": ()})
    form: _Form = validate_request(_Form, fields)
    if form.stream and form.has_cues:
        raise RequestError("Only the formats json and text can be streamed.", "response_format")
    if form.timestamp_granularities and not form.has_cues:
        raise RequestError(
            "Timestamps need the format verbose_json, srt or vtt.", "timestamp_granularities"
        )
    if form.include and not (form.stream or form.response_format.endswith("json")):
        raise RequestError("Logprobs need the format json or verbose_json.", "include")
    transcription = _Transcription(served, form, file, request.app.state.upload_turns)
    if form.stream:
        return StreamedResponse(transcription.events(), "text/event-stream", {"audio": "file"})
    media_type = _MEDIA_TYPES.get(form.response_format, "text/plain; charset=utf-8")
    return StreamedResponse(transcription.whole(), media_type, {"audio": "file"})
