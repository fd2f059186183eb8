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
from pathlib import Path
from typing import Any

import torch

from ..engines.lanes import CudaLane, Lane, open_lane
from ..errors import StreamflowError
from ..model import Component
from ..topology import Topology
from ..transport.arena import map_arena
from ..transport.device_arena import DeviceArena
from ..transport.link import RETRY_SECONDS, Link
from ..transport.postbox import Postbox
from .checks import Checks
from .host import FRONT, Host
from .loading import cache_bytes, estimate_components, grow_caches, load_components, warm_up

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_DEVICE_POLL_SECONDS = 2e-5


def serve(host: Host, postbox: Postbox, link: Link, checks: Checks | None) -> None:
    inbox = select.poll()
    inbox.register(link, select.POLLIN)
    flushed = link.flush()
    while True:
        if host.busy and not host.can_proceed:
            time.sleep(_DEVICE_POLL_SECONDS)  # a stream's progress wakes no descriptor
        if inbox.poll(0 if host.busy else None if flushed else RETRY_SECONDS * 1000):
            for message in link.receive():
                match message:
                    case ["ask", "held"]:
                        postbox.post(FRONT, ["answer", postbox.name, host.held() | {"slots": postbox.slots_held}])
                    case ["ask", "checks", *paths] if checks:
                        postbox.post(FRONT, ["answer", postbox.name, checks.report()])
                        checks.switch(*paths)
                    case _:
                        host.handle(message)
        host.advance()
        flushed = link.flush()  # before the step, which is long, so that outputs leave at once
        if host.can_proceed:
            host.step()
            host.advance()
            flushed = link.flush()


def _warm_up(node: str, component: Component) -> None:
    try:
        warm_up(component)
    except Exception as error:
        if not component._built_from._lane.asynchronous:
            raise
        raise RuntimeError(
            f"{node} failed to warm up. `streamflow verify` finds a fast path at fault. {error!r}"
        ) from error


def _device_arena(dock: Lane) -> DeviceArena | None:
    assert isinstance(dock, CudaLane)
    try:
        return DeviceArena(dock)
    except (ImportError, RuntimeError) as error:
        logging.warning("CUDA IPC, which needs cupy, cannot start, so tensors go by the host: %s", str(error).strip())
        return None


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

    def hear() -> Any:
        while not (messages := link.receive()):
            select.select([link], [], [])
        ((_, content),) = messages
        return content

    with torch.inference_mode():
        try:
            topology = Topology.from_json(manifest["topology"])
            tell("needs", estimate_components(topology, name, _as_paths(manifest["configs"])))
            components = load_components(topology, name, _as_paths(hear()), lambda doing: tell("state", doing))
            dock = open_lane(torch.device(topology.workers[name].device), urgent=True)
            postbox.device_arena = _device_arena(dock) if name in topology.ipc_workers else None
            checks = Checks(components, postbox) if manifest["checking"] else None
            for node, component in components.items():
                tell("state", f"warming {node}")
                _warm_up(node, component)
            tell("warm", [torch.cuda.mem_get_info()[0] if dock.asynchronous else 0, cache_bytes(components)])
            grow_caches(components, hear())
            postbox.offer_device_arena(peer for peer in topology.ipc_workers if peer != name)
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
        host = Host(name, topology.model, topology.placement, components, postbox.post, dock=dock)
        serve(host, postbox, link, checks)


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
