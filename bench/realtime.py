"""The time from the end of speech to the first audio, on a Realtime call's turns 1 and 10."""

import argparse
import asyncio
import base64
import json
import time

from websockets.asyncio.client import ClientConnection, connect

from streamflow import Client

from .harness import HEADER, row, server
from .voice import spoken
from .voice_peers import QUESTIONS

_BYTES_PER_MS = 48
_BLOCK_MS = 20
_SILENCE_MS = 500
_PAUSE_SECONDS = 1


class Call:
    """Its microphone runs in real time throughout."""

    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket
        self._unsaid = bytearray()
        self._began = time.perf_counter()

    async def run_microphone(self) -> None:
        size = _BLOCK_MS * _BYTES_PER_MS
        sent_ms = 0
        while True:
            sent_ms += _BLOCK_MS
            await asyncio.sleep(self._began + sent_ms / 1000 - time.perf_counter())
            block = self._unsaid[:size].ljust(size, b"\0")
            self._unsaid = self._unsaid[size:]
            await self.send("input_audio_buffer.append", audio=base64.b64encode(block).decode())

    async def send(self, event_type: str, **fields: object) -> None:
        await self._socket.send(json.dumps({"type": event_type, **fields}))

    async def turn(self, question: bytes) -> tuple[float, int]:
        """The wait in milliseconds, and the tokens in the prompt."""
        await asyncio.sleep(_PAUSE_SECONDS)
        self._unsaid += question
        speech_ended_ms = 0.0
        first_audio_ms = 0.0
        while True:
            match json.loads(await self._socket.recv()):
                case {"type": "input_audio_buffer.speech_stopped", "audio_end_ms": end}:
                    speech_ended_ms = end - _SILENCE_MS
                case {"type": "response.output_audio.delta"}:
                    first_audio_ms = first_audio_ms or (time.perf_counter() - self._began) * 1000
                case {"type": "response.done", "response": {"output": [item], "usage": usage}}:
                    # Saying that all of it was heard saves the time that playing it would take.
                    await self.send(
                        "conversation.item.truncate", item_id=item["id"], audio_end_ms=10**7
                    )
                    return first_audio_ms - speech_ended_ms, usage["input_tokens"]
                case {"type": "error" | "response.done"} as event:
                    raise SystemExit(event)


async def converse(url: str, questions: list[bytes]) -> list[tuple[float, int]]:
    async with connect(f"ws{url[4:]}/v1/realtime") as socket:
        call = Call(socket)
        heard = {"transcription": {}, "turn_detection": {"silence_duration_ms": _SILENCE_MS}}
        await call.send(
            "session.update",
            session={"temperature": 0, "max_output_tokens": 64, "audio": {"input": heard}},
        )
        microphone = asyncio.create_task(call.run_microphone())
        turns = [await call.turn(question) for question in questions]
        microphone.cancel()
        return turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=5, choices=range(1, len(QUESTIONS) + 1))
    parser.add_argument("--topology", default="voice")
    arguments = parser.parse_args()
    with server(arguments.topology) as (url, _):
        asyncio.run(converse(url, [spoken(Client(url), "Are you ready?").to_pcm16()]))
        questions = [spoken(Client(url), question).to_pcm16() for question in QUESTIONS]
        # Each call opens with a question of its own, and asks the same again as its tenth.
        calls = [
            asyncio.run(converse(url, (questions * 2)[start : start + 10]))
            for start in range(arguments.calls)
        ]
    first, first_sizes = zip(*(call[0] for call in calls), strict=True)
    tenth, tenth_sizes = zip(*(call[9] for call in calls), strict=True)
    print(HEADER)
    row("End of speech to first audio on the tenth turn, ms", tenth, "the first turn", first)
    row("Tokens in the prompt of the tenth turn", tenth_sizes, "the first turn", first_sizes)


if __name__ == "__main__":
    main()
