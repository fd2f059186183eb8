"""Takes each request through its Walks. It runs in the front process and does no I/O."""

import itertools
import logging
import secrets
import time
from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..audio import Audio
from ..chunk_policies.chunker import END
from ..engines.later import value_of
from ..errors import BUSY, GraphError, RequestError, StreamflowError, UnavailableError, error_from_json, suggest
from ..graph import Visit
from ..graph.streams import Shelf, Source
from ..model import AudioKind, MessagesKind, Model, Request
from ..model.validation import require_portable, validate_request
from ..transport.postbox import Message
from .actors import WAIT, Actor, Routine
from .edges import Feed
from .gauges import Gauges
from .host import FRONT, Host, Opening, blame, kept_key
from .metrics import Metrics
from .pacing import Admission, Pacing, Playback
from .replay import Sent
from .routing import Router
from .session import Session, request_id

Watcher = Callable[[str, float, float], None]
"""Told of a step: its node, when it began by `time.time`, and how long the worker spent on it."""

_REPLAY_WAIT_SECONDS = 30

log = logging.getLogger(__name__)


class _Handle(NamedTuple):
    """A stream that a Walk can take as an input: the place that has its feed, and the feed's key there."""

    place: str
    key: str


@dataclass(eq=False)
class _Client:
    """What lasts for as long as a request does."""

    label: str
    task: str
    params: Any
    watcher: Watcher | None
    sent: Sent | None
    """If the request would give the same again."""
    session: Session = field(init=False)
    attempt: "_Attempt" = field(init=False)
    playback: Playback | None = None
    loss: UnavailableError | None = None
    """Why it is being replayed."""


@dataclass(eq=False)
class _Attempt:
    """One pass through a request's task."""

    number: int
    client: _Client
    chooser: Generator[Visit, dict[str, Any], None]
    next_visit: Visit | None = None
    route: dict[str, str] = field(default_factory=dict)
    """The replica of each role that it has used."""
    keepers: set[str] = field(default_factory=set)
    places: set[str] = field(default_factory=set)
    """Those of its present Walk."""
    sinks: set[Actor] = field(default_factory=set)
    results: dict[str, Any] = field(default_factory=dict)


class Conductor:
    def __init__(
        self,
        model: Model,
        tasks: Collection[str],
        router: Router,
        post: Callable[[str, Message], None],
        notify: Callable[[], None] = lambda: None,
        pacing: Pacing = Pacing(),  # noqa: B008
        metrics: Metrics | None = None,
        gauges: Gauges | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`notify` asks for a call of `advance`, which must also be called as time passes."""
        self.facts: dict[str, Any] = {}
        self.host = Host(FRONT, model, {}, self._route, self._run_sink, gauges=gauges)
        self.admission = Admission(pacing.max_wait if pacing.by_deadline else None)
        self._model, self._tasks, self._router, self._by_deadline = model, tasks, router, pacing.by_deadline
        self._post, self._notify, self._clock, self._metrics = post, notify, clock, metrics or Metrics()
        self._attempt_numbers, self._run_numbers = itertools.count(), itertools.count()
        self.clients: set[_Client] = set()
        self._attempts: dict[int, _Attempt] = {}
        self._unadmitted: dict[Playback, _Client] = {}
        self._suspended: dict[_Client, tuple[float, list[str]]] = {}  # until when, and for which roles, each waits
        self._gathering: set[_Client] = set()
        self._outages: dict[str, UnavailableError] = {}
        self._changed: set[_Client] = set()
        self._between_walks: list[_Attempt] = []

    def open(
        self,
        task_name: str,
        params: Mapping[str, Any],
        inputs: Collection[str],
        watcher: Watcher | None = None,
        live: bool = True,
    ) -> Session:
        """Start a request that will be sent the named inputs. If it is `live`, its audio is played as it comes."""
        if task_name not in self._tasks:
            raise RequestError(f"No task {task_name!r} is served here. {suggest(task_name, self._tasks)}", "task")
        task = self._model.tasks[task_name]
        checked = validate_request(task.params, params)
        require_portable(checked.model_dump())  # a string of digits has now become an integer
        sent = Sent() if checked.seed is not None or checked.temperature == 0 else None
        if checked.seed is None:
            checked = checked.model_copy(update={"seed": secrets.randbits(63)})
        client = _Client(request_id.get() or f"req_{secrets.token_hex(12)}", task_name, checked, watcher, sent)

        def changed() -> None:
            self._changed.add(client)
            self._notify()

        session = client.session = Session(task, inputs, self.facts, changed)
        self.clients.add(client)
        self._choose_walk(self._begin(client), None)
        if live and not session.ended and any(isinstance(kind, AudioKind) for kind in task.outputs.values()):
            self._ask_admission(client)
        else:
            self._start_walk(client.attempt)
        self._notify()
        if session.error:
            raise session.error
        return session

    def handle(self, message: Message) -> None:
        match message:
            case ["failed", number, error]:
                if number in self._attempts:
                    self._attempts[number].client.session.end(error_from_json(error))
            case ["stepped", number, *step]:
                if (attempt := self._attempts.get(number)) and attempt.client.watcher:
                    attempt.client.watcher(*step)
            case ["kept_waiting", number]:
                # Once a reply has begun, a refusal would only cut it short.
                if (attempt := self._attempts.get(number)) and not attempt.client.session.has_answered:
                    attempt.client.session.cancel(self.admission.refusal(self._clock()))
            case ["worked", worker, seconds]:
                self.admission.worked(worker, seconds, self._clock())
            case _:
                self.host.handle(message)

    @property
    def busy(self) -> bool:
        return bool(self.host.busy or self._changed or self._between_walks)

    def advance(self) -> None:
        while self._changed:
            if (client := self._changed.pop()) in self.clients:
                for sink in client.attempt.sinks:
                    sink.wake()
                if client.session.ended:
                    self._close(client)
        self.host.advance()
        while self._between_walks:
            if (attempt := self._between_walks.pop(0)).number in self._attempts:
                self._choose_walk(attempt, attempt.results)
                self._start_walk(attempt)
        for playback, refusal in self.admission.decide(self._clock()):
            client = self._unadmitted.pop(playback)
            client.session.end(refusal) if refusal else self._start_walk(client.attempt)
        for client in list(self._gathering):
            if client.playback and client.playback.has_cushion(self._clock()):
                self._pace(client, client.playback, self._clock())
        for client, (until, roles) in list(self._suspended.items()):
            if all(map(self._router.can_serve, roles)):
                self._replay(client)
            elif self._clock() > until:
                client.session.end(client.loss)

    def lose(self, worker: str, error: UnavailableError) -> None:
        """The requests that were using it end with `error`, or wait to be replayed."""
        self._router.down.add(worker)
        self._outages[worker] = error
        for attempt in list(self._attempts.values()):
            if worker in attempt.places | attempt.keepers:
                self._interrupt(attempt, error)

    def regain(self, worker: str) -> None:
        self._router.down.discard(worker)

    def held(self) -> dict[str, int]:
        streams = len(self.admission.playing) + len(self.admission.waiting)
        return self.host.held() | {
            "requests": len(self.clients),
            "streams": streams,
            "routes": self._router.load.total(),
        }

    def fail_all(self, error: StreamflowError) -> None:
        for client in self.clients:
            client.session.end(error)

    def _route(self, place: str, message: Message) -> None:
        if place == FRONT:
            self.handle(message)
        else:
            self._post(place, message)

    def _ask_admission(self, client: _Client) -> None:
        session, now = client.session, self._clock()
        playback = client.playback = Playback(now, lambda: session.full or session.has_open_input)
        try:
            if self.admission.ask(playback, now):
                self._start_walk(client.attempt)
            else:
                self._unadmitted[playback] = client
        except UnavailableError as refusal:
            session.end(refusal)

    def _begin(self, client: _Client) -> _Attempt:
        session, number = client.session, next(self._attempt_numbers)
        inputs = {name: _Handle(FRONT, name) for name in session.feeds}
        request = Request(client.params, inputs, self.facts, lambda name, item: self._emit(client, name, item))
        client.attempt = self._attempts[number] = _Attempt(number, client, session.task.choose(request))
        self.host.feeds[number] = dict(session.feeds)
        return client.attempt

    def _choose_walk(self, attempt: _Attempt, results: Any) -> None:
        client = attempt.client
        if client.session.ended:
            return
        try:
            visit = attempt.next_visit = attempt.chooser.send(results)
            if not isinstance(visit, Visit) or visit.walk not in client.session.task.walks:
                raise GraphError("a task must yield a call of one of the Walks that it lists")
        except StopIteration:
            client.session.end(None if client.sent is None or client.sent.caught_up else _unreproduced(client))
        except Exception as error:
            client.session.end(blame(client.label, f"Task {client.task}", error))

    def _start_walk(self, attempt: _Attempt) -> None:
        client, visit, attempt.next_visit = attempt.client, attempt.next_visit, None
        if client.session.ended or visit is None or not self._extend_route(attempt, visit):
            return
        run, walk, roles = next(self._run_numbers), visit.walk, self._router.roles(visit.walk)
        sources = {}
        for name, value in visit.inputs.items():
            if not isinstance(value, _Handle):
                self.host.feeds[attempt.number][kept_key(run, name)] = Feed([value, END])
                value = _Handle(FRONT, kept_key(run, name))
            sources[name] = value
        places = {stage: attempt.route[roles[stage]] if stage in roles else FRONT for stage in walk.stages}
        places |= {stage: sources[stage.name].place for stage in walk.stages if isinstance(stage, Source)}
        shelves = [stage for stage in walk.stages if isinstance(stage, Shelf)]
        attempt.results = {stage.name: _Handle(places[stage], kept_key(run, stage.name)) for stage in shelves}
        attempt.keepers |= {places[stage] for stage in shelves}
        attempt.places = set(places.values())
        opening = Opening(
            run,
            attempt.number,
            client.label,
            client.task,
            walk.name,
            client.params.model_dump(),
            list(places.values()),
            {name: handle.key for name, handle in sources.items()},
            watched=client.watcher is not None,
            heard=client.playback is not None and self._by_deadline,
            patience=self.admission.patience(client.playback),
        )
        for place in sorted(attempt.places):
            self._route(place, ["open", *opening])

    def _extend_route(self, attempt: _Attempt, visit: Visit) -> bool:
        """False if a worker that the Walk needs is down."""
        router, session, under_way = self._router, attempt.client.session, bool(attempt.route)
        for role in dict.fromkeys(router.roles(visit.walk).values()):
            if role in attempt.route and attempt.route[role] not in router.down:
                continue
            if not router.can_serve(role):
                error = self._outages[router.replicas[role][0]]
                self._interrupt(attempt, error, role) if under_way else session.end(error)
                return False
            if role in attempt.route:
                router.give_back(attempt.route[role])
            feeds = [
                feed for name, feed in session.feeds.items() if isinstance(session.task.inputs[name], MessagesKind)
            ]
            attempt.route[role] = router.take(role, [item for feed in feeds for item in feed.items if item is not END])
        return True

    def _run_sink(self, actor: Actor, number: int) -> Routine:
        attempt = self._attempts[number]
        attempt.sinks.add(actor)
        return self._drain(actor, attempt)

    def _drain(self, actor: Actor, attempt: _Attempt) -> Routine:
        name, client = actor.stage.name, attempt.client
        collected = None if name in client.session.task.outputs else attempt.results.setdefault(name, [])
        while values := (yield from actor.read_each(actor.arguments)):
            if collected is not None:
                collected.append(value_of(values[0]))
                continue
            while client.session.full:  # this is where a slow client's backpressure starts
                if client.playback:
                    client.playback.excuse()
                yield WAIT
            self._emit(client, name, value_of(values[0]))
        attempt.sinks.remove(actor)
        if not attempt.sinks:
            self._between_walks.append(attempt)

    def _emit(self, client: _Client, name: str, item: Any) -> None:
        value = client.session.task.outputs[name].present(item)
        if client.sent is None or client.sent.is_new(name, value):
            if client.playback and isinstance(value, Audio):
                self._play(client, client.playback, value.seconds)
            client.session.emit(name, value)
        elif client.sent.diverged:
            client.session.end(_unreproduced(client))

    def _play(self, client: _Client, playback: Playback, seconds: float) -> None:
        now = self._clock()
        self._metrics.underruns.inc(playback.hear(seconds, now))
        self._metrics.audio.inc(seconds)
        self.admission.heard(seconds)
        if playback.began is None and self.admission.is_crowded(now) and not playback.has_cushion(now):
            client.session.withhold()
            self._gathering.add(client)
        else:
            self._pace(client, playback, now)

    def _pace(self, client: _Client, playback: Playback, now: float) -> None:
        if playback.began is None:
            playback.begin(now)
            client.session.release()
            self._gathering.discard(client)
            self._metrics.first_audio.observe(now - playback.asked)
        # Other chunks would round differently, and a seed promises the same samples.
        may_grow = client.sent is not None or playback.can_afford_doubling(now)
        for place in client.attempt.places - {FRONT} if self._by_deadline else ():
            self._post(place, ["pace", client.attempt.number, playback.slack(now), may_grow])

    def _interrupt(self, attempt: _Attempt, error: UnavailableError, *wanted: str) -> None:
        """Only once, since it may be this request that ends workers."""
        client = attempt.client
        if client.sent is None or client.loss or client.session.ended:
            client.session.end(error)
            return
        client.loss = error
        self._suspended[client] = self._clock() + _REPLAY_WAIT_SECONDS, [*attempt.route, *wanted]
        self._release(attempt)

    def _replay(self, client: _Client) -> None:
        del self._suspended[client]
        assert client.sent
        client.sent.rewind()
        log.warning("%s: replaying it", client.label)
        self._metrics.replays.inc()
        self._choose_walk(self._begin(client), None)
        self._start_walk(client.attempt)

    def _release(self, attempt: _Attempt) -> None:
        if self._attempts.pop(attempt.number, None):
            attempt.chooser.close()
            attempt.sinks.clear()
            for place in (FRONT, *attempt.route.values()):
                self._route(place, ["release", attempt.number])
            for worker in attempt.route.values():
                self._router.give_back(worker)

    def _close(self, client: _Client) -> None:
        self.clients.remove(client)
        self._suspended.pop(client, None)
        self._gathering.discard(client)
        self._release(client.attempt)
        del client.attempt  # it refers back, and would keep the inputs until the next collection
        error, playback, outcome = client.session.error, client.playback, _outcome(client.session)
        if playback:
            self.admission.leave(playback)
            self._unadmitted.pop(playback, None)
            if playback.seconds and outcome == "done":
                self._metrics.real_time_factor.observe((playback.last_heard - playback.asked) / playback.seconds)
        if outcome == "refused":
            self._metrics.refusals.labels("capacity").inc()
        self._metrics.requests.labels(client.task, outcome).inc()
        if isinstance(error, UnavailableError) and outcome == "failed":  # others' messages may quote the request
            log.warning("%s: %s failed: %s", client.label, client.task, error)
        else:
            log.info("%s: %s %s", client.label, client.task, outcome)


def _outcome(session: Session) -> str:
    if session.error is None:
        return "cancelled" if session.cancelled else "done"
    return (
        "invalid" if isinstance(session.error, RequestError) else "refused" if session.error.code == BUSY else "failed"
    )


def _unreproduced(client: _Client) -> UnavailableError:
    return UnavailableError(f"{client.loss} A replay of the request did not give what had already been sent.")
