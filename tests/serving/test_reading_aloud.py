"""Each kind of written text, through the voice model's server, against the words that a person
would say.
"""

import numpy as np
import openai
import pytest

from streamflow import Client

from .caller import sdk_for


@pytest.fixture(scope="module")
def speak(voice):
    with sdk_for(voice) as sdk:
        options = {
            "model": "tts-1",
            "voice": "alloy",
            "response_format": "pcm",
            "extra_body": {"seed": 1},
        }
        yield lambda text, **changes: sdk.audio.speech.create(
            input=text, **options | changes
        ).read()


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("Jan. 5 is No. 1.", "January 5th is number 1."),
        ("Call 911 for $9/mo.", "Call nine one one for 9 dollars per month."),
        ("under <1s, always", "under 1 second, always"),
        (
            "---\na: b\n---\n<think>Hm.</think><!-- no. -->\x1b[1m**Yes**\x1b[0m &amp; no.",
            "Yes & no.",
        ),
        ("The cafe\u0301\r\nis open.", "The caf\u00e9 is open."),
        ("They say \u4f60\u597d there.", "They say there."),
    ],
    ids=["abbreviations", "numbers", "angle bracket", "markup", "layout", "a little Chinese"],
)
def test_written_text_sounds_like_its_words_whole_or_streamed(voice, speak, written, said):
    expected = speak(said)
    assert speak(written) == expected
    streamed = Client(voice.url).run("speak", {"text": iter(written)}, seed=1)
    assert streamed["audio"].to_pcm16() == expected


def test_another_script_is_refused_by_name(speak):
    with pytest.raises(openai.BadRequestError, match="mostly in Chinese script") as caught:
        speak("\u4f60\u597d\u3002")
    assert caught.value.param == "input"


def test_fifty_thousand_full_stops_are_a_short_pause(speak):
    assert speak("Hi" + "." * 50_000) == speak("Hi" + "." * 12)


def test_speech_comes_near_full_scale(speak):
    without_noise = speak("What is the capital of France?", extra_body={"temperature": 0})
    assert np.abs(np.frombuffer(without_noise, np.int16)).max() > 0.7 * 32767
