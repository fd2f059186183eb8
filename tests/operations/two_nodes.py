"""A Ray cluster of two nodes, each in a network namespace of its own.

One cable joins them, and nothing leads out.
"""

import contextlib
import ctypes
import os
import secrets
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.helpers import ROOT, eventually

_CLONE_NEWNET = 0x40000000
_PORT = 6379
# Ray learns its own address from the route to a public name server, even when it has been given
# one. It skips that where clusters are switched off, which its daemons may believe but `ray start`
# may not.
_RAY_START = """
import os, sys
from ray._private import services
from ray.scripts.scripts import main
services.node_ip_address_from_perspective = lambda *_: os.environ["NODE_IP"]
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
main()
"""


class Node:
    """A namespace belongs to a thread, and passes to the threads and programs that it starts."""

    def __init__(self, ip):
        self.ip = ip
        self._thread = ThreadPoolExecutor(1)
        self.id = self.run(self._leave_the_network)
        self.configure("link set lo up")

    def run(self, function, *arguments, **options):
        return self._thread.submit(function, *arguments, **options).result()

    def configure(self, command):
        self.run(subprocess.run, ["ip", *command.split()], check=True)

    def close(self):
        self._thread.shutdown()

    @staticmethod
    def _leave_the_network():
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
            raise PermissionError(os.strerror(ctypes.get_errno()))
        return threading.get_native_id()


class TwoNodes(contextlib.ExitStack):
    def start(self):
        self.head, self.other = (
            self.enter_context(contextlib.closing(Node(f"192.0.2.{n}"))) for n in (1, 2)
        )
        self.head.configure(f"link add cable type veth peer name cable netns {self.other.id}")
        for node in (self.head, self.other):
            node.configure(f"address add {node.ip}/24 dev cable")
            node.configure("link set cable up")
        self.address = f"{self.head.ip}:{_PORT}"
        self._home = Path(
            self.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        )
        # Or the head asks the clouds' metadata services.
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = os.environ | {
            "HOME": str(self._home),
            "RAY_TMPDIR": str(self._home),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "PYTHONPATH": str(ROOT),
        }
        head = "--head", f"--port={_PORT}", "--include-dashboard=false", "--disable-usage-stats"
        self._start_ray(self.head, "first", *head)
        self._start_ray(self.other, "second", f"--address={self.address}")

    def plug(self, connected):
        self.other.configure(f"link set cable {'up' if connected else 'down'}")

    def _start_ray(self, node, name, *flags):
        sizes = (
            "--num-cpus=2",
            "--num-gpus=0",
            "--object-store-memory=80000000",
            f'--resources={{"{name}": 1}}',
        )
        command = [
            sys.executable,
            "-c",
            _RAY_START,
            "start",
            "--block",
            f"--node-ip-address={node.ip}",
            *sizes,
            *flags,
        ]
        with (log := self._home / f"{name}.log").open("w") as output:
            environment = self.environment | {"NODE_IP": node.ip, "PYTHONUNBUFFERED": "1"}
            process = node.run(
                subprocess.Popen, command, env=environment, stdout=output, stderr=output
            )
        self.callback(_end_with_its_children, process)
        eventually(lambda: "runtime started" in log.read_text() or process.poll() is not None, 120)
        assert "runtime started" in log.read_text(), log.read_text()


def _end_with_its_children(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()
