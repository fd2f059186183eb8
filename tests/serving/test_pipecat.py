"""Pipecat's three Realtime clients, with nothing changed but the base URL."""

import asyncio
import importlib.util
import sys
import types

import pytest

from streamflow import Audio, Client
from tests.helpers import PATIENCE_SECONDS

from .caller import RATE, sdk_for, silence
from .clerk import ANSWER

# Not every package index has this compiled dependency. Pipecat imports it, but calls it only
# between unequal rates.
if not importlib.util.find_spec("pipecat_resampler"):
    sys.modules["pipecat_resampler"] = types.SimpleNamespace(Resampler=None, StreamResampler=None)

from pipecat.adapters.llm.schemas.function_schema import FunctionSchema
from pipecat.adapters.llm.schemas.tools_schema import ToolsSchema
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.realtime import events, llm
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.stt import OpenAIRealtimeSTTService
from pipecat.services.openai.tts import OpenAIRealtimeTTSService
from pipecat.tests.utils import WaitUntilFrame, run_test

QUESTION = "What is the capital of France?"


class Tap(FrameProcessor):
    def __init__(self, seen):
        super().__init__()
        self._seen = seen

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        self._seen.setdefault(frame.id, frame)
        await self.push_frame(frame, direction)


class Call:
    """It sees the frames that a service sends either way."""

    def __init__(self):
        self._seen = {}

    def of(self, kind):
        return [frame for frame in self._seen.values() if isinstance(frame, kind)]

    def until(self, kind, count=1):
        return WaitUntilFrame(
            lambda: len(self.of(kind)) >= count or self.of(frames.ErrorFrame),
            timeout=PATIENCE_SECONDS,
        )

    def audio(self):
        return Audio.from_pcm16(
            b"".join(frame.audio for frame in self.of(frames.TTSAudioRawFrame)), RATE
        )

    def run(self, service, script, *after):
        pipeline = Pipeline([Tap(self._seen), service, Tap(self._seen), *after])
        rates = PipelineParams(audio_in_sample_rate=RATE, audio_out_sample_rate=RATE)
        asyncio.run(
            run_test(pipeline, frames_to_send=script, pipeline_params=rates, start_timeout=60)
        )
        assert not self.of(frames.ErrorFrame)


@pytest.fixture
def call(monkeypatch, playback_clock):
    """Pipecat, like the server, tells from the time how much of an answer was played."""
    monkeypatch.setattr(llm, "time", playback_clock)
    return Call()


def pointed_at(server):
    """Pipecat cannot ask for speech with no random noise in it, so its key does."""
    with sdk_for(server) as sdk:
        secret = sdk.realtime.client_secrets.create(session={"temperature": 0})
    return {"api_key": secret.value, "base_url": f"ws{server.url[4:]}/v1/realtime"}


def said(pcm):
    pcm = silence(0.3) + pcm + silence(0.8)
    return [
        frames.InputAudioRawFrame(pcm[start : start + 960], RATE, 1)
        for start in range(0, len(pcm), 960)
    ]


def conversation(server, **session):
    audio = events.AudioConfiguration(
        input=events.AudioInput(transcription=events.InputAudioTranscription())
    )
    settings = OpenAIRealtimeLLMService.Settings(
        session_properties=events.SessionProperties(audio=audio, **session)
    )
    return OpenAIRealtimeLLMService(**pointed_at(server), settings=settings)


def test_the_conversation_client_greets_hears_and_answers(call, voice, speech):
    context = LLMContext([{"role": "user", "content": "Say hello."}])
    ended = frames.LLMFullResponseEndFrame
    script = [
        frames.LLMContextFrame(context),
        call.until(ended),
        *said(speech(QUESTION)),
        call.until(ended, 2),
    ]
    call.run(conversation(voice, max_output_tokens=20), script)
    assert [frame.text for frame in call.of(frames.TranscriptionFrame)] == [QUESTION]
    assert "Paris" in "".join(frame.text for frame in call.of(frames.TTSTextFrame))
    assert call.audio().seconds > 2


def test_the_conversation_client_interrupts(call, office, speech, playback_clock):
    def play_a_second():
        playback_clock.now += 1
        return True

    context = LLMContext([{"role": "user", "content": "ramble"}])
    script = [
        frames.LLMContextFrame(context),
        call.until(frames.TTSAudioRawFrame, 20),
        WaitUntilFrame(play_a_second),
        *said(speech(QUESTION)),
        call.until(frames.LLMFullResponseEndFrame, 2),
    ]
    call.run(conversation(office), script)
    assert "".join(frame.text for frame in call.of(frames.TTSTextFrame)).endswith(ANSWER)
    *_, answered = (lines for lines in office.prompts() if "sound" in lines[-1])
    assert " ".join(answered).count(" on") < len(call.of(frames.TTSAudioRawFrame)) - len(
        ANSWER.split()
    )


def test_the_conversation_client_calls_functions(call, office):
    tools = ToolsSchema(
        [FunctionSchema("look_up", "The weather.", {"city": {"type": "string"}}, [])]
    )
    asked = []
    context = LLMContext([{"role": "user", "content": "dial"}], tools)
    service = conversation(office)

    async def look_up(params):
        asked.append(params.arguments["city"])
        await params.result_callback({"sky": "blue"})

    service.register_function("look_up", look_up)
    script = [frames.LLMContextFrame(context), call.until(frames.LLMFullResponseEndFrame, 2)]
    user, assistant = LLMContextAggregatorPair(context)
    call.run(Pipeline([user, service]), script, assistant)
    assert sorted(asked) == ["Paris", "Rome"]
    assert any('tool: {"sky": "blue"}' in lines for lines in office.prompts())
    assert ANSWER in "".join(frame.text for frame in call.of(frames.TTSTextFrame))


@pytest.mark.parametrize("server_vad", [False, True])
def test_the_transcription_client(call, voice, speech, server_vad):
    service = OpenAIRealtimeSTTService(
        **pointed_at(voice), turn_detection=server_vad and {"type": "server_vad"}
    )
    ending = [] if server_vad else [frames.VADUserStoppedSpeakingFrame()]
    call.run(service, [*said(speech(QUESTION)), *ending, call.until(frames.TranscriptionFrame)])
    assert [frame.text for frame in call.of(frames.TranscriptionFrame)] == [QUESTION]


def test_the_speech_client_says_its_sentences_in_order(call, voice):
    sentences = ["The weather is lovely today, so we will walk to the market. ", QUESTION]
    reply = [
        frames.LLMFullResponseStartFrame(),
        *map(frames.LLMTextFrame, sentences),
        frames.LLMFullResponseEndFrame(),
    ]
    call.run(
        OpenAIRealtimeTTSService(**pointed_at(voice)), [*reply, call.until(frames.TTSStoppedFrame)]
    )
    heard = Client(voice.url).run("transcribe", {"audio": call.audio()})["transcript"]
    assert 0 < heard.index("lovely") < heard.index("market") < heard.index("France")
