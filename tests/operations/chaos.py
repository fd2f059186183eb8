"""Clients that leave, cancel and stall, on a server whose own workers are being killed and
frozen.
"""

import asyncio
import base64
import collections
import contextlib
import json
import os
import random
import signal

import httpx
import numpy as np
import psutil
from websockets.asyncio.client import connect

from streamflow import Audio
from streamflow.client import wire
from streamflow.partitions.frontend.admission import Pacing
from tests.helpers import eventually
from tests.serving.embedded import EmbeddedServer

from . import drone

CLIENTS = 8
_HABITS = {"listen": 8, "leave": 2, "stall": 1, "cancel": 2, "raise": 1, "nan": 1}


def server_for_chaos(folder):
    """Two ranks, two replicas, and a cache that makes requests swap."""
    topology = drone.write_topology(
        folder, "tp_size: 2", "replicas: 2", "nodes: {mind: {kv_cache_tokens: 96}}"
    )
    return EmbeddedServer(topology, pacing=Pacing(max_wait=2))


def processes(server):
    return [
        psutil.Process(),
        *(psutil.Process(worker["pid"]) for worker in server.supervisor.health()),
    ]


class Chaos:
    def __init__(self, server, seed):
        self._server = server
        self._seed = seed
        self._begun = 0
        self.outcomes = collections.Counter()

    def run(self, requests, signals):
        """The `signals` are spread evenly over the requests.

        Then it checks that all has been given back.
        """
        descriptors = [process.num_fds() for process in processes(self._server)]
        asyncio.run(self._run(requests, signals))
        self._server.assert_nothing_held()

        def more_descriptors():
            return [
                each.num_fds() - before
                for each, before in zip(processes(self._server), descriptors, strict=True)
            ]

        assert eventually(lambda: max(more_descriptors()) <= 0), more_descriptors()

    async def _run(self, requests, signals):
        numbers = iter(range(self._begun, self._begun + requests))
        rng = random.Random(f"{self._seed} {self._begun}")
        moments = {
            self._begun + requests * n // (len(signals) + 1): each
            for n, each in enumerate(signals, 1)
        }
        self._begun += requests

        async def client():
            for number in numbers:
                if number in moments:
                    with contextlib.suppress(ProcessLookupError, IndexError):
                        ready = [
                            worker
                            for worker in self._server.supervisor.health()
                            if worker["state"] == "ready"
                        ]
                        os.kill(rng.choice(ready)["pid"], moments[number])
                outcome = await asyncio.wait_for(self._until_admitted(http, number), 120)
                self.outcomes[outcome] += 1
                # As a client would back off.
                while outcome == "unavailable" and not self._server.supervisor.ready:
                    await asyncio.sleep(0.1)

        async with httpx.AsyncClient(base_url=self._server.url, timeout=120) as http:
            await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def _until_admitted(self, http, number):
        """How many are refused depends on the machine's speed, so those ask again."""
        while (
            outcome := await self._request(http, random.Random(f"{self._seed}.{number}"))
        ) == "refused":
            await asyncio.sleep(0.1)
        return outcome

    async def _request(self, http, rng):
        (habit,) = rng.choices(list(_HABITS), list(_HABITS.values()))
        text = (
            f"{rng.randint(8, 40)} {rng.randrange(1000)} "
            f"{habit if habit in ('raise', 'nan') else ''}"
        )
        params = {"seed": 1} if rng.random() < 0.5 else {}
        over = self._over_a_socket if habit == "cancel" or rng.random() < 0.2 else self._over_http
        pieces = []
        ending = await over(http, text, params, habit, pieces)
        heard = np.concatenate([np.zeros(0), *pieces])
        expected = drone.expected(text)
        np.testing.assert_allclose(heard, expected[: len(heard)], atol=1e-4, rtol=0, err_msg=text)
        if ending == "done":
            assert len(heard) == len(expected) and habit not in ("raise", "nan"), text
        if isinstance(ending, str):
            return ending
        if ending["type"] == "unavailable_error":
            assert ending["code"] == "rate_limit_exceeded" or "Worker '" in ending["message"], (
                ending
            )
            return "refused" if ending["code"] else "unavailable"
        assert {"raise": "mind.think failed: IndexError", "nan": "NaN"}[habit] in ending[
            "message"
        ], ending
        return "failed alone"

    async def _over_http(self, http, text, params, habit, pieces):
        body = {"input": text, "response_format": "pcm", "stream_format": "sse", **params}
        async with http.stream("POST", "/v1/audio/speech", json=body) as response:
            if response.is_error:
                return json.loads(await response.aread())["error"]
            async for line in response.aiter_lines():
                match json.loads(line.removeprefix("data: ") or "{}"):
                    case {"type": "speech.audio.delta", "audio": audio}:
                        pieces.append(Audio.from_pcm16(base64.b64decode(audio), drone.RATE).samples)
                        if habit == "leave":
                            return "left"
                        await asyncio.sleep(0.3 * (habit == "stall" and len(pieces) == 1))
                    case {"type": "speech.audio.done"}:
                        return "done"
                    case {"error": error}:
                        return error
        raise AssertionError(f"{text!r} ended with no word")

    async def _over_a_socket(self, http, text, params, habit, pieces):
        async with connect(f"ws{self._server.url[4:]}/v1/stream", max_queue=1) as socket:
            await socket.send(
                json.dumps(
                    {"type": "start", "task": "speak", "inputs": {"text": text}, "params": params}
                )
            )
            while (message := json.loads(await socket.recv()))["type"] == "output":
                pieces.append(wire.decode_value(message["value"]).samples)
                if habit == "leave":
                    socket.transport.abort()
                    return "left"
                if habit == "cancel":
                    await socket.send(json.dumps({"type": "cancel"}))
                await asyncio.sleep(0.3 * (habit == "stall" and len(pieces) == 1))
            return message.get("error", message["type"])


SIGNALS = signal.SIGKILL, signal.SIGSTOP
