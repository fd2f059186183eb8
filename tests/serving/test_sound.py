"""The commands' use of speakers and microphone, against a stand-in for the sounddevice package."""

import asyncio
import contextlib
import json
import sys
import threading
import types

import numpy as np
import pytest
from typer.testing import CliRunner

from streamflow import Audio
from streamflow.cli import commands, dialogue
from streamflow.cli.echo import EchoCanceller
from streamflow.loadgen.meter import PlaybackMeter
from streamflow.media import vad
from tests.helpers import PATIENCE_SECONDS, Clock, eventually, run_command

from .caller import RATE, pitch
from .clerk import ANSWER

PARIS = (
    "The capital of France is Paris. It lies on the river Seine, and millions of people visit it "
    "every year."
)
OBJECTION = "Wait, I have another question."


def samples_of(pcm):
    return Audio.from_pcm16(pcm, RATE).samples


class Room:
    """What a microphone hears of the speakers: their sound, a little distorted, late, and with
    reverberation.
    """

    def __init__(self, gain, delay):
        self._random = np.random.default_rng(0)
        moments = np.arange(int(0.3 * RATE)) / RATE
        response = self._random.normal(size=len(moments)) * np.exp(-23 * moments)
        response *= 0.5 / np.linalg.norm(response)
        response[0] = 1
        response = np.pad(gain * response / np.linalg.norm(response), (int(delay * RATE), 0))
        self._spectrum = np.fft.rfft(response, 1 << 15)
        self._to_come = np.zeros(1 << 15)

    def hear(self, played):
        self._to_come += np.fft.irfft(np.fft.rfft(np.tanh(played), 1 << 15) * self._spectrum)
        heard = self._to_come[: len(played)] + self._random.normal(0, 0.001, len(played))
        self._to_come = np.pad(self._to_come[len(played) :], (0, len(played)))
        return heard.astype(np.float32)


class Devices:
    """Speakers, and a microphone at 48 kHz that picks up both them and what `say` is given.

    They move only in `run`, one block at a time, and wait for `took_block` after each.
    """

    PortAudioError = OSError

    def __init__(self):
        self.played = 0
        self.clock = Clock()
        self.took_block = threading.Semaphore(0)
        self._room = Room(gain=0.5, delay=0.1)
        self._said = []
        self._callback = None
        self._may_play = threading.Semaphore(0)
        self._has_played = threading.Semaphore(0)
        self._closed = False

    def InputStream(self, callback, **options):
        self._callback = callback
        return contextlib.nullcontext(types.SimpleNamespace(samplerate=48000.0))

    def OutputStream(self, **options):
        return contextlib.nullcontext(types.SimpleNamespace(write=self._play))

    def say(self, pcm):
        assert eventually(lambda: self._callback)
        self._said = list(samples_of(pcm))

    def run(self, seconds):
        until = self.clock.now + seconds
        while self.clock.now < until:
            self._may_play.release()
            assert self._has_played.acquire(timeout=PATIENCE_SECONDS)

    def close(self):
        self._closed = True
        self._may_play.release()
        self.took_block.release()

    def _play(self, block):
        if not self._closed:
            self._may_play.acquire()
        if self._closed:
            return
        self.clock.now += len(block) / RATE
        self.played += len(block) / RATE if block.any() else 0
        heard = self._room.hear(block)
        said = self._said[: len(block)]
        del self._said[: len(said)]
        heard[: len(said)] += np.array(said, np.float32)
        self._callback(heard.repeat(2)[:, None], 2 * len(heard), None, None)
        self.took_block.acquire()
        self._has_played.release()


@pytest.mark.parametrize(("barge_in", "objects"), [(True, True), (True, False), (False, True)])
@pytest.mark.slow
def test_talk_on_speakers_is_interrupted_by_a_person_only(
    monkeypatch, office, speech, capsys, barge_in, objects
):
    monkeypatch.setitem(sys.modules, "sounddevice", devices := Devices())
    monkeypatch.setattr(dialogue, "time", devices.clock)
    interrupted = barge_in and objects
    words = iter(np.tile(samples_of(speech(PARIS)), 3) + 1e-6)
    streams = {"out": "", "err": ""}

    class Speaking(dialogue.Dialogue):
        async def _send_microphone(self, socket):
            self.socket = socket
            await super()._send_microphone(socket)

        def _without_echo(self, block):
            cleaned = super()._without_echo(block)
            devices.took_block.release()
            return cleaned

        def _play(self, item_id, tones):  # the clerk's tones would never be taken for speech
            super()._play(item_id, Audio(np.fromiter(words, np.float32, len(tones.samples)), RATE))

    talk = Speaking(None, None, None, True, barge_in)

    def times_printed(text):
        for name, more in zip(streams, capsys.readouterr(), strict=True):
            streams[name] += more
        return sum(stream.count(text) for stream in streams.values())

    def catch_up():
        """Waits until the server has heard all so far. `talk` prints a line for each update."""
        before = times_printed("Listening")
        update = talk.socket.send(json.dumps({"type": "session.update", "session": {}}))
        asyncio.run_coroutine_threadsafe(update, talk.socket.loop).result()
        assert eventually(lambda: times_printed("Listening") > before)

    def let_pass(seconds):
        for _ in range(2 * seconds):
            devices.run(0.5)
            catch_up()

    def caller():
        devices.say(speech("What is the capital of France?"))
        assert eventually(lambda: times_printed("Listening"))
        devices.run(3)
        assert eventually(lambda: times_printed("Reply"))
        let_pass(1)
        if objects:
            devices.say(speech(OBJECTION))
        if interrupted:
            let_pass(2)
            devices.run(1)
            assert eventually(lambda: times_printed("Reply") == 2)
        else:
            let_pass(5)
            assert devices.played > 4.99
            office.assert_nothing_held()
        catch_up()
        return streams["out"]

    async def converse():
        holding = asyncio.create_task(talk.hold(office.url, None))
        try:
            printed = await asyncio.to_thread(caller)
        finally:
            devices.close()
        assert holding.cancel()
        return printed

    printed = asyncio.run(converse())
    assert (
        printed.count("You: sound")
        == printed.count(f"Reply: {ANSWER}")
        == (2 if interrupted else 1)
    )
    second_turns = [
        lines for lines in office.prompts() if lines[2:] and lines[2].startswith("user: sound")
    ]
    assert bool(second_turns) == interrupted
    if interrupted:
        assert second_turns[-1][1].startswith("assistant: word0 word1 word2 word3")
        assert "word16" not in second_turns[-1][1]


@pytest.mark.parametrize(("gain", "delay"), [(0, 0), (0.1, 0.03), (0.5, 0.4), (1, 0.1)])
def test_an_echo_is_not_speech_and_a_person_over_it_is(speech, gain, delay):
    reply = np.pad(samples_of(speech(PARIS)), (2 * RATE, RATE))
    reply = reply[: len(reply) // 480 * 480]

    def converse(said):
        """The milliseconds of speech that the server would find, and what the speakers played."""
        canceller = EchoCanceller(RATE)
        room = Room(gain, delay)
        cleaned = []
        played = []
        for block, voice in zip(reply.reshape(-1, 480), said.reshape(-1, 480), strict=True):
            played.append(canceller.to_play(block))
            cleaned.append(canceller.clean(Audio(room.hear(played[-1]) + voice, RATE)))
        probabilities = vad.SpeechMeter(RATE).measure(Audio.join(cleaned))
        return vad.FRAME_MS * sum(each > 0.5 for each in probabilities), np.concatenate(played)

    said = np.zeros_like(reply)
    speech_ms, played = converse(said)
    assert speech_ms < vad.MIN_SPEECH_MS and np.array_equal(played, reply)
    person = samples_of(speech(OBJECTION))
    said[4 * RATE : 4 * RATE + len(person)] = person
    assert converse(said)[0] > 640


def test_commands_say_when_text_is_not_utf8(office, tmp_path):
    def failure(*arguments):
        return str(CliRunner().invoke(commands.app, list(map(str, arguments))).exception)

    say = ["--url", office.url, "--out", tmp_path / "out.wav"]
    assert failure("say", "caf\udce9", *say).startswith(
        "The text is not UTF-8: it has the byte 0xe9 at position 3"
    )
    assert "--body is not UTF-8" in failure("bench", office.url, "--body", '{"a": "\udce9"}')
    for encoding in ("latin-1", "utf-16", "utf-16-le"):
        (path := tmp_path / "prompts.txt").write_text("Un café", encoding)
        assert "prompts.txt is not UTF-8" in failure("bench", office.url, "--prompts", path)
    piped = run_command("say", "-", *say, input="Good.\nUn café", encoding="latin-1")
    assert piped.returncode == 1
    assert "error: Standard input is not UTF-8: it has the byte 0xe9 at position 12" in piped.stderr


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
