"""How many kernels and copies Qwen3-Omni's steps launch, at the published sizes."""

import functools
import json

import pytest
import torch

from streamflow.kernels.choice import Kernels
from streamflow.topology import graph_memory, load_topology
from tests.helpers import ROOT
from tests.models.stage import topology_with

from .launch_count import LaunchCount

TARGETS = {"talker": 600, "thinker": 450, "code2wav": 100}


def decoder(layers, width, heads, kv_heads, **others):
    return others | {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def experts(chosen, inner):
    return {"num_experts": 128, "num_experts_per_tok": chosen, "moe_intermediate_size": inner}


def published_sizes():
    config = json.loads((ROOT / "tests/models/data/qwen3_omni_tiny_config.json").read_text())
    talker = config["talker_config"]
    config["thinker_config"]["text_config"] |= decoder(
        48, 2048, 32, 4, head_dim=128, vocab_size=152064, **experts(8, 768)
    )
    talker |= {"thinker_hidden_size": 2048, "num_code_groups": 16}
    talker["text_config"] |= decoder(20, 1024, 16, 2, head_dim=128, **experts(6, 384))
    talker["text_config"] |= {"shared_expert_intermediate_size": 768, "vocab_size": 3072}
    talker["code_predictor_config"] |= decoder(
        5, 1024, 16, 8, head_dim=128, intermediate_size=3072, vocab_size=2048, num_code_groups=16
    )
    talker["code_predictor_config"]["layer_types"] = ["full_attention"] * 5
    config["code2wav_config"] |= decoder(8, 1024, 16, 16, intermediate_size=3072)
    config["code2wav_config"] |= {"decoder_dim": 1536, "num_quantizers": 16, "sliding_window": 72}
    return config


def count_step(node, batch, folder):
    """Counts the last warm-up job at this batch size: a decoding step, or a chunk of 8 frames."""
    (folder / "config.json").write_text(json.dumps(published_sizes()))
    settings = {"max_batch": batch, "dtype": "float32" if node == "code2wav" else "bfloat16"}
    path = topology_with("qwen3_omni", folder, folder, **{node: settings})
    topology = load_topology(path, random_weights=True)
    stream = graph_memory._MetaStream(torch.device("meta"))
    kernels = Kernels("triton", "triton")
    component = graph_memory._build(topology, "cuda:0", node, stream, {}, kernels).component

    engine = component.engine
    engine.runner.warming_up = True
    engine.runner.profiling = True
    count = LaunchCount()
    engine.runner._run_in_buffers = functools.partial(_run_counted, count)
    *_, job = component.warm_up()
    job.run_alone()
    return count


def _run_counted(count, inputs, step):
    with count.counting():
        outputs = step()
    return outputs, outputs


@pytest.mark.parametrize("node", TARGETS)
def test_a_step_for_one_request_is_few_launches(node, tmp_path):
    count = count_step(node, 1, tmp_path)
    assert TARGETS[node] / 2 < count.by_name.total() <= TARGETS[node], count.by_name


def test_a_full_batch_of_chunks_is_few_launches_and_temporaries(tmp_path):
    count = count_step("code2wav", 16, tmp_path)
    assert count.by_name.total() <= TARGETS["code2wav"]
    assert count.bytes_made < 2.3e9
