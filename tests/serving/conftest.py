import contextlib
import functools

import pytest

from streamflow import Audio
from tests.helpers import Server
from tests.models.bagel_fixtures import TINY, Golden
from tests.models.voice_fixtures import cluster_of, component, in_float32

from .caller import pcm
from .clerk import FRIEND, KEY, MAX_CONNECTIONS, Office, write_topology


@pytest.fixture(scope="session")
def voice(tmp_path_factory):
    with Server(in_float32("voice", tmp_path_factory.mktemp("topology"))) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def speech():
    """From a text to a voice that says it, as Realtime's PCM."""
    cluster = cluster_of(
        "speak", guarded=False, talker=component("talker"), code2wav=component("code2wav")
    )
    return functools.cache(
        lambda text: pcm(Audio.join(cluster.run("speak", {"text": [text]}, seed=1)["audio"]))
    )


@pytest.fixture(scope="session")
def bagel(tmp_path_factory):
    with Server(
        Golden(TINY).topology("bagel", tmp_path_factory.mktemp("topology")), "--device", "cpu"
    ) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    flags = ["--api-key", KEY, "--allow-origin", FRIEND, "--allow-media-host", "127.0.0.1"]
    topology = write_topology(tmp_path_factory.mktemp("topology"))
    with Server(topology, *flags, "--max-connections", MAX_CONNECTIONS) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def _office(tmp_path_factory):
    with contextlib.closing(Office(tmp_path_factory.mktemp("topology"))) as office:
        yield office


@pytest.fixture
def office(_office, caplog):
    """Whatever a test does, it must leave nothing behind once its clients have gone."""
    _office.report()
    yield _office
    _office.assert_nothing_held()
    assert not [record for record in caplog.get_records("call") if record.exc_info]
