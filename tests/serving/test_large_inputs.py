"""Messages of any size are read in slices, with the results that `json` and `base64` would give."""

import asyncio
import base64
import io
import json
import random

import httpx
import numpy as np
import pytest
from PIL import Image
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.server import ServerProtocol
from websockets.sync.client import connect

from streamflow import RequestError, encoding
from streamflow.media import pictures
from streamflow.server import fragments, sliced_json
from tests.damage import garbled

from .caller import Caller, text_of
from .clerk import ANSWER

HELLO = '"messages": [{"role": "user", "content": "Hi"}]'
JUNK = "[" + '0, [], {"a": "]"}, ' * 200_000 + "0]"


@pytest.fixture
def narrow(monkeypatch):
    async def at_once():
        pass

    monkeypatch.setattr(sliced_json, "_WINDOW", 40)
    monkeypatch.setattr(sliced_json, "_STRING_WINDOW", 40)
    monkeypatch.setattr(sliced_json, "give_way", at_once)


def random_value(rng, depth=0):
    def text(most):
        return "".join(rng.choices('ab\\"u,:[]{} \né€😀', k=rng.randrange(most)))

    match rng.randrange(2 if depth > 3 else 4):
        case 0:
            return rng.choice([None, True, -1.5e10, 7, [], {}])
        case 1:
            return text(rng.choice([4, 90]))
        case 2:
            return [random_value(rng, depth + 1) for _ in range(rng.randrange(5))]
    return {text(20): random_value(rng, depth + 1) for _ in range(rng.randrange(5))}


def test_slices_agree_with_the_standard_parser(narrow):
    async def check(rng):
        value = {"x": random_value(rng), "y": random_value(rng)}
        data = json.dumps(
            value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 0, 30])
        ).encode()
        assert await sliced_json.parse_object(data) == value
        damaged = garbled(rng, data, [b",", b"]", b"}", b"[", b'"', b"\\", b":", b" ", b"\\ud83d"])
        try:
            expected = json.loads(damaged.decode())
        except ValueError:
            expected = None
        if isinstance(expected, dict):
            assert await sliced_json.parse_object(damaged) == expected
        else:
            with pytest.raises(RequestError):
                await sliced_json.parse_object(damaged)

    async def check_all():
        for seed in range(1000):
            await check(random.Random(seed))

    asyncio.run(check_all())


def test_base64_in_slices(monkeypatch):
    monkeypatch.setattr(encoding, "_BASE64_SLICE", 7)
    monkeypatch.setattr(sliced_json, "_BASE64_SLICE", 6)
    for size in range(30):
        data = random.Random(size).randbytes(size)
        text = base64.b64encode(data).decode()
        assert encoding.from_base64(text) == data
        assert (
            encoding.from_base64(
                " \n".join(base64.urlsafe_b64encode(data).decode().rstrip("=")), 0, True
            )
            == data
        )
        assert json.loads(asyncio.run(sliced_json.dump([memoryview(data)] * 2))) == [text, text]
    for bad in ("AAA=AAAA", "AAAAAA==AAAA", "AAAAA", "AAAA AAAA", "é", "AA" + "=" * 40):
        with pytest.raises(ValueError):
            encoding.from_base64(bad)


def test_large_frames_become_fragments_of_the_same_messages(monkeypatch):
    monkeypatch.setattr(fragments, "_FRAGMENT_BYTES", 128)
    rng = random.Random(0)
    payloads = [rng.randbytes(size) for size in (0, 5, 126, 128, 129, 256, 1001, 70_000)]
    frames = [
        Frame(Opcode.BINARY, payloads[-2], fin=False),
        Frame(Opcode.PING, b""),
        Frame(Opcode.CONT, payloads[-3]),
    ]
    frames += [Frame(Opcode.BINARY, payload) for payload in payloads]
    sent = io.BytesIO(b"".join(frame.serialize(mask=True) for frame in frames))
    fragmenter = fragments.Fragmenter(1 << 20)
    server = ServerProtocol(state=State.OPEN)
    while data := sent.read(rng.choice([1, 3, 300])):
        server.receive_data(fragmenter.feed(data))
    messages = [b""]
    for frame in server.events_received():
        assert len(frame.data) <= 128
        messages[-1] += frame.data
        if frame.fin and frame.opcode is not Opcode.PING:
            messages.append(b"")
    assert messages == [payloads[-2] + payloads[-3], *payloads, b""]


@pytest.mark.parametrize("mode", ["RGBA", "P", "LA", "1"])
def test_an_image_is_the_same_in_strips(monkeypatch, mode):
    monkeypatch.setattr(pictures, "_STRIP_PIXELS", 70)
    pixels = np.random.default_rng(0).integers(0, 256, (20, 10, 4), np.uint8)
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "PNG")
    expected = Image.alpha_composite(
        Image.new("RGBA", (10, 20), "white"), Image.open(file).convert("RGBA")
    )
    assert pictures.read_image(file.getvalue()).tobytes() == expected.convert("RGB").tobytes()


@pytest.fixture
def parsed_sizes(monkeypatch):
    """The length of each text that the server gives to `json.loads`, which holds the GIL
    throughout.
    """
    sizes = []
    loads = json.loads
    monkeypatch.setattr(
        json, "loads", lambda text, **options: sizes.append(len(text)) or loads(text, **options)
    )
    return sizes


def chat(office, body):
    reply = httpx.post(f"{office.url}/v1/chat/completions", content=body, timeout=120).json()
    return (
        reply["error"]["message"] if "error" in reply else reply["choices"][0]["message"]["content"]
    )


def test_what_is_ignored_may_be_large_and_is_never_parsed_at_once(office, parsed_sizes):
    assert chat(office, f'{{"junk": {JUNK}, {HELLO}, "more": "{"é" * 3_000_000}"}}') == ANSWER
    assert (
        chat(office, f'{{"messages": [{{"junk": {JUNK}, "role": "user", "content": "Hi"}}]}}')
        == ANSWER
    )
    with Caller(office) as caller:
        caller.send_raw(f'{{"junk": {JUNK}, "type": "input_audio_buffer.clear"}}')
        caller.expect("input_audio_buffer.cleared")
        assert text_of(caller.ask("Hi")[-1]) == ANSWER
    assert max(parsed_sizes) < 300_000


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (f'"messages": {JUNK}', "limit of 200,000 values"),
        (f'{HELLO}, "stop": {JUNK}', "limit of 200,000 values"),
        (
            f'{HELLO}, "tools": [{{"name": "f", "parameters": {{"a": {[0] * 30_000}}}}}]',
            "limit of 10,000 values",
        ),
        (
            f'{HELLO}, "tools": [{{"name": "f", "description": "{"a" * 3_000_000}"}}]',
            "limit of 2,000,000 characters",
        ),
        (
            f'"messages": [{{"role": "user", "content": "{"é" * 3_000_000}"}}]',
            "limit of 2,000,000 characters",
        ),
        (f'{HELLO}, "junk": {"[" * 1_000_000}', "nested more than 64 deep"),
        (f'{HELLO}, "junk": {JUNK[:-1]},]', "Not valid JSON"),
    ],
    ids=range(7),
)
def test_what_is_read_has_limits(office, fields, cause):
    assert cause in chat(office, f"{{{fields}}}")


def test_a_stream_input_past_the_limit_ends_only_its_request(office):
    with connect(f"ws{office.url[4:]}/v1/stream") as socket:
        socket.send(f'{{"type": "start", "id": 1, "task": "report", "inputs": {{"x": {JUNK}}}}}')
        reply = json.loads(socket.recv(60))
    assert reply["id"] == 1 and "limit of 200,000 values" in reply["error"]["message"]


@pytest.mark.parametrize("name", ["latin-1", "utf-16", "utf-16-le", "utf-32-be"])
def test_text_that_is_not_utf8_is_called_so(office, name):
    data = '{"input": "Un café"}'.encode(name)
    for route in ("audio/speech", "chat/completions", "realtime/client_secrets"):
        assert "The body is not UTF-8" in httpx.post(f"{office.url}/v1/{route}", content=data).text
    form = {"file": b"RIFF", "prompt": (None, "Un café".encode(name))}
    assert (
        "'prompt' is not UTF-8"
        in httpx.post(f"{office.url}/v1/audio/transcriptions", files=form).text
    )
    with connect(f"ws{office.url[4:]}/v1/stream") as socket:
        socket.send(data, text=True)
        assert "The message is not UTF-8" in socket.recv(30)


def test_a_byte_order_mark_is_skipped(office):
    assert chat(office, f"{{{HELLO}}}".encode("utf-8-sig")) == ANSWER
