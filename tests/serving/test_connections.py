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
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest
from websockets.sync.client import connect

from streamflow.server import connections, media_urls
from streamflow.server import http as routes_http
from streamflow.server.serve import listen
from tests.helpers import PATIENCE_SECONDS, Clock, Server, eventually

from .caller import Caller, of_type, text_of, user_text
from .clerk import ANSWER, KEY, MAX_CONNECTIONS, write_topology

UPGRADE = (
    "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: "
    + "A" * 22
    + "=="
)
SPEECH = "POST /v1/audio/speech HTTP/1.1\r\nHost: a\r\n"
BEFORE_A_DOWNLOAD_TIMES_OUT = 0.9 * media_urls._TIMEOUT_SECONDS


@pytest.fixture
def clock(monkeypatch):
    """By this the office times its peers. A body's timeout is asyncio's, so it is made short."""
    clock = Clock()
    monkeypatch.setattr(connections, "time", clock)
    monkeypatch.setattr(connections, "_CHECK_SECONDS", 0.01)
    monkeypatch.setattr(routes_http, "_STALL_SECONDS", 0.2)
    return clock


@pytest.fixture
def accepted(monkeypatch):
    """The office's ends of the WebSockets that a test opens, in order."""
    accepted = []
    connection_made = connections.WebSocketConnection.connection_made

    def record(connection, transport):
        connection_made(connection, transport)
        accepted.append(connection)

    monkeypatch.setattr(connections.WebSocketConnection, "connection_made", record)
    return accepted


def wait_for_a_sign_of_life(connection, clock):
    assert eventually(
        lambda: connection._last_seen_at == clock.now or connection.transport.is_closing()
    )
    assert not connection.transport.is_closing()


def opened(server, text):
    address = "127.0.0.1", urlsplit(server.url).port
    peer = socket.create_connection(address, timeout=PATIENCE_SECONDS)
    peer.sendall(text.encode())
    return peer


def read_until_closed(peer):
    with peer, contextlib.suppress(ConnectionResetError):
        while peer.recv(1 << 20):
            pass


def test_peers_that_have_gone_quiet_are_dropped_and_an_idle_call_is_not(office, clock, accepted):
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
    until = clock.now + 2 * connections._SILENT_SECONDS
    with Caller(office) as caller, ThreadPoolExecutor(len(openings)) as pool:
        caller.sync()  # so its answer to the first ping has come
        readers = [pool.submit(read_until_closed, opened(office, text)) for text in openings]
        while clock.now < until or not all(reader.done() for reader in readers):
            clock.now += connections._PING_AFTER_SECONDS + 1
            wait_for_a_sign_of_life(accepted[0], clock)
        for reader in readers:
            reader.result()
        assert text_of(caller.ask("Hi")[-1]) == ANSWER


@pytest.mark.parametrize("opening", [f"{SPEECH}X-Slow: ", f"{SPEECH}Content-Length: 9999\r\n\r\n"])
def test_a_trickle_does_not_keep_a_connection(office, clock, opening):
    with opened(office, opening) as peer, pytest.raises(ConnectionError):
        for _ in range(3000):
            peer.sendall(b" ")
            clock.now += 2
            time.sleep(0.02)


def test_a_peer_that_dies_under_a_reply_is_dropped_and_a_slow_reader_is_not(
    office, clock, accepted
):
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
            dead_end, slow_end = accepted
            # Twice the longest wait, with megabytes queued ahead of a new ping.
            until = clock.now + 2 * connections._STUCK_SECONDS
            while clock.now < until or not dead_end.transport.is_closing():
                clock.now += 30
                for _ in range(24):  # more than the client has read ahead
                    assert json.loads(slow.recv(30))["type"] == "output"
                wait_for_a_sign_of_life(slow_end, clock)
            slow.send(json.dumps({"type": "cancel"}))
            while (kind := json.loads(slow.recv(30))["type"]) == "output":
                pass
            assert kind == "cancelled"
        office.assert_nothing_held()


def test_the_kernel_ends_a_reply_that_is_not_read_and_no_slow_one(monkeypatch):
    """The kernel's clock cannot be held, and rightly ends a reader that the machine has stalled.

    So the slow reader has several tries. With a wrong timeout it would survive none.
    """
    monkeypatch.setattr(connections, "_STUCK_SECONDS", 1)

    def send(connection, ended):
        with connection, contextlib.suppress(OSError):
            while True:
                connection.sendall(bytes(1 << 16))
        ended.set()

    def new_peer():
        peer = peers.enter_context(socket.create_connection(listener.getsockname()))
        ended = threading.Event()
        threading.Thread(target=send, args=(listener.accept()[0], ended), daemon=True).start()
        return peer, ended

    def slow_reader_survives():
        slow, ended = new_peer()
        # MP3 at playback speed, on a clock that is as much faster as the timeout is shorter.
        with contextlib.suppress(ConnectionError):
            for _ in range(100):
                slow.recv(19_200)
                time.sleep(0.02)
        return not ended.is_set()

    with listen("127.0.0.1", 0) as listener, contextlib.ExitStack() as peers:
        _, unread_ended = new_peer()
        assert eventually(slow_reader_survives)
        assert unread_ended.wait(PATIENCE_SECONDS)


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
        assert slow_host.abandoned.wait(BEFORE_A_DOWNLOAD_TIMES_OUT)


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
    assert slow_host.abandoned.wait(BEFORE_A_DOWNLOAD_TIMES_OUT)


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
