"""Real worker processes with the stand-in for a GPU in each: serving, and `streamflow verify`."""

import os
import re

import numpy as np
import pytest
import yaml

from streamflow import Audio, Pipeline
from tests.helpers import ROOT, assert_nothing_held, run_command
from tests.models.omni_fixtures import CONVERSATIONS, NEW_TOKENS, as_openai

pytestmark = pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")


def simulated(omni, folder, **code2wav):
    topology = yaml.safe_load((ROOT / "topologies/qwen3_omni_3gpu.yaml").read_text())
    topology |= {
        "model": "tests.gpu.simulated:MODEL",
        "checkpoints": {"omni": str(omni.folder)},
        "tasks": ["converse"],
    }
    for name, partition in topology["partitions"].items():
        partition |= {"device": "cpu", "worker": name}
    topology["nodes"] = {
        node: {"kv_cache_tokens": 256, "prefill_tokens": 32, "max_batch": 2}
        for node in ("thinker", "talker")
    }
    topology["nodes"]["code2wav"] = {"max_batch": 2} | code2wav
    (folder / "simulated.yaml").write_text(yaml.safe_dump(topology, sort_keys=False))
    return folder / "simulated.yaml"


def verdicts(run):
    rows = [re.split(r"  +", line) for line in run.stdout.split("\n\n")[0].splitlines()[1:]]
    assert rows, run.stderr
    return {(place, path): result for place, path, result, _ in rows}


@pytest.mark.slow
def test_workers_with_every_fast_path_match_transformers(omni, tmp_path):
    names = ["image", "text", "brief audio", "turns"]
    with Pipeline(simulated(omni, tmp_path)) as pipeline:
        inputs = [{"messages": as_openai(CONVERSATIONS[name])} for name in names]
        responses = [
            pipeline.stream("converse", each, temperature=0, max_tokens=NEW_TOKENS)
            for each in inputs
        ]
        next(abandoned := pipeline.stream("converse", inputs[1]))
        abandoned.close()
        for name, outputs in zip(names, map(list, responses), strict=True):
            expected = omni.generate(CONVERSATIONS[name])
            assert "".join(value for output, value in outputs if output == "text") == expected.text
            audio = Audio.join([value for output, value in outputs if output == "audio"])
            np.testing.assert_allclose(audio.samples, expected.samples, atol=1e-4, rtol=0)
        assert_nothing_held(pipeline)


@pytest.mark.slow
def test_verify_passes_sound_paths_and_names_the_key_for_each_broken_one(omni, tmp_path):
    topology = simulated(
        omni, tmp_path, kernels="triton", attention="triton", max_frames=1, max_batch=1
    )
    run = run_command(
        "verify", topology, env=os.environ | {"PLANT_FAULTS": "1", "TRITON_INTERPRET": "1"}
    )
    assert run.returncode == 1, run.stderr
    assert run.stdout.split("\n\n")[1].split("\n  ")[1:] == [
        "nodes.thinker.overlap: false",
        "nodes.code2wav.kernels: torch",
        "nodes.code2wav.attention: torch",
        "workers.thinker.cuda_ipc: false\n",
    ]
    passed = {row for row, result in verdicts(run).items() if result == "ok"}
    assert passed >= {
        ("thinker", "CUDA graphs"),
        ("talker", "CUDA graphs"),
        ("talker", "overlap"),
        ("code2wav", "overlap"),
    }
    assert "ZeroDivisionError" in run.stdout and "in snake" in run.stdout


@pytest.mark.slow
def test_verify_checks_the_c_kernels_on_a_cpu_and_on_two_ranks(omni):
    run = run_command("verify", "qwen3_omni_tp2", "--device", "cpu", "--checkpoint", omni.folder)
    assert run.returncode == 0, run.stderr
    found = verdicts(run)
    assert [found[node, "c kernels"] for node in ("thinker", "talker", "code2wav")] == ["ok"] * 3
    assert (found["thinker", "cuda_graphs"], found["talker", "overlap"]) == ("-", "-")
    assert found["talker", "replayed steps"] == "ok"
