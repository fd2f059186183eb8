"""Finds the loops that can run inside an engine: those whose body is one decode op."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from .streams import Gate, NodeSpec, Operation, Stream
from .walk import Edge, Walk

# A decode op's outputs.
_STATE, _ITEM, _STOP = range(3)


@dataclass(frozen=True)
class LoweredLoop:
    gate: Gate
    op: Operation
    item_ports: tuple[int, ...]
    """The gate's ports that emit the op's items."""
    state_ports: tuple[int, ...]
    """Those that emit its states."""


@dataclass(frozen=True)
class LoweredWalk:
    """A Walk in which the gate of each lowered loop does its body's work too."""

    loops: dict[Gate, LoweredLoop]
    edges: dict[int, Edge]
    """By their index in the Walk. A gate's last argument is the stream that its op was fed."""


def lower(walk: Walk, is_enabled: Callable[[NodeSpec], bool]) -> LoweredWalk:
    loops = {}
    for gate in walk.stages:
        if isinstance(gate, Gate):
            loop = analyse(walk, gate, is_enabled)
            if isinstance(loop, LoweredLoop):
                loops[gate] = loop

    edges = dict(enumerate(walk.edges))
    for gate, loop in loops.items():
        back_edge = next(e for e in walk.edges if e.reader is gate and e.writer is loop.op)
        for index, edge in enumerate(walk.edges):
            if edge.writer is loop.op or (edge.reader is loop.op and edge.writer is gate):
                del edges[index]
            elif edge.reader is loop.op:
                last = len(gate.arguments) - 1
                edges[index] = replace(edge, reader=gate, slot=last, region=back_edge.region)
    return LoweredWalk(loops, edges)


def analyse(walk: Walk, gate: Gate, is_enabled: Callable[[NodeSpec], bool]) -> LoweredLoop | str:
    """Returns the lowered loop, or the reason that there is none."""
    body = {edge.reader for edge in walk.edges if gate in edge.stream.loops} - {gate}
    if len(body) > 1:
        return f"its body has {len(body)} stages"
    (op,) = body
    if not isinstance(op, Operation) or not op.node:
        return "its body is another loop"
    if not hasattr(getattr(op.node.component, op.method), "rule_of"):
        return f"{op.name} is not a decode_op"

    def port_of(stream: object, writer: object) -> int | None:
        """Which of the writer's outputs this is, if it is read an item at a time."""
        if isinstance(stream, Stream) and stream.stage is writer and stream.policy is None:
            return stream.port
        return None

    state, *fed = op.arguments
    *emitted, carried, stop = gate.arguments[1 + gate.width :]
    if gate.width != 1 or port_of(state, gate) is None or port_of(carried, op) != _STATE:
        return f"it does not carry just the state of {op.name}"
    if port_of(stop, op) != _STOP:
        return f"it does not stop on the signal of {op.name}"
    if any(port_of(stream, op) not in (_STATE, _ITEM) for stream in emitted):
        return f"it emits something other than the items and states of {op.name}"
    for stream in fed:
        if stream is not None and (not isinstance(stream, Stream) or gate in stream.loops):
            return f"what {op.name} is fed is not a stream from outside the loop"
    if not is_enabled(op.node):
        return f"node {op.node.name} has lower_loops off"

    ports = dict(enumerate(emitted, 2 * gate.width))
    item_ports = tuple(port for port, stream in ports.items() if stream.port == _ITEM)
    state_ports = tuple(port for port, stream in ports.items() if stream.port == _STATE)
    return LoweredLoop(gate, op, item_ports, state_ports)
