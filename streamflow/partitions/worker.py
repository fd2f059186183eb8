"""A worker process: it loads its nodes, warms them, and then steps until its supervisor is gone."""

import contextlib
import ctypes
import gc
import json
import logging
import math
import os
import select
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..engines import offloading
from ..engines.lanes import CudaLane, Lane, open_lane
from ..engines.team import Team
from ..errors import StreamflowError
from ..model import Component, warm_up
from ..topology import Topology
from ..topology.memory import Measured
from ..transport.arena import map_arena
from ..transport.device_arena import DeviceArena
from ..transport.link import PULSE_SECONDS, RETRY_SECONDS, Address
from ..transport.postbox import Message, Postbox
from .checks import Checks
from .cores import ThreadGovernor
from .gauges import Gauges
from .host import FRONT, Host
from .joining import open_link
from .loading import cache_bytes, estimate_components, form_teams, grow_caches, load_components
from .vitals import Vitals

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # more than a large batch makes in a step, all of which are soon freed
_DEVICE_POLL_SECONDS = 2e-5


class Worker:
    """The front talks to rank 0, which passes on to its other ranks what they must do too."""

    def __init__(self, name: str, folder: Path, manifest: dict[str, Any]) -> None:
        self._name, self._manifest = name, manifest
        self._topology = topology = Topology.from_json(manifest["topology"])
        self._own = own = topology.workers[name]
        self._followers = [] if own.rank else topology.ranks_of(name)[1:]
        places, epoch = list(topology.workers), manifest["epoch"]
        self._meeting_place = folder / f"ranks-{places.index(own.leader)}-{epoch}"
        self._postbox = Postbox(name, {place: map_arena(each) for place, each in manifest["arenas"].items()})
        address = Address(epoch, own.host, f"ipc://{folder}/{places.index(name)}-{epoch}")
        self._link = open_link(topology, self._postbox, bytes.fromhex(manifest["secret"]), address, manifest["ip"])
        self._front = {FRONT: Address(*manifest["front"])}
        self._link.meet(self._front, FRONT)
        self._link.greet(FRONT)
        self._vitals = Vitals()
        self._link.start_pulsing(self._vitals)
        self._teams: dict[tuple[str, int], Team] = {}
        self._components: dict[str, Component] = {}
        self._peaks: warm_up.Peaks = {}
        self._gauges = Gauges({}, {})
        self._host = Host(name, topology.model, {}, self._postbox.post)
        self._checks: Checks | None = None
        self._settled = False

    def run(self) -> None:
        with self._starting():
            if not self._manifest["epoch"]:
                configs = _as_paths(self._manifest["configs"])
                self._say("needs", estimate_components(self._topology, self._name, configs))
            self._say("state", "downloading")
            self._dock = open_lane(torch.device(self._own.device), urgent=True)
            if self._name in self._topology.ipc_workers:
                self._postbox.device_arena = _device_arena(self._dock)
        governor = None if self._dock.asynchronous else ThreadGovernor.for_this_process()
        inbox, link, flushed, noted = select.poll(), self._link, False, 0.0
        inbox.register(link, select.POLLIN)
        inbox.register(offloading.descriptor(), select.POLLIN)
        while True:
            busy, waiting_since = self._host.has_work, time.monotonic()
            if busy and not self._host.can_proceed:
                time.sleep(_DEVICE_POLL_SECONDS)  # a stream's progress wakes no descriptor
            has_mail = inbox.poll(0 if busy else 1000 * (PULSE_SECONDS if flushed else RETRY_SECONDS))
            began = waiting_since if busy else time.monotonic()
            if has_mail:
                offloading.acknowledge()
                for message in link.receive():
                    self._handle(message)
            if began - noted > PULSE_SECONDS:
                noted = began
                self._note_vitals()
                self._host.look_for_deadlocks()
            if governor:
                governor.adjust()
            flushed = self._work()
            self._host.account(time.monotonic() - began)
            self._vitals.note_turn(self._host.device_busy_since)

    def _work(self) -> bool:
        host = self._host
        host.advance()
        if host.can_proceed:
            self._link.flush()  # before the step, which is long, so that outputs leave at once
            host.step()
            host.advance()
        if self._gauges.events:
            self._postbox.post(FRONT, ["traced", self._name, self._gauges.events])
            self._gauges.events.clear()
        return self._link.flush()

    def _note_vitals(self) -> None:
        self._vitals.notes = {"links": self._link.troubles(), "gauges": self._gauges.read()}
        self._announce_if_ready()

    def _handle(self, message: Message) -> None:
        match message:
            case ["edge" | "open" | "pace" | "release", *_]:
                self._host.handle(message)
            case ["order", team, *order]:
                self._teams[team].obey(*order)
            case ["peers", roster]:
                new = self._link.meet(self._front | {name: Address(*each) for name, each in roster.items()}, FRONT)
                local = self._topology.workers_on(self._own.host)
                self._postbox.offer_device_arena(set(new) & set(local) & set(self._topology.ipc_workers))
            case ["load", checkpoints]:
                self._send(self._followers, message)
                with self._starting():
                    self._load(_as_paths(checkpoints))
            case ["measure", pools]:  # rank 0's, which are no smaller than another rank's
                self._send(self._followers, message)
                self._say("warm", list(Measured(self._free_memory(), cache_bytes(self._components), pools)))
            case ["grow", factor]:
                with self._starting():
                    grow_caches(self._components, factor)
                    if self._peaks:
                        self._say("state", "warming up CUDA graphs")
                    warm_up.capture(self._components, self._peaks)
                self._handle(["settle"])
            case ["settle"]:
                self._send(self._followers, message)
                settle_memory()
                self._settled = True
                self._announce_if_ready()
            case ["ask", "held"]:
                self._say("answer", self._host.held() | {"slots": self._postbox.slots_held})
            case ["ask", "checks", *paths] if self._checks:
                self._send(self._followers, message)
                self._say("answer", self._checks.report())
                self._checks.switch(*paths)

    def _load(self, checkpoints: dict[str, Path]) -> None:
        topology, name = self._topology, self._name
        gc.freeze()
        gc.enable()
        self._teams = form_teams(topology, name, self._meeting_place, self._send)
        components = load_components(topology, name, checkpoints, lambda doing: self._say("state", doing), self._teams)
        self._components = components
        self._checks = Checks(components, self._postbox) if self._manifest["checking"] else None
        if self._own.rank:
            return
        self._peaks = warm_up.profile(components, lambda doing: self._say("state", doing))
        self._gauges = Gauges(self._own.partitions, components, self._manifest["tracing"])
        self._host = Host(name, topology.model, components, self._postbox.post, dock=self._dock, gauges=self._gauges)
        self._handle(["measure", sum(warm_up.pool_bytes(components, self._peaks).values())])

    def _free_memory(self) -> int:
        if not self._dock.asynchronous:
            return 0
        gc.collect()
        torch.cuda.empty_cache()  # or the blocks that loading and warming left in torch's cache would count as taken
        return torch.cuda.mem_get_info()[0]

    def _announce_if_ready(self) -> None:
        if self._settled and self._link.connected:
            self._settled = False
            self._vitals.note_turn(math.inf)
            with self._starting():
                self._say("ready", {k: fact for each in self._components.values() for k, fact in each.facts().items()})

    def _say(self, kind: str, content: Any) -> None:
        self._send([FRONT], ["said", kind, self._name, content])

    def _send(self, places: list[str], message: Message) -> None:
        """At once, since what follows may wait for those who get it."""
        for place in places:
            self._postbox.post(place, message)
        self._link.flush()

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, StreamflowError):
                logging.exception("could not start")
            self._say(
                "crashed", str(error) if isinstance(error, StreamflowError) else f"{type(error).__name__}: {error}"
            )
            threading.Event().wait()  # exiting could lose that message; the supervisor ends this process


def _device_arena(dock: Lane) -> DeviceArena | None:
    assert isinstance(dock, CudaLane)
    try:
        return DeviceArena(dock)
    except (ImportError, RuntimeError) as error:
        logging.warning("CUDA IPC, which needs cupy, cannot start, so tensors go by the host: %s", str(error).strip())
        return None


def settle_memory() -> None:
    """glibc would keep the hundreds of megabytes that loading frees, yet give back what each step is about to reuse."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    gc.freeze()  # or each full collection would walk every imported module, a pause of tens of milliseconds
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _as_paths(folders: dict[str, str]) -> dict[str, Path]:
    return {name: Path(folder) for name, folder in folders.items()}


def _exit_with_supervisor(folder: Path) -> None:
    """Standard input ends when the process that started this one is gone, however it went."""
    with contextlib.suppress(OSError):
        os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)  # a killed supervisor cannot do it
    os._exit(0)


def main() -> None:
    folder, name, manifest = Path(sys.argv[1]), sys.argv[2], sys.stdin.buffer.readline()
    watcher = threading.Thread(target=_exit_with_supervisor, args=(folder,), daemon=True)
    watcher.start()
    logging.basicConfig(format=f"%(asctime)s worker {name.replace('%', '%%')}: %(message)s")
    try:
        with torch.inference_mode():
            Worker(name, folder, json.loads(manifest)).run()
    except Exception:
        if select.select([0], [], [], 0)[0]:  # an error that follows from the supervisor's end is no news
            watcher.join()
        logging.exception("crashed")
        os._exit(1)  # a device or a peer that has failed could hold up an orderly exit
