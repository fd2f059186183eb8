"""The transcriptions route: what the words are on the voice model, and the rest on the clerk."""

import functools
import io
import re

import av
import httpx
import numpy as np
import openai
import pydantic
import pytest
import soxr
from openai.types.audio import Transcription, TranscriptionStreamEvent, TranscriptionVerbose

from streamflow import Audio

from .caller import RATE, cough, sdk_for, silence
from .recordings import encoded

FIRST, SECOND = "What is the capital of France?", "Please remind me to call my sister tomorrow morning."


def wav(pcm):
    return Audio.from_pcm16(pcm, RATE).to_wav()


@pytest.fixture
def transcribe(voice):
    with sdk_for(voice) as sdk:
        yield functools.partial(sdk.audio.transcriptions.create, model="whisper-1")


@pytest.fixture
def digest(office):
    with sdk_for(office) as sdk:
        yield functools.partial(sdk.audio.transcriptions.create, model="whisper-1")


@pytest.fixture
def two(speech):
    return wav(silence(1) + speech(FIRST) + silence(3) + speech(SECOND) + silence(1))


@pytest.mark.parametrize(("container", "codec", "rate"), [("webm", "libopus", 48000), ("ipod", "aac", 44100)])
def test_what_a_browser_or_a_phone_records_is_understood_whatever_its_name(transcribe, speech, container, codec, rate):
    samples = soxr.resample(Audio.from_pcm16(speech(FIRST), RATE).samples, RATE, rate)
    reply = transcribe(file=("wrong.wav", encoded(samples, rate, container, codec), "audio/wav"))
    assert Transcription.model_validate(reply.to_dict()).text == FIRST
    assert reply.usage.seconds == np.ceil(len(samples) / rate)


def test_verbose_json_has_each_passage_with_its_times(transcribe, speech, two):
    reply = transcribe(file=two, response_format="verbose_json", timestamp_granularities=["segment"])
    first, second = TranscriptionVerbose.model_validate(reply.to_dict()).segments
    ends = np.cumsum([1, len(speech(FIRST)) / 2 / RATE, 3, len(speech(SECOND)) / 2 / RATE, 1])
    assert (reply.text, reply.language, reply.duration) == (
        f"{FIRST} {SECOND}",
        "english",
        pytest.approx(ends[4], 1e-3),
    )
    assert [first.start, first.end, second.start, second.end] == pytest.approx(ends[:4], abs=0.35)
    assert (first.text, second.text) == (f" {FIRST}", f" {SECOND}")
    assert -0.5 < first.avg_logprob < 0 and first.no_speech_prob < 0.1 and len(first.tokens) == 7


def test_a_stream_has_a_delta_for_each_passage_and_logprobs(transcribe, two):
    events = [event.to_dict() for event in transcribe(file=two, stream=True, include=["logprobs"], language="en")]
    *deltas, done = map(pydantic.TypeAdapter(TranscriptionStreamEvent).validate_python, events)
    assert [each.delta for each in deltas] == [FIRST, f" {SECOND}"]
    assert "".join(each.token for each in done.logprobs).strip() == done.text == f"{FIRST} {SECOND}"


def test_audio_without_speech_gives_empty_text(transcribe):
    hiss = Audio(np.random.default_rng(0).normal(0, 0.05, 3 * RATE), RATE).to_pcm16()
    assert [transcribe(file=wav(pcm)).text for pcm in (silence(5), hiss, cough(), silence(0.01))] == [""] * 4
    assert transcribe(file=wav(hiss), response_format="verbose_json").segments == []


@pytest.mark.parametrize("subtitles", ["srt", "vtt"])
def test_subtitles_are_read_by_ffmpeg(digest, two, subtitles):
    segments = digest(file=two, response_format="srt", prompt="Hello").split("\n\n")
    assert re.fullmatch(r"1\n00:00:00,\d{3} --> 00:00:0\d,\d{3}\nHello", segments[0])
    text = digest(file=two, response_format=subtitles, prompt="a --> b\n\nc")
    with av.open(io.BytesIO(text.encode())) as container:
        assert container.format.name == subtitles.replace("vtt", "webvtt")
        cues = [(float(cue.pts * cue.time_base), bytes(cue)) for cue in container.demux() if cue.size]
    assert [words for _, words in cues] == [b"a -> b c"] * 2
    assert 0.5 < cues[0][0] < 1.1 and cues[1][0] > 5


def test_a_long_recording_is_heard_in_full_and_in_order(digest, speech):
    sentences = [speech(FIRST), speech(SECOND), speech(FIRST) + speech(SECOND)] * 12
    file = wav(b"".join(each + silence(20) for each in sentences))
    assert Audio.read(file, max_seconds=3600).seconds > 600
    assert digest(file=file, prompt="Hi.", response_format="text") == " ".join(["Hi."] * 36) + "\n"
    assert digest(file=wav(speech(SECOND) * 30), prompt="Hi.").text.count("Hi.") >= 3  # with no pause to cut at


def test_a_recording_over_the_limit_is_refused(digest):
    with av.open(file := io.BytesIO(), "w", "flac") as container:
        stream = container.add_stream("flac", 1000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 3601_000), np.int16), "s16", "mono")
        frame.sample_rate = 1000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    with pytest.raises(openai.BadRequestError, match="longer than the limit of 3600 seconds"):
        digest(file=file.getvalue())


@pytest.mark.parametrize(
    ("changes", "param", "cause"),
    [
        ({"file": b"no audio"}, "file", "not an audio file"),
        ({"language": "xx"}, "language", "no language 'xx'"),
        ({"temperature": 7}, "temperature", "less than or equal to 2"),
        ({"response_format": "diarized_json"}, "response_format", "'vtt' or 'verbose_json'"),
        ({"response_format": "srt", "stream": True}, "response_format", "json and text can be streamed"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "'segment'"),
        ({"known_speaker_names": ["Ann"]}, "known_speaker_names", "not supported"),
        ({"chunking_strategy": {"type": "server_vad", "threshold": 2}}, "chunking_strategy", "less than or equal to 1"),
    ],
)
def test_a_bad_request_names_its_field(digest, changes, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        digest(**{"file": wav(silence(1))} | changes)
    assert caught.value.param == param


def test_a_body_that_is_no_form_and_a_model_that_fails_are_explained(office, digest, two):
    url, form = f"{office.url}/v1/audio/transcriptions", {"content-type": "multipart/form-data; boundary=x"}
    for options, cause in [
        ({"json": {}}, "must be multipart"),
        ({"files": {"other": b""}}, "file is required"),
        ({"content": b"torn", "headers": form}, "malformed"),
    ]:
        assert cause in httpx.post(url, **options).json()["error"]["message"]
    with pytest.raises(openai.InternalServerError, match="hard of hearing"):
        digest(file=two, prompt="fail", stream=True)
