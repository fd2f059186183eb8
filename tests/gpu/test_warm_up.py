"""Warming up on the simulated GPU: what is captured, in which order, and in how much memory."""

import gc
import re

import pytest
import torch

from streamflow.engines import BatchedEngine
from streamflow.engines.device.streams import CudaStream
from streamflow.model import warm_up
from streamflow.partitions.worker.loading import load_nodes
from streamflow.topology import load_topology
from streamflow.topology.graph_memory import estimate_graphs
from streamflow.topology.plan import describe
from tests.building import components_of
from tests.models.omni_fixtures import CONVERSATIONS, Omni, assert_matches, picture
from tests.models.stage import topology_with

from .simulator import IllegalAddress

pytestmark = pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")


@pytest.mark.slow
def test_graph_pools_take_what_their_largest_graph_needs_which_the_profile_and_plan_foresee(
    simulator, omni, tmp_path
):
    small = {"max_batch": 4, "prefill_tokens": 32, "dtype": "bfloat16"}
    topology = load_topology(
        topology_with("qwen3_omni", tmp_path, omni.folder, thinker=small, talker=small)
    )
    nodes = load_nodes(topology, "cuda:0", {"omni": omni.folder}, lambda doing: None)
    components = components_of(nodes)
    peaks = warm_up.profile(nodes)
    assert not any(component.engine.runner.has_graphs for component in components.values())
    warm_up.capture(nodes, peaks)

    foreseen = warm_up.pool_bytes(nodes, peaks)
    taken = {stream: simulator.memory.reserved_by(stream._pool) for stream in foreseen}
    assert len(taken) == 3
    assert all(0 < taken[stream] < 1.25 * foreseen[stream] for stream in taken), (taken, foreseen)
    buffers = sum(component.engine.runner.buffer_bytes for component in components.values())
    planned = estimate_graphs(topology, "cuda:0")
    assert planned.unknown == []
    assert planned.pools == pytest.approx(sum(taken.values()) + buffers, rel=0.25)


def test_plan_adds_graph_pools_and_workspaces_to_a_gpus_total(omni):
    plan = describe(load_topology("qwen3_omni", checkpoint=str(omni.folder)))
    sizes = [
        float(size) * {"M": 1e6, "G": 1e9}[unit]
        for size, unit in re.findall(r"([\d.]+) ([MG])B", plan)
    ]
    _, *on_gpu, _, total = sizes  # the others are the processes, on the CPU
    assert re.search(r"worker cuda:0: graph pools [1-9]\d* MB, workspaces 1\.8 GB\n", plan)
    assert total == pytest.approx(sum(on_gpu), abs=0.1e9)


@pytest.mark.slow
def test_prompts_with_sound_or_a_large_image_are_replayed_from_the_first(gpu, omni):
    settings = {
        node: {"device": gpu, "max_batch": 2}
        for node in ("audio_encoder", "vision_encoder", "code2wav")
    }
    settings["talker"] = {"device": gpu, "max_batch": 2, "prefill_tokens": 32}
    settings["thinker"] = {"device": gpu, "max_batch": 2, "prefill_tokens": 768}
    cluster = Omni(omni.folder, together=True, **settings).warmed()
    runner = cluster.components["thinker"].engine.runner
    graphs = len(runner._graphs)
    large = [("user", picture(704, 544), picture(544, 448, seed=1), "Which is larger?")]
    for conversation in (CONVERSATIONS["audio"], large):
        (reply,) = cluster.ask(conversation)
        assert_matches(reply, omni.generate(conversation))
    assert reply["prompt_tokens"] > 512
    assert (runner.eager_steps, len(runner._graphs)) == (0, graphs)


def test_a_failed_capture_leaves_the_other_graphs_their_workspace(simulator):
    weight = torch.ones(4, 4, device="cuda")

    def step(x):
        if x.shape[1] == 1:
            return torch.nn.functional.linear(x, weight)
        if simulator.capturing:
            raise torch.OutOfMemoryError
        return x * 4

    engine = BatchedEngine(step, simulator.device, max_batch=1)
    engine.runner.warming_up = True
    for rows in (1, 2, 1):
        assert engine.run(torch.ones(rows, 4)).run_alone().tolist() == [[4] * 4] * rows
        gc.collect()
        torch.cuda.empty_cache()
    assert (engine.runner.replays, engine.runner.eager_steps) == (2, 1)

    engine.runner.stream._graphs.pop()  # what torch would otherwise do
    torch.cuda.empty_cache()
    with pytest.raises(IllegalAddress):
        engine.run(torch.ones(1, 4)).run_alone()


def test_a_stream_keeps_float32_whole_and_attention_away_from_cudnn(gpu):
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cuda.enable_cudnn_sdp(True)
    CudaStream(torch.device(gpu))
    assert not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
