import pytest
import torch

from streamflow import UnavailableError
from streamflow.engines import BatchedEngine, KVContext
from streamflow.partitions.worker.loading import load_nodes
from streamflow.topology import load_topology
from streamflow.topology.memory import Measured, cache_growth
from tests.building import components_of
from tests.models.omni_fixtures import component
from tests.runtime.test_engines import CPU, dense, engine_with, forward, submitted

from .simulator import SimulatedGpu
from .test_overlap import cluster_on

GB = 1 << 30


def short_of_memory(step, most):
    """It runs out of memory on more than `most` rows."""

    def limited(*arguments, **inputs):
        rows = len((*arguments, *inputs.values())[-1])
        limited.attempts.append(rows)
        if rows > most:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return step(*arguments, **inputs)

    limited.attempts = []
    return limited


def test_a_batch_that_does_not_fit_is_halved_and_stays_so_for_a_while():
    engine = BatchedEngine(step := short_of_memory(lambda x: x + 1, 2), CPU, max_batch=8)
    for _ in range(70):
        jobs = [submitted(engine.run(torch.tensor(n))) for n in range(8)]
        results = {}
        while engine.waiting:
            results |= engine.step()
        assert [int(results[job]) for job in jobs] == list(range(1, 9))
    assert step.attempts[:8] == [8, 4, 2, 2, 4, 2, 2, 2]
    assert 1 < step.attempts.count(8) + step.attempts.count(4) - 2 < 8


def test_a_prompt_that_does_not_fit_is_taken_in_smaller_steps_and_a_block_fails_alone():
    engine = engine_with(step=short_of_memory(forward, 5))
    ids = list(range(23))
    jobs = [submitted(engine.extend(None, {"ids": ids}, causal=causal)) for causal in (True, False)]
    results = {}
    while engine.waiting:
        results |= engine.step()
    torch.testing.assert_close(results[jobs[0]].outputs["rows"], dense([], ids, True))
    assert isinstance(results[jobs[1]], UnavailableError) and "out of memory" in str(
        results[jobs[1]]
    )
    del jobs, results
    assert engine.held() == {"jobs": 0, "pages": 0}


def test_no_memory_to_bring_a_context_in_fails_only_its_request():
    class TooLarge(torch.Tensor):
        def to(self, *arguments):
            raise torch.OutOfMemoryError

    engine = engine_with()
    arriving = KVContext.from_tensor(torch.zeros(2, 9, 2, 2, 4).as_subclass(TooLarge))
    jobs = [
        submitted(engine.extend(context, {"ids": [3]}), rank)
        for rank, context in enumerate((None, arriving))
    ]
    results = dict(engine.step() + engine.step())
    torch.testing.assert_close(results[jobs[0]].outputs["rows"], dense([], [3], True))
    assert isinstance(results[jobs[1]], UnavailableError)


def test_the_client_is_told_that_the_server_is_unavailable_and_the_next_request_is_served():
    cluster = cluster_on("cpu")
    engine = cluster.components["writer"].engine
    inputs = {"x": [4], "feed": [0]}
    engine.forward, working = short_of_memory(engine.forward, 0), engine.forward
    with pytest.raises(
        UnavailableError, match=r"writer\.count failed: The device is out of memory"
    ):
        cluster.run("constant", inputs)
    engine.forward = working
    assert cluster.run("constant", inputs)["tokens"]


def test_a_graph_that_does_not_fit_leaves_the_others(stand_in, caplog):
    engine = BatchedEngine(short_of_memory(lambda x: x + 1, 2), CPU, max_batch=4)
    engine.runner.warming_up = True
    assert int(engine.run(torch.tensor(1)).run_alone()) == 2
    assert (engine.runner.replays, engine.runner.capture_error) == (2, None)
    assert "no memory to capture" in caplog.text


def test_workers_on_a_device_divide_its_free_memory_by_their_caches(tmp_path):
    (tmp_path / "shared.yaml").write_text(
        "model: tests.runtime.programs:MODEL\n"
        "partitions:\n"
        "  p: {nodes: a, device: cuda, worker: one}\n"
        "  q: {nodes: b, device: cuda, worker: two}\n"
        "  r: {nodes: c, device: 'cuda:1', worker: fixed}\n"
        "  s: {nodes: d}\n"
        "workers: {fixed: {kv_memory: 0}}\n"
    )
    topology = load_topology(tmp_path / "shared.yaml")
    sizes = {"one": (50, 3, 1), "two": (25, 1, 2), "fixed": (70, 1, 9), "cpu": (0, 1, 0)}
    warm = {name: Measured(*(size * GB for size in each)) for name, each in sizes.items()}
    assert cache_growth(topology, warm) == pytest.approx({"one": 5, "two": 5, "fixed": 1, "cpu": 1})
    assert cache_growth(topology, warm | {"two": Measured(4 * GB, GB, 2 * GB)})["one"] == 1
    assert topology.ipc_workers == ["one", "two", "fixed"]


@pytest.mark.parametrize("name", ["voice_gpu", "qwen3_omni"])
def test_the_partitions_that_make_audio_are_the_urgent_ones(name):
    assert load_topology(name).audio_nodes == {"talker", "code2wav"}


def test_each_partition_has_a_stream_and_theirs_come_first(stand_in, omni):
    topology = load_topology("qwen3_omni", device="cpu", checkpoint=str(omni.folder))
    components = components_of(
        load_nodes(topology, "cuda:0", {"omni": omni.folder}, lambda doing: None)
    )
    streams = {
        node: component.engine.runner.stream.torch_stream for node, component in components.items()
    }
    assert streams["audio_encoder"] is streams["thinker"] and len(set(streams.values())) == 3
    assert [streams[node].priority for node in ("thinker", "talker", "code2wav")] == [0, -1, -1]


@pytest.mark.parametrize(("gigabytes", "expected"), [(4, 32), (24, 128), (80, 256)])
def test_the_default_batch_follows_the_gpus_size(gigabytes, expected, omni):
    with SimulatedGpu(megabytes=gigabytes << 10):
        thinker = component("thinker", omni.folder, "cuda:0", kv_cache_tokens=32)
    assert thinker.engine._scheduler.max_batch == expected
