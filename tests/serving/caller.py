"""A Realtime client on the official SDK, which holds every event to the SDK's own types."""

import base64
import contextlib
import itertools
import json
import queue
import threading

import numpy as np
import openai
import pydantic
import soxr
from openai.types.realtime import RealtimeServerEvent

from streamflow import Audio

RATE = 24000
EVENT = pydantic.TypeAdapter(RealtimeServerEvent)
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"


def sdk_for(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def silence(seconds):
    return bytes(2 * round(seconds * RATE))


def pcm(audio):
    return Audio(soxr.resample(audio.samples, audio.rate, RATE), RATE).to_pcm16()


def cough():
    """Two bursts of noise, each dying away."""
    time = np.arange(RATE // 4) / RATE
    noise = np.convolve(np.random.default_rng(0).normal(size=len(time)), np.ones(6) / 6, "same")
    return Audio(np.tile(noise * np.exp(-time * 18), 2), RATE).to_pcm16()


def pitch(audio):
    return round(np.abs(np.fft.rfft(audio.samples[: audio.rate], audio.rate)).argmax())


def user_text(text):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def kinds(events):
    return [kind for kind, _ in itertools.groupby(event["type"] for event in events)]


def audio_of(events):
    return b"".join(
        base64.b64decode(event["delta"]) for event in of_type(events, "response.output_audio.delta")
    )


def text_of(done):
    """What a response.done, or an event with an item, says."""
    (content,) = (done["response"]["output"][0] if "response" in done else done["item"])["content"]
    return content.get("transcript", content.get("text"))


def recital(caller):
    """The conversation so far, as the clerk has been given it."""
    return text_of(caller.ask("recite", output_modalities=["text"])[-1]).split(" | ")


class Caller:
    def __init__(self, server, key="none", query=None, **session):
        self._cleanup = contextlib.ExitStack()
        sdk = self._cleanup.enter_context(sdk_for(server, key))
        options = {"extra_query": query} if query else {"model": "gpt-realtime"}
        self._connection = self._cleanup.enter_context(sdk.realtime.connect(**options))
        self._arrived = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()
        self.events = []
        self.session = self.expect("session.created")["session"]
        if session:
            self.update(**session)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def send(self, kind, **fields):
        self.send_raw(json.dumps({"type": kind, **fields}))

    def send_raw(self, text):
        self._connection.send_raw(text)

    def until(self, kind):
        """The events up to the next of this type. Any error that is not awaited fails the test."""
        start = len(self.events)
        while len(self.events) == start or self.events[-1]["type"] != kind:
            raw = self._arrived.get(timeout=120)
            assert raw is not None, "the connection closed"
            assert len(raw) < 2**20
            EVENT.validate_json(raw, strict=True)
            self.events.append(event := json.loads(raw))
            assert event["type"] != "error" or kind == "error", event
        return self.events[start:]

    def expect(self, kind):
        return self.until(kind)[-1]

    def refused(self, kind, **fields):
        self.send(kind, event_id="mine", **fields)
        error = self.expect("error")["error"]
        assert error["event_id"] == "mine"
        return error

    def update(self, **session):
        self.send("session.update", session={"type": self.session["type"], **session})
        self.session = self.expect("session.updated")["session"]
        return self.session

    def sync(self):
        """The events that what was sent so far has caused at once."""
        self.send("session.update", session={})
        return self.until("session.updated")[:-1]

    def append(self, data, size=4800):
        for start in range(0, len(data), size):
            self.send(
                "input_audio_buffer.append",
                audio=base64.b64encode(data[start : start + size]).decode(),
            )

    def say(self, data):
        self.append(silence(0.3) + data + silence(0.8))

    def ask(self, text, **response):
        self.send("conversation.item.create", item=user_text(text))
        self.send("response.create", response=response)
        return self.until("response.done")

    def retrieve(self, item_id):
        self.send("conversation.item.retrieve", item_id=item_id)
        return self.expect("conversation.item.retrieved")

    def _read(self):
        with contextlib.suppress(Exception):
            while True:
                self._arrived.put(self._connection.recv_bytes())
        self._arrived.put(None)
