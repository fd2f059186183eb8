import gc
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest

from streamflow import Pipeline
from streamflow.chunk_policies.chunker import END
from streamflow.model import Model
from tests.helpers import assert_nothing_held, seeds

from .cluster import Cluster
from .programs import SAMPLES, random_task
from .toys import MODULUS


@dataclass
class Caller:
    """Sends, reads and perhaps cancels, each at a random pace."""

    values: list
    eagerness: float
    cancel_at: int | None
    session: object = None
    sent: int = 0
    got: dict = field(default_factory=lambda: {"aside": [], "y": []})

    def act(self, cluster):
        if self.session is None:
            self.session = cluster.open("task", {"x": None})
        elif self.cancel_at == 0:
            self.cancel_at = -1
            self.session.cancel()
        elif self.sent <= len(self.values) and cluster.rng.random() < 0.5:
            cluster.send(self.session, "x", [[*self.values, END][self.sent]])
            self.sent += 1
        elif output := self.session.poll():
            self.got[output[0]].append(output[1])
        elif self.sent > len(self.values):
            return False
        return True


@pytest.fixture
def no_collector():
    """Pages must be freed by reference counts alone."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("seed", seeds(50, range(150)))
def test_any_placement_and_timing_matches_plain_evaluation_and_frees_everything(seed, no_collector):
    check_random_graph(seed, max_workers=4)


@pytest.mark.parametrize("seed", seeds(25, range(150, 250)))
def test_so_does_one_whose_loops_overlap_their_turns(seed, stand_in, no_collector):
    check_random_graph(seed, max_workers=2)


def check_random_graph(seed, max_workers):
    rng = random.Random(seed)
    task, expected = random_task(seed)
    workers = "wxyz"[: rng.randint(1, max_workers)]
    cluster = Cluster(
        Model({"task": task}), {node: rng.choice(workers) for node in "abcd"}, seed=seed
    )
    callers = [
        Caller(
            values=[rng.randrange(MODULUS) for _ in range(rng.randint(0, 10))],
            eagerness=rng.choice([1, 0.2, 0.01]),
            cancel_at=rng.choice([None, None, rng.randint(1, 400)]),
        )
        for _ in range(4)
    ]
    while True:
        for caller in callers:
            if caller.session and (caller.cancel_at or 0) > 0:
                caller.cancel_at -= 1
            if rng.random() < caller.eagerness:
                caller.act(cluster)
        if not cluster.tick() and not any(caller.act(cluster) for caller in callers):
            break

    for caller in callers:
        assert caller.session.ended, "deadlock"
        assert caller.session.error is None
        for name, items in expected(caller.values).items():
            assert caller.got[name] == (
                items[: len(caller.got[name])] if caller.cancel_at == -1 else items
            )
    assert cluster.held() == {}


def test_the_same_through_real_processes(tmp_path):
    topology = tmp_path / "random.yaml"
    topology.write_text(
        "model: tests.runtime.programs:MODEL\n"
        "partitions: {p: {nodes: [a, b], worker: one}, q: {nodes: c, worker: two}, r: {nodes: "
        "d, worker: two}}\n"
        "nodes: {a: &exact {dtype: float32}, b: *exact, c: *exact, d: *exact}\n"
    )

    def check(name):
        rng = random.Random(name)
        values = [rng.randrange(MODULUS) for _ in range(8)]
        with pipeline.stream(name, {"x": iter(values)}) as abandoned:
            next(abandoned, None)
        got = {"aside": [], "y": []}
        for output, value in pipeline.stream(name, {"x": iter(values)}):
            got[output].append(value)
        assert got == SAMPLES[name][1](values)

    with Pipeline(topology) as pipeline, ThreadPoolExecutor(8) as pool:
        list(pool.map(check, SAMPLES))
        assert_nothing_held(pipeline)
