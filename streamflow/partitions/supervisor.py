"""A running topology: its fleet of workers, and the conductor that feeds them, on an asyncio loop."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ..errors import StreamflowError, UnavailableError
from ..topology import Topology
from ..transport.arena import create_arena, map_arena
from ..transport.link import RETRY_SECONDS, Address
from ..transport.postbox import Message, Postbox
from .conductor import Conductor, Watcher
from .fleet import Fleet, Member
from .gauges import Gauges
from .host import FRONT
from .joining import open_link
from .metrics import Metrics, Readings
from .pacing import Pacing
from .routing import Router
from .session import Session
from .sites import RaySite, Site
from .trace import Trace

_TICK_SECONDS = 0.1


class Supervisor:
    def __init__(
        self,
        topology: Topology,
        report: Callable[[str], None] = lambda doing: None,
        checking: bool = False,
        *,
        pacing: Pacing = Pacing(),  # noqa: B008
        ray: str | None = None,
        trace: Path | None = None,
    ) -> None:
        """`report` is told what start-up is doing. If `checking`, workers take fast paths only when asked to."""
        self.topology = topology
        self.started = False
        self.metrics = Metrics(self._readings)
        self._report, self._checking = report, checking
        self._site = RaySite(topology, ray) if ray else Site(topology)
        self._cleanup = self._site.cleanup
        self._trace = self._cleanup.enter_context(contextlib.closing(Trace(trace))) if trace else None
        self._gauges = Gauges({}, {}, tracing=trace is not None)
        router = Router(topology.placement, topology.replicas)
        self._conductor = conductor = Conductor(
            topology.model, topology.tasks, router, self._post, self._pump_soon, pacing, self.metrics, self._gauges
        )
        self.metrics.in_flight.set_function(lambda: len(conductor.clients))
        self.metrics.capacity.set_function(lambda: conductor.admission.capacity)
        self.metrics.playing.set_function(lambda: len(conductor.admission.playing))
        self.metrics.waiting.set_function(lambda: len(conductor.admission.waiting))
        self._fleet: Fleet | None = None
        self._stopped = False
        self._pump_handle: asyncio.Handle | None = None

    async def start(self) -> None:
        """Returns when every worker is connected and warm. Call `stop` whatever the outcome."""
        self._loop, site, secret = asyncio.get_running_loop(), self._site, secrets.token_bytes(32)
        await site.open(self._report)
        if not site.front_arenas:
            site.front_arenas[FRONT] = create_arena()
            self._cleanup.callback(os.close, site.front_arenas[FRONT])
        self._postbox = Postbox(FRONT, {place: map_arena(each) for place, each in site.front_arenas.items()})
        address = Address(0, site.front_host, f"ipc://{site.front_folder}/front")
        self._link = link = open_link(self.topology, self._postbox, secret, address, site.front_ip)
        self._cleanup.callback(link.close)
        self._loop.add_reader(link.fileno(), self._receive)
        self._cleanup.callback(self._loop.remove_reader, link.fileno())
        link.start_pulsing(lambda: None)
        manifest = {
            "secret": secret.hex(),
            "front": link.address,
            "checking": self._checking,
            "tracing": self._trace is not None,
        }
        self._fleet = Fleet(site, link, self._conductor, self._post, manifest, self._report, self._count_loss)
        self._tick()
        await self._fleet.start()
        self.started = True

    def stop(self) -> None:
        self._stopped = True
        self._conductor.fail_all(UnavailableError("The server is shutting down."))
        if self._fleet:
            self._fleet.stop()
        self._cleanup.close()

    async def open(
        self,
        task: str,
        params: Mapping[str, Any],
        inputs: Mapping[str, Any],
        streaming: Collection[str] = (),
        watcher: Watcher | None = None,
        live: bool = True,
    ) -> Session:
        """Start a request with these whole `inputs`. Those named in `streaming` follow through the session."""
        self.require_started()
        session = self._conductor.open(task, params, [*inputs, *streaming], watcher, live)
        try:
            for name, value in inputs.items():
                await session.send(name, value)
                await session.end_input(name)
        except BaseException as error:
            session.cancel(error if isinstance(error, StreamflowError) else None)
            raise
        return session

    def require_started(self) -> None:
        if self._stopped or not self.started:
            raise UnavailableError(f"The server is {'shutting down' if self._stopped else 'still loading its model'}.")

    @property
    def outage(self) -> StreamflowError | None:
        """Why a worker is being restarted, if one is."""
        return next(iter(self._fleet.outages.values()), None) if self._fleet else None

    @property
    def ready(self) -> bool:
        return self.started and not self._stopped and self.outage is None

    @property
    def idle(self) -> bool:
        return not self._conductor.clients

    @property
    def facts(self) -> Mapping[str, Any]:
        """What the loaded components reported."""
        return self._conductor.facts

    def health(self) -> list[dict[str, Any]]:
        members = self._fleet.members if self._fleet else dict.fromkeys(self.topology.workers, Member())
        return [
            {
                "name": name,
                "pid": members[name].pid,
                "state": members[name].state,
                "partitions": list(worker.partitions),
                "host": worker.host,
                "restarts": members[name].epoch,
            }
            for name, worker in self.topology.workers.items()
        ]

    async def audit(self) -> dict[str, int]:
        """The pages, slots, runs and so on that are held anywhere. Empty soon after the last request has ended."""
        places = await self.ask("held")
        places["front"] = self._conductor.held() | {"slots": self._postbox.slots_held}
        return {f"{place}.{what}": count for place, held in places.items() for what, count in held.items() if count}

    async def ask(self, *question: Any) -> dict[str, Any]:
        """The answer of each worker that runs Walks. One question at a time."""
        assert self._fleet
        leaders = [name for names in self.topology.replicas.values() for name in names]
        for name in leaders:
            self._fleet.members[name].said.pop("answer", None)
            self._post(name, ["ask", *question])
        return await self._fleet.replies(leaders, "answer")

    def _readings(self) -> Readings:
        members = self._fleet.members if self._fleet else {}
        return {name: member.said["pulse"]["gauges"] for name, member in members.items() if "pulse" in member.said}

    def _count_loss(self, worker: str) -> None:
        self.metrics.losses.labels(worker).inc()

    def _post(self, place: str, message: Message) -> None:
        self._postbox.post(place, message)
        self._pump_soon()

    def _receive(self) -> None:
        assert self._fleet
        for message in self._link.receive():
            match message:
                case ["said", kind, name, content] | [("hello" | "pulse") as kind, name, content]:
                    self._fleet.hear(kind, name, content)
                case ["traced", name, events] if self._trace:
                    self._trace.add(name, events)
                case _:
                    self._conductor.handle(message)
        self._pump()

    def _tick(self) -> None:
        if self._fleet and not self._stopped:
            self._loop.call_later(_TICK_SECONDS, self._tick)
            self._fleet.watch()
            self._pump()

    def _pump_soon(self) -> None:
        if self._pump_handle is None or isinstance(self._pump_handle, asyncio.TimerHandle):
            self._schedule_pump(self._loop.call_soon(self._pump))

    def _schedule_pump(self, handle: asyncio.Handle | None) -> None:
        if self._pump_handle:
            self._pump_handle.cancel()
        self._pump_handle = handle

    def _pump(self) -> None:
        if self._stopped:
            return
        self._conductor.advance()
        flushed = self._link.flush()
        if self._trace and self._gauges.events:
            self._trace.add("front", self._gauges.events)
            self._gauges.events.clear()
        self._schedule_pump(None if flushed else self._loop.call_later(RETRY_SECONDS, self._pump))
        if self._conductor.busy:
            self._pump_soon()
