"""Where a topology's hosts are: on this machine, or on a Ray cluster."""

import asyncio
import contextlib
import importlib
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal

from ...errors import StreamflowError, TopologyError, UnavailableError
from ...topology import Topology
from .launcher import Launcher, private_folder, thread_counts, usable_cores

_LOOPBACK = "127.0.0.1"
_PLACEMENT_SECONDS = 20
_RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds its own address by a route to a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


LauncherMethod = Literal["check", "fetch", "start", "wait", "stop"]
Bundle = dict[str, float]
"""The resources that a host needs, by Ray's names for them."""


class Backend:
    """Owns a `Launcher` for each host, all on this machine. Several hosts talk over loopback."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.cleanup = contextlib.ExitStack()
        self.front_host: str | None = None
        """The host whose workers share memory with the front, if there is one."""
        self.front_ip: str | None = None
        self.front_arenas: dict[str, int] = {}
        self.front_folder = ""
        self._launchers: dict[str, Any] = {}

    async def open(self, report: Callable[[str], None]) -> None:
        topology = self.topology
        several_hosts = len(topology.hosts) > 1
        if several_hosts and any(worker.device != "cpu" for worker in topology.workers.values()):
            raise TopologyError(
                f"The topology has the hosts {', '.join(topology.hosts)}. "
                "Pass --ray ADDRESS, or --device cpu to try it on this machine."
            )

        ip = _LOOPBACK if several_hosts else None
        threads = thread_counts(topology, usable_cores())
        for host in topology.hosts:
            launcher = Launcher(topology.to_json(), host, ip, threads)
            self._launchers[host] = launcher
            self.cleanup.callback(launcher.close)
        self.front_folder = launcher.folder
        if several_hosts:
            report("running every host on this machine, since there is no --ray")
            self.front_ip = _LOOPBACK
        else:
            self.front_host = host
            self.front_arenas = launcher.arenas

    async def call(self, host: str, method: LauncherMethod, *arguments: Any) -> Any:
        """Calls a method of the host's `Launcher`."""
        return await in_daemon_thread(getattr(self._launchers[host], method), *arguments)


class RayBackend(Backend):
    """Runs each host's `Launcher` as a Ray actor, on a node of its own."""

    def __init__(self, topology: Topology, address: str) -> None:
        super().__init__(topology)
        self._address = address

    async def open(self, report: Callable[[str], None]) -> None:
        report(f"joining Ray at {self._address}")
        self.front_ip = _own_ip_towards(self._address)
        self.front_folder = self.cleanup.enter_context(private_folder())
        for name, value in _RAY_SETTINGS.items():
            os.environ.setdefault(name, value)
        try:
            self._ray = await in_daemon_thread(importlib.import_module, "ray")
        except ImportError:
            raise StreamflowError(
                "--ray needs Ray. Install streamflow with its extra `cluster`."
            ) from None
        await in_daemon_thread(self._join)
        # The actors end with the job, and their workers with them.
        self.cleanup.callback(self._ray.shutdown)

        bundles = {host: self._bundle(host) for host in self.topology.hosts}
        group = await self._reserve_nodes(bundles)
        self._start_launchers(group, bundles)

    async def _reserve_nodes(self, bundles: dict[str, Bundle]) -> Any:
        """Returns a Ray placement group with each bundle on a node of its own."""
        group = self._ray.util.placement_group(list(bundles.values()), strategy="STRICT_SPREAD")
        if await in_daemon_thread(group.wait, _PLACEMENT_SECONDS):
            return group
        offered = [
            {key: node["Resources"].get(key, 0) for key in ("CPU", "GPU")}
            for node in self._ray.nodes()
            if node["Alive"]
        ]
        raise TopologyError(
            "Ray has no free node for each host. "
            f"They need {bundles}, and its nodes have {offered} in all. "
            "Add nodes, free them, or use fewer hosts, replicas or ranks."
        )

    def _start_launchers(self, group: Any, bundles: dict[str, Bundle]) -> None:
        strategies = self._ray.util.scheduling_strategies
        for index, (host, bundle) in enumerate(bundles.items()):
            actor_class = self._ray.remote(_RayLauncher).options(
                num_cpus=bundle["CPU"],
                num_gpus=bundle.get("GPU", 0),
                max_restarts=-1,
                # Each worker has a `wait` outstanding.
                max_concurrency=2 * len(self.topology.workers) + 2,
                scheduling_strategy=strategies.PlacementGroupSchedulingStrategy(group, index),
            )
            self._launchers[host] = actor_class.remote(self.topology.to_json(), host)

    async def call(self, host: str, method: LauncherMethod, *arguments: Any) -> Any:
        try:
            return await getattr(self._launchers[host], method).remote(*arguments)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, StreamflowError):
                raise type(cause)(f"On host {host!r}: {cause}") from None
            last_line = str(error).strip().splitlines()[-1]
            raise UnavailableError(f"Ray lost host {host!r}: {last_line}") from None

    def _join(self) -> None:
        try:
            self._ray.init(self._address, _node_ip_address=self.front_ip, logging_level="error")
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise StreamflowError(
                f"Cannot join Ray at {self._address}. Run this on one of its nodes. {error}"
            ) from None

    def _bundle(self, host: str) -> Bundle:
        workers = self.topology.workers_on(host).values()
        bundle: Bundle = {"CPU": sum(worker.threads or 1 for worker in workers)}
        gpus = [worker.device for worker in workers if worker.device != "cpu"]
        if gpus:
            bundle["GPU"] = max(int(gpu.removeprefix("cuda:")) for gpu in gpus) + 1
        return bundle | self.topology.host_resources.get(host, {})


class _RayLauncher(Launcher):
    def __init__(self, topology: dict[str, Any], host: str) -> None:
        ip = importlib.import_module("ray").util.get_node_ip_address()
        super().__init__(topology, host, ip)


def _own_ip_towards(address: str) -> str:
    host, _, port = address.rpartition(":")
    is_host = host and "/" not in host
    if not (is_host and port.isdigit() and int(port) < 1 << 16):
        raise StreamflowError(
            f"--ray takes the head's host and port, such as 10.0.0.1:6379, not {address!r}."
        )
    # This also finds an unreachable head at once, which Ray would go on trying for minutes.
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=5) as connection:
            return str(connection.getsockname()[0])
    except OSError as error:
        cause = error.strerror or error
        raise StreamflowError(f"Cannot reach Ray at {address}: {cause}.") from None


async def in_daemon_thread(function: Callable[..., Any], *arguments: Any) -> Any:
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
