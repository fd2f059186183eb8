"""A running topology: its worker processes, and the conductor that feeds them, on an asyncio loop."""

import asyncio
import contextlib
import functools
import json
import os
import tempfile
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ..errors import StreamflowError, UnavailableError
from ..model import Memory
from ..topology import Topology
from ..topology.memory import cache_growth, check_devices, check_memory, known_sizes
from ..transport.arena import create_arena, map_arena
from ..transport.link import RETRY_SECONDS, Link
from ..transport.postbox import Postbox
from .conductor import Conductor, Watcher
from .host import FRONT
from .processes import WorkerProcess, thread_counts, usable_cores
from .session import Session

_SOCKET_FOLDER_LIMIT = 60  # a socket's whole path may have only about 100 bytes


class Supervisor:
    def __init__(
        self, topology: Topology, report: Callable[[str], None] = lambda doing: None, checking: bool = False
    ) -> None:
        """`report` is told what start-up is doing. If `checking`, workers take fast paths only when asked to."""
        self.topology = topology
        self.ready = False
        self.failure: StreamflowError | None = None
        self._report, self._checking = report, checking
        self._workers: dict[str, WorkerProcess] = {}
        self._answers: dict[str, Any] = {}
        self._warm: dict[str, list[int]] = {}
        self._needs: dict[str, Memory] = {}
        self._heard = asyncio.Event()
        self._pump_handle: asyncio.Handle | None = None
        self._cleanup = contextlib.ExitStack()

    async def start(self) -> None:
        """Returns when every worker is connected and warm. Call `stop` whatever the outcome."""
        self._loop = asyncio.get_running_loop()
        await _in_daemon_thread(check_devices, self.topology)
        check_memory(self.topology, known_sizes(self.topology))
        configs = await self._fetch(weights=False)
        self._report("starting workers")
        # They do the estimating, since it imports libraries that they need anyway and this process does not.
        self._launch(configs)
        await self._until(lambda: len(self._needs) == len(self.topology.nodes))
        check_memory(self.topology, self._needs)
        checkpoints = await self._fetch(weights=True)
        for name in self._workers:
            self._postbox.post(name, ["load", checkpoints])
        self._pump_soon()
        await self._until(lambda: len(self._warm) == len(self._workers))
        for name, factor in cache_growth(self.topology, self._warm).items():
            self._postbox.post(name, ["grow", factor])
        self._pump_soon()
        await self._until(lambda: all(worker.state == "ready" for worker in self._workers.values()))
        self.ready = True

    def stop(self) -> None:
        self._fail(UnavailableError("The server is shutting down."))
        self._cleanup.close()

    async def open(
        self,
        task: str,
        params: Mapping[str, Any],
        inputs: Mapping[str, Any],
        streaming: Collection[str] = (),
        watcher: Watcher | None = None,
    ) -> Session:
        """Start a request with these whole `inputs`. Those named in `streaming` follow through the session."""
        self.require_ready()
        session = self._conductor.open(task, params, [*inputs, *streaming], watcher)
        try:
            for name, value in inputs.items():
                await session.send(name, value)
                await session.end_input(name)
        except BaseException:
            session.cancel()
            raise
        return session

    def require_ready(self) -> None:
        if not self.ready:
            raise UnavailableError(str(self.failure or "The server is still loading its model."))

    @property
    def facts(self) -> Mapping[str, Any]:
        """What the loaded components reported."""
        return self._conductor.facts if self._workers else {}

    def health(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "pid": self._workers[name].process.pid if name in self._workers else None,
                "state": self._workers[name].state if name in self._workers else "starting",
                "partitions": list(worker.partitions),
            }
            for name, worker in self.topology.workers.items()
        ]

    async def audit(self) -> dict[str, int]:
        """The pages, slots, runs and so on that are held anywhere. Empty soon after the last request has ended."""
        places = await self.ask("held") | {"front": self._conductor.host.held() | {"slots": self._postbox.slots_held}}
        return {f"{place}.{what}": count for place, held in places.items() for what, count in held.items() if count}

    async def ask(self, *question: Any) -> dict[str, Any]:
        """Each worker's answer. One question at a time."""
        self._answers = {}
        for name in self._workers:
            self._postbox.post(name, ["ask", *question])
        self._pump_soon()
        await self._until(lambda: len(self._answers) == len(self._workers))
        return self._answers

    async def _fetch(self, *, weights: bool) -> dict[str, str]:
        folders = {}
        for name, location in self.topology.checkpoints.items():
            if weights:
                self._report(f"fetching {location}")
            folders[name] = str(await _in_daemon_thread(functools.partial(self.topology.fetch, name, weights=weights)))
        return folders

    def _launch(self, configs: dict[str, str]) -> None:
        topology, cleanup = self.topology, self._cleanup
        parent = None if len(tempfile.gettempdir()) < _SOCKET_FOLDER_LIMIT else "/tmp"
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="streamflow-", dir=parent)))
        places = [FRONT, *topology.workers]
        addresses = {place: f"ipc://{folder}/{index}" for index, place in enumerate(places)}
        arenas = {place: create_arena() for place in places}
        for descriptor in arenas.values():
            cleanup.callback(os.close, descriptor)
        manifest = {
            "topology": topology.to_json(),
            "configs": configs,
            "addresses": addresses,
            "arenas": arenas,
            "checking": self._checking,
        }
        (folder / "manifest.json").write_text(json.dumps(manifest))

        self._postbox = Postbox(FRONT, {place: map_arena(descriptor) for place, descriptor in arenas.items()})
        self._conductor = Conductor(
            topology.model, topology.tasks, topology.placement, self._postbox.post, self._pump_soon
        )
        self._link = cleanup.enter_context(contextlib.closing(Link(self._postbox, addresses)))
        self._watch(self._link.fileno(), self._receive)
        for name, threads in thread_counts(topology, usable_cores()).items():
            worker = self._workers[name] = WorkerProcess(name, folder / "manifest.json", arenas.values(), threads)
            cleanup.callback(worker.stop)
            self._watch(worker.lifeline.fileno(), self._lose_worker, name)

    def _watch(self, descriptor: int, callback: Callable[..., None], *arguments: Any) -> None:
        self._loop.add_reader(descriptor, callback, *arguments)
        self._cleanup.callback(self._loop.remove_reader, descriptor)

    def _receive(self) -> None:
        for message in self._link.receive():
            match message:
                case ["state", name, doing]:
                    self._workers[name].state = doing.split()[0]
                    self._report(doing)
                case ["needs", name, needs]:
                    self._workers[name].state = "downloading"
                    self._needs |= {node: Memory(*memory) for node, memory in needs.items()}
                case ["ready", name, facts]:
                    self._workers[name].state = "ready"
                    self._conductor.facts |= facts
                case ["crashed", name, cause]:
                    self._workers[name].state = "dead"
                    self._fail(StreamflowError(f"Worker {name!r} could not start: {cause}"))
                case ["warm", name, memory]:
                    self._warm[name] = memory
                case ["answer", name, answer]:
                    self._answers[name] = answer
                case _:
                    self._conductor.handle(message)
        self._heard.set()
        self._pump()

    def _pump_soon(self) -> None:
        if self._pump_handle is None or isinstance(self._pump_handle, asyncio.TimerHandle):
            self._pump_handle = self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_handle = None
        self._conductor.advance()
        if self.failure is None and not self._link.flush():
            self._pump_handle = self._pump_handle or self._loop.call_later(RETRY_SECONDS, self._pump)
        if self._conductor.busy:
            self._pump_soon()

    def _lose_worker(self, name: str) -> None:
        worker = self._workers[name]
        self._loop.remove_reader(worker.lifeline.fileno())
        worker.state = "dead"
        partitions = ", ".join(self.topology.workers[name].partitions)
        self._fail(UnavailableError(f"Worker {name!r} ({partitions}) {worker.cause_of_death()}."))

    def _fail(self, error: StreamflowError) -> None:
        self.ready, self.failure = False, self.failure or error
        self._heard.set()
        if self._workers:
            self._conductor.fail_all(error)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.failure:
                raise self.failure
            self._heard.clear()
            await self._heard.wait()


async def _in_daemon_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Unlike `asyncio.to_thread`, it does not make Ctrl-C wait for a download to finish."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(future)
