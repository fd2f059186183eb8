"""Ways to build a subgraph from others. Each is itself a function from streams to streams."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import GraphError
from .streams import Gate, Stream, as_tuple, loops_of, one_or_many, streams_among

Subgraph = Callable[..., Any]


class Sequential:
    """Feeds each part's outputs to the next part."""

    def __init__(self, *parts: Subgraph) -> None:
        self._parts = parts

    def __call__(self, *streams: Any) -> Any:
        for part in self._parts:
            streams = as_tuple(part(*streams))
        return one_or_many(streams)


class Parallel:
    """Gives every branch the same inputs, and returns all their outputs for an op to zip."""

    def __init__(self, *branches: Subgraph) -> None:
        self._branches = branches

    def __call__(self, *streams: Any) -> Any:
        outputs: list[Stream] = []
        for branch in self._branches:
            outputs += as_tuple(branch(*streams))
        return one_or_many(outputs)


@dataclass(frozen=True)
class Turn:
    """What a loop's body returns.

    Each stream must give one item a turn, except that an inner loop's emitted stream may be emitted
    whole. An emitted None is dropped.
    """

    carry: Stream | tuple[Stream, ...]
    emit: Stream | tuple[Stream, ...] = ()
    stop: Stream | None = None


class Loop:
    """Runs `body` on the values it returned last turn, starting from each set of initial values in
    order.

    A run ends after `limit` turns (a number, or a stream with one for each run), when the body's
    stop signal is true, or when a stream that the body reads from outside ends. Calling the loop
    returns the final values, then the emitted streams, which have one segment for each run. A body
    with nothing else to say may return its carry.
    """

    def __init__(self, body: Subgraph, *, limit: int | Stream | None = None) -> None:
        self._body = body
        self._limit = limit

    def __call__(self, *initial: Any) -> Any:
        name = f"loop {getattr(self._body, '__name__', '')}".strip()
        entering = streams_among(name, (*initial, self._limit))
        gate = Gate(name, None, (), 0, width=len(initial))
        inner_loops = loops_of(entering) | {gate}
        turn = self._body(*(Stream(gate, port, inner_loops) for port in range(gate.width)))
        if not isinstance(turn, Turn):
            turn = Turn(turn)
        carry = as_tuple(turn.carry)
        emit = as_tuple(turn.emit)
        if len(carry) != gate.width:
            raise GraphError(
                f"{name} starts with {gate.width} values but its body carries {len(carry)}."
            )
        if not all(isinstance(stream, Stream) for stream in (*carry, *emit)):
            raise GraphError(f"The body of {name} must carry and emit streams.")
        returning = streams_among(name, (*carry, *emit, turn.stop))

        # The gate is placed with the end of the body, so that a loop inside one worker sends no
        # message for a turn.
        body_ends = [each.stage for each in returning if gate in each.loops and each.stage.node]
        if not body_ends:
            raise GraphError(f"The body of {name} runs no op on the values it carries.")
        gate.node = body_ends[0].node
        gate.method = body_ends[0].method
        gate.arguments = (self._limit, *initial, *emit, *carry, turn.stop)
        gate.ports = 2 * gate.width + len(emit)
        gate.emits_segment = tuple(gate in stream.segmented_in for stream in emit)
        gate.closed = True

        outer_loops = loops_of((*entering, *returning)) - {gate}
        first_emitted = 2 * gate.width
        final = [Stream(gate, port, outer_loops) for port in range(gate.width, first_emitted)]
        emitted = [
            Stream(gate, port, outer_loops, segmented_in=outer_loops)
            for port in range(first_emitted, gate.ports)
        ]
        return one_or_many(final + emitted)
