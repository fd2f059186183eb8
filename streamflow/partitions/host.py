"""The stages that are placed in one process, for every request in flight. It does no I/O."""

import functools
import logging
import math
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..chunk_policies.chunker import Chunker
from ..engines import Engine, Job, Later, derive_seed, offloading
from ..engines.lanes import Lane
from ..errors import GraphError, RequestError, StreamflowError, UnavailableError, error_to_json
from ..graph import Walk
from ..graph.streams import Gate, Operation, Shelf, Sink, Source, Stage
from ..graph.walk import Edge
from ..model import AudioKind, Call, Component, Model
from ..transport.postbox import Message
from . import actors
from .actors import WAIT, Actor, Routine
from .agenda import Agenda
from .edges import FarEnd, Feed, Inlet, Outlet
from .gates import run_gate, send_probe
from .gauges import Gauges
from .pacing import WORK_REPORT_SECONDS

FRONT = ""
"""The place of the process that takes requests. Every other place is a worker's name."""

_RESUMES_PER_ADVANCE = 4096
_STEP_SECONDS_SHARED, _STEP_SECONDS_ALONE = 0.1, 0.3  # alone, it only delays a request that has yet to arrive
_NO_ITEM = "its body gave no item in a turn. Each stream in a Turn must give one; emit None to emit nothing"

log = logging.getLogger(__name__)


class Opening(NamedTuple):
    """Starts one Walk of one request."""

    run: int
    """Counts up over all requests, so a message for a run that a host lacks is early or late by this number alone."""
    request: int
    label: str
    """The request's id in logs."""
    task: str
    walk: str
    params: dict[str, Any]
    places: list[str]
    """Each stage's. It is the whole route."""
    sources: dict[str, str]
    """For each input of the Walk, the key of its feed in its place."""
    watched: bool
    """Whether the front process is told of each step that the request takes part in."""
    heard: bool
    """Whether a listener waits for its audio."""
    patience: float
    """For how many seconds other streams may keep it from its first sound."""


@dataclass
class _Run:
    request: int
    label: str
    watched: bool
    actors: set[Actor] = field(default_factory=set)
    ends: dict[int, Inlet | Outlet] = field(default_factory=dict)
    """By edge number, the ends whose other end is in another process."""


def kept_key(run: int, name: str) -> str:
    return f"{run}/{name}"


class Host:
    def __init__(
        self,
        place: str,
        model: Model,
        components: Mapping[str, Component],
        post: Callable[[str, Message], None],
        run_sink: Callable[[Actor, int], Routine] | None = None,
        dock: Lane | None = None,
        gauges: Gauges | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`dock` is the lane for tensors that are in no partition: those from other processes, and kept ones."""
        self.feeds: dict[int, dict[str, Feed]] = {}
        self._place, self._model, self._components = place, model, components
        self._post, self._run_sink = post, run_sink
        self._runs: dict[int, _Run] = {}
        self._last_opened = -1
        self._early: dict[int, list[Message]] = {}
        self._ready: OrderedDict[Actor, None] = OrderedDict()
        self._agenda, self._gauges = Agenda(clock), gauges or Gauges({}, {})
        self._stepped_for_listener, self._unreported_work = False, 0.0
        self._actor_of: dict[Job, Actor] = {}
        self._awaiting: dict[Actor, Later[Any]] = {}
        self._dock = dock or Lane(torch.device("cpu"))
        self._lane_of = {node: component._built_from._lane for node, component in components.items()}
        self._lanes = list(dict.fromkeys(self._lane_of.values()))

    @property
    def busy(self) -> bool:
        return bool(self._ready or self._actor_of or self._awaiting)

    @property
    def has_work(self) -> bool:
        """For this thread or the device. If it is busy and has none, it is waiting for work that ops have offloaded."""
        return bool(self._ready or self._actor_of) or any(later._mark.lane for later in self._awaiting.values())

    @property
    def can_proceed(self) -> bool:
        """If it has work and cannot, it is waiting for the device."""
        return bool(self._ready) or any(job.engine.has_room for job in self._actor_of)

    @property
    def device_busy_since(self) -> float:
        """Of the lane that has gone longest without finishing a step, so that the others cannot hide its hang."""
        return min((lane.busy_since for lane in self._lanes), default=math.inf)

    def handle(self, message: Message) -> None:
        match message:
            case ["edge", run, edge, action, *arguments]:
                if run in self._runs:
                    getattr(self._runs[run].ends[edge], action)(*arguments)
                elif run > self._last_opened:
                    self._early.setdefault(run, []).append(message)
            case ["open", *fields]:
                self._open(Opening(*fields))
            case ["pace", *news]:
                self._agenda.pace(*news)
            case ["release", request]:
                self._agenda.forget(request)
                self.feeds.pop(request, None)
                for number in [number for number, run in self._runs.items() if run.request == request]:
                    self._drop(number)

    def advance(self) -> None:
        """Run stages until each waits on an edge or an engine, or until it is time to look at the inbox."""
        for lane in self._lanes:
            lane.poll()
        if self._components:  # the front runs no ops
            offloading.poll()
        self._gauges.poll()
        self._ready |= {actor: None for actor, later in self._awaiting.items() if later.ready}
        for _ in range(_RESUMES_PER_ADVANCE):
            if not self._ready:
                break
            actor, _ = self._ready.popitem(last=False)
            if actor.stopped:
                continue
            if not actor.wanted:
                self._finish(actor)
            elif actor.deadlocked:
                self._fail(actor.run, actor.stage.name, GraphError(_NO_ITEM))
            elif actor in self._awaiting:
                if self._awaiting[actor].ready:
                    self._resume(actor, _outcome(self._awaiting.pop(actor)))
            elif not actor.jobs:
                self._resume(actor, None)

    def step(self) -> None:
        """Run one batch, on the engine whose turn it is."""
        if not (jobs := [job for job in self._actor_of if job.engine.has_room]):
            return
        engine, due_by = self._agenda.choose(jobs)
        started, wall_time = self._agenda.clock(), time.time()
        alone = len(self._runs) == 1
        finished = engine.step(due_by, _STEP_SECONDS_ALONE if alone else _STEP_SECONDS_SHARED)
        self._stepped_for_listener = any(map(self._agenda.is_heard, engine.last_ranks))
        self._agenda.stepped(engine, started, self._stepped_for_listener)
        if self._stepped_for_listener:
            for request in self._agenda.pass_over(jobs, engine.last_ranks, self._agenda.clock() - started):
                self._post(FRONT, ["kept_waiting", request])
        self._note_step(engine, [self._actor_of[job] for job in jobs if job.engine is engine], wall_time)
        for job, result in finished:
            if actor := self._actor_of.pop(job, None):
                self._deliver(actor, job, result)

    def look_for_deadlocks(self) -> None:
        """Call it now and then."""
        for run in self._runs.values():
            for actor in run.actors:
                if isinstance(actor.stage, Gate):
                    send_probe(actor, actor.stage)

    def account(self, seconds: float) -> None:
        """Tell the front how much of the worker's time goes to listeners, from which it knows the capacity."""
        if self._agenda.has_listeners and (self._stepped_for_listener or not self._actor_of):
            self._unreported_work += seconds
        if self._unreported_work >= WORK_REPORT_SECONDS:
            self._post(FRONT, ["worked", self._place, self._unreported_work])
            self._unreported_work = 0.0

    def held(self) -> dict[str, int]:
        """What requests hold here. All zero when none is in flight. Credits live and die with their run."""
        held = {"runs": len(self._runs), "feeds": len(self.feeds), "early_messages": len(self._early)}
        for engine in self._agenda.engines:
            engine.runner.lane.drain()
            for name, count in engine.held().items():
                held[name] = held.get(name, 0) + count
        return held

    def _deliver(self, actor: Actor, job: Job, result: Any) -> None:
        """An op that yielded a list is resumed once all of its jobs are done, with the first error if there is one."""
        place = actor.jobs.pop(job)
        if actor.results is not None:
            actor.results[place] = result
            if actor.jobs:
                return
            result = next((each for each in actor.results if isinstance(each, Exception)), actor.results)
            actor.results = None
        self._resume(actor, result)

    def _note_step(self, engine: Engine[Any], waiting: list[Actor], began: float) -> None:
        ranks, nodes = set(engine.last_ranks), defaultdict[str, dict[int, _Run]](dict)
        for actor in waiting:
            if (run := self._runs[actor.run]).request in ranks and actor.stage.node:
                nodes[actor.stage.node.name][run.request] = run
        labels = [run.label for runs in nodes.values() for run in runs.values()] if self._gauges.tracing else []
        self._gauges.queued(next(iter(nodes)), engine.last_mark, began, len(engine.last_ranks), labels)
        for node, runs in nodes.items():
            for run in runs.values():
                if run.watched:
                    self._post(FRONT, ["stepped", run.request, node, began, time.time() - began])

    def _open(self, opening: Opening) -> None:
        self._last_opened = opening.run
        run = self._runs[opening.run] = _Run(opening.request, opening.label, opening.watched)
        if opening.heard:
            self._agenda.expect_audio(opening.request, opening.patience)
        try:
            self._build(run, opening, self._model.walks([opening.task])[opening.walk])
        except Exception as error:
            self._fail(opening.run, f"Walk {opening.walk}", error)
        for message in self._early.pop(opening.run, ()):
            self.handle(message)

    def _build(self, run: _Run, opening: Opening, walk: Walk) -> None:
        place_of = dict(zip(walk.stages, opening.places, strict=True)).__getitem__

        def far_end(stage: Stage, edge: int) -> FarEnd:
            place = place_of(stage)
            return FarEnd(lambda *action: self._post(place, ["edge", opening.run, edge, *action]))

        def lane_of(stage: Stage) -> Lane:
            return self._lane_of[stage.node.name] if stage.node and not isinstance(stage, Shelf) else self._dock

        task = self._model.tasks[opening.task]
        here = {
            stage: Actor(stage, depth, opening.run, lane_of(stage), self._ready.setdefault)
            for depth, stage in enumerate(walk.stages)
            if place_of(stage) == self._place
        }
        regions: dict[tuple[Stage, int], list[Inlet]] = {}
        for number, edge in enumerate(walk.edges):
            outlet = inlet = None
            if writer := here.get(edge.writer):
                run.ends[number] = outlet = Outlet(edge.stream.credit, writer)
                writer.ports[edge.stream.port].append(outlet)
            if reader := here.get(edge.reader):
                run.ends[number] = inlet = Inlet(edge.stream.credit, self._chunker(edge, opening.request), reader)
                reader.arguments[edge.slot] = inlet
                inlet.writer = outlet or far_end(edge.writer, number)
                if reader.lane.asynchronous and (source := writer.lane if writer else self._dock) is not reader.lane:
                    inlet.on_arrival.append(functools.partial(reader.lane.receive, source=source))
                if self._gauges.tracing:
                    name = f"{edge.writer.name} -> {edge.reader.name}"
                    inlet.on_arrival.append(functools.partial(self._gauges.delivered, name, opening.label))
                regions.setdefault((edge.reader, edge.region), []).append(inlet)
            if outlet:
                outlet.reader = inlet or far_end(edge.reader, number)
                if isinstance(edge.reader, Sink) and isinstance(task.outputs.get(edge.reader.name), AudioKind):
                    outlet.on_write = functools.partial(self._agenda.feed, opening.request)
                outlet.hands_over = inlet is None and edge.reader.node is not None
                outlet.takes_guesses = bool(inlet) and isinstance(edge.reader, Operation) and not edge.stream.policy
        for region in regions.values():
            for inlet in region:
                inlet.entangled = [other for other in region if other is not inlet]

        params = task.params.model_validate(opening.params)
        for actor in here.values():
            actor.routine = self._routine(actor, opening, params)
            run.actors.add(actor)
            actor.check_wanted()
            actor.wake()

    def _chunker(self, edge: Edge, request: int) -> Chunker | None:
        policy = edge.stream.policy
        if callable(policy):
            assert edge.reader.node
            policy = policy(self._components[edge.reader.node.name])
        return Chunker(policy, edge.stream.unpacking, lambda: self._agenda.may_grow(request)) if policy else None

    def _routine(self, actor: Actor, opening: Opening, params: Any) -> Routine:
        match stage := actor.stage:
            case Operation(node=node) if node:
                method = getattr(self._components[node.name], stage.method)
                hands_over = any(outlet.hands_over for port in actor.ports for outlet in port)
                return actors.run_operation(
                    actor, method, Call(params, derive_seed(params.seed, node.name), hands_over)
                )
            case Gate():
                return run_gate(actor, stage)
            case Source():
                return actors.run_source(actor, self.feeds[opening.request][opening.sources[stage.name]])
            case Shelf():
                feed = self.feeds.setdefault(opening.request, {})[kept_key(opening.run, stage.name)] = Feed()
                return actors.run_shelf(actor, feed)
            case Sink() if self._run_sink:
                return self._run_sink(actor, opening.request)
        raise AssertionError(stage)

    def _resume(self, actor: Actor, result: Any) -> None:
        actor.lane.enter()
        try:
            request = actor.routine.throw(result) if isinstance(result, Exception) else actor.routine.send(result)
            if type(request) is Later:
                self._awaiting[actor] = request
                actor.wake()
            elif request is not WAIT:
                self._submit(actor, request)
        except StopIteration:
            self._finish(actor)
        except Exception as error:
            self._fail(actor.run, actor.stage.name, error)

    def _submit(self, actor: Actor, request: Job | list[Job]) -> None:
        jobs = request if isinstance(request, list) and request else [request]
        actor.results = [None] * len(jobs) if jobs is request else None
        for place, job in enumerate(jobs):
            if not isinstance(job, Job):
                raise TypeError(f"an op may yield only an engine's job, a list of them or a Later, not {job!r:.80}")
            run = self._runs[actor.run]
            job.rank, job.depth, job.unless = run.request, actor.depth, actor.unless
            job.engine.submit(job)
            self._agenda.add(job, first=not actor.jobs_run)
            actor.jobs[job], self._actor_of[job] = place, actor
        actor.jobs_run += 1

    def _stop(self, actor: Actor) -> None:
        for job in actor.jobs:
            del self._actor_of[job]
        self._awaiting.pop(actor, None)
        actor.stop()

    def _finish(self, actor: Actor) -> None:
        self._stop(actor)
        actor.end_streams()
        run = self._runs[actor.run]
        run.actors.remove(actor)
        if not run.actors:
            del self._runs[actor.run]

    def _drop(self, number: int) -> None:
        for actor in self._runs.pop(number).actors:
            self._stop(actor)

    def _fail(self, number: int, culprit: str, error: Exception) -> None:
        """Its streams get no END, so no reader can take them for complete."""
        run = self._runs[number]
        self._post(FRONT, ["failed", run.request, error_to_json(blame(run.label, culprit, error))])
        error.__traceback__ = None  # its frames would hold the request's pages until the next collection
        self._drop(number)


def _outcome(later: Later[Any]) -> Any:
    try:
        return later.value
    except Exception as error:
        return error


def blame(label: str, culprit: str, error: Exception) -> StreamflowError:
    """The error to tell the client. Any that is not the request's own fault is logged too."""
    if isinstance(error, RequestError):
        return error
    log.error("%s: %s failed", label, culprit, exc_info=error)
    cause = str(error) if isinstance(error, StreamflowError) else f"{type(error).__name__}: {error}"
    kind = UnavailableError if isinstance(error, UnavailableError) else StreamflowError
    return kind(f"{culprit} failed: {cause}")
