"""The commands' use of speakers and microphone, against a stand-in for the sounddevice package."""

import asyncio
import contextlib
import sys
import threading
import time
import types

import numpy as np
import pytest
from typer.testing import CliRunner

from streamflow import Audio
from streamflow.cli import commands
from streamflow.cli.dialogue import Dialogue
from streamflow.loadgen.meter import PlaybackMeter
from tests.helpers import eventually

from .caller import RATE, pitch, silence
from .clerk import ANSWER


class Devices:
    """Speakers that play in real time, and a microphone at 48 kHz that picks up what `say` is given."""

    PortAudioError = OSError

    def __init__(self):
        self.played, self.hearing = 0, threading.Event()

    def InputStream(self, callback, **options):
        self._callback = callback
        self.hearing.set()
        return contextlib.nullcontext(types.SimpleNamespace(samplerate=48000.0))

    def OutputStream(self, **options):
        return contextlib.nullcontext(types.SimpleNamespace(write=self._play))

    def say(self, pcm):
        self.hearing.wait(60)
        samples = Audio.from_pcm16(silence(0.3) + pcm + silence(1), RATE).samples.repeat(2)
        for block in np.array_split(samples, len(samples) // 1024):
            self._callback(block[:, None], len(block), None, None)

    def _play(self, block):
        time.sleep(len(block) / RATE)
        self.played += len(block) / RATE


@pytest.mark.parametrize("barge_in", [True, False])
def test_talk_is_a_conversation_that_can_be_interrupted(monkeypatch, office, speech, capsys, barge_in):
    monkeypatch.setitem(sys.modules, "sounddevice", devices := Devices())

    def caller():
        devices.say(speech("What is the capital of France?"))
        assert eventually(lambda: devices.played > 1)
        devices.say(speech("Wait, I have another question."))
        assert eventually(lambda: devices.played > (2.5 if barge_in else 4.99))

    async def converse():
        holding = asyncio.create_task(Dialogue(None, None, None, True, barge_in).hold(office.url, None))
        await asyncio.to_thread(caller)
        assert holding.cancel()

    asyncio.run(converse())
    printed = capsys.readouterr().out
    assert printed.count("You: sound") == printed.count(f"Reply: {ANSWER}") == 1 + barge_in
    second_turns = [lines for lines in office.prompts() if lines[2:] and lines[2].startswith("user: sound")]
    assert bool(second_turns) == barge_in
    if barge_in:
        assert second_turns[-1][1].startswith("assistant: word0 word1 word2 word3")
        assert "word10" not in second_turns[-1][1]


def test_without_devices_say_writes_a_file_and_talk_asks_for_one(monkeypatch, office, tmp_path):
    monkeypatch.setitem(sys.modules, "sounddevice", None)
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(commands.app, ["say", "Hello", "--url", office.url]).exit_code == 0
    assert (Audio.read("speech.wav").seconds, pitch(Audio.read("speech.wav"))) == (0.25, 440)
    assert "--in FILE" in str(CliRunner().invoke(commands.app, ["talk"]).exception)


def test_the_meter_follows_a_listener():
    times = iter([0, 0.25, 1.0, 3.0, 3.5])
    meter = PlaybackMeter(lambda: next(times))
    for _ in range(3):
        meter.add(1)
    assert str(meter) == "first audio 250 ms | buffer 0.5 s | real-time factor 1.00 | stalls 1"
