"""OpenAI's POST /v1/audio/transcriptions, for any model with a task `transcribe` from `audio` to `transcript`."""

import asyncio
import contextlib
import json
import math
import re
import statistics
import zlib
from collections import deque
from collections.abc import AsyncGenerator
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile

from ..audio import Audio
from ..errors import RequestError
from ..model.validation import validate_request
from . import vad
from .http import Body, StreamedResponse, read_form, refuse_unless_neutral, sse_event
from .served import Served
from .transcripts import Transcript, hint_params, transcribe

router = APIRouter()

_MAX_BODY_BYTES = 128 << 20
_MAX_SECONDS = 3600
_PASSAGES_AT_ONCE = 4
_LISTS = ("include", "keywords", "languages", "timestamp_granularities")
# A model hears best with much context, but a passage is also what gets a timestamp.
_FOR_TEXT = vad.Division(threshold=0.35, padding=400, silence=2000, longest=28_000)
_FOR_CUES = vad.Division(threshold=0.35, padding=200, silence=400, longest=9_000)
_MEDIA_TYPES = {"json": "application/json", "verbose_json": "application/json", "vtt": "text/vtt; charset=utf-8"}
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


class _Transcription:
    def __init__(self, served: Served, form: _Form, file: UploadFile, decoders: asyncio.Semaphore) -> None:
        self._served, self._form, self._file, self._decoders = served, form, file, decoders
        scored = form.include or form.response_format == "verbose_json"
        self._params = hint_params(served, form) | form.model_dump(include={"temperature", "seed"})
        self._params["logprobs"] = 0 if scored else None
        served.check("transcribe", self._params)
        self._whole = Transcript(language=self._params["language"])

    async def events(self) -> Body:
        async with contextlib.aclosing(self._passages()) as passages:
            async for _, transcript, delta in passages:
                yield sse_event({"type": "transcript.text.delta", "delta": delta, **self._logprobs(transcript)})
        yield sse_event({"type": "transcript.text.done", "text": self._whole.text, **self._logprobs(self._whole)})

    async def whole(self) -> Body:
        cues = [(passage, transcript) async for passage, transcript, _ in self._passages()]
        reply: dict[str, Any] = {"text": self._whole.text, **self._logprobs(self._whole)}
        reply["usage"] = {"type": "duration", "seconds": math.ceil(self._audio.seconds)}
        match self._form.response_format:
            case "text":
                yield f"{self._whole.text}\n".encode()
            case "srt":
                yield "".join(f"{number}\n{_cue(*cue, ',')}" for number, cue in enumerate(cues, 1)).encode()
            case "vtt":
                yield "".join(["WEBVTT\n\n", *(_cue(*cue, ".") for cue in cues)]).encode()
            case "json":
                yield json.dumps(reply).encode()
            case "verbose_json":
                language = self._served.facts.get("languages", {}).get(self._whole.language, "unknown")
                segments = [self._segment(number, *cue) for number, cue in enumerate(cues)]
                reply |= {"task": "transcribe", "language": language, "duration": self._audio.seconds}
                yield json.dumps(reply | {"segments": segments}).encode()

    async def _passages(self) -> AsyncGenerator[tuple[vad.Passage, Transcript, str], None]:
        """Those that have words, in order, each with what it adds to the whole text."""
        async with self._decoders:
            waiting = deque(await asyncio.to_thread(self._decode))
        running: deque[tuple[vad.Passage, asyncio.Task[Transcript]]] = deque()
        whole, at_once = self._whole, 1  # the first finds the language for the rest
        try:
            while waiting or running:
                while waiting and len(running) < at_once:
                    running.append((waiting[0], asyncio.create_task(self._transcribe(waiting.popleft()))))
                transcript, at_once = await running[0][1], _PASSAGES_AT_ONCE
                passage, _ = running.popleft()
                if transcript.text:
                    spaced = whole.text and not _UNSPACED.search(whole.text[-1] + transcript.text[0])
                    delta = f" {transcript.text}" if spaced else transcript.text
                    whole.text, whole.language = whole.text + delta, whole.language or transcript.language
                    whole.logprobs += transcript.logprobs
                    yield passage, transcript, delta
        finally:
            for _, task in running:
                task.cancel()
            await asyncio.gather(*(task for _, task in running), return_exceptions=True)

    def _decode(self) -> list[vad.Passage]:
        try:
            with self._file.file as file:
                self._audio = Audio.read(file.read(), max_seconds=_MAX_SECONDS, rate=vad.RATE)
        except RequestError as error:
            raise RequestError(str(error), "file") from None
        self._speech = vad.SpeechMeter(vad.RATE).measure(self._audio)
        chosen = self._form.chunking_strategy.model_dump(exclude={"type"}, exclude_none=True)
        passages = vad.find_passages(self._speech, (_FOR_CUES if self._form.has_cues else _FOR_TEXT)._replace(**chosen))
        return [vad.Passage(start, min(end, int(self._audio.seconds * 1000))) for start, end in passages]

    async def _transcribe(self, passage: vad.Passage) -> Transcript:
        start, end = (vad.RATE // 1000 * time for time in passage)
        audio, params = Audio(self._audio.samples[start:end], vad.RATE), {"language": self._whole.language}
        return await transcribe(self._served, audio, self._params | params, hurried=self._form.has_cues)

    def _logprobs(self, transcript: Transcript) -> dict[str, Any]:
        return {"logprobs": transcript.token_logprobs()} if self._form.include else {}

    def _segment(self, number: int, passage: vad.Passage, transcript: Transcript) -> dict[str, Any]:
        spelt = transcript.text.encode()
        return {
            "id": number,
            "seek": passage.start // 10,
            "start": passage.start / 1000,
            "end": passage.end / 1000,
            "text": f" {transcript.text}",
            "tokens": [each["id"] for each in transcript.logprobs],
            "temperature": self._form.temperature or 0.0,
            "avg_logprob": statistics.fmean([each["logprob"] for each in transcript.logprobs] or [0]),
            "compression_ratio": len(spelt) / len(zlib.compress(spelt)),
            "no_speech_prob": 1 - max(self._speech[passage.start // vad.FRAME_MS : -(-passage.end // vad.FRAME_MS)]),
        }


def _cue(passage: vad.Passage, transcript: Transcript, point: str) -> str:
    start, end = (f"{t // 3600_000:02}:{t // 60_000 % 60:02}:{t // 1000 % 60:02}{point}{t % 1000:03}" for t in passage)
    return f"{start} --> {end}\n{' '.join(transcript.text.replace('-->', '->').split())}\n\n"


@router.post("/v1/audio/transcriptions")
async def transcriptions(request: Request) -> StreamedResponse:
    served: Served = request.app.state.served
    served.task("transcribe")
    fields = await read_form(request, _MAX_BODY_BYTES, _LISTS, most_files=1)
    if not isinstance(file := fields.pop("file", None), UploadFile):
        raise RequestError("file: An audio file is required.", "file")
    if isinstance(strategy := fields.get("chunking_strategy"), str):
        fields["chunking_strategy"] = {"type": strategy}
    refuse_unless_neutral(fields, {"known_speaker_names": (), "known_speaker_references": ()})
    form: _Form = validate_request(_Form, fields)
    if form.stream and form.has_cues:
        raise RequestError("Only the formats json and text can be streamed.", "response_format")
    if form.timestamp_granularities and not form.has_cues:
        raise RequestError("Timestamps need the format verbose_json, srt or vtt.", "timestamp_granularities")
    if form.include and not (form.stream or form.response_format.endswith("json")):
        raise RequestError("Logprobs need the format json or verbose_json.", "include")
    transcription = _Transcription(served, form, file, request.app.state.decoders)
    if form.stream:
        return StreamedResponse(transcription.events(), "text/event-stream", {"audio": "file"})
    media_type = _MEDIA_TYPES.get(form.response_format, "text/plain; charset=utf-8")
    return StreamedResponse(transcription.whole(), media_type, {"audio": "file"})
