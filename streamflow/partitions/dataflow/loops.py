"""The routine of a loop's gate, which feeds the body, takes back its results, and ends the loop.

`graph.streams.Gate` gives the order of its arguments and ports.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from ...chunk_policies.chunker import BREAK, END
from ...engines.device.later import Later, is_pending, value_of
from ...graph.streams import Gate
from .actors import WAIT, Actor, Routine
from .edges import Receiver

_probe_numbers = itertools.count()

_PendingOutputs = list[tuple[int, Later[Any]]]
"""Emitted items that the device has yet to compute, each with its port."""


RunTurns = Callable[[list[Any], int | None], Routine]
"""Does what `_run_turns` does, given its last two arguments."""


def run_gate(actor: Actor, gate: Gate, run_turns: RunTurns | None = None) -> Routine:
    run_turns = run_turns or functools.partial(_run_turns, actor, gate)
    while (yield from _run_loop(actor, gate, run_turns)):
        pass


def _run_loop(actor: Actor, gate: Gate, run_turns: RunTurns) -> Routine:
    """From one set of initial values to the final ones. False if no further run is possible."""
    carry = yield from actor.read_each(actor.arguments[: 1 + gate.width])
    if carry is None:
        return False
    # The list is updated in place, so that nothing holds on to an earlier turn's KV context.
    limit = yield from await_value(carry.pop(0))

    body_alive = True
    if limit is None or limit > 0:
        body_alive = yield from run_turns(carry, limit)

    actor.write_marker(range(2 * gate.width, gate.ports), BREAK)
    for index, value in enumerate(carry):
        carry[index] = yield from await_value(value)
    yield from _write_each(actor, gate.width, carry)
    return body_alive


def _run_turns(actor: Actor, gate: Gate, carry: list[Any], limit: int | None) -> Routine:
    """Leaves the final values in `carry`. False if the body has ended, and cannot run again."""
    back_edges = actor.arguments[-gate.width - 1 :]
    yield from _write_each(actor, 0, carry)
    for turn in itertools.count(1) if limit is None else range(1, limit + 1):
        pending: _PendingOutputs = []
        returned = None
        if not gate.emits_segment or (yield from _forward_emitted(actor, gate, pending)):
            returned = yield from actor.read_each(back_edges)
        if returned is None:
            yield from _emit_pending(actor, pending)
            return False
        stop = returned.pop()
        carry[:] = returned

        # The next turn begins before anything of this one is awaited, to keep the device busy.
        is_last = turn == limit
        speculating = False
        if type(stop) is Later and not is_last:
            speculating = not stop.ready
            stop = stop if speculating else stop.value
        if speculating:
            yield from actor.wait_for_credit()
            actor.write_speculated([[value] for value in carry], stop)
        elif not (is_last or stop):
            yield from _write_each(actor, 0, carry)

        if pending:
            yield from _emit_pending(actor, pending)
        if stop and (yield from await_value(stop)):
            break
        if speculating:
            actor.write_confirmed([[value] for value in carry])
    return True


def _forward_emitted(actor: Actor, gate: Gate, pending: _PendingOutputs) -> Routine:
    """Passes on what the body emitted this turn, or adds it to `pending`. False at its end."""
    for index, emits_segment in enumerate(gate.emits_segment):
        receiver = actor.arguments[1 + gate.width + index]
        port = 2 * gate.width + index
        turn_is_over = False
        while not turn_is_over:
            item = yield from actor.read(receiver)
            if item is END:
                return False
            if is_pending(item) and not emits_segment:
                pending.append((port, item))
            elif item is not BREAK:
                yield from _emit(actor, port, (yield from await_value(item)))
            turn_is_over = item is BREAK if emits_segment else item is not BREAK
    return True


def await_value(item: Any) -> Routine:
    return (yield item) if is_pending(item) else value_of(item)


def _emit_pending(actor: Actor, pending: _PendingOutputs) -> Routine:
    for port, later in pending:
        yield from _emit(actor, port, (yield later))


def _emit(actor: Actor, port: int, item: Any) -> Routine:
    if item is not None:
        yield from _write_each(actor, port, [item])


def _write_each(actor: Actor, first_port: int, values: list[Any]) -> Routine:
    while actor.blocked_senders:
        yield WAIT
    for port, value in enumerate(values, first_port):
        for sender in actor.ports[port]:
            sender.write([value])


def send_probe(actor: Actor, gate: Gate) -> None:
    """Finds out whether the body has finished its turn without giving the gate an item.

    The probe follows the gate's items into the body, in any worker. A stage passes it on only if it
    is waiting for the edge that brought it. So if it comes back on the edge that the gate waits
    for, they are all waiting for each other.
    """
    for receiver in actor.arguments[1 + gate.width :]:
        if isinstance(receiver, Receiver) and receiver.starved:
            if receiver.probe_sent is None:
                receiver.probe_sent = (actor.depth, next(_probe_numbers))
            actor.pass_probe(range(gate.width), receiver.probe_sent)
