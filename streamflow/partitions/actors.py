"""What each kind of stage does for one request, written as a routine that yields when it must wait.

A routine reads its inputs in a fixed order and cannot ask whether an item has come. So what it writes depends only
on what it reads, and every placement and timing gives the same streams.
"""

import itertools
from collections.abc import Callable, Generator, Sequence
from types import GeneratorType
from typing import Any

from ..chunk_policies.chunker import BREAK, END, STARVED
from ..engines import Job
from ..errors import GraphError
from ..graph import Items
from ..graph.streams import Gate, Stage
from ..model import Call
from .edges import Feed, Inlet, Outlet

WAIT: Any = object()
"""Yielded to sleep until an edge changes. A routine may also yield a `Job`, and is resumed with its result."""

Routine = Generator[Any, Any, Any]
_FIRINGS_PER_TURN = 64


class Actor:
    """One stage of one request: its ends of the edges, and the routine that works them."""

    routine: Routine

    def __init__(self, stage: Stage, run: int, schedule: Callable[["Actor"], None]) -> None:
        self.stage = stage
        self.run = run
        self.arguments: list[Any] = list(stage.arguments)  # each stream is replaced by its Inlet
        self.ports: list[list[Outlet]] = [[] for _ in range(stage.ports)]
        self.job: Job | None = None
        self.jobs_run = 0
        self.stopped = False
        self._schedule = schedule

    def wake(self) -> None:
        self._schedule(self)

    @property
    def wanted(self) -> bool:
        return not self.ports or any(outlet.open for port in self.stage.leaving_ports for outlet in self.ports[port])

    def stop(self) -> None:
        """Drop all that the stage holds, and tell the stages upstream. Downstream hears only from `end_streams`."""
        self.stopped = True
        self.routine.close()
        if self.job:
            self.job.engine.withdraw(self.job)
            self.job = None
        for argument in self.arguments:
            if isinstance(argument, Inlet):
                argument.close()

    def end_streams(self) -> None:
        self.mark(range(len(self.ports)), END)

    def mark(self, ports: range, marker: Any) -> None:
        for port in ports:
            self.write(port, [marker])

    def write(self, port: int, items: list[Any]) -> None:
        for outlet in self.ports[port]:
            outlet.write(items)

    def wait_for_credit(self) -> Routine:
        while any(outlet.credit <= 0 and outlet.open for port in self.ports for outlet in port):
            yield WAIT

    def read(self, inlet: Inlet) -> Routine:
        while (item := inlet.pull()) is STARVED:
            yield WAIT
        return item

    def read_each(self, arguments: Sequence[Any], forward_breaks: bool = False) -> Routine:
        """One value for each argument, or None if one of them has ended."""
        values = []
        for value in arguments:
            if isinstance(inlet := value, Inlet):
                while (value := (yield from self.read(inlet))) is BREAK:
                    if forward_breaks:
                        yield from self.wait_for_credit()
                        self.mark(range(len(self.ports)), BREAK)
                if value is END:
                    return None
                forward_breaks = False  # an op's outputs have the segments of its first stream only
            values.append(value)
        return values


def run_source(actor: Actor, feed: Feed) -> Routine:
    feed.wake = actor.wake
    for index in itertools.count():
        while index == len(feed.items):
            yield WAIT
        if feed.items[index] is END:
            return
        yield from actor.wait_for_credit()
        actor.write(0, [feed.items[index]])


def run_shelf(actor: Actor, feed: Feed) -> Routine:
    while not feed.items or feed.items[-1] is not END:
        feed.extend([(yield from actor.read(actor.arguments[0]))])


def run_operation(actor: Actor, method: Callable[..., Any], call: Call) -> Routine:
    while not call.finished and (yield from _fire(actor, method, call)):
        call.index += 1
        if call.index % _FIRINGS_PER_TURN == 0:  # an op that never has to wait must still share the worker
            actor.wake()
            yield WAIT


def _fire(actor: Actor, method: Callable[..., Any], call: Call) -> Routine:
    if (values := (yield from actor.read_each(actor.arguments, forward_breaks=True))) is None:
        return False
    yield from actor.wait_for_credit()
    result = method(call, *values)
    if isinstance(result, GeneratorType):
        result = yield from result
    if len(actor.ports) == 1:
        result = (result,)
    elif not isinstance(result, tuple) or len(result) != len(actor.ports):
        raise GraphError(f"it has {len(actor.ports)} outputs, and must return a tuple of that length")
    for port, value in enumerate(result):
        actor.write(port, list(value.items) if isinstance(value, Items) else [value])
    return True


def run_gate(actor: Actor, gate: Gate) -> Routine:
    while (yield from _run_loop_once(actor, gate)):
        pass


def _run_loop_once(actor: Actor, gate: Gate) -> Routine:
    """From one set of initial values to the final ones. False if no further run is possible."""
    width = gate.width
    if (entry := (yield from actor.read_each(actor.arguments[: 1 + width]))) is None:
        return False
    limit, carry = entry.pop(0), entry
    body_alive = True
    for _ in itertools.count() if limit is None else range(limit):
        yield from _write_each(actor, 0, carry)
        body_alive = yield from _forward_emitted(actor, gate)
        returned = (yield from actor.read_each(actor.arguments[-width - 1 :])) if body_alive else None
        if returned is None:
            body_alive = False
            break
        stop, carry[:] = returned.pop(), returned
        if stop:
            break
    actor.mark(range(2 * width, gate.ports), BREAK)
    yield from _write_each(actor, width, carry)
    return body_alive


def _write_each(actor: Actor, first_port: int, values: list[Any]) -> Routine:
    yield from actor.wait_for_credit()
    for port, value in enumerate(values, first_port):
        actor.write(port, [value])


def _forward_emitted(actor: Actor, gate: Gate) -> Routine:
    """Pass on what the body emitted this turn. False if the body has ended."""
    for lane, whole_segment in enumerate(gate.emits_segment):
        while (item := (yield from actor.read(actor.arguments[1 + gate.width + lane]))) is not END:
            if item is not BREAK and item is not None:
                yield from _write_each(actor, 2 * gate.width + lane, [item])
            if (item is BREAK) == whole_segment:
                break
        else:
            return False
    return True
