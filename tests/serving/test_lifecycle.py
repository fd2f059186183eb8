import os
import signal
import socket
import tempfile
from pathlib import Path

import pytest

from streamflow import Client, Pipeline, UnavailableError
from tests.helpers import Server, eventually, run_command, running

from .parrot import write_topology


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("moment", ["loading", "streaming"])
@pytest.mark.slow
def test_a_signal_leaves_no_process_socket_or_shared_memory(tmp_path, number, moment):
    shared_before = set(Path("/dev/shm").glob("*"))
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"TMPDIR": scratch}
        with Server(
            write_topology(tmp_path),
            "--drain-seconds",
            0.2,
            wait=moment == "streaming",
            env=environment,
        ) as server:
            assert eventually(
                lambda: all(worker["pid"] for worker in server.health().json()["workers"])
            )
            pids = [worker["pid"] for worker in server.health().json()["workers"]]
            assert list(Path(scratch).glob("streamflow-*"))
            if moment == "streaming":
                next(response := Client(server.url).stream("speak", {"text": "for ever"}))
            os.killpg(server.process.pid, number)
            assert server.process.wait(30) == (-9 if number == signal.SIGKILL else 0)
            assert eventually(lambda: not any(map(running, pids)))
            assert "Traceback" not in server.log
        assert not list(Path(scratch).glob("streamflow-*"))
    assert set(Path("/dev/shm").glob("*")) <= shared_before
    if moment == "streaming":
        with pytest.raises(UnavailableError):
            response.collect()


def test_a_worker_that_cannot_start_stops_the_server_with_its_error(tmp_path):
    result = run_command(
        "up", write_topology(tmp_path, "nodes: {beak: {broken: true}}"), "--port", 0
    )
    assert result.returncode == 1
    assert result.stderr.endswith(
        "error: Worker 'two' could not start: OSError: the parrot is no more\n"
    )


def test_a_busy_port_and_an_absent_server_are_explained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_command("up", write_topology(tmp_path), "--port", taken.getsockname()[1])
    assert "Address already in use" in result.stderr
    with (
        socket.socket() as deaf,
        pytest.raises(UnavailableError, match="Is `streamflow up` running"),
    ):
        deaf.bind(("127.0.0.1", 0))
        Client(f"http://127.0.0.1:{deaf.getsockname()[1]}").run("echo", {"x": 1})


def test_closing_a_pipeline_ends_its_workers_and_its_requests(tmp_path):
    with Pipeline(write_topology(tmp_path)) as pipeline:
        pids = [worker["pid"] for worker in pipeline._loop_thread.supervisor.health()]
        next(response := pipeline.stream("speak", {"text": "for ever"}))
    assert not any(map(running, pids))
    with pytest.raises(UnavailableError):
        response.collect()
    with pytest.raises(UnavailableError, match="closed"):
        pipeline.run("echo", {"x": 1})
