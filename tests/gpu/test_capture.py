"""Graph capture: the engines' own code, on a GPU if there is one, and otherwise on the stand-in."""

import inspect

import pytest
import torch

from streamflow.engines import BatchedEngine, KVShape
from streamflow.engines.device.cuda_graphs import batch_buckets
from streamflow.model import Component, EngineSettings, Setup
from streamflow.model.warm_up import capture, profile, warm_up
from streamflow.partitions.worker.loading import grow_caches
from tests.building import build

from .stand_in import Graph, Stream

SMALL = EngineSettings(dtype="float32", max_batch=4, kv_cache_tokens=256, prefill_tokens=32)


class Faulty(Component):
    """A correct step, with one of the faults that capture punishes."""

    def __init__(self, setup, fault):
        super().__init__(setup)
        self.fault = fault
        self.steps = 0
        self.offset = torch.zeros((), device=setup.device)
        self.scale = torch.ones((), device=setup.device)
        self.engine = setup.autoregressive_engine(self._forward, KVShape(1, 1, 16))

    def warm_up(self):
        for rows in (3, 1):
            yield self.engine.extend(None, {"values": [0.0] * rows})

    def set_offset(self, value):
        if self.fault == "stale buffer":
            self.offset = torch.full_like(self.offset, value)
        else:
            self.offset.fill_(value)
        self.steps = value

    def _forward(self, step, values):
        entries = (
            (values + self.offset + (self.fault == "python value") * self.steps)
            .view(-1, 1, 1)
            .repeat(1, 1, 16)
        )
        if self.fault == "host sync":
            entries = entries * self.scale.item()
        return {
            "mean": step.attend(0, entries * 0, entries, entries)[:, 0].index_select(
                0, step.last_rows
            )
        }


def built(device, fault=None, **settings):
    settings = SMALL.model_copy(update=settings)
    component = build(Faulty, Setup(settings, torch.device(device), {}), fault)
    warm_up({"node": component.loaded})
    return component


def decode(component):
    """Three requests join one after another, and leave in the same order."""
    contexts = {}
    means = []
    for turn in range(8):
        component.set_offset(turn)
        present = [n for n in range(3) if n <= turn < n + 6]
        jobs = {
            component.engine.extend(contexts.get(n), {"values": [n + turn / 4]}): n for n in present
        }
        for job in jobs:
            component.engine.submit(job)
        for job, result in component.engine.step():
            contexts[jobs[job]] = result.context
            means.append(result.outputs["mean"])
    return torch.stack(means)


def assert_replays_equal_eager_steps(device, fault):
    captured = built(device, fault)
    torch.testing.assert_close(decode(captured), decode(built(device, fault, cuda_graphs=False)))
    assert captured.engine.runner.eager_steps == 0, captured.engine.runner.capture_error


def test_replays_equal_eager_steps_as_requests_join_and_leave(gpu):
    assert_replays_equal_eager_steps(gpu, None)


@pytest.mark.parametrize(
    ("fault", "sign"),
    [("stale buffer", "not close"), ("python value", "not close"), ("host sync", "(?i)sync")],
)
def test_a_planted_fault_fails_that_check(gpu, fault, sign):
    with pytest.raises(AssertionError, match=sign):
        assert_replays_equal_eager_steps(gpu, fault)


def test_a_step_that_cannot_be_captured_says_so_once_and_still_runs(gpu, caplog):
    torch.testing.assert_close(decode(built(gpu, "host sync")), decode(built(gpu)))
    assert ["cannot be captured" in line for line in caplog.messages] == [True]


def test_graphs_use_a_cache_that_grew_before_they_were_captured(gpu):
    component = build(Faulty, Setup(SMALL, torch.device(gpu), {}), None)
    nodes = {"node": component.loaded}
    peaks = profile(nodes)
    grow_caches(nodes, 3)
    capture(nodes, peaks)
    assert component.engine.cache.page_count == 3 * 16
    torch.testing.assert_close(decode(component), decode(built(gpu, cuda_graphs=False)))
    assert component.engine.runner.eager_steps == 0
    held = component.engine.extend(None, {"values": [5.0]}).run_alone().context
    assert float(held.to_tensor()[0, 0, 0, 0, 0]) == 5 + 7


def test_a_shape_that_was_not_warmed_is_captured_if_it_recurs_and_results_outlive_later_replays(
    gpu,
):
    engine = BatchedEngine(lambda x: (x * 2, x.sum(1)), torch.device(gpu), max_batch=4)
    results = [engine.run(torch.full((5,), float(n))).run_alone() for n in range(6)]
    engine.run(torch.ones(6)).run_alone()
    assert [(doubled.tolist(), float(total)) for doubled, total in results] == [
        ([2 * n] * 5, 5 * n) for n in range(6)
    ]
    assert (engine.runner.eager_steps, engine.runner.replays) == (3, 4)


def test_buckets_end_at_the_largest_batch():
    assert [batch_buckets(n) for n in (1, 3, 32)] == [[1], [1, 2, 3], [1, 2, 4, 8, 16, 24, 32]]
    assert batch_buckets(130)[-5:] == [56, 64, 96, 128, 130]


def test_the_stand_in_takes_no_call_that_torch_would_refuse():
    pairs = [
        (Graph, torch.cuda.CUDAGraph, name) for name in ("capture_begin", "capture_end", "replay")
    ]
    pairs += [
        (Stream, torch.cuda.Stream, name) for name in ("wait_stream", "record_event", "synchronize")
    ]
    for ours, theirs, name in pairs:
        names = list(inspect.signature(getattr(ours, name)).parameters)
        inspect.signature(getattr(theirs, name)).bind(**dict.fromkeys(names))
