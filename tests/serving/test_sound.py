"""The commands' use of speakers and microphone, against a stand-in for the sounddevice package."""

import contextlib
import sys
import types

import numpy as np
import pytest
from typer.testing import CliRunner

from streamflow import Audio, Output
from streamflow.cli import commands
from streamflow.cli.display import PlaybackMeter

REPLY = np.linspace(-1, 1, 5000, dtype=np.float32)


@pytest.fixture
def requests(monkeypatch):
    made = []

    def stream(task, inputs, **params):
        made.append((inputs, params))
        return [Output("transcript", "Hi"), Output("text", "Hello"), Output("audio", Audio(REPLY, 24000))]

    monkeypatch.setattr(commands, "Client", lambda url, api_key: types.SimpleNamespace(stream=stream))
    return made


def test_talk_records_plays_and_remembers(monkeypatch, requests):
    played = []

    def microphone(callback, **options):
        callback(np.full((800, 1), 0.5, np.float32), 800, None, None)
        return contextlib.nullcontext(types.SimpleNamespace(samplerate=44100.0))

    def speakers(**options):
        return contextlib.nullcontext(types.SimpleNamespace(write=played.append))

    devices = types.SimpleNamespace(query_devices=lambda kind: {}, InputStream=microphone, OutputStream=speakers)
    monkeypatch.setitem(sys.modules, "sounddevice", devices)
    assert CliRunner().invoke(commands.app, ["talk", "--url", "stand-in"], input="\n" * 4).exit_code == 0
    assert np.array_equal(np.concatenate(played), np.tile(REPLY, 2))
    (inputs, _), (later, _) = requests
    assert (inputs["audio"].rate, len(inputs["audio"].samples)) == (44100, 800)
    assert [message["content"] for message in later["messages"]] == ["Hi", "Hello"]


def test_without_devices_say_writes_a_file_and_talk_asks_for_one(monkeypatch, requests, tmp_path):
    monkeypatch.setitem(sys.modules, "sounddevice", None)
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(commands.app, ["say", "Hello", "--url", "stand-in"]).exit_code == 0
    np.testing.assert_allclose(Audio.read("speech.wav").samples, REPLY, atol=1e-4)
    assert "--in FILE" in str(CliRunner().invoke(commands.app, ["talk"]).exception)


def test_the_meter_follows_a_listener():
    times = iter([0, 0.25, 1.0, 3.0, 3.5])
    meter = PlaybackMeter(lambda: next(times))
    for _ in range(3):
        meter.add(Audio(np.zeros(8000), 8000))
    assert str(meter) == "first audio 250 ms | buffer 0.5 s | real-time factor 1.00 | stalls 1"
