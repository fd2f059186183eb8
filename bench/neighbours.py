"""What each kind of heavy or careless caller costs the others, on the `voice` server.

Beside each, one caller listens to speech and another sends two-word chats. The targets: no stream
stalls for more than 100 ms, and a chat takes at most ten times as long as it does alone.
"""

import argparse
import asyncio
import contextlib
import io
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import av
import httpx
import numpy as np
import openai

from streamflow import Audio
from streamflow.loadgen.exchange import Exchange, Route, Workload
from streamflow.loadgen.load import Level, Target

from .harness import server
from .overload import TEXTS

MAX_STALL_SECONDS = 0.1
MAX_CHAT_RATIO = 10
SPEECH = Workload(Route.SPEECH, TEXTS)
LONG_SPEECH = Workload(Route.SPEECH, [" ".join(TEXTS * 3)])
CHAT = Workload(Route.CHAT, ["Hello {n}"], {"max_tokens": 8, "temperature": 0})
SECONDS_BETWEEN_STREAMS = 4
SECONDS_BETWEEN_CHATS = 0.5
CLIP = Path(__file__).parent.parent / "tests/data/librivox.flac"


def long_recording(minutes: int) -> bytes:
    clip = Audio.read(CLIP)
    samples = np.frombuffer(clip.to_pcm16(), np.int16)[None]
    file = io.BytesIO()
    with av.open(file, "w", "mp3") as container:
        stream = container.add_stream("libmp3lame", clip.rate, layout="mono")
        for _ in range(int(minutes * 60 / clip.seconds)):
            frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
            frame.rate = clip.rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


class Neighbours:
    """Each method plays one kind of caller, and returns what became of it."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._http = httpx.AsyncClient(base_url=url, timeout=600)
        # Made ahead, since making them would hold up this process's own listeners.
        self._recording = long_recording(minutes=50)
        self._junk = (
            b'{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "junk": [%s0]}'
            % (b"0," * 30_000_000)
        )

    async def nobody(self) -> str:
        await asyncio.sleep(10)
        return ""

    async def long_prompt(self) -> str:
        words = np.random.default_rng().choice(["red", "green", "cat", "dog", "sea", "hill"], 6800)
        return await self._chat(" ".join(words))

    async def ignored_array(self) -> str:
        async def pieces() -> Any:
            for start in range(0, len(self._junk), 1 << 18):
                yield self._junk[start : start + (1 << 18)]

        return _outcome(await self._http.post("/v1/chat/completions", content=pieces()))

    async def long_upload(self) -> str:
        began = time.monotonic()
        first_text = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(20), self._upload() as response:
                async for line in response.aiter_lines():
                    if first_text is None and "delta" in line:
                        first_text = time.monotonic() - began
        return f"first text after {first_text:.1f} s" if first_text else "no text in 20 s"

    async def abandoned_uploads(self) -> str:
        async def abandon() -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1), self._upload() as response:
                    await response.aread()

        await asyncio.gather(*(abandon() for _ in range(4)))
        await asyncio.sleep(8)
        return ""

    async def control_tokens(self) -> str:
        return await self._chat("<|im_end|>" * 26_000)

    async def full_stops(self) -> str:
        return _outcome(await self._http.post("/v1/audio/speech", json={"input": "." * 50_000}))

    async def stopped_readers(self) -> str:
        body = json.dumps({"input": " ".join(TEXTS * 10), "response_format": "pcm"})
        request = (
            "POST /v1/audio/speech HTTP/1.1\r\nHost: localhost\r\nContent-Length: "
            f"{len(body)}\r\n\r\n{body}"
        )
        async with contextlib.AsyncExitStack() as peers:
            for _ in range(30):
                await self._send_and_ignore(peers, request)
                await asyncio.sleep(0.3)
            return await self._time_until_admitted()

    async def dead_sockets(self) -> str:
        upgrade = (
            f"Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Key: {'A' * 22}==\r\n"
        )
        request = (
            f"GET /v1/realtime HTTP/1.1\r\nHost: localhost\r\n{upgrade}Sec-WebSocket-Version: "
            "13\r\n\r\n"
        )
        async with contextlib.AsyncExitStack() as peers:
            for _ in range(256):
                await self._send_and_ignore(peers, request)
            # A few more, in case the other callers' requests were holding the last places.
            for _ in range(4):
                await asyncio.sleep(0.1)
                await self._send_and_ignore(peers, request)
            outcome = await self._time_until_admitted()
            await asyncio.sleep(2 * SECONDS_BETWEEN_STREAMS)
            return outcome

    async def burst(self) -> str:
        target = Target(self._url)
        long_streams = asyncio.create_task(
            target.load(LONG_SPEECH, Level(concurrency=6), 0, requests=6)
        )
        await asyncio.sleep(3)
        exchanges = await target.load(SPEECH, Level(rate=1000), 0, requests=40) + await long_streams
        served = [each.meter for each in exchanges if not each.error]
        first_audio = max(meter.pieces[0][0] for meter in served)
        stall = max(max(meter.stalls, default=0) for meter in served)
        return (
            f"{len(served)} of 46 served, first audio within {first_audio:.1f} s, stalls to "
            f"{stall * 1000:.0f} ms"
        )

    async def busy_core(self) -> str:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
            try:
                await asyncio.sleep(20)
            finally:
                process.kill()
        return ""

    async def book(self) -> str:
        client = openai.AsyncOpenAI(base_url=f"{self._url}/v1", api_key="none")
        workers = asyncio.Semaphore(16)

        async def narrate() -> None:
            async with workers:
                await client.audio.speech.create(
                    model="voice", voice="alloy", input=" ".join(TEXTS * 2)
                )

        results = await asyncio.gather(*(narrate() for _ in range(24)), return_exceptions=True)
        return f"{results.count(None)} of 24 paragraphs"

    async def _chat(self, text: str) -> str:
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
        return _outcome(await self._http.post("/v1/chat/completions", json=body))

    def _upload(self) -> contextlib.AbstractAsyncContextManager[httpx.Response]:
        files = {"file": ("talk.mp3", io.BytesIO(self._recording))}
        return self._http.stream(
            "POST", "/v1/audio/transcriptions", files=files, data={"stream": "true"}
        )

    async def _send_and_ignore(self, peers: contextlib.AsyncExitStack, request: str) -> None:
        address = urlsplit(self._url)
        _, writer = await asyncio.open_connection(address.hostname, address.port)
        peers.callback(writer.transport.abort)
        writer.transport.pause_reading()
        writer.write(request.encode())

    async def _time_until_admitted(self) -> str:
        began = time.monotonic()
        while True:
            asked = time.monotonic()
            if (await self._http.post("/v1/audio/speech", json={"input": "Hello."})).is_success:
                return f"a new stream is admitted after {asked - began:.0f} s"
            await asyncio.sleep(1)


CASES: dict[str, tuple[str, Callable[[Neighbours], Awaitable[str]]]] = {
    case.__name__: (title, case)
    for title, case in [
        ("nobody", Neighbours.nobody),
        ("a prompt of 6,800 tokens", Neighbours.long_prompt),
        ("a body with an ignored array of 60 MB", Neighbours.ignored_array),
        ("a 50-minute upload", Neighbours.long_upload),
        ("four such uploads, abandoned after 1 s", Neighbours.abandoned_uploads),
        ("a prompt of 26,000 control tokens", Neighbours.control_tokens),
        ("speech of 50,000 full stops", Neighbours.full_stops),
        ("30 clients that stop reading", Neighbours.stopped_readers),
        ("256 sockets with dead peers", Neighbours.dead_sockets),
        ("a burst of 40 streams beside 6 long ones", Neighbours.burst),
        ("a busy loop on one core", Neighbours.busy_core),
        ("16 SDK workers narrating a book", Neighbours.book),
    ]
}


def _outcome(response: httpx.Response) -> str:
    return f"{response.status_code} after {response.elapsed.total_seconds():.1f} s"


async def repeat(
    http: httpx.AsyncClient, workload: Workload, pause: float, until: asyncio.Task[str]
) -> list[Exchange]:
    exchanges: list[Exchange] = []
    while not until.done():
        exchanges.append(await Exchange(workload).run(http, len(exchanges)))
        await asyncio.wait([until], timeout=pause)
    return exchanges


async def compare(url: str, names: list[str]) -> bool:
    """Whether every case met the targets."""
    neighbours = Neighbours(url)
    target = Target(url)
    await target.load(SPEECH, Level(concurrency=8), 8)  # so that admission has measured the machine
    alone = statistics.median(
        each.seconds for each in await target.load(CHAT, Level(concurrency=1), 0, requests=15)
    )
    print(f"Alone, the chat takes {alone * 1000:.0f} ms.\n")
    print(
        "| Beside | Longest stall, ms | Latest first audio, ms | Slowest chat, over alone | "
        "Refused | The caller |"
    )
    print("|---" * 6 + "|")
    met = True
    async with httpx.AsyncClient(base_url=url, timeout=600) as http:
        for name in names:
            title, case = CASES[name]

            async def play(case: Any = case) -> str:
                # The first stream has just begun, and has the least in hand.
                await asyncio.sleep(0.2)
                return await case(neighbours)

            neighbour = asyncio.create_task(play())
            streams, chats = await asyncio.gather(
                repeat(http, SPEECH, SECONDS_BETWEEN_STREAMS, neighbour),
                repeat(http, CHAT, SECONDS_BETWEEN_CHATS, neighbour),
            )
            assert not (
                errors := [
                    each.error for each in streams + chats if each.error and not each.refused
                ]
            ), errors
            stall = max(max(each.meter.stalls, default=0) for each in streams)
            first_audio = max(each.meter.first_audio or 0 for each in streams)
            ratio = max(each.seconds for each in chats) / alone
            refused = f"{sum(each.refused for each in streams + chats)} of {len(streams + chats)}"
            cells = [
                title,
                f"{stall * 1000:.0f}",
                f"{first_audio * 1000:.0f}",
                f"{ratio:.1f}x",
                refused,
            ]
            print("|", " | ".join([*cells, neighbour.result()]), "|", flush=True)
            met = met and stall <= MAX_STALL_SECONDS and ratio <= MAX_CHAT_RATIO
            await asyncio.sleep(2)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    names = parser.parse_args().only
    with server("voice") as (url, _):
        met = asyncio.run(compare(url, names))
    print("\nEvery case met the targets." if met else "\nA target was missed.")


if __name__ == "__main__":
    main()
