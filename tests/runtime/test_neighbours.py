"""In real workers, no request and no other program costs a request more than its share."""

import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from streamflow import Pipeline, StreamflowError
from streamflow.engines import KVContext, KVShape
from streamflow.engines.prefill_budget import PrefillBudget, Prompt
from streamflow.graph import Items, Loop, Node, Turn, Walk, op
from streamflow.model import Component, EngineSettings, Kind, Model, Task
from streamflow.partitions.worker.threads import ThreadGovernor, Usage
from tests.helpers import assert_nothing_held, eventually

from .cluster import Cluster
from .test_engines import dense, engine_with, forward, submitted
from .toys import sum_of_context


class Reader(Component):
    Settings = EngineSettings

    def __init__(self, setup):
        super().__init__(setup)
        self.engine = setup.autoregressive_engine(self._step, KVShape(1, 1, 2))
        self._rows_read = 0

    def _step(self, step, values):
        self._rows_read += len(values)
        return sum_of_context(step, values)

    @op()
    def read(self, call, order):
        """How many rows the engine had read, for anyone, when it finished this prompt."""
        length, shape = order
        context = KVContext.from_tensor(torch.zeros(shape)) if shape else None
        yield self.engine.extend(context, {"values": [1] * length})
        return self._rows_read

    @op()
    def threads(self, call, order):
        return torch.get_num_threads()

    @op()
    def count(self, call, value, falters_at):
        time.sleep(0.1)  # so that probes are sent while the loop is sound
        return Items() if value == falters_at else value + 1

    @op()
    def copy(self, call, value):
        return value

    @op()
    def zero(self, call, order):
        return 0


near = Node("near", Reader)
far = Node("far", Reader)


@Walk
def read(order):
    return {"result": near.read(order)}


@Walk
def threads(order):
    return {"result": near.threads(order)}


def loop_through(name, second):
    def wire(order):
        def turn(value):
            following = second.copy(near.count(value, order.repeated()))
            return Turn(carry=following, emit=following)

        return {"result": Loop(turn, limit=6)(near.zero(order))[1]}

    wire.__name__ = name
    return Walk(wire)


def task_of(walk):
    def choose(request):
        yield walk(order=request.input("order"))

    return Task(choose=choose, walks=(walk,), inputs={"order": Kind()}, outputs={"result": Kind()})


WALKS = read, threads, loop_through("near_loop", near), loop_through("far_loop", far)
MODEL = Model({walk.name: task_of(walk) for walk in WALKS})


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    (path := tmp_path_factory.mktemp("neighbours") / "neighbours.yaml").write_text(
        "model: tests.runtime.test_neighbours:MODEL\n"
        "partitions: {one: {nodes: near, worker: one}, two: {nodes: far, worker: two}}\n"
        "workers: {one: {threads: 2}}\nnodes: {near: {dtype: float32}}"
    )
    with Pipeline(path) as pipeline:
        yield pipeline
        assert_nothing_held(pipeline)


def results(pipeline, task, order):
    return [value for _, value in pipeline.stream(task, {"order": order})]


def test_a_short_prompt_does_not_wait_for_a_long_one():
    cluster = Cluster(MODEL)
    cluster.open("read", {"order": [(6800, None)]})
    while not cluster.components["near"]._rows_read:
        cluster.tick()
    (rows_read,) = cluster.run("read", {"order": [(20, None)]})["result"]
    assert rows_read < 3400


@pytest.mark.parametrize("shape", [(2, 5, 2, 1, 2), (1, 5, 2, 3, 2), (1, 5, 2, 1, 4), (1, 5)])
def test_a_context_of_the_wrong_shape_fails_its_request_and_not_the_worker(pipeline, shape):
    with pytest.raises(
        StreamflowError, match=r"near\.read failed: .* the engine's have \(1, 2, 1, 2\)"
    ):
        results(pipeline, "read", (3, shape))
    assert results(pipeline, "read", (3, (1, 5, 2, 1, 2)))


@pytest.mark.parametrize("task", ["near_loop", "far_loop"])
def test_a_loop_body_that_gives_no_item_fails_and_a_slow_one_does_not(pipeline, task):
    with ThreadPoolExecutor(1) as pool:
        sound = pool.submit(results, pipeline, task, -1)
        with pytest.raises(
            StreamflowError, match="loop turn failed: its body gave no item in a turn"
        ):
            results(pipeline, task, 2)
        assert sound.result() == [1, 2, 3, 4, 5, 6]


def test_a_worker_gives_up_threads_to_busy_programs(pipeline):
    program = [sys.executable, "-S", "-c", "while True: pass"]
    busy = [subprocess.Popen(program) for _ in os.sched_getaffinity(0)]
    try:
        assert eventually(lambda: results(pipeline, "threads", 0) == [1])
    finally:
        for process in busy:
            process.kill()
            process.wait()


def test_threads_go_at_the_second_busy_sample_and_come_back_at_the_first_calm_one():
    governor = ThreadGovernor(4, 4, Usage(0, 0, 0))
    usage = Usage(0, 0, 0)
    counts = []
    for others in (0.9, 0.3, 0.5, 1, 2.1, 2.1, 1, 0.1):
        usage = Usage(usage.wall + 0.25, usage.own + 0.4, usage.everyone + 0.4 + others * 0.25)
        governor.record_usage(usage)
        counts.append(governor.threads)
    assert counts == [4, 4, 4, 3, 3, 2, 3, 4]


def test_any_fault_in_bringing_a_context_in_fails_only_its_job():
    class Unreadable(torch.Tensor):
        def to(self, *arguments):
            raise OSError("unreadable")

    engine = engine_with()
    arriving = KVContext.from_tensor(torch.zeros(2, 9, 2, 2, 4).as_subclass(Unreadable))
    jobs = [
        submitted(engine.extend(context, {"ids": [3]}), rank)
        for rank, context in enumerate((None, arriving))
    ]
    finished = dict(engine.step() + engine.step())
    torch.testing.assert_close(finished[jobs[0]].outputs["rows"], dense([], [3], True))
    assert isinstance(finished[jobs[1]], OSError)


def test_a_prompt_that_waits_for_pages_keeps_no_smaller_one_waiting():
    engine = engine_with(tokens=64, prefill_tokens=8)
    sizes = enumerate((40, 40, 3))
    *_, small = [submitted(engine.extend(None, {"ids": [1] * size}), rank) for rank, size in sizes]
    assert [job for job, _ in engine.step()] == [small]


def test_a_steps_prompt_rows_keep_to_the_budget_and_the_time_and_the_oldest_always_advances():
    rng = random.Random(0)
    for _ in range(500):
        budget = PrefillBudget(rng.choice([1, 8, 256, 1024]))
        budget.record_step(0, 0.01)
        budget.record_step(100, 0.1)
        sizes = [rng.choice([2, 30, 300, 6800]) for _ in range(rng.randint(1, 6))]
        prompts = [Prompt(size, rng.choice([0, 6000]), divisible=True) for size in sizes]
        rows = budget.share(prompts, 0.1)
        assert rows[0] > 0 and sum(rows) <= budget.tokens
        assert all(0 <= count <= size for count, size in zip(rows, sizes, strict=True))
        assert (
            sum(
                count * prompt.row_cost * 0.001 for count, prompt in zip(rows, prompts, strict=True)
            )
            <= 0.4
        )
    assert budget.share([Prompt(6800, 2048, True)], 0.1) == [min(50, budget.tokens)]


@pytest.mark.parametrize(("row_seconds", "rows"), [(2**-12, 200), (2**-9, 64), (2**-6, 32)])
def test_a_slow_cpu_decodes_no_more_requests_at_once_than_fit_in_a_step(row_seconds, rows):
    def timed(step, ids):
        times.append(times[-1] + len(ids) * row_seconds)
        return forward(step, ids)

    times = [0.0]
    engine = engine_with(2048, timed, guarded=False, max_batch=256)
    engine.clock = lambda: times[-1]
    for count in (1, 40):
        engine.extend(None, {"ids": [1] * count}).run_alone()
    for _ in range(200):
        submitted(engine.extend(None, {"ids": [1]}))
    assert len(engine.step(seconds=0.125)) == rows
