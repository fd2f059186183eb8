"""Dead peers are dropped and live ones are kept; a cancel overtakes a download; a call is
drained.
"""

import contextlib
import http.server
import json
import signal
import socket
import threading
import time
from urllib.parse import urlsplit

import httpx
import pytest
from websockets.sync.client import connect

from streamflow.server import connections
from streamflow.server import http as routes_http
from streamflow.server.serve import listen
from tests.helpers import Server, eventually

from .caller import Caller, of_type, text_of, user_text
from .clerk import ANSWER, KEY, MAX_CONNECTIONS, write_topology

UPGRADE = (
    "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: "
    + "A" * 22
    + "=="
)
SPEECH = "POST /v1/audio/speech HTTP/1.1\r\nHost: a\r\n"


@pytest.fixture
def impatient(monkeypatch):
    for name, seconds in {
        "CHECK": 0.05,
        "HEADER": 0.5,
        "PING_AFTER": 0.1,
        "SILENT": 1,
        "STUCK": 1.5,
    }.items():
        monkeypatch.setattr(connections, f"_{name}_SECONDS", seconds)
    monkeypatch.setattr(routes_http, "_STALL_SECONDS", 0.5)


def opened(server, text):
    peer = socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=30)
    peer.sendall(text.encode())
    return peer


def read_until_closed(peer):
    with peer, contextlib.suppress(ConnectionResetError):
        while peer.recv(1 << 20):
            pass


def test_peers_that_have_gone_quiet_are_dropped_and_an_idle_call_is_not(office, impatient):
    openings = [
        "",
        SPEECH,
        f"{SPEECH}Content-Length: 100\r\n\r\n{{",
        f"{SPEECH}Content-Length: 99999999\r\n\r\n" + " " * 200_000,
        *(
            f"GET /v1/{route} HTTP/1.1\r\nHost: a\r\n{UPGRADE}\r\n\r\n"
            for route in ("realtime", "stream")
        ),
    ]
    with Caller(office) as caller:
        for peer in [opened(office, text) for text in openings]:
            read_until_closed(peer)
        time.sleep(1)
        assert text_of(caller.ask("Hi")[-1]) == ANSWER


@pytest.mark.parametrize("opening", [f"{SPEECH}X-Slow: ", f"{SPEECH}Content-Length: 9999\r\n\r\n"])
def test_a_trickle_does_not_keep_a_connection(office, impatient, opening):
    with opened(office, opening) as peer, pytest.raises(ConnectionError):
        for _ in range(600):
            peer.sendall(b" ")
            time.sleep(0.05)


def test_a_peer_that_dies_under_a_reply_is_dropped_and_a_slow_reader_is_not(office, impatient):
    start = json.dumps(
        {"type": "start", "task": "speak", "inputs": {"text": "Two words. " * 9000}}
    ).encode()
    with opened(office, f"GET /v1/stream HTTP/1.1\r\nHost: a\r\n{UPGRADE}\r\n\r\n") as dead:
        assert b" 101 " in dead.recv(1000)
        dead.sendall(b"\x81\xff" + len(start).to_bytes(8) + bytes(4) + start)
        assert eventually(lambda: not office.supervisor.idle)
        with connect(
            f"ws{office.url[4:]}/v1/stream", close_timeout=0.1, ping_interval=None
        ) as slow:
            slow.send(start)
            # Twice the longest wait, with megabytes queued ahead of a new ping.
            for _ in range(150):
                assert json.loads(slow.recv(30))["type"] == "output"
                time.sleep(0.02)
            slow.send(json.dumps({"type": "cancel"}))
            while (kind := json.loads(slow.recv(30))["type"]) == "output":
                pass
            assert kind == "cancelled"
        office.assert_nothing_held()


def test_the_kernel_ends_a_reply_that_is_not_read_and_no_slow_one(impatient):
    def send(connection, ended):
        with connection, contextlib.suppress(OSError):
            while True:
                connection.sendall(bytes(1 << 16))
        ended.set()

    with listen("127.0.0.1", 0) as listener, contextlib.ExitStack() as peers:
        endings = [threading.Event(), threading.Event()]
        for ended in endings:
            slow = peers.enter_context(socket.create_connection(listener.getsockname()))
            threading.Thread(target=send, args=(listener.accept()[0], ended), daemon=True).start()
        # MP3 at playback speed, on a clock that is as much faster as the timeout is shorter.
        for _ in range(150):
            slow.recv(12_800)
            time.sleep(0.02)
        assert not endings[1].is_set()
        assert endings[0].wait(30)


class SlowHost(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.set()
        self.rfile.read()  # never answers
        self.server.abandoned.set()


@pytest.fixture
def slow_host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowHost) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/picture"
        server.asked = threading.Event()
        server.abandoned = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_download_holds_up_neither_its_cancel_nor_another_request(guarded, slow_host):
    def exchange(**message):
        stream.send(json.dumps(message))
        while (reply := json.loads(stream.recv(30)))["type"] == "output":
            pass
        return reply

    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": slow_host.url}]}]
    with connect(
        f"ws{guarded.url[4:]}/v1/stream", additional_headers={"Authorization": f"Bearer {KEY}"}
    ) as stream:
        stream.send(
            json.dumps({"type": "start", "id": 1, "task": "chat", "inputs": {"messages": messages}})
        )
        assert slow_host.asked.wait(30)
        assert exchange(type="start", id=2, task="speak", inputs={"text": "Hi"}) == {
            "type": "done",
            "id": 2,
        }
        assert exchange(type="cancel", id=1) == {"type": "cancelled", "id": 1}
        assert slow_host.abandoned.wait(10)


@pytest.mark.parametrize(
    "waiting", ["an item", "the response's input", "an item before the response"]
)
def test_a_realtime_cancel_overtakes_a_download(guarded, slow_host, waiting):
    picture = user_text("") | {"content": [{"type": "input_image", "image_url": slow_host.url}]}
    with Caller(guarded, KEY) as caller:
        if waiting == "an item":
            caller.send("response.create", response={"input": [user_text("ramble")]})
        if waiting == "the response's input":
            caller.send("response.create", response={"input": [picture]})
        else:
            caller.send("conversation.item.create", item=picture)
        if waiting == "an item before the response":
            caller.send("response.create")
        assert slow_host.asked.wait(30)
        caller.send("response.cancel")
        # A download that ran out its time would come first, as an error.
        events = caller.until("response.done")
        assert len(of_type(events, "response.created")) == 1
        assert events[-1]["response"]["status"] == "cancelled"
    assert slow_host.abandoned.wait(10)


@pytest.mark.slow
def test_sigterm_waits_for_a_call_that_is_between_turns(tmp_path):
    with Server(write_topology(tmp_path), "--drain-seconds", 120) as server:
        with Caller(server) as caller:
            server.process.send_signal(signal.SIGTERM)
            assert eventually(lambda: server.health().json()["status"] == "draining")
            time.sleep(1)
            assert httpx.get(f"{server.url}/v1/models").status_code == 503
            assert text_of(caller.ask("Hi")[-1]) == ANSWER
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_little_speech_is_made_for_a_client_that_stops_reading(office):
    body = json.dumps({"input": "Two words. " * 3000, "response_format": "pcm"})
    with opened(office, f"{SPEECH}Content-Length: {len(body)}\r\n\r\n{body}"):
        admission = office.supervisor._manager.admission
        assert eventually(
            lambda: any(stream.is_blocked(time.monotonic()) for stream in list(admission.playing))
        )
        # The kernel alone would take over a minute.
        assert max(stream.seconds for stream in admission.playing) < 15


def test_a_full_server_drops_a_dead_peer_for_a_new_caller_and_keeps_a_live_one(guarded):
    key = {"Authorization": f"Bearer {KEY}"}
    headers = f"Host: a\r\nAuthorization: Bearer {KEY}\r\n{UPGRADE}"
    upgrade = f"GET /v1/stream HTTP/1.1\r\n{headers}\r\n\r\n"
    with Caller(guarded, KEY) as caller, contextlib.ExitStack() as peers:
        for _ in range(MAX_CONNECTIONS - 1):
            assert b" 101 " in peers.enter_context(opened(guarded, upgrade)).recv(1000)
        # Well within the 40 s after which they would be dropped anyway.
        assert eventually(lambda: httpx.get(f"{guarded.url}/v1/models", headers=key).is_success, 25)
        assert text_of(caller.ask("Hi")[-1]) == ANSWER
