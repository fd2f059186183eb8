"""A worker process: it loads its nodes, warms them, and then steps until its supervisor is gone."""

import contextlib
import ctypes
import gc
import json
import logging
import os
import select
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..errors import StreamflowError
from ..model import Component
from ..topology import Topology
from ..transport.arena import map_arena
from ..transport.link import RETRY_SECONDS, Link
from ..transport.postbox import Postbox
from .host import FRONT, Host

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def estimate_components(topology: Topology, worker: str, configs: dict[str, Path]) -> dict[str, list[int]]:
    return {
        name: list(node.component.estimate(topology.setup(name, configs, estimating=True)))
        for name, node in topology.nodes.items()
        if topology.placement[name] == worker
    }


def load_components(
    topology: Topology, worker: str, checkpoints: dict[str, Path], report: Callable[[str], None]
) -> dict[str, Component]:
    device = torch.device(topology.workers[worker].device)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    components = {}
    for name, node in topology.nodes.items():
        if topology.placement[name] == worker:
            report(f"loading {name}")
            components[name] = node.component(topology.setup(name, checkpoints))
            report(f"warming {name}")
            for job in components[name].warm_up():
                job.run_alone()
    return components


def serve(host: Host, postbox: Postbox, link: Link) -> None:
    inbox = select.poll()
    inbox.register(link, select.POLLIN)
    flushed = link.flush()
    while True:
        if inbox.poll(0 if host.busy else None if flushed else RETRY_SECONDS * 1000):
            for message in link.receive():
                if message[0] == "audit":
                    postbox.post(FRONT, ["held", postbox.name, host.held() | {"slots": len(postbox.slots)}])
                else:
                    host.handle(message)
        host.advance()
        flushed = link.flush()  # before the step, which is long, so that outputs leave at once
        if host.busy:
            host.step()
            host.advance()
            flushed = link.flush()


def _exit_with_supervisor(lifeline: socket.socket, folder: Path) -> None:
    with contextlib.suppress(OSError):
        lifeline.recv(1)
    shutil.rmtree(folder, ignore_errors=True)  # a killed supervisor cannot do it
    os._exit(0)


def _settle_memory() -> None:
    """glibc would keep the hundreds of megabytes that loading frees, yet give back what each step is about to reuse."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def _as_paths(folders: dict[str, str]) -> dict[str, Path]:
    return {name: Path(folder) for name, folder in folders.items()}


def _run(name: str, manifest: dict[str, Any]) -> None:
    postbox = Postbox(name, {place: map_arena(descriptor) for place, descriptor in manifest["arenas"].items()})
    link = Link(postbox, manifest["addresses"])

    def tell(*message: Any) -> None:
        postbox.post(FRONT, [message[0], name, *message[1:]])
        link.flush()

    with torch.inference_mode():
        try:
            topology = Topology.from_json(manifest["topology"])
            tell("needs", estimate_components(topology, name, _as_paths(manifest["configs"])))
            select.select([link], [], [])
            ((_, checkpoints),) = link.receive()
            components = load_components(topology, name, _as_paths(checkpoints), lambda doing: tell("state", doing))
            _settle_memory()
            gc.freeze()  # or each full collection would walk every imported module, a pause of tens of milliseconds
            while not link.connected:
                time.sleep(0.01)
            tell("ready", {key: fact for component in components.values() for key, fact in component.facts().items()})
        except Exception as error:
            if not isinstance(error, StreamflowError):
                logging.exception("could not start")
            tell("crashed", str(error) if isinstance(error, StreamflowError) else f"{type(error).__name__}: {error}")
            threading.Event().wait()  # exiting could lose that message; the supervisor ends this process
        serve(Host(name, topology.model, topology.placement, components, postbox.post), postbox, link)


def main() -> None:
    manifest_path, name, lifeline_descriptor = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    lifeline = socket.socket(fileno=lifeline_descriptor)
    watcher = threading.Thread(target=_exit_with_supervisor, args=(lifeline, manifest_path.parent), daemon=True)
    watcher.start()
    logging.basicConfig(format=f"worker {name}: %(message)s")
    try:
        _run(name, json.loads(manifest_path.read_bytes()))
    finally:
        if select.select([lifeline], [], [], 0)[0]:  # an error that follows from the supervisor's end is no news
            watcher.join()


if __name__ == "__main__":
    main()
