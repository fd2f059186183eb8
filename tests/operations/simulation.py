"""The real manager, admission, scheduler and engines in one worker, on a clock that only the
model's steps move.
"""

import dataclasses
import random

import torch

from streamflow import StreamflowError
from streamflow.model import Setup
from streamflow.partitions.frontend.admission import Pacing
from streamflow.partitions.protocol import FRONT
from tests.building import build
from tests.runtime.cluster import Cluster

from . import drone

COSTS = {
    "mind": {"step_cost": 0.008, "row_cost": 0.002},
    "throat": {"step_cost": 0.002, "row_cost": 0.003},
}
MAX_ROWS = {"mind": 32, "throat": 32 * 8}


@dataclasses.dataclass(eq=False)
class Listener:
    at: float
    frames: int = 60
    task: str = "speak"
    params: dict = dataclasses.field(default_factory=dict)
    reads: bool = True
    session: object = None
    error: object = None
    opened: float | None = None
    """After the step in which it arrived."""
    ended: float | None = None
    pieces: list = dataclasses.field(default_factory=list)
    """When each came, and its seconds."""

    @property
    def longest_stall(self):
        dry_at = self.pieces[0][0]
        longest = 0
        for at, seconds in self.pieces:
            dry_at, longest = max(dry_at, at) + seconds, max(longest, at - dry_at)
        return longest

    @property
    def first(self):
        return self.pieces[0][0] - self.at


def arrivals(streams, seconds, frames=60, start=0, seed=0):
    """A Poisson process that would keep so many streams playing."""
    rng = random.Random(seed)
    at = start
    listeners = []
    while (
        at := at + rng.expovariate(streams / (frames * drone.FRAME / drone.RATE))
    ) < start + seconds:
        listeners.append(Listener(at, frames))
    return listeners


class Simulation(Cluster):
    def __init__(self, monkeypatch, costs=COSTS, **pacing):
        self.now = 0.0
        monkeypatch.setattr(
            drone, "spend", lambda seconds: setattr(self, "now", self.now + seconds)
        )
        # Nobody listens to the notes, and attention would take a fifth of the tests' time.
        monkeypatch.setattr(
            drone, "sum_of_context", lambda step, _: {"sum": torch.zeros(len(step.last_rows))}
        )
        components = {
            name: build(
                node.component,
                Setup(drone.DroneSettings(dtype="float32", **costs[name]), torch.device("cpu"), {}),
            )
            for name, node in drone.MODEL.nodes(drone.MODEL.tasks).items()
        }
        super().__init__(
            drone.MODEL, components=components, pacing=Pacing(**pacing), clock=lambda: self.now
        )

    def play(self, listeners):
        coming = sorted(listeners, key=lambda each: -each.at)
        live = []
        (executor,) = self.executors.values()
        while coming or any(each.reads for each in live):
            while coming and coming[-1].at <= self.now:
                self._arrive(listener := coming.pop())
                live.append(listener)
            self.manager.advance()
            self._carry(FRONT, "worker", executor)
            began = self.now
            (
                executor.advance(),
                executor.step(),
                executor.advance(),
                executor.account(self.now - began),
            )
            self._carry("worker", FRONT, self.manager)
            self.manager.advance()
            live = [each for each in live if self._listen(each)]
            self.now += 0.005 * (self.now == began)
        return listeners

    def _arrive(self, listener):
        listener.opened = self.now
        try:
            listener.session = self.open(
                listener.task, {"text": [f"{listener.frames} 1"]}, **listener.params
            )
            listener.session._intakes.clear()
        except StreamflowError as error:
            listener.error = error
            listener.ended = self.now

    def _carry(self, sender, receiver, place):
        for frame in self.serializers[sender].take_frames().values():
            for message in self.serializers[receiver].decode(sender, frame):
                place.handle(message)

    def _listen(self, listener):
        while listener.reads and listener.session and (output := listener.session.poll()):
            listener.pieces.append((self.now, getattr(output[1], "seconds", 0)))
        if listener.session and listener.session.ended:
            listener.error = listener.session.error
            listener.ended = self.now
        return listener.ended is None
