"""The stage that runs a loop."""

import itertools
from typing import Any

from ..chunk_policies.chunker import BREAK, END
from ..engines.later import Later, is_pending, value_of
from ..graph.streams import Gate
from .actors import WAIT, Actor, Routine
from .edges import Inlet

_serial_numbers = itertools.count()


def run_gate(actor: Actor, gate: Gate) -> Routine:
    while (yield from _run_loop_once(actor, gate)):
        pass


def send_probe(actor: Actor, gate: Gate) -> None:
    """Finds out whether the body has finished its turn without giving the gate an item, which would be a deadlock.

    The probe follows the gate's items into the body, in any worker. A stage passes it on only if it is waiting for the
    edge that brought it. So if it comes back on the edge that the gate waits for, they are all waiting for each other.
    """
    for inlet in actor.arguments[1 + gate.width :]:
        if isinstance(inlet, Inlet) and inlet.starved:
            inlet.probe_sent = inlet.probe_sent or (actor.depth, next(_serial_numbers))
            actor.pass_probe(range(gate.width), inlet.probe_sent)


def _run_loop_once(actor: Actor, gate: Gate) -> Routine:
    """From one set of initial values to the final ones. False if no further run is possible."""
    width = gate.width
    if (entry := (yield from actor.read_each(actor.arguments[: 1 + width]))) is None:
        return False
    limit, carry = entry.pop(0), entry
    limit, body_alive, back_edges = (yield from _arrival(limit)), True, actor.arguments[-width - 1 :]
    if limit is None or limit > 0:
        yield from _write_each(actor, 0, carry)
    for turn in itertools.count(1) if limit is None else range(1, limit + 1):
        unsent: list[tuple[int, Later[Any]]] = []
        body_alive = not gate.emits_segment or (yield from _forward_emitted(actor, gate, unsent))
        returned = (yield from actor.read_each(back_edges)) if body_alive else None
        stop: Any = True
        body_alive = returned is not None
        if returned is not None:
            stop, carry[:] = returned.pop(), returned
        # The next turn is begun before anything of this one is waited for, so that the device always has work.
        guessing = turn != limit and is_pending(stop)
        if guessing:
            yield from actor.wait_for_credit()
            actor.write_ahead([[value] for value in carry], stop)
        elif turn != limit and not (stop := value_of(stop)):
            yield from _write_each(actor, 0, carry)
        for port, later in unsent:
            yield from _emit(actor, port, (yield later))
        if stop and (yield from _arrival(stop)):
            break
        if guessing:
            actor.write_behind([[value] for value in carry])
    actor.mark(range(2 * width, gate.ports), BREAK)
    for index, value in enumerate(carry):
        carry[index] = yield from _arrival(value)
    yield from _write_each(actor, width, carry)
    return body_alive


def _arrival(item: Any) -> Routine:
    return (yield item) if is_pending(item) else value_of(item)


def _write_each(actor: Actor, first_port: int, values: list[Any]) -> Routine:
    while actor.full_outlets:
        yield WAIT
    for port, value in enumerate(values, first_port):
        for outlet in actor.ports[port]:
            outlet.write([value])


def _emit(actor: Actor, port: int, item: Any) -> Routine:
    if item is not None:
        yield from _write_each(actor, port, [item])


def _forward_emitted(actor: Actor, gate: Gate, unsent: list[tuple[int, Later[Any]]]) -> Routine:
    """Pass on what the body emitted this turn, or leave it in `unsent` if it is pending. False at the body's end."""
    for index, whole_segment in enumerate(gate.emits_segment):
        while (item := (yield from actor.read(actor.arguments[1 + gate.width + index]))) is not END:
            if is_pending(item) and not whole_segment:
                unsent.append((2 * gate.width + index, item))
            elif item is not BREAK:
                yield from _emit(actor, 2 * gate.width + index, (yield from _arrival(item)))
            if (item is BREAK) == whole_segment:
                break
        else:
            return False
    return True
