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
    """Gives every branch the same inputs and returns all their outputs, which the op that reads
    them zips.
    """

    def __init__(self, *branches: Subgraph) -> None:
        self._branches = branches

    def __call__(self, *streams: Any) -> Any:
        return one_or_many(
            output for branch in self._branches for output in as_tuple(branch(*streams))
        )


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
        turn = self._body(
            *(Stream(gate, port, loops_of(entering) | {gate}) for port in range(gate.width))
        )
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

        # The gate lives with the end of the body, so a loop inside one worker sends no message per
        # turn.
        last = next((s.stage for s in returning if gate in s.loops and s.stage.node), None)
        if last is None:
            raise GraphError(f"The body of {name} runs no op on the values it carries.")
        gate.node = last.node
        gate.method = last.method
        gate.arguments = (self._limit, *initial, *emit, *carry, turn.stop)
        gate.ports = 2 * gate.width + len(emit)
        gate.emits_segment = tuple(gate in stream.segmented_in for stream in emit)
        gate.closed = True
        outer = loops_of((*entering, *returning)) - {gate}
        return one_or_many(
            Stream(gate, port, outer, outer if port >= 2 * gate.width else frozenset())
            for port in gate.leaving_ports
        )
