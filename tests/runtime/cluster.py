"""The real conductor, hosts and wire format in one process, with a seeded scheduler in place of sockets."""

import random
import time
from collections import defaultdict, deque

import numpy as np
import torch

from streamflow.chunk_policies.chunker import END
from streamflow.engines import lanes, offloading
from streamflow.model import Setup
from streamflow.model.warm_up import warm_up
from streamflow.partitions.conductor import Conductor
from streamflow.partitions.host import FRONT, Host
from streamflow.partitions.routing import Router
from streamflow.transport.postbox import Postbox


class Cluster:
    def __init__(self, model, placement=None, components=None, seed=0, *, loaded=None, replicas=None, **options):
        """`loaded` has each worker's components, if a node is in several. `options` are the conductor's."""
        nodes = model.nodes(model.tasks)
        placement = placement or dict.fromkeys(nodes, "worker")
        self.rng = random.Random(seed)
        self.components = components or {
            name: node.component(Setup(node.component.Settings(dtype="float32"), torch.device("cpu"), {}))
            for name, node in nodes.items()
        }
        replicas = replicas or {role: [role] for role in sorted(set(placement.values()))}
        self.loaded = loaded or {
            worker: {node: each for node, each in self.components.items() if placement.get(node) == role}
            for role, workers in replicas.items()
            for worker in workers
        }
        arenas = {place: np.zeros(1 << 15, np.uint8) for place in (FRONT, *self.loaded)}
        self.postboxes = {place: Postbox(place, arenas) for place in arenas}
        router = Router(placement, replicas)
        self.conductor = Conductor(model, model.tasks, router, self.postboxes[FRONT].post, **options)
        self.conductor.facts = {k: v for component in self.components.values() for k, v in component.facts().items()}
        device = next(iter(self.components.values()))._built_from.device
        clock = options.get("clock", time.monotonic)
        self.hosts = {
            place: Host(place, model, own, self.postboxes[place].post, dock=lanes.open_lane(device), clock=clock)
            for place, own in self.loaded.items()
        }
        self.links = defaultdict(deque)
        self.frames_sent = 0

    @property
    def engines(self):
        return [engine for component in self.components.values() for engine in component._built_from._engines]

    def warmed(self):
        warm_up(self.components)
        return self

    def open(self, task, inputs, **params):
        """Each input is the list of its items. One that is None stays open, for `send`."""
        session = self.conductor.open(task, params, list(inputs))
        for name, items in inputs.items():
            if items is not None:
                self.send(session, name, [*items, END])
        return session

    def send(self, session, name, items):
        session.feeds[name].extend(items)

    def tick(self):
        """One random thing that could happen next. False if nothing can."""
        for completion in list(offloading._unfinished):  # so that the seed alone decides the order
            completion.wait()
        for sender, postbox in self.postboxes.items():
            for receiver, frame in postbox.take_frames().items():
                self.links[sender, receiver].append(frame)
                self.frames_sent += 1
        places = {FRONT: self.conductor, **self.hosts}
        choices = [link for link, frames in self.links.items() if frames] + [p for p in places if places[p].busy]
        if not choices:
            return False
        match self.rng.choice(choices):
            case (sender, receiver) as link:
                for message in self.postboxes[receiver].open(sender, self.links[link].popleft()):
                    places[receiver].handle(message)
            case place:
                places[place].advance()
                if place != FRONT:
                    self.hosts[place].step()
        return True

    def settle(self):
        while self.tick():
            pass

    def finish(self, *sessions):
        """Read these to their end. Returns, for each, its outputs by name."""
        outputs = [defaultdict(list) for _ in sessions]
        while True:
            moved = self.tick()
            for session, received in zip(sessions, outputs, strict=True):
                while output := session.poll():
                    received[output[0]].append(output[1])
                    moved = True
            if all(session.ended for session in sessions):
                return outputs
            assert moved, "deadlock"

    def run(self, task, inputs, **params):
        session = self.open(task, inputs, **params)
        (outputs,) = self.finish(session)
        if session.error:
            raise session.error
        return outputs

    def held(self):
        self.settle()
        counts = {place: host.held() for place, host in {FRONT: self.conductor, **self.hosts}.items()}
        for place, postbox in self.postboxes.items():
            counts[place]["slots"] = postbox.slots_held
        return {f"{place}.{what}": count for place, held in counts.items() for what, count in held.items() if count}
