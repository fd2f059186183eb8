"""What each kind of stage does for one request, written as a routine that yields when it must wait.

A routine reads its inputs in a fixed order and cannot ask whether an item has come. So what it writes depends only
on what it reads, and every placement and timing gives the same streams.
"""

import functools
import itertools
from collections.abc import Callable, Generator, Sequence
from types import GeneratorType
from typing import Any

from ..chunk_policies.chunker import BREAK, END, STARVED
from ..engines import Job
from ..engines.lanes import Lane
from ..engines.later import Later
from ..errors import GraphError
from ..graph import Items
from ..graph.streams import Stage
from ..model import Call
from .edges import Feed, Inlet, Outlet, Probe
from .guesses import Guess, holds

WAIT: Any = object()
"""Yielded to sleep until an edge changes. A routine that yields a `Job` or a `Later` is resumed with its result."""

Routine = Generator[Any, Any, Any]
_FIRINGS_PER_TURN = 64


class Actor:
    """One stage of one request: its ends of the edges, and the routine that works them."""

    routine: Routine

    def __init__(self, stage: Stage, depth: int, run: int, lane: Lane, schedule: Callable[["Actor"], None]) -> None:
        self.stage = stage
        self.depth = depth
        self.run = run
        self.lane = lane
        self.arguments: list[Any] = list(stage.arguments)  # each stream is replaced by its Inlet
        self.ports: list[list[Outlet]] = [[] for _ in range(stage.ports)]
        self.jobs: dict[Job, int] = {}
        """Those that it waits for, each with its place in `results`, which is None if it yielded no list."""
        self.results: list[Any] | None = None
        self.unless: Later[Any] | None = None
        """While it fires on a guess, the stop signal that would undo the firing."""
        self.jobs_run = 0
        self.stopped = False
        self.deadlocked = False
        self.wake: Callable[[], None] = functools.partial(schedule, self)
        self.wanted = True
        """Whether anyone still reads what leaves it."""
        self.full_outlets: set[Outlet] = set()
        """Those that are open and have no credit. It does not fire while there is one."""

    def check_wanted(self) -> None:
        leaving = (outlet for port in self.stage.leaving_ports for outlet in self.ports[port])
        self.wanted = not self.ports or any(outlet.open for outlet in leaving)

    def stop(self) -> None:
        """Drop all that the stage holds, and tell the stages upstream. Downstream hears only from `end_streams`."""
        self.stopped = True
        self.routine.close()
        for job in self.jobs:
            job.engine.withdraw(job)
        self.jobs, self.results = {}, None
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

    def write_ahead(self, outputs: list[list[Any]], unless: Later[Any]) -> None:
        """To the readers that take guesses. If these turn out right, `write_behind` serves the others."""
        for outlets, items in zip(self.ports, outputs, strict=False):
            for outlet in outlets:
                if outlet.takes_guesses:
                    outlet.write([Guess(item, unless) for item in items])

    def write_behind(self, outputs: list[list[Any]]) -> None:
        for outlets, items in zip(self.ports, outputs, strict=False):
            for outlet in outlets:
                if not outlet.takes_guesses:
                    outlet.write(items)

    def pass_probe(self, ports: range, probe: Probe) -> None:
        for port in ports:
            for outlet in self.ports[port]:
                if outlet.open:
                    outlet.reader.probe(probe)

    def take_probe(self, probe: Probe, inlet: Inlet) -> None:
        sender, _ = probe
        if sender != self.depth:
            self.pass_probe(range(len(self.ports)), probe)
        elif probe == inlet.probe_sent:  # otherwise it has had an item since
            self.deadlocked = True
            self.wake()

    def wait_for_credit(self) -> Routine:
        while self.full_outlets:
            yield WAIT

    def read(self, inlet: Inlet) -> Routine:
        while (item := inlet.pull()) is STARVED:
            yield WAIT
        return item

    def read_each(self, arguments: Sequence[Any], forward_breaks: bool = False) -> Routine:
        """One value for each argument, or None if one of them has ended."""
        values = []
        for value in arguments:
            if type(inlet := value) is Inlet:
                while (value := inlet.pull()) is STARVED or value is BREAK:
                    if value is STARVED:
                        yield WAIT
                    elif forward_breaks:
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
    values = yield from actor.read_each(actor.arguments, forward_breaks=True)
    while values is not None:
        while actor.full_outlets:
            yield WAIT
        if Guess not in map(type, values):
            for outlets, items in zip(actor.ports, (yield from _call(actor, method, call, values)), strict=True):
                for outlet in outlets:
                    outlet.write(items)
            return True
        stops = {value.unless for value in values if type(value) is Guess}
        stop = next((stop for stop in stops if stop.ready), next(iter(stops)))
        # State could not be put back as it was, so an op that has any fires only on what is certain.
        if not (stop.ready or call.state or len(stops) > 1) and (
            yield from _fire_early(actor, method, call, values, stop)
        ):
            return True
        values = yield from _settle(actor, values, stop)
    return False


def _call(actor: Actor, method: Callable[..., Any], call: Call, values: list[Any]) -> Routine:
    """The items for each port."""
    result = method(call, *values)
    if isinstance(result, GeneratorType):
        result = yield from result
    if len(actor.ports) == 1:
        result = (result,)
    elif not isinstance(result, tuple) or len(result) != len(actor.ports):
        raise GraphError(f"it has {len(actor.ports)} outputs, and must return a tuple of that length")
    return [list(value.items) if isinstance(value, Items) else [value] for value in result]


def _fire_early(actor: Actor, method: Callable[..., Any], call: Call, values: list[Any], stop: Later[Any]) -> Routine:
    """False if the guess was wrong, in which case the firing has left no trace."""
    actor.unless = stop
    try:
        outputs = yield from _call(actor, method, call, [v.value if type(v) is Guess else v for v in values])
        actor.write_ahead(outputs, stop)
    except Exception:
        if (yield from holds(stop)):
            raise
    wanted, actor.unless = (yield from holds(stop)), None
    if not wanted:
        call.state.clear()
        call.finished = False
        return False
    actor.write_behind(outputs)
    return True


def _settle(actor: Actor, values: list[Any], stop: Later[Any]) -> Routine:
    """The guesses that hang on `stop` become plain values or, if they were wrong, give way to the next items."""
    right = yield from holds(stop)
    wanted = [
        (value.value if right else inlet) if type(value) is Guess and value.unless is stop else value
        for value, inlet in zip(values, actor.arguments, strict=True)
    ]
    return (yield from actor.read_each(wanted))
