import os
import signal
import sys

import psutil
import pytest

from tests.helpers import Server, eventually, running

from .drone import write_topology


@pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux signals a process whose parent has died"
)
@pytest.mark.slow
def test_stopped_workers_do_not_outlive_a_killed_server(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("o")
    with Server(write_topology(scratch), env=os.environ | {"TMPDIR": str(scratch)}) as server:
        workers = [psutil.Process(worker["pid"]) for worker in server.health().json()["workers"]]
        try:
            for worker in workers:
                worker.send_signal(signal.SIGSTOP)
            assert eventually(
                lambda: all(worker.status() == psutil.STATUS_STOPPED for worker in workers)
            )
            server.process.kill()
            assert eventually(lambda: not any(running(worker.pid) for worker in workers))
        finally:
            for worker in workers:
                if worker.is_running():
                    worker.kill()
    assert not list(scratch.glob("streamflow-*"))
