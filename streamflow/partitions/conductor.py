"""Takes each request through its Walks. It runs in the front process and does no I/O."""

import itertools
import secrets
from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..chunk_policies.chunker import END
from ..engines.later import value_of
from ..errors import GraphError, RequestError, StreamflowError, error_from_json, suggest
from ..graph import Visit
from ..graph.streams import Shelf
from ..model import Model, Request
from ..model.validation import require_portable, validate_request
from ..transport.postbox import Message
from .actors import WAIT, Actor, Routine
from .edges import Feed
from .host import FRONT, Host, Opening, blame, kept_key
from .session import Session

Watcher = Callable[[str, float, float], None]
"""Told of a step: its node, when it began by `time.time`, and how long the worker spent on it."""


class _Handle(NamedTuple):
    """A stream that a Walk can take as an input: the place that has its feed, and the feed's key there."""

    place: str
    key: str


@dataclass
class _Progress:
    number: int
    task: str
    params: Any
    session: Session
    chooser: Generator[Visit, dict[str, Any], None]
    watcher: Watcher | None
    places: set[str] = field(default_factory=lambda: {FRONT})
    sinks: set[Actor] = field(default_factory=set)
    results: dict[str, Any] = field(default_factory=dict)


class Conductor:
    def __init__(
        self,
        model: Model,
        tasks: Collection[str],
        placement: Mapping[str, str],
        post: Callable[[str, Message], None],
        notify: Callable[[], None] = lambda: None,
    ) -> None:
        """`notify` is called when a session has changed, to ask for a call of `advance`."""
        self.facts: dict[str, Any] = {}
        self.host = Host(FRONT, model, placement, {}, self._route, self._run_sink)
        self._model, self._tasks, self._placement = model, tasks, placement
        self._post, self._notify = post, notify
        self._request_numbers, self._run_numbers = itertools.count(), itertools.count()
        self._requests: dict[int, _Progress] = {}
        self._changed: set[int] = set()
        self._between_walks: list[_Progress] = []

    def open(
        self, task_name: str, params: Mapping[str, Any], inputs: Collection[str], watcher: Watcher | None = None
    ) -> Session:
        """Start a request that will be sent the named inputs."""
        if task_name not in self._tasks:
            raise RequestError(f"No task {task_name!r} is served here. {suggest(task_name, self._tasks)}", "task")
        task, number = self._model.tasks[task_name], next(self._request_numbers)
        checked = validate_request(task.params, params)
        require_portable(checked.model_dump())  # a string of digits has now become an integer
        if checked.seed is None:
            checked = checked.model_copy(update={"seed": secrets.randbits(63)})

        def changed() -> None:
            self._changed.add(number)
            self._notify()

        session = Session(task, inputs, self.facts, changed)
        request = Request(checked, {name: _Handle(FRONT, name) for name in inputs}, self.facts, session.emit)
        progress = self._requests[number] = _Progress(
            number, task_name, checked, session, task.choose(request), watcher
        )
        self.host.feeds[number] = dict(session.feeds)
        self._choose_walk(progress, None)
        self._notify()
        if session.error:
            raise session.error
        return session

    def handle(self, message: Message) -> None:
        match message:
            case ["failed", number, error]:
                if number in self._requests:
                    self._requests[number].session.end(error_from_json(error))
            case ["stepped", number, *step]:
                if (progress := self._requests.get(number)) and progress.watcher:
                    progress.watcher(*step)
            case _:
                self.host.handle(message)

    @property
    def busy(self) -> bool:
        return bool(self.host.busy or self._changed or self._between_walks)

    def advance(self) -> None:
        while self._changed:
            if progress := self._requests.get(self._changed.pop()):
                for sink in progress.sinks:
                    sink.wake()
                if progress.session.ended:
                    self._release(progress)
        self.host.advance()
        while self._between_walks:
            progress = self._between_walks.pop(0)
            if not progress.session.ended:
                self._choose_walk(progress, progress.results)

    def fail_all(self, error: StreamflowError) -> None:
        for progress in self._requests.values():
            progress.session.end(error)

    def _route(self, place: str, message: Message) -> None:
        if place == FRONT:
            self.handle(message)
        else:
            self._post(place, message)

    def _choose_walk(self, progress: _Progress, results: Any) -> None:
        try:
            self._start_walk(progress, progress.chooser.send(results))
        except StopIteration:
            progress.session.end()
        except Exception as error:
            progress.session.end(blame(f"Task {progress.task}", error))

    def _start_walk(self, progress: _Progress, visit: Visit) -> None:
        if not isinstance(visit, Visit) or visit.walk not in progress.session.task.walks:
            raise GraphError("a task must yield a call of one of the Walks that it lists")
        run, walk = next(self._run_numbers), visit.walk
        sources = {}
        for name, value in visit.inputs.items():
            if not isinstance(value, _Handle):
                self.host.feeds[progress.number][kept_key(run, name)] = Feed([value, END])
                value = _Handle(FRONT, kept_key(run, name))
            sources[name] = (value.place, value.key)
        progress.results = {
            stage.name: _Handle(self._placement[stage.node.name], kept_key(run, stage.name))
            for stage in walk.stages
            if isinstance(stage, Shelf) and stage.node
        }
        places = {
            FRONT,
            *(self._placement[node.name] for node in walk.nodes),
            *(place for place, _ in sources.values()),
        }
        progress.places |= places
        params, watched = progress.params.model_dump(), progress.watcher is not None
        opening = Opening(run, progress.number, progress.task, walk.name, params, sources, watched)
        for place in sorted(places):
            self._route(place, ["open", *opening])

    def _run_sink(self, actor: Actor, number: int) -> Routine:
        progress = self._requests[number]
        progress.sinks.add(actor)
        return self._drain(actor, progress)

    def _drain(self, actor: Actor, progress: _Progress) -> Routine:
        name, session = actor.stage.name, progress.session
        collected = None if name in session.task.outputs else progress.results.setdefault(name, [])
        while values := (yield from actor.read_each(actor.arguments)):
            if collected is not None:
                collected.append(value_of(values[0]))
                continue
            while session.full:  # this is where a slow client's backpressure starts
                yield WAIT
            session.emit(name, value_of(values[0]))
        progress.sinks.remove(actor)
        if not progress.sinks:
            self._between_walks.append(progress)

    def _release(self, progress: _Progress) -> None:
        del self._requests[progress.number]
        progress.chooser.close()
        for place in progress.places:
            self._route(place, ["release", progress.number])
