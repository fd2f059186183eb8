"""A run is one Walk of one request. This builds its share in one process: actors and edges."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ...chunk_policies.chunker import Chunker
from ...graph import Walk
from ...graph.streams import Operation, Stage
from ...graph.walk import Edge
from ..protocol import Send, StartWalk
from .actors import Actor
from .edges import Receiver, RemoteReceiver, RemoteSender, Sender


@dataclass
class Run:
    """It lasts until its last actor here has finished, or its request is released."""

    request: int
    log_id: str
    actors: set[Actor] = field(default_factory=set)
    senders: dict[int, Sender] = field(default_factory=dict)
    """By the edge's index in the Walk, as are the receivers."""
    receivers: dict[int, Receiver] = field(default_factory=dict)


def kept_key(run: int, name: str) -> str:
    """Names a stored stream that belongs to one run."""
    return f"{run}/{name}"


def connect(
    run: Run,
    start: StartWalk,
    walk: Walk,
    edges: Mapping[int, Edge],
    actors: dict[Stage, Actor],
    make_chunker: Callable[[Edge], Chunker | None],
    send: Send,
    unsent: list[RemoteReceiver],
) -> None:
    """Gives the actors here their ends of the Walk's edges."""
    places = dict(zip(walk.stages, start.places, strict=True))
    regions: defaultdict[tuple[Stage, int], list[Receiver]] = defaultdict(list)

    for index, edge in edges.items():
        sender = None
        if writer := actors.get(edge.writer):
            sender = run.senders[index] = Sender(edge.stream.credit, writer)
            writer.ports[edge.stream.port].append(sender)

        receiver = None
        if reader := actors.get(edge.reader):
            receiver = Receiver(edge.stream.credit, make_chunker(edge), reader)
            run.receivers[index] = receiver
            reader.arguments[edge.slot] = receiver
            regions[edge.reader, edge.region].append(receiver)

        if sender and receiver:
            sender.receiver = receiver
            receiver.sender = sender
            sender.takes_speculated = isinstance(edge.reader, Operation) and not edge.stream.policy
        elif sender:
            sender.receiver = RemoteReceiver(send, places[edge.reader], start.run, index, unsent)
            sender.hands_over = edge.reader.node is not None
        elif receiver:
            receiver.sender = RemoteSender(send, places[edge.writer], start.run, index)

    for region in regions.values():
        for receiver in region:
            receiver.siblings = [other for other in region if other is not receiver]
