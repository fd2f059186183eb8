"""The life of a topology's workers: starting them, noticing that one is dead or hung, and starting it again."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import StreamflowError, UnavailableError
from ..topology.memory import Measured, cache_growth
from ..transport.link import Address, Link
from ..transport.postbox import Message
from .conductor import Conductor
from .host import FRONT
from .sites import Site

_SILENCE_SECONDS, _SILENCE_WHILE_LOADING_SECONDS = 5, 120
_SILENCE_BETWEEN_WORKERS_SECONDS = 7  # longer, so that a peer which is simply dead is reported as that
_ASLEEP_SECONDS = 5
_STEP_SECONDS = {"cpu": 600, "cuda": 30}
_COMPILE_SECONDS = 1800  # FlashInfer's first build takes many minutes on a few cores
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS, _HEALTHY_SECONDS = 0.1, 30, 30

log = logging.getLogger(__name__)


@dataclass
class Member:
    """A worker's latest process."""

    epoch: int = 0
    state: str = "starting"
    pid: int | None = None
    launched: float = math.inf
    address: Address | None = None
    said: dict[str, Any] = field(default_factory=dict)
    """The latest message of each kind."""
    fault: StreamflowError | None = None

    @property
    def pulses_on_time(self) -> bool:
        """Loading and compiling run native code that can keep Python's lock from the pulse's thread for seconds."""
        return self.state == "ready" and not self.said.get("pulse", {}).get("compiling")


class Fleet:
    def __init__(
        self,
        site: Site,
        link: Link,
        conductor: Conductor,
        post: Callable[[str, Message], None],
        manifest: dict[str, Any],
        report: Callable[[str], None],
        on_loss: Callable[[str], None],
    ) -> None:
        self._site, self._topology, self._link, self._conductor = site, site.topology, link, conductor
        self._post, self._manifest, self._report, self._on_loss = post, manifest, report, on_loss
        self.members = {name: Member() for name in self._topology.workers}
        self.outages: dict[str, StreamflowError] = {}
        """For each replica that is being restarted, its latest trouble."""
        self._started = False
        self._growth: dict[str, float] = {}
        self._backoff: dict[str, tuple[float, float]] = {}  # the last wait, and when the replica was ready after it
        self._heard = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Raises the first worker's fault: one that cannot start now would not start later either."""
        names, hosts = list(self.members), self._topology.hosts
        await asyncio.gather(*(self._site.call(host, "check") for host in hosts))
        await self._launch(names)
        # They do the estimating, since it imports libraries that they need anyway and this process does not.
        needs = await self.replies(names, "needs")
        await asyncio.gather(*(self._site.call(host, "check", needs) for host in hosts))
        self._report(f"fetching {', '.join(self._topology.checkpoints.values()) or 'nothing'}")
        await self._load(names)
        self._started, self._report = True, lambda doing: None

    def stop(self) -> None:
        self._started = False
        for task in self._tasks:
            task.cancel()
        for member in self.members.values():
            member.fault = member.fault or UnavailableError("The server is shutting down.")
        self._heard.set()

    def hear(self, kind: str, name: str, content: Any) -> None:
        if (member := self.members[name]).fault or (kind == "hello" and content.epoch != member.epoch):
            return
        member.said[kind] = content
        if kind == "hello":
            member.address = content
            self._introduce()
        elif kind == "state":
            member.state = content.split()[0]
            self._report(content)
        elif kind == "crashed":
            self._lose(name, StreamflowError(f"Worker {name!r} could not start: {content}"))
        elif kind == "pulse":
            self._examine(name, content)
        self._heard.set()

    def watch(self) -> None:
        """Call it several times a second."""
        self._judge_links(FRONT, self._link.troubles(), _SILENCE_SECONDS)
        for name, member in self.members.items():
            if not member.address and time.monotonic() - member.launched > _SILENCE_WHILE_LOADING_SECONDS:
                self._lose(name, self._loss(name, "never reached the server"))

    async def replies(self, names: Collection[str], kind: str) -> dict[str, Any]:
        """Waits for a message of this kind from each."""
        members = {name: self.members[name] for name in names}
        while not all(kind in member.said for member in members.values()):
            for fault in filter(None, (member.fault for member in members.values())):
                raise fault
            self._heard.clear()
            await self._heard.wait()
        return {name: member.said.pop(kind) for name, member in members.items()}

    async def _launch(self, names: list[str]) -> None:
        async def launch(name: str) -> None:
            member, host = self.members[name], self._topology.workers[name].host
            own = {"epoch": member.epoch, "configs": configs[host]}
            member.pid = await self._site.call(host, "start", name, self._manifest | own)
            member.launched = time.monotonic()
            self._spawn(self._await_death(name, member))

        configs = await self._fetch(names, weights=False)
        self._report("starting workers")
        await asyncio.gather(*map(launch, names))

    async def _load(self, names: list[str]) -> None:
        workers, checkpoints = self._topology.workers, await self._fetch(names, weights=True)
        leaders = [name for name in names if not workers[name].rank]
        for name in leaders:
            self._post(name, ["load", checkpoints[workers[name].host]])
        warm = {name: Measured(*each) for name, each in (await self.replies(names, "warm")).items()}
        self._growth = self._growth or cache_growth(self._topology, warm)
        for name in leaders:
            self._post(name, ["grow", self._growth[name]])
        ready = await self.replies(names, "ready")
        for fault in filter(None, (self.members[name].fault for name in names)):
            raise fault
        for name, facts in ready.items():
            self.members[name].state = "ready"
            self._conductor.facts |= facts

    async def _fetch(self, names: list[str], weights: bool) -> dict[str, dict[str, str]]:
        hosts = list(dict.fromkeys(self._topology.workers[name].host for name in names))
        folders = await asyncio.gather(*(self._site.call(host, "fetch", weights) for host in hosts))
        return dict(zip(hosts, folders, strict=True))

    def _introduce(self) -> None:
        roster = {name: member.address for name, member in self.members.items() if member.address}
        self._link.meet(roster, FRONT)
        for name in roster:
            self._post(name, ["peers", {peer: list(address) for peer, address in roster.items()}])

    async def _await_death(self, name: str, member: Member) -> None:
        try:
            cause = await self._site.call(self._topology.workers[name].host, "wait", name)
        except UnavailableError:
            cause = "was lost with its host"
        if self.members[name] is member:
            self._lose(name, self._loss(name, cause))

    def _examine(self, name: str, vitals: Mapping[str, Any]) -> None:
        worker = self._topology.workers[name]
        on_cpu, limit = worker.device == "cpu", worker.step_seconds or _STEP_SECONDS[worker.device.partition(":")[0]]
        # A GPU's worker sleeps while the device works, and one that was given a limit is trusted that long.
        asleep = on_cpu and not worker.step_seconds and vitals["asleep"] > _ASLEEP_SECONDS
        if vitals["compiling"]:
            limit, asleep = max(limit, _COMPILE_SECONDS), False
        if self.members[name].state == "ready" and (vitals["stuck"] > limit or asleep):
            self._lose(name, self._loss(name, f"hung: it finished no step in {vitals['stuck']:.0f} s"))
        else:
            self._judge_links(name, vitals["links"], _SILENCE_BETWEEN_WORKERS_SECONDS)

    def _judge_links(self, witness: str, troubles: Mapping[str, Any], patience: float) -> None:
        for peer, (epoch, silence, fault) in troubles.items():
            name = witness if peer == FRONT else peer
            if peer != FRONT and self.members[peer].epoch != epoch:
                continue
            settled = all(self.members[each].pulses_on_time for each in (witness, peer) if each != FRONT)
            other = "the server" if FRONT in (witness, peer) else f"worker {witness!r}"
            if fault:
                self._lose(name, self._loss(name, f"lost its link to {other}: {fault}"))
            elif silence > (patience if settled else _SILENCE_WHILE_LOADING_SECONDS):
                self._lose(name, self._loss(name, f"stopped answering {other}: it is frozen, or its link is cut"))

    def _loss(self, name: str, cause: str) -> UnavailableError:
        return UnavailableError(f"Worker {name!r} ({', '.join(self._topology.workers[name].partitions)}) {cause}.")

    def _lose(self, name: str, error: StreamflowError) -> None:
        """A replica's ranks live and die as one."""
        if self.members[name].fault:
            return
        leader = self._topology.workers[name].leader
        for rank in self._topology.ranks_of(leader):
            member = self.members[rank]
            member.state, member.address, member.fault, member.said = "restarting", None, error, {}
        self._heard.set()
        if self._started and leader not in self.outages:
            assert isinstance(error, UnavailableError)
            log.warning("%s Restarting it.", error)
            self.outages[leader] = error
            self._on_loss(name)
            self._conductor.lose(leader, error)
            self._spawn(self._revive(leader))
        self._introduce()

    async def _revive(self, leader: str) -> None:
        ranks, host = self._topology.ranks_of(leader), self._topology.workers[leader].host
        wait, ready_at = self._backoff.get(leader, (0, 0))
        wait = 0 if time.monotonic() - ready_at > _HEALTHY_SECONDS else wait
        while True:
            wait = min(2 * wait or _FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS)
            try:
                await asyncio.gather(asyncio.sleep(wait), *(self._site.call(host, "stop", rank) for rank in ranks))
                self.members |= {rank: Member(self.members[rank].epoch + 1, "restarting") for rank in ranks}
                await self._launch(ranks)
                await self.replies(ranks, "hello")
                await self._load(ranks)
                break
            except (StreamflowError, OSError) as error:
                self.outages[leader] = failure = StreamflowError(str(error))
                log.warning("%s Trying again.", error)
                self._lose(leader, failure)
        log.warning("Worker %r is back.", leader)
        self._backoff[leader] = wait, time.monotonic()
        del self.outages[leader]
        self._conductor.regain(leader)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
