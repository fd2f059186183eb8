"""The caller's audio becomes turns: by server VAD, or when the client commits it."""

import asyncio

from ....errors import RequestError
from ....media import vad
from ...served import new_id
from . import phrases
from .input_buffer import InputBuffer
from .items import Item
from .line import Line
from .replies import Replies
from .response import Response
from .settings import TurnDetection

_MANUAL = TurnDetection()
_MAX_TURN_MS = 120_000
_KEPT_BEFORE_SPEECH_MS = 30_000
_PAUSE_MS = 160
"""Work on a turn begins after this much silence, and the model hears no more of it."""
_MAX_MURMUR_MS = 640
"""Over an answer, briefer speech interrupts only if its words say so."""
_NO_ANSWER = "(The user says nothing.)"


class Turns:
    """Every decision is taken at a frame of the VAD, so none depends on how the audio was split
    into events.
    """

    def __init__(self, line: Line, replies: Replies) -> None:
        self._line = line
        self._replies = replies
        self._buffer = InputBuffer(line.settings.audio.input.format.name)
        self._utterance = vad.Utterance()
        self._item_id: str | None = None  # once the client has been told that speech has started
        self._paused: Item | None = None
        self._interrupted: Response | None = None
        self._idle_since = 0

    async def append(self, data: bytes) -> None:
        if self._buffer.format != (audio_format := self._line.settings.audio.input.format.name):
            self._buffer = InputBuffer(audio_format, self._buffer.end)
            self._utterance.now = self._buffer.end
            self._forget_utterance()
        if not self._detection:
            self._buffer.require_room(data)
        for probabilities in self._buffer.extend(data):
            for probability in probabilities:
                self._utterance.advance(probability, (self._detection or _MANUAL).threshold)
                if self._detection:
                    await self._follow(self._detection)
            await asyncio.sleep(0)

    async def commit(self) -> None:
        if self._buffer.is_empty:
            raise RequestError("The audio buffer is empty.", code="input_audio_buffer_commit_empty")
        await self._commit(await self._turn(self._buffer.start, None), None)

    def clear(self) -> None:
        self._buffer.drop_until(None)
        self._forget_utterance()

    @property
    def _detection(self) -> TurnDetection | None:
        return self._line.settings.audio.input.turn_detection

    async def _follow(self, detection: TurnDetection) -> None:
        utterance = self._utterance
        if not utterance.speech:
            self._buffer.drop_until(utterance.now - _KEPT_BEFORE_SPEECH_MS)
            return await self._watch_for_idleness(detection)
        soonest, latest = (max(silence, vad.FRAME_MS) for silence in detection.silences)
        too_long = utterance.now - utterance.start >= _MAX_TURN_MS
        if utterance.speech < vad.MIN_SPEECH_MS:
            return (
                self._forget_utterance() if utterance.silence >= min(soonest, _PAUSE_MS) else None
            )
        if not utterance.silence:
            was_paused = self._paused is not None
            self._discard_pause()
            if was_paused:
                self._replies.resume_trimming()
        is_new_pause = not self._paused and (
            utterance.silence >= min(_PAUSE_MS, soonest) or too_long
        )
        if is_new_pause:
            self._paused = await self._turn(self._start(detection), utterance.now)
        if not self._item_id and await self._takes_the_floor(detection):
            self._announce(detection)
            is_new_pause = bool(self._paused)
        if self._paused and self._item_id and is_new_pause:
            self._work_ahead(self._paused, detection)
        if self._paused and (
            utterance.silence >= latest or too_long or await self._sounds_finished(soonest)
        ):
            await self._end(self._paused, detection)

    async def _takes_the_floor(self, detection: TurnDetection) -> bool:
        if not (detection.interrupt_response and self._replies.holding_the_floor):
            return True
        if self._utterance.speech >= _MAX_MURMUR_MS:
            return True
        return bool(self._paused) and not phrases.may_be_murmur(await self._words() or "")

    async def _sounds_finished(self, after: int) -> bool:
        return self._utterance.silence >= after and not phrases.sounds_unfinished(
            await self._words() or ""
        )

    async def _words(self) -> str | None:
        """Those of the turn as far as its pause. None if they cannot be had."""
        if not (self._paused and self._line.can_transcribe):
            return None
        await self._paused.recordings[0].transcript()
        return self._paused.recordings[0].text

    def _announce(self, detection: TurnDetection) -> None:
        self._item_id = self._paused.id if self._paused else new_id("item")
        start = self._start(detection)
        self._line.emit(
            "input_audio_buffer.speech_started", item_id=self._item_id, audio_start_ms=start
        )
        self._interrupted = self._replies.interrupt() if detection.interrupt_response else None
        self._replies.rehearse()

    def _work_ahead(self, turn: Item, detection: TurnDetection) -> None:
        if self._line.hears_text or self._line.settings.transcription:
            turn.recordings[0].begin()
        if self._answers(detection):
            self._replies.draft(turn)

    async def _end(self, turn: Item, detection: TurnDetection) -> None:
        now = self._utterance.now
        interrupted = self._interrupted
        answers = self._answers(detection)
        if not self._item_id:  # a murmur, of which the client hears nothing
            self._buffer.drop_until(now)
            return self._forget_utterance()
        self._line.emit("input_audio_buffer.speech_stopped", item_id=turn.id, audio_end_ms=now)
        draft = self._replies.take_draft(turn)
        self._paused = None
        await self._commit(turn, now)
        recording = turn.recordings[0]
        if answers and (self._line.hears_text or (interrupted and self._line.can_transcribe)):
            await recording.transcript()
        unanswerable = recording.text is not None and (
            phrases.is_murmur(recording.text)
            if interrupted
            else self._line.hears_text and not recording.text
        )
        if answers and not unanswerable:
            return self._replies.answer(draft)
        if draft:
            draft[1].cancel()
        if answers and interrupted:
            turn.forgotten = True
            self._replies.answer_again(interrupted)

    async def _watch_for_idleness(self, detection: TurnDetection) -> None:
        now = self._utterance.now
        latest = self._replies.latest
        if not (detection.idle_timeout_ms and latest) or latest.active or latest.seconds_unplayed:
            self._idle_since = now
        elif now - self._idle_since >= detection.idle_timeout_ms:
            turn = Item("user", [_NO_ANSWER])
            times = {"audio_start_ms": self._idle_since, "audio_end_ms": now}
            self._line.emit("input_audio_buffer.timeout_triggered", item_id=turn.id, **times)
            await self._commit(turn, now)
            self._replies.answer(None)

    async def _turn(self, start: int, end: int | None) -> Item:
        audio = await self._buffer.between(start, end)
        has_speech = self._utterance.speech >= vad.MIN_SPEECH_MS
        recording = self._line.record(await self._line.denoised(audio), has_speech)
        return Item("user", [recording], id=self._item_id or new_id("item"))

    async def _commit(self, turn: Item, until: int | None) -> None:
        self._buffer.drop_until(until)
        self._forget_utterance()
        self._idle_since = self._utterance.now
        conversation = self._line.conversation
        previous = conversation.items[-1].id if conversation.items else None
        self._line.emit("input_audio_buffer.committed", item_id=turn.id, previous_item_id=previous)
        conversation.add(turn)
        conversation.announce("done", turn)
        await self._line.report_transcripts(turn)

    def _answers(self, detection: TurnDetection) -> bool:
        return detection.create_response and self._line.settings.type == "realtime"

    def _discard_pause(self) -> None:
        if self._paused:
            self._paused.recordings[0].discard()
            self._paused = None
        self._replies.drop_draft()

    def _forget_utterance(self) -> None:
        self._discard_pause()
        self._utterance.forget()
        self._item_id = None
        self._interrupted = None

    def _start(self, detection: TurnDetection) -> int:
        return max(self._utterance.start - detection.prefix_padding_ms, self._buffer.start)
