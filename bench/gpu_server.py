"""The shipped Qwen3-Omni topology through its own commands, at full size with random weights."""

import asyncio
import json
import random
import subprocess
import sys
import time

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from streamflow import Audio
from streamflow.loadgen.exchange import Route, Workload
from streamflow.loadgen.load import Level, Target
from streamflow.loadgen.report import summarise

from .gpu_families import FAMILIES, FRAMES
from .gpu_stages import record
from .harness import server

TOPOLOGY = "topologies/qwen3_omni.yaml"
LEVELS = (1, 32, 128)
SECONDS_EACH = 60
PARTITIONS = ("thinker", "talker", "code2wav")
_SCRIPTS = (
    range(0x61, 0x7B),
    range(0x3B1, 0x3CA),
    range(0x430, 0x450),
    range(0x3042, 0x3094),
    range(0x4E00, 0x9FA0),
)


def unrelated_prompts(count, length):
    """Each has letters or tones of its own.

    Prompts that are alike reach few experts, which flatters a step.
    """
    rng = random.Random(0)

    def text():
        letters = [chr(code) for code in rng.sample(rng.choice(_SCRIPTS), 8)]
        return " ".join(
            "".join(rng.choices(letters, k=rng.randint(2, 7)))
            for _ in range(rng.randint(1, 3) * length)
        )

    def recording():
        pitches = np.repeat(
            [rng.uniform(100, 3000) for _ in range(rng.randint(2, 6) * length)], 1600
        )
        return Audio(np.sin(2 * np.pi * pitches.cumsum() / 16000) / 4, 16000).to_wav()

    return [text() if index % 2 else recording() for index in range(count)]


def command_for(rehearsal):
    return [sys.executable, "-m", "tests.gpu.simulator" if rehearsal else "streamflow"]


def flags_for(configs, rehearsal):
    """A Talker with random weights would seldom stop."""
    (configs / "generation_config.json").write_text(
        json.dumps({"talker_max_new_tokens": 9 if rehearsal else FRAMES + 1})
    )
    return "--checkpoint", str(configs), "--random-weights"


def read_metrics(url):
    time.sleep(0.6)  # for the worker's next report
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {
        (each.name.removeprefix("streamflow_"), each.labels.get("partition")): each.value
        for each in samples
    }


def record_steps(requests, before, after):
    for partition in PARTITIONS:
        gained = {
            name: value - before[name, owner]
            for (name, owner), value in after.items()
            if owner == partition
        }
        steps = gained["step_seconds_count"] or 1
        row = {
            "requests": requests,
            "partition": partition,
            "steps": int(gained["step_seconds_count"]),
        }
        row["mean batch"] = gained["batch_size_sum"] / steps
        row["ms, sharing the GPU"] = 1000 * gained["step_seconds_sum"] / steps
        row["eager"] = int(gained["eager_steps_total"])
        row["KV tokens"] = int(after["kv_size_tokens", partition])
        row["preemptions"] = int(gained["kv_preemptions_total"])
        record("steps while serving", **row)


def load(configs, rehearsal):
    fields = {"max_tokens": 4 if rehearsal else 32, "ignore_eos": True, "temperature": 1}
    workload = Workload(
        Route.CONVERSE, unrelated_prompts(*((200, 1) if rehearsal else (3000, 10))), fields
    )
    started = time.monotonic()
    with server(TOPOLOGY, *flags_for(configs, rehearsal), command=command_for(rehearsal)) as (
        url,
        _,
    ):
        record("start-up", seconds=time.monotonic() - started)
        target = Target(url)
        errors = {}
        for requests in LEVELS:
            before = read_metrics(url)
            exchanges = asyncio.run(
                target.load(workload, Level(requests), 2 if rehearsal else SECONDS_EACH)
            )
            figures = summarise(exchanges, gap_ms=100)
            after = read_metrics(url)
            row = {"requests": requests, "audio s/s": figures["audio_seconds_per_second"]}
            row["aim"] = FAMILIES["qwen3_omni"].aims.get(requests)
            row |= {name: figures[name] for name in ("completed", "gap_free", "refused", "failed")}
            row |= {
                name: figures[name]
                for name in ("first_audio_ms_p50", "first_audio_ms_p99", "longest_stall_ms")
            }
            row["peak GB"] = after["gpu_peak_bytes", "thinker"] / 1e9
            record("half spoken, half typed", **row)
            record_steps(requests, before, after)
            if figures["completed"]:
                errors |= figures["errors"]
            else:
                errors["nothing was completed"] = requests
        restarts = sum(
            worker["restarts"] for worker in httpx.get(f"{url}/health").json()["workers"]
        )
    assert not (errors or restarts), f"{restarts} restarts; errors: {errors}"
    assert all(after["graph_replays_total", partition] for partition in PARTITIONS), (
        "a partition replayed no graph"
    )


def verify(configs, rehearsal):
    # Brief speech.
    command = [*command_for(rehearsal), "verify", TOPOLOGY, *flags_for(configs, rehearsal=True)]
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    for line in filter(None, run.stdout.splitlines()):
        record("streamflow verify", output=line)
    sys.exit(run.returncode)
