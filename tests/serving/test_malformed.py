"""Whatever comes down a socket gets an answer that blames the request, and leaves the server as it
was.
"""

import base64
import collections
import json
import random

import msgpack
import numpy as np
import pytest
from websockets.sync.client import connect

from streamflow import RequestError
from streamflow.server import openpi
from tests.damage import ODD, garbled, reshaped, within_megabytes

from .caller import Caller, text_of, user_text
from .clerk import ANSWER

SOUND = base64.b64encode(bytes(range(200)) * 48).decode()
TOOL = {"type": "function", "name": "look_up", "description": "", "parameters": {"type": "object"}}
TURNS = {
    "type": "server_vad",
    "threshold": 0.5,
    "silence_duration_ms": 500,
    "prefix_padding_ms": 300,
}
AUDIO = {
    "input": {
        "format": {"type": "audio/pcm", "rate": 24000},
        "turn_detection": TURNS,
        "transcription": {"prompt": ""},
    },
    "output": {"voice": "low", "speed": 1.0, "format": {"type": "audio/pcmu"}},
}
EVENTS = [
    {
        "type": "session.update",
        "session": {"type": "realtime", "instructions": "x", "audio": AUDIO, "tools": [TOOL]},
    },
    {"type": "input_audio_buffer.append", "event_id": "e", "audio": SOUND},
    {
        "type": "conversation.item.create",
        "item": user_text("Hi") | {"id": "a"},
        "previous_item_id": "root",
    },
    {
        "type": "conversation.item.create",
        "item": {"type": "function_call_output", "call_id": "c", "output": "x"},
    },
    {"type": "conversation.item.truncate", "item_id": "a", "content_index": 0, "audio_end_ms": 5},
    {"type": "conversation.item.delete", "item_id": "a"},
    {
        "type": "response.create",
        "response": {
            "conversation": "none",
            "input": [user_text("Hi")],
            "max_output_tokens": 2,
            "metadata": {"a": "b"},
        },
    },
]
STARTS = [
    {
        "task": "speak",
        "inputs": {"text": "Hi"},
        "params": {"seed": 1, "voice": "low"},
        "streaming": [],
    },
    {"task": "transcribe", "inputs": {"audio": {"kind": "audio", "rate": 24000, "data": SOUND}}},
    {
        "task": "chat",
        "inputs": {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
    },
    {
        "task": "report",
        "inputs": {"x": {"kind": "array", "dtype": "<f4", "shape": [4, 600], "data": SOUND}},
    },
]


def spoilt(rng, message):
    if rng.random() < 0.2:
        return garbled(rng, json.dumps(message).encode()).decode(errors="replace")
    return json.dumps(reshaped(rng, message))


def blames_the_request(error):
    return error["type"] == "invalid_request_error" and 10 < len(error["message"]) < 1000


def test_realtime_events(office):
    rng = random.Random(0)
    errors = []
    with within_megabytes(64), connect(f"ws{office.url[4:]}/v1/realtime") as socket:
        for _ in range(600):
            socket.send(spoilt(rng, rng.choice(EVENTS)))
            socket.send(json.dumps({"type": "input_audio_buffer.clear"}))
            while (event := json.loads(socket.recv(30)))["type"] != "input_audio_buffer.cleared":
                errors += [event["error"]] if event["type"] == "error" else []
    assert len(errors) > 300 and [error for error in errors if not blames_the_request(error)] == []
    with Caller(office) as caller:
        assert text_of(caller.ask("Hi")[-1]) == ANSWER


def test_stream_messages(office):
    rng = random.Random(0)
    endings = collections.Counter()
    with within_megabytes(64), connect(f"ws{office.url[4:]}/v1/stream") as socket:
        for _ in range(400):
            socket.send(text := spoilt(rng, {"type": "start", "id": 1} | rng.choice(STARTS)))
            while (message := json.loads(socket.recv(30)))["type"] == "output":
                pass
            endings[message["type"]] += 1
            # The clerk itself trips over a message with no words.
            assert (
                message["type"] == "done"
                or blames_the_request(message["error"])
                or message["error"]["message"].startswith("desk.plan failed")
            ), text[:300]
    assert endings["done"] > 10 and endings["error"] > 200


def test_a_connection_has_a_bounded_number_of_requests(office):
    with connect(f"ws{office.url[4:]}/v1/stream") as socket:
        for number in range(257):
            socket.send(
                json.dumps(
                    {"type": "start", "id": number, "task": "transcribe", "streaming": ["audio"]}
                )
            )
        refusal = json.loads(socket.recv(30))
    assert (refusal["id"], refusal["error"]["code"]) == (256, "rate_limit_exceeded")


def test_openpi_frames():
    rng = random.Random(0)
    refused = 0
    observation = {
        "state": openpi._encode(np.ones((2, 3), np.float32)),
        "prompt": "lift",
        "more": [1, {"a": 2.0}],
    }
    odd = [
        *(each for each in ODD if each not in (10**30, "\ud800")),
        b"",
        "O",
        "(9999999999,)f8",
        [2**40, 2**40],
    ]
    claims = [
        b"\xdd\xff\xff\xff\xff",
        b"\xdf\xff\xff\xff\xff",
        b"\xc6\x7f\xff\xff\xff",
        b"\x91" * 2000,
    ]
    with within_megabytes(8):
        for _ in range(3000):
            whole = msgpack.packb(reshaped(rng, observation, odd))
            try:
                openpi._read(garbled(rng, whole, claims) if rng.random() < 0.5 else whole)
            except RequestError as error:
                refused += 1
                assert 20 < len(str(error)) < 300
    assert 1000 < refused < 3000
    with pytest.raises(RequestError, match="binary frame"):
        openpi._read(b"{}")
    with pytest.raises(RequestError, match="limit of 200,000 values"):
        openpi._read(msgpack.packb([[0] * 4096] * 4096))
