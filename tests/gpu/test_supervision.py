"""A real server, with supervision, admission and deadlines on, whose simulated GPU is the
bottleneck.
"""

import asyncio
import inspect
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from triton.runtime import JITFunction

from streamflow import Client, UnavailableError
from streamflow.loadgen.exchange import Route, Workload
from streamflow.loadgen.load import Level, Target
from tests.helpers import Server, eventually, run_command

from . import siren
from .simulator import COMMAND


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(
        siren.write_topology(tmp_path_factory.mktemp("siren")), "--max-wait", 1, command=COMMAND
    ) as server:
        yield server


def restarts(server):
    return server.health().json()["workers"][0]["restarts"]


@pytest.mark.slow
def test_full_load_for_several_times_the_step_limit_restarts_nothing(server):
    """The speech is more than can be admitted, and other requests keep a backlog at the device
    throughout.
    """
    seconds = 4 * siren.STEP_LIMIT
    pieces = int(seconds / siren.STEP_SECONDS / 4)
    with ThreadPoolExecutor(4) as pool:
        backlog = pool.map(
            lambda _: Client(server.url).run("count", {"text": str(pieces)}), range(4)
        )
        exchanges = asyncio.run(
            Target(server.url).load(Workload(Route.SPEECH, ["20"]), Level(16), seconds)
        )
        assert [len(reply["pieces"]) for reply in backlog] == [pieces] * 4
    assert [each.error for each in exchanges if each.error and not each.refused] == []
    assert {round(each.meter.seconds, 3) for each in exchanges if not each.refused} == {4}
    assert any(each.refused for each in exchanges)
    assert restarts(server) == 0
    assert server.metrics()["eager_steps_total", "speech", "cuda:0"] == 0


@pytest.mark.slow
def test_a_new_shape_may_take_longer_than_the_limit_to_compile(server):
    assert Client(server.url).run("speak", {"text": "3 compile"})["audio"].seconds == pytest.approx(
        0.6
    )
    assert restarts(server) == 0


@pytest.mark.slow
def test_a_step_that_never_ends_is_caught_though_another_stream_makes_progress(server):
    counting = Client(server.url).stream("count", {"text": "10000"})
    next(counting)
    counted = threading.Thread(target=pytest.raises, args=(UnavailableError, counting.collect))
    counted.start()
    with pytest.raises(UnavailableError, match="hung: it finished no step"):
        Client(server.url).run("speak", {"text": "3 hang"})
    counted.join()
    assert eventually(lambda: server.health().status_code == 200)
    assert restarts(server) == 1


@pytest.mark.slow
def test_verify_may_compile_and_capture_for_longer_than_the_limit(tmp_path):
    run = run_command("verify", siren.write_topology(tmp_path, kernels="triton"), command=COMMAND)
    assert run.returncode == 0, run.stderr
    assert "graph replay" in run.stdout


@pytest.mark.slow
def test_verify_fails_if_a_fast_path_takes_its_worker_down(tmp_path):
    run = run_command(
        "verify",
        siren.write_topology(tmp_path),
        command=COMMAND,
        env=os.environ | {"KERNELS_CRASH": "1"},
    )
    assert run.returncode == 1
    assert run.stderr.endswith("error: Worker 'cuda:0' was lost in the last check named above.\n")


@pytest.mark.slow
def test_triton_calls_the_hook_by_which_a_worker_learns_that_it_compiles():
    before_compiling = inspect.getsource(JITFunction._do_compile).partition("self.compile(")[0]
    assert "knobs.runtime.jit_cache_hook" in before_compiling
